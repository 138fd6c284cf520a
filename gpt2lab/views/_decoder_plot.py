from gpt2lab.views._decoder_runs import plot_decoders  # GOING

__all__ = ["plot_decoders"]
