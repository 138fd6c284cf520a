"""Figures of the whole model: where its time goes, what each optimization is worth, and what a window costs it."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import plotly.graph_objects as go
from plotly.subplots import make_subplots

from gpt2lab.errors import LabError
from gpt2lab.measure.model_results import Ablation, ModelTime, Perplexity, Span, Timeline
from gpt2lab.measure.progress import with_progress
from gpt2lab.measure.recorded.recording import NotRecordedError
from gpt2lab.measure.sources import RecordingLike, Source, source_for
from gpt2lab.model.model import Model
from gpt2lab.views import style
from gpt2lab.views.style import duration, figures, origin, time_unit, times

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
_GAIN, _LOSS, _END = style.colour("fastest"), style.colour("baseline"), style.colour("cublas")

_PHASES = {"prefill": "#0072b2", "decode": "#e69f00"}
_INDEPENDENT = 1.05  # a synergy nearer to 1 than this is noise
_MARK = " †"
_TICKS = 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500, 1000

_Ratios = dict[str, tuple[float, float]]  # prefill's and decode's, by label

_RUINED, _FULL = "#d55e00", "#5f6b78"
_RESCUED = "#56b4e9", "#0072b2", "#009e73", "#cc79a7"


def waterfall(model: Model | None = None, *, recording: RecordingLike = None) -> go.Figure:
    """From `baseline` to `fastest` in the order of the course, with what each step takes off prefill and decode.

    `model` is by default GPT-2 124M, which is the one that a recording holds.
    """
    if not isinstance(model, Model | None):
        raise LabError(f"waterfall takes a model from gpt2lab.load or gpt2lab.random_model, not {model!r}.")
    timed = _climb(source_for(recording), model)
    first = timed[0][1]
    headings = f"Prefill of {first.batch} x {first.tokens} tokens", "Decode of one token"
    figure = make_subplots(1, 2, shared_yaxes=True, horizontal_spacing=0.04, subplot_titles=headings)
    prefills = [time.prefill_microseconds for _, time in timed if time.prefill_microseconds]
    decodes = [time.decode_microseconds for _, time in timed if time.decode_microseconds]
    _draw_steps(figure, 1, prefills)
    _draw_steps(figure, 2, decodes)

    prefill, decode = times(prefills[0] / prefills[-1]), times(decodes[0] / decodes[-1])
    where = origin(time.prefill for _, time in timed)
    finding = f"fastest is {prefill} as fast as baseline in prefill, and {decode} in decode"
    figure.update_layout(
        template=style.TEMPLATE,
        title={**style.title(finding, f"{where}."), "y": 1, "pad": {"t": 22}},
        height=170 + 28 * len(timed),
        margin_t=112,
        showlegend=False,
    )
    labels = [style.plain(label) for label, _ in timed]
    figure.update_yaxes(tickvals=list(range(len(timed))), ticktext=labels, range=[len(timed) - 0.4, -0.6], ticks="")
    return figure.update_annotations(font_size=14)


def _climb(source: Source, like: Model | None) -> list[tuple[str, ModelTime]]:
    """The model's time after each step. On a card with no megakernel, `fastest` ends at the graph."""
    whole = source.model(like).using("fastest", precision="float16")
    timed = []
    for label, preset, changes in with_progress(_STEPS, "waterfall", source.recording is None):
        if (time := source.measured_time(whole.using(preset, **changes))) is None:
            raise NotRecordedError(f"The recording has no time of this model at {label!r}. Run `gpt2lab record`.")
        timed.append((label, time))
    if whole.decoder().persistent and (time := source.measured_time(whole)):
        timed.append((_MEGAKERNEL, time))
    return [*timed, ("fastest", timed[-1][1])]


def _draw_steps(figure: go.Figure, column: int, microseconds: list[float]) -> None:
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


def plot_ablation(result: Ablation) -> go.Figure:
    """How many times as long `fastest` takes with each optimization undone. `result` is from `measure.ablation`."""
    _check(result)
    ratios = {
        _words(each.changes) + (_MARK if each.decode_against else ""): (each.prefill_speedup, each.decode_speedup)
        for each in result.removed
        if each.prefill_speedup and each.decode_speedup
    }
    ratios = dict(sorted(ratios.items(), key=lambda item: -max(item[1])))
    axis = "Time with this setting, over the time of fastest (log scale)"
    if any(each.decode_against for each in result.removed):
        axis += f"\n{_MARK} Decode is over fastest with decoder=graph"
    figure = _ratio_bars(ratios, axis)
    prefill, decode = (max(ratios, key=lambda label: ratios[label][phase]).removesuffix(_MARK) for phase in (0, 1))
    finding = f"Prefill suffers most from {prefill}, and decode from {decode}"
    return figure.update_layout(title=style.title(finding, _where(result, len(result.removed) - len(ratios))))


def plot_interactions(result: Ablation) -> go.Figure:
    """Each pair's speedup over the product of its members' own. Above 1 they help each other; below, they compete."""
    _check(result)
    ratios = {
        f"{_words(each.first)} + {_words(each.second)}": (each.prefill_synergy, each.decode_synergy)
        for each in result.pairs
        if each.prefill_synergy and each.decode_synergy
    }
    figure = _ratio_bars(ratios, "← compete · Speedup of both, over the product of each one's (log scale) · help →")
    helping = sum(max(pair) > _INDEPENDENT for pair in ratios.values())
    hinder = sum(min(pair) < 1 / _INDEPENDENT for pair in ratios.values())
    finding = f"Of {len(ratios)} pairs, {helping} help each other in prefill or decode, and {hinder} compete"
    return figure.update_layout(title=style.title(finding, _where(result, len(result.pairs) - len(ratios))))


def _check(result: object) -> None:
    if not isinstance(result, Ablation):
        raise LabError(f"Expected the result of measure.ablation, or a recording's .ablation, not {result!r}.")


def _words(changes: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in changes.items())


def _where(result: Ablation, failed: int) -> str:
    missing = f" {failed} could not be run there." if failed else ""
    return f"Prefill of 1 x {result.tokens} tokens, and the decode steps after it; {origin([result])}.{missing}"


def _ratio_bars(ratios: _Ratios, axis: str) -> go.Figure:
    """Bars that start at 1, so the axis holds logarithms."""
    if not ratios:
        raise LabError("Nothing in this part of the ablation has a time. Each row's `failure` says why.")
    figure = style.empty_figure(x=axis, y="")
    for index, (phase, colour) in enumerate(_PHASES.items()):
        values = [pair[index] for pair in ratios.values()]
        figure.add_bar(
            name=phase,
            orientation="h",
            y=list(map(style.plain, ratios)),
            x=[0 if round(value, 2) == 1 else math.log10(value) for value in values],  # so that 1.00 stands on one side
            text=list(map(times, values)),
            textposition="outside",
            textfont_size=11,
            constraintext="none",
            marker_color=colour,
            hoverinfo="text+name",
        )
    logs = [0, *(math.log10(value) for pair in ratios.values() for value in pair)]
    margin = 0.12 * max(max(logs) - min(logs), 0.5)
    return figure.update_layout(
        title={"y": 1, "pad": {"t": 22}},
        height=170 + 38 * len(ratios),
        margin_t=112,
        xaxis={
            "range": [min(logs) - margin, max(logs) + margin],
            "tickvals": list(map(math.log10, _TICKS)),
            "ticktext": list(map(str, _TICKS)),
            "zeroline": True,
            "zerolinecolor": "black",
        },
        yaxis={"autorange": "reversed", "showgrid": False},
    )


def plot_perplexities(results: Sequence[Perplexity]) -> go.Figure:
    """Bars of a recording's `perplexities`, by window and sinks, over the line of full attention."""
    if not isinstance(results, Sequence) or not all(isinstance(each, Perplexity) for each in results):
        raise LabError("plot_perplexities takes a recording's list: gpt2lab.measure.load_recording().perplexities.")
    windowed = {(each.window, each.sinks): each.perplexity for each in results if each.window is not None}
    if not windowed:
        raise LabError("There is no perplexity with a window. Run `gpt2lab record --part perplexity --text FILE`.")
    if len({(each.model, each.text, each.tokens) for each in results}) > 1:
        raise LabError("These perplexities are of different models or texts. Keep those of one `.model` and `.text`.")

    figure = style.empty_figure(x="Window (earlier tokens that a query sees)", y="Perplexity (lower is better)")
    windows = sorted({window for window, _ in windowed})
    for index, sinks in enumerate(sorted({sinks for _, sinks in windowed})):
        values = [windowed.get((window, sinks)) for window in windows]
        figure.add_bar(
            x=[str(window) for window in windows],
            y=values,
            name=_sinks(sinks),
            marker_color=_RESCUED[(index - 1) % len(_RESCUED)] if sinks else _RUINED,
            text=["" if value is None else figures(value) for value in values],
            textposition="outside",
            cliponaxis=False,
        )
    for each in results:
        if each.window is None:
            line = {"color": _FULL, "dash": "dash", "width": 1.5}
            name = f"no window: {figures(each.perplexity)}"
            ends = {"x0": 0, "x1": 1, "xref": "paper", "y0": each.perplexity, "y1": each.perplexity}
            figure.add_shape(type="line", line=line, name=name, showlegend=True, **ends)

    # The window that was tried with the most numbers of sinks.
    shown = max(windows, key=[window for window, _ in windowed].count)
    outcomes = [f"{figures(windowed[key])} with {_sinks(key[1])}" for key in sorted(windowed) if key[0] == shown]
    first = results[0]
    where = (
        f"{first.origin.capitalize()}: {first.model} on the first {first.tokens:,} tokens of {first.text}, "
        f"in {first.precision} on {first.device}."
    )
    figure.update_layout(
        title=style.title(f"At a window of {shown}, perplexity is {', '.join(outcomes)}", where),
        xaxis_type="category",
        yaxis={"type": "log", "dtick": 1, "tickformat": ",~r"},
    )
    return figure


def _sinks(count: int) -> str:
    return {0: "no sinks", 1: "1 sink"}.get(count, f"{count} sinks")


def timeline(
    preset: str | Timeline = "fastest",
    phase: str = "prefill",
    *,
    batch: int = 1,
    tokens: int = 256,
    recording: RecordingLike = None,
) -> go.Figure:
    """Each launch of GPT-2 124M with a preset, a row for each step of a layer, with that step's share of the whole.

    The megakernel, which `fastest` decodes with, shows its stages. "graph" is `fastest` with that decoder instead.
    For a model of your own, pass the result of `gpt2lab.measure.timeline` in place of the preset.
    """
    result = preset if isinstance(preset, Timeline) else _timeline(preset, phase, batch, tokens, recording)
    rows: defaultdict[str, list[Span]] = defaultdict(list)
    for span in result.spans:
        rows[span.label].append(span)
    total = sum(span.microseconds for span in result.spans)
    size, unit = time_unit(total)

    figure = style.empty_figure(x=f"Time since the start ({unit})", y="")
    kernels: defaultdict[str, float] = defaultdict(float)
    for label, spans in rows.items():
        kernel, time = label.rpartition(": ")[2], sum(span.microseconds for span in spans)
        kernels[kernel if result.parts == "launches" else label.partition(": ")[0]] += time
        colour = style.colour(kernel.rpartition("/")[2])
        figure.add_bar(
            name=style.plain(label),
            orientation="h",
            y=[style.plain(label)] * len(spans),
            base=[span.start / size for span in spans],
            x=[span.microseconds / size for span in spans],
            marker={"color": colour, "line": {"color": colour, "width": 0.5}},
            hovertext=[duration(span.microseconds) for span in spans],
            hoverinfo="text+y",
        )
        share = f"<b>{time / total:.1%}</b>  {duration(time)} in {len(spans)}"
        figure.add_annotation(text=share, xref="paper", x=1.01, xanchor="left", y=style.plain(label), showarrow=False)

    longest = max(kernels, key=kernels.__getitem__)
    work = f"a prefill of {result.batch} x {result.tokens} tokens" if result.phase == "prefill" else "a decode step"
    added = f"{result.overhead:.1f} µs" if result.overhead >= 0.1 else "under 0.1 µs"
    where = (
        f"{len(result.spans)} {result.parts} in {result.precision}, {duration(result.microseconds)} without the timer, "
        f"which adds {added} to each;\n{origin([result])}."
    )
    figure.update_layout(
        title={**style.title(f"{longest} takes {kernels[longest] / total:.0%} of {work}", where), "y": 1},
        title_pad_t=22,
        height=160 + 24 * len(rows),
        margin={"t": 100, "r": 190},
        barmode="overlay",
        showlegend=False,
        xaxis_range=[0, total / size],
        yaxis={"autorange": "reversed", "dtick": 1},
    )
    return figure


def _timeline(preset: str, phase: str, batch: int, tokens: int, recording: RecordingLike) -> Timeline:
    if not isinstance(preset, str):
        raise LabError(
            f'timeline takes "baseline", "fastest", "graph" or the result of measure.timeline, not {preset!r}.'
        )
    return source_for(recording).timeline(preset, phase, batch, tokens)
