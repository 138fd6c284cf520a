"""Figures of a decode study: bars for its times, and a timeline of what each SM does in the megakernel."""

from collections.abc import Mapping

import ipywidgets as widgets
import numpy as np
import plotly.graph_objects as go

from gpt2lab.errors import LabError
from gpt2lab.measure.model_results import DecodeStudy
from gpt2lab.ops.op import is_whole
from gpt2lab.views import style
from gpt2lab.views.still import Canvas, Live
from gpt2lab.views.style import BLUE, GREY, duration, figures, origin, times

_TOKEN = "Time for a token (µs)"
_OWN, _OTHER = style.colour("megakernel"), style.colour("cublas")
_UNCHANGED = "nothing changed"
# What a block does up to each of the three moments that it notes in a stage.
_DOINGS = {"taking weights from the ring": style.colour("mma"), "waiting for inputs": GREY, "working": BLUE}
_LAYER_STAGES = 5
_LEAST_LABELLED = 0.04  # a stage that is a smaller share of the picture has no room for its name


def plot_decode_study(study: DecodeStudy, part: str = "decoders") -> go.Figure:
    """One part of `measure.decode_study()`: "decoders", "handoffs", "forms" or "sampling"."""
    _check_study(study)
    parts = {"decoders": _decoders, "handoffs": _handoffs, "forms": _forms, "sampling": _sampling}
    if not isinstance(part, str) or part not in parts:
        raise LabError(f"A study of decode has no part {part!r}. Choose from: {', '.join(parts)}.")
    return parts[part](study)


def _check_study(study: object) -> None:
    if not isinstance(study, DecodeStudy):
        raise LabError(f"Expected the result of measure.decode_study, or a recording's .decode_study, not {study!r}.")


def _decoders(study: DecodeStudy) -> go.Figure:
    timed = study.decoders
    notes = {name: f"{1e6 / time:,.0f} tokens/s" for name, time in timed.items()}
    figure = _bars(timed, notes, [style.colour(name.partition(",")[0]) for name in timed], _TOKEN)
    best = min(timed, key=timed.__getitem__)
    finding = f"{best} takes {duration(timed[best])} a token, {times(timed[best] / study.floor_microseconds)} the floor"
    return _of_a_token(figure, finding, study)


def _handoffs(study: DecodeStudy) -> go.Figure:
    timed = study.handoffs
    figure = _bars(timed, {}, [_OWN if name == "mail" else _OTHER for name in timed], "Time for one hand-off (µs)")
    finding = f"A hand-off among all SMs takes {duration(timed['mail'])} by mail"
    finding += f", and {duration(timed['a kernel in a graph'])} by a kernel in a graph"
    where = f"A short vector, passed from all blocks to all blocks on an idle GPU; {origin([study])}."
    return figure.update_layout(title=style.title(finding, where))


def _forms(study: DecodeStudy) -> go.Figure:
    usual = study.decoders["megakernel"]
    changed = {form.name: form.microseconds for form in study.forms if form.microseconds}
    timed = {_UNCHANGED: usual} | dict(sorted(changed.items(), key=lambda item: item[1]))
    notes = {name: f"{time / usual - 1:+z.0%}" for name, time in changed.items()}
    figure = _bars(timed, notes, [_OWN, *[_OTHER] * len(changed)], _TOKEN)
    worst = max(timed, key=timed.__getitem__)
    finding = f"The megakernel is slowest with {worst}: {times(timed[worst] / usual)} its usual time"
    failed = len(study.forms) - len(changed)
    return _of_a_token(figure, finding + (f". {failed} could not be timed" if failed else ""), study)


def _sampling(study: DecodeStudy) -> go.Figure:
    timed = study.sampling
    extra = {name: time - timed["greedy"] for name, time in timed.items()}
    notes = {name: f"{time:+z.1f} µs" for name, time in extra.items() if name != "greedy"}
    figure = _bars(timed, notes, [_OWN] * len(timed), _TOKEN)
    return _of_a_token(figure, f"Sampling adds up to {duration(max(extra.values()))} to the megakernel's token", study)


def _of_a_token(figure: go.Figure, finding: str, study: DecodeStudy) -> go.Figure:
    floor = f"floor: {study.least_bytes / 1e6:,.0f} MB in {duration(study.floor_microseconds)}"
    line = {"dash": "dash", "width": 1.5}
    figure.add_vline(study.floor_microseconds, line=line, annotation_text=floor, annotation_position="top")
    where = f"Batch 1, {study.new_tokens} tokens after {study.prompt}, through generate; {origin([study])}."
    return figure.update_layout(title=style.title(finding, where))


def _bars(timed: Mapping[str, float], notes: Mapping[str, str], colours: list[str], axis: str) -> go.Figure:
    figure = style.empty_figure(x=axis, y="")
    texts = [f"{figures(time)} µs" + (f", {notes[name]}" if name in notes else "") for name, time in timed.items()]
    figure.add_bar(
        x=list(timed.values()),
        y=list(map(style.plain, timed)),
        orientation="h",
        marker_color=colours,
        text=texts,
        textposition="outside",
        hoverinfo="text+y",
    )
    return figure.update_layout(
        title={"y": 1, "pad": {"t": 22}},
        height=165 + 30 * len(timed),
        margin_t=104,
        xaxis_range=[0, 1.3 * max(timed.values())],
        yaxis={"autorange": "reversed", "showgrid": False},
    )


def sm_timeline(study: DecodeStudy, *, layer: int = 0) -> Live:
    """A widget with a row for each SM, over one layer, the head or the whole token. Its `figure` is the figure."""
    _check_study(study)
    count = len(study.stopwatch.stages)
    firsts = range(1, count - 2, _LAYER_STAGES)  # between the embedding, and the head and sampling
    if not is_whole(layer, 0) or layer >= len(firsts):
        raise LabError(f"layer must be from 0 to {len(firsts) - 1}, not {layer!r}.")
    parts = {f"layer {index}": range(first, first + _LAYER_STAGES) for index, first in enumerate(firsts)}
    parts |= {"the head and sampling": range(count - 2, count), "the whole token": range(count)}
    menu = widgets.Dropdown(description="Show", options=list(parts), value=f"layer {layer}")
    canvas = Canvas()
    box = Live([menu, canvas])

    def redraw(_change: object = None) -> None:
        box.figure = _figure(study, menu.value, parts[menu.value])
        canvas.draw(box.figure)

    menu.observe(redraw, "value")
    redraw()
    return box


def _figure(study: DecodeStudy, name: str, stages: range) -> go.Figure:
    stopwatch = study.stopwatch
    edges = np.cumsum([0, *stopwatch.stage_microseconds()])
    left, right = edges[stages.start], edges[stages.stop]

    ends = stopwatch.microseconds()
    notes = np.fmax.accumulate(ends.reshape(len(ends), -1), axis=1)
    starts = np.pad(notes[:, :-1], ((0, 0), (1, 0)), constant_values=np.nan).reshape(ends.shape)
    starts, ends = starts.clip(left, right), ends.clip(left, right)

    figure = style.empty_figure(x="Time since the token began (µs)", y="SM")
    spent = []
    for moment, (doing, colour) in enumerate(_DOINGS.items()):
        lengths = ends[:, :, moment] - starts[:, :, moment]
        blocks, steps = np.nonzero(lengths > 0)
        spent.append(lengths[blocks, steps].sum() / len(ends) / (right - left))
        figure.add_bar(
            name=doing,
            orientation="h",
            y=blocks.tolist(),
            base=starts[blocks, steps, moment].round(2).tolist(),
            x=lengths[blocks, steps].round(2).tolist(),
            width=1,
            marker={"color": colour, "line_width": 0},
            hoverinfo="y+name",
        )
    for stage in stages:
        if edges[stage + 1] - edges[stage] > _LEAST_LABELLED * (right - left):
            figure.add_vline(edges[stage + 1], line={"width": 1, "color": "#1f2933"})
            place = {"x": (edges[stage] + edges[stage + 1]) / 2, "y": 1, "yref": "paper", "yanchor": "bottom"}
            figure.add_annotation(text=style.plain(stopwatch.stages[stage]), showarrow=False, **place)

    _, waiting, working = spent
    finding = f"Of the {duration(right - left)} of {name}, an SM spends {working:.0%} working and {waiting:.0%} waiting"
    where = f"The step after {stopwatch.tokens} tokens, by the kernel's own stopwatch; {origin([study])}."
    return figure.update_layout(
        title={**style.title(finding, where), "y": 1, "pad": {"t": 22}},
        height=580,
        margin_t=130,
        legend_y=1.06,
        barmode="overlay",
        xaxis={"range": [left, right], "showgrid": False},
        yaxis={"range": [len(ends) - 0.5, -0.5], "showgrid": False},
    )
