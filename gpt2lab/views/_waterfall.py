"""From `baseline` to `fastest`, one optimization at a time."""

import itertools
import math
import re
from typing import Any

import plotly.graph_objects as go
from plotly.subplots import make_subplots

from gpt2lab._errors import LabError
from gpt2lab.measure._progress import with_progress
from gpt2lab.measure._recording import NotRecordedError
from gpt2lab.model._model import Model
from gpt2lab.views import _theme
from gpt2lab.views._bars import duration, times
from gpt2lab.views._bench import Bench, ModelTime, RecordedBench, RecordingLike, bench_for, origin

_TENSOR_CORES = {"matmul": "mma"}
# A label, a preset and its changes. The ablation times every one of these models, so a recording has them.
_STEPS: tuple[tuple[str, str, dict[str, Any]], ...] = (
    ("baseline", "baseline", {}),
    ("+ coalesced loads", "baseline", {"matmul": "coalesced"}),
    ("+ padded shared tiles", "baseline", {"matmul": "padded"}),
    ("+ register tiles", "baseline", {"matmul": "register"}),
    ("+ tensor cores, float16", "baseline", _TENSOR_CORES),
    ("+ flash attention", "baseline", {**_TENSOR_CORES, "attention": "flash"}),
    ("+ warp LayerNorm", "baseline", {**_TENSOR_CORES, "attention": "flash", "layernorm": "warp"}),
    ("+ best kernels, fusion", "fastest", {"decoder": "recompute"}),
    ("+ KV cache", "fastest", {"decoder": "cached"}),
    ("+ CUDA graph", "fastest", {"decoder": "graph"}),
)
_MEGAKERNEL = "+ megakernel"
_GAIN, _LOSS, _END = _theme.colour("fastest"), _theme.colour("baseline"), _theme.colour("cublas")


def waterfall(model: Model | None = None, *, recording: RecordingLike = None) -> go.Figure:
    """From `baseline` to `fastest` in the order of the course, with what each step takes off prefill and decode.

    `model` is by default GPT-2 124M, which is the one that a recording holds.
    """
    if not isinstance(model, Model | None):
        raise LabError(f"waterfall takes a model from gpt2lab.load or gpt2lab.random_model, not {model!r}.")
    timed = climb(bench_for(recording), model)
    first = timed[0][1]
    headings = f"Prefill of {first.batch} x {first.tokens} tokens", "Decode of one token"
    figure = make_subplots(1, 2, shared_yaxes=True, horizontal_spacing=0.04, subplot_titles=headings)
    prefills = [time.prefill_microseconds for _, time in timed]
    decodes = [time.decode_microseconds for _, time in timed if time.decode_microseconds]
    _draw(figure, 1, prefills)
    _draw(figure, 2, decodes)

    prefill, decode = times(prefills[0] / prefills[-1]), times(decodes[0] / decodes[-1])
    where = origin(time for _, time in timed)
    finding = f"fastest is {prefill} as fast as baseline in prefill, and {decode} in decode"
    figure.update_layout(
        template=_theme.TEMPLATE,
        title={**_theme.title(finding, f"{where}."), "y": 1, "pad": {"t": 22}},
        height=170 + 28 * len(timed),
        margin_t=112,
        showlegend=False,
    )
    labels = [_theme.plain(label) for label, _ in timed]
    figure.update_yaxes(tickvals=list(range(len(timed))), ticktext=labels, range=[len(timed) - 0.4, -0.6], ticks="")
    return figure.update_annotations(font_size=14)


def climb(bench: Bench, like: Model | None) -> list[tuple[str, ModelTime]]:
    """The model's time after each step. On an older card, or in an older recording, `fastest` ends at the graph."""
    whole = bench.model(like).using("fastest", precision="float16")
    time_of = bench.ablated_time if isinstance(bench, RecordedBench) else bench.time_model
    timed = []
    for label, preset, changes in with_progress(_STEPS, "waterfall", bench.recording is None):
        if (time := time_of(whole.using(preset, **changes))) is None:
            raise NotRecordedError(f"The recording has no time of this model at {label!r}. Run `gpt2lab record`.")
        timed.append((label, time))
    if whole.plan.decoder == "megakernel" and (time := time_of(whole)):
        timed.append((_MEGAKERNEL, time))
    return [*timed, ("fastest", timed[-1][1])]


def _draw(figure: go.Figure, column: int, microseconds: list[float]) -> None:
    """On a log axis, a bar's length is its step's speedup. The first and last rows are whole times."""
    logs = [math.log10(time) for time in microseconds]
    low, high = min(logs), max(logs)
    left = low - 0.1 * max(high - low, 1)
    ratios = [before / after for before, after in itertools.pairwise(microseconds[:-1])]
    starts, ends = [left, *logs[:-2], left], logs
    texts = [f"{times(ratio)}, to {duration(time)}" for ratio, time in zip(ratios, microseconds[1:], strict=False)]
    rows = list(range(len(logs)))
    bars = go.Bar(
        orientation="h",
        y=rows,
        base=starts,
        x=[end - start for start, end in zip(starts, ends, strict=True)],
        marker_color=[_END, *(_GAIN if ratio >= 1 else _LOSS for ratio in ratios), _END],
        marker_line={"color": _END, "width": 0.5},
        hoverinfo="skip",
    )
    labels = go.Scatter(
        mode="text",
        y=rows,
        x=list(map(max, starts, ends)),
        text=[f"\N{NO-BREAK SPACE}{text}" for text in [duration(microseconds[0]), *texts, duration(microseconds[-1])]],
        textposition="middle right",
        textfont_size=12,
        cliponaxis=False,
        hoverinfo="skip",
    )
    figure.add_traces([bars, labels], 1, column)
    decades = list(range(math.ceil(left), math.floor(high) + 1))
    figure.update_xaxes(
        title_text="Time (log scale)",
        range=[left, high + 0.55 * (high - left)],
        tickvals=decades,
        ticktext=[re.sub(r"\.0+", "", duration(10.0**decade)) for decade in decades],
        col=column,
    )
