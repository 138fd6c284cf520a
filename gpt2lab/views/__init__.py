"""Figures and widgets for notebooks. Each draws what a plain function returns, so the data is always within reach."""

from gpt2lab.views._accesses import banks, owners, sectors, tile_order
from gpt2lab.views._attention_mask import attention_mask
from gpt2lab.views._benchmark_plots import plot_bandwidth, plot_scaling
from gpt2lab.views._ceiling_plots import ladder, roofline
from gpt2lab.views._compare import compare
from gpt2lab.views._decode_plots import plot_decode_study, sm_timeline
from gpt2lab.views._decoder_runs import DecoderRun, plot_decoders, time_decoders
from gpt2lab.views._kv_cache import cache_filling, decode_logits
from gpt2lab.views._model_plots import plot_ablation, plot_interactions, plot_perplexities, waterfall
from gpt2lab.views._playground import Playground
from gpt2lab.views._source import diff, hot_lines, source
from gpt2lab.views._sweep_plots import sweep_map, sweep_prediction, sweeps
from gpt2lab.views._switchboard import switchboard
from gpt2lab.views._throughput import plot_throughput
from gpt2lab.views._timeline import timeline

__all__ = [
    "DecoderRun",
    "Playground",
    "attention_mask",
    "banks",
    "cache_filling",
    "compare",
    "decode_logits",
    "diff",
    "hot_lines",
    "ladder",
    "owners",
    "plot_ablation",
    "plot_bandwidth",
    "plot_decode_study",
    "plot_decoders",
    "plot_interactions",
    "plot_perplexities",
    "plot_scaling",
    "plot_throughput",
    "roofline",
    "sectors",
    "sm_timeline",
    "source",
    "sweep_map",
    "sweep_prediction",
    "sweeps",
    "switchboard",
    "tile_order",
    "time_decoders",
    "timeline",
    "waterfall",
]
