"""What every SM does during one token of the megakernel, by the kernel's own stopwatch."""

import ipywidgets as widgets
import numpy as np
import plotly.graph_objects as go

from gpt2lab._errors import LabError
from gpt2lab.measure._decode_study import DecodeStudy
from gpt2lab.ops._op import is_whole
from gpt2lab.views import _theme
from gpt2lab.views._bars import duration
from gpt2lab.views._bench import origin
from gpt2lab.views._decode_plots import check_study
from gpt2lab.views._panels import BLUE, GREY
from gpt2lab.views._still import Canvas

# What a block does up to each of the three moments that it notes in a stage.
_DOINGS = {"taking weights from the ring": _theme.colour("mma"), "waiting for mail": GREY, "working": BLUE}
_LAYER_STAGES = 5
_LEAST_LABELLED = 0.04  # a stage that is a smaller share of the picture has no room for its name


def sm_timeline(study: DecodeStudy, *, layer: int = 0) -> widgets.VBox:
    """A widget with a row for each SM, over one layer, the head or the whole token. Its `figure` is the figure."""
    check_study(study)
    count = len(study.stopwatch.stages)
    firsts = range(1, count - 2, _LAYER_STAGES)  # between the embedding, and the head and sampling
    if not is_whole(layer, 0) or layer >= len(firsts):
        raise LabError(f"layer must be from 0 to {len(firsts) - 1}, not {layer!r}.")
    parts = {f"layer {index}": range(first, first + _LAYER_STAGES) for index, first in enumerate(firsts)}
    parts |= {"the head and sampling": range(count - 2, count), "the whole token": range(count)}
    menu = widgets.Dropdown(description="Show", options=list(parts), value=f"layer {layer}")
    canvas = Canvas()
    box = widgets.VBox([menu, canvas])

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

    figure = _theme.empty_figure(x="Time since the token began (µs)", y="SM")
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
            figure.add_annotation(text=_theme.plain(stopwatch.stages[stage]), showarrow=False, **place)

    _, waiting, working = spent
    finding = f"Of the {duration(right - left)} of {name}, an SM spends {working:.0%} working and {waiting:.0%} waiting"
    where = f"The step after {stopwatch.tokens} tokens, by the kernel's own stopwatch; {origin([study])}."
    return figure.update_layout(
        title={**_theme.title(finding, where), "y": 1, "pad": {"t": 22}},
        height=580,
        margin_t=130,
        legend_y=1.06,
        barmode="overlay",
        xaxis={"range": [left, right], "showgrid": False},
        yaxis={"range": [len(ends) - 0.5, -0.5], "showgrid": False},
    )
