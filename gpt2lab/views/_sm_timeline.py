from gpt2lab.views._decode_plots import sm_timeline  # GOING

__all__ = ["sm_timeline"]
