"""Figures and widgets for notebooks. Each draws what a plain function returns, so the data is always within reach."""

from gpt2lab.views.figures.accesses import banks, owners, sectors, swizzle, tile_order
from gpt2lab.views.figures.batching import plot_batches, schedule, slots
from gpt2lab.views.figures.benchmarks import plot_bandwidth, plot_scaling, plot_throughput
from gpt2lab.views.figures.ceilings import ladder, roofline
from gpt2lab.views.figures.decode_study import plot_decode_study, sm_timeline
from gpt2lab.views.figures.decoder_runs import DecoderRun, plot_decoders, time_decoders
from gpt2lab.views.figures.estimates import plot_estimate
from gpt2lab.views.figures.kv_cache import cache_filling, decode_logits
from gpt2lab.views.figures.listings import diff, hot_lines, source
from gpt2lab.views.figures.sweeps import sweep_map, sweep_prediction, sweeps
from gpt2lab.views.figures.whole_model import plot_ablation, plot_interactions, plot_perplexities, timeline, waterfall
from gpt2lab.views.widgets.lesson import compare
from gpt2lab.views.widgets.mask import attention_mask
from gpt2lab.views.widgets.playground import Playground
from gpt2lab.views.widgets.rounding import head_rounding
from gpt2lab.views.widgets.speculation import drafted_text, plot_draft_gain, speculation
from gpt2lab.views.widgets.switchboard import switchboard

__all__ = [
    "DecoderRun",
    "Playground",
    "attention_mask",
    "banks",
    "cache_filling",
    "compare",
    "decode_logits",
    "diff",
    "drafted_text",
    "head_rounding",
    "hot_lines",
    "ladder",
    "owners",
    "plot_ablation",
    "plot_bandwidth",
    "plot_batches",
    "plot_decode_study",
    "plot_decoders",
    "plot_draft_gain",
    "plot_estimate",
    "plot_interactions",
    "plot_perplexities",
    "plot_scaling",
    "plot_throughput",
    "roofline",
    "schedule",
    "sectors",
    "slots",
    "sm_timeline",
    "source",
    "speculation",
    "sweep_map",
    "sweep_prediction",
    "sweeps",
    "switchboard",
    "swizzle",
    "tile_order",
    "time_decoders",
    "timeline",
    "waterfall",
]
