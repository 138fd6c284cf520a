"""Figures and widgets for notebooks. Each draws what a plain function returns, so the data is always within reach."""

from gpt2lab.views._ablation_plots import plot_ablation, plot_interactions
from gpt2lab.views._attention_mask import attention_mask
from gpt2lab.views._benchmark_plots import plot_bandwidth, plot_scaling
from gpt2lab.views._compare import compare
from gpt2lab.views._decode_plots import plot_decode_study
from gpt2lab.views._decoder_plot import plot_decoders
from gpt2lab.views._decoder_runs import DecoderRun, time_decoders
from gpt2lab.views._hot_lines import hot_lines
from gpt2lab.views._kv_cache import cache_filling, decode_logits
from gpt2lab.views._ladder import ladder
from gpt2lab.views._lanes import banks, sectors
from gpt2lab.views._output_maps import owners, tile_order
from gpt2lab.views._perplexity_plot import plot_perplexities
from gpt2lab.views._playground import Playground
from gpt2lab.views._roofline import roofline
from gpt2lab.views._sm_timeline import sm_timeline
from gpt2lab.views._source import diff, source
from gpt2lab.views._sweep_browser import sweeps
from gpt2lab.views._sweep_plots import sweep_map, sweep_prediction
from gpt2lab.views._switchboard import switchboard
from gpt2lab.views._throughput import plot_throughput
from gpt2lab.views._timeline import timeline
from gpt2lab.views._waterfall import waterfall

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
