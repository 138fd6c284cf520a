"""A sweep as a heat map, its predictions against its results, and a widget to browse sweeps."""

import math
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import ipywidgets as widgets
import plotly.graph_objects as go

from gpt2lab.errors import LabError
from gpt2lab.measure.recorded.store import recordings
from gpt2lab.measure.results import Sweep, SweepRow
from gpt2lab.ops.catalogue import OPS
from gpt2lab.views import style
from gpt2lab.views.still import Canvas, Live


class Quantity(NamedTuple):
    name: str
    format: str


# By the field of a SweepRow.
QUANTITIES = {
    "microseconds": Quantity("Time (µs)", ",.1f"),
    "predicted_microseconds": Quantity("Predicted time (µs)", ",.1f"),
    "registers": Quantity("Registers a thread", ","),
    "spill_bytes": Quantity("Bytes spilled", ","),
    "shared_bytes": Quantity("Shared bytes a block", ","),
    "instructions": Quantity("Instructions in the code", ","),
    "occupancy": Quantity("Occupancy", ".0%"),
    "waves": Quantity("Waves", ".2f"),
}

_SHADES = ["#f4f9fd", "#9ccbea", "#4f9fd0"]  # light enough for dark text in every cell
_INK, _MUTED, _POINT, _WINNER = "#1f2933", "#5f6b78", "#0072b2", "#d55e00"


def sweep_map(sweep: Sweep, *, show: str | None = None, across: str | None = None) -> go.Figure:
    """A heat map with one cell for each configuration. The fastest is framed.

    `show` names a field of the sweep's rows, such as "registers" or "occupancy", and is by default the time. The
    parameter `across` makes the columns, by default the one with the most values, and the others make the rows.
    """
    names = swept(checked(sweep))
    time = "predicted_microseconds" if sweep.origin == "estimated" else "microseconds"
    show = time if show in (None, "microseconds") else show
    across = widest(sweep) if across is None else across
    if not isinstance(show, str) or show not in QUANTITIES:
        raise LabError(f"A sweep's map cannot show {show!r}. Choose from: {', '.join(QUANTITIES)}.")
    if across not in names:
        raise LabError(f"This sweep does not vary {across!r}. Choose from: {', '.join(names)}.")
    others, quantity = [name for name in names if name != across], QUANTITIES[show]
    columns = sorted({row.settings[across] for row in sweep.rows})
    lines = sorted({_values(row, others) for row in sweep.rows})

    values: list[list[float | None]] = [[None] * len(columns) for _ in lines]
    figure = style.empty_figure(x=across, y=", ".join(others))
    for row in sweep.rows:
        x, y = columns.index(row.settings[across]), lines.index(_values(row, others))
        values[y][x] = value = getattr(row, show)
        words = [] if value is None else [format(value, quantity.format)]
        words += [] if row.failure is None else ["failed"]
        figure.add_annotation(x=x, y=y, text=", ".join(words), hovertext=_hover(row, names), showarrow=False)
        if row is sweep.best:
            figure.add_shape(x0=x - 0.49, x1=x + 0.49, y0=y - 0.47, y1=y + 0.47, line={"color": _WINNER, "width": 3})
    known = [value for line in values for value in line if value is not None] or [0]
    # Noise must not fill the whole scale, and one hopeless time must not make the others look alike.
    darkest = max(*known, 1.25 * min(known))
    darkest = min(darkest, 3 * min(known)) if show.endswith("microseconds") else darkest
    figure.add_heatmap(
        z=values,
        zmin=min(known),
        zmax=darkest or 1,
        colorscale=_SHADES,
        showscale=False,
        xgap=3,
        ygap=3,
        hoverinfo="skip",
    )
    bare = {"showgrid": False, "showline": False, "ticks": ""}
    figure.update_xaxes(bare | _labels(map(str, columns)))
    figure.update_yaxes(bare | _labels(", ".join(map(str, line)) for line in lines), autorange="reversed")
    finding = _winner(sweep, names)
    if show != time and sweep.best and (own := getattr(sweep.best, show)) is not None:
        least, most, own = (format(value, quantity.format) for value in (min(known), max(known), own))
        finding = f"{quantity.name}: from {least} to {most}, and {own} for the fastest, which is framed"
    title = style.title(finding, f"{quantity.name}; {_origin(sweep)}")
    return figure.update_layout(title=title, height=180 + 42 * max(len(lines), 2), margin_t=84)


def sweep_prediction(sweep: Sweep) -> go.Figure:
    """Each configuration's time against the time that was estimated for it beforehand.

    A sweep of one parameter shows both times against that parameter.
    """
    names = swept(checked(sweep))
    figure = style.empty_figure(x=f"{sweep.prediction_origin.capitalize()} time (µs)", y="Measured time (µs)")
    rows = [row for row in sweep.rows if row.microseconds and row.predicted_microseconds]
    figure.update_layout(title=style.title(_verdict(sweep, rows), _origin(sweep)), height=440)
    if not rows:
        return figure
    if len(names) == 1:
        return _along(figure, rows, names[0], sweep.prediction_origin)

    predicted, measured = [row.predicted_microseconds or 0 for row in rows], [row.microseconds or 0 for row in rows]
    logarithmic = max(measured) > 10 * min(measured)
    ends = [0.7 * min(predicted + measured) if logarithmic else 0, 1.3 * max(predicted + measured)]
    line = {"color": _MUTED, "dash": "dot", "width": 1.5}
    figure.add_scatter(x=ends, y=ends, mode="lines", line=line, name="as predicted", hoverinfo="skip")
    marks = [
        ("a configuration", rows, {"color": _POINT, "size": 8, "opacity": 0.7}),
        ("the fastest", [min(rows, key=_time)], {"color": _WINNER, "size": 23, "symbol": "circle-open"}),
        ("the predicted winner", [_choice(rows)], {"color": _INK, "size": 13, "symbol": "square-open"}),
    ]
    for name, shown, marker in marks:
        figure.add_scatter(
            x=[row.predicted_microseconds for row in shown],
            y=[row.microseconds for row in shown],
            hovertext=[_hover(row, names) for row in shown],
            hoverinfo="text",
            mode="markers",
            marker=marker | {"line_width": 2 if "symbol" in marker else 0},
            name=name,
        )
    if not logarithmic:
        return figure.update_layout(xaxis_range=[0, 1.3 * max(predicted)], yaxis_range=ends)
    axis = {"type": "log", "minorloglabels": "complete"}
    figure.update_xaxes(axis, range=[math.log10(ends[0]), math.log10(1.3 * max(predicted))])
    figure.update_xaxes(title_text=f"{sweep.prediction_origin.capitalize()} time (µs, log scale)")
    return figure.update_yaxes(axis, dtick="D2", title_text="Measured time (µs, log scale)")


def checked(sweep: Sweep) -> Sweep:
    if not isinstance(sweep, Sweep) or not sweep.rows:
        raise LabError(f"Expected what gpt2lab.measure.sweep returns, not {sweep!r:.60}.")
    return sweep


def swept(sweep: Sweep) -> list[str]:
    """The parameters that differ between rows; of a single row, them all."""
    names = list(sweep.rows[0].settings)
    return [name for name in names if len({row.settings[name] for row in sweep.rows}) > 1] or names


def widest(sweep: Sweep) -> str:
    return max(reversed(swept(sweep)), key=lambda name: len({row.settings[name] for row in sweep.rows}))


def _along(figure: go.Figure, rows: Sequence[SweepRow], name: str, origin: str) -> go.Figure:
    rows = sorted(rows, key=lambda row: row.settings[name])
    x = [str(row.settings[name]) for row in rows]
    figure.add_bar(
        x=x,
        y=[row.microseconds for row in rows],
        name="measured",
        marker_color=_SHADES[1],
        texttemplate="%{y:,.1f}",
        insidetextanchor="start",  # clear of the estimates' line
        cliponaxis=False,
        hovertext=[_hover(row, [name]) for row in rows],
        hoverinfo="text",
    )
    line = {"color": _INK, "dash": "dot", "width": 1.5}
    figure.add_scatter(x=x, y=[row.predicted_microseconds for row in rows], name=origin, line=line)
    return figure.update_layout(xaxis={"type": "category", "title": style.plain(name)}, yaxis_title="Time (µs)")


def _values(row: SweepRow, names: Sequence[str]) -> tuple[int, ...]:
    return tuple(row.settings[name] for name in names)


def _time(row: SweepRow) -> float:
    return row.microseconds or 0


def _labels(texts: Iterable[str]) -> dict[str, list]:
    labels = list(texts)
    return {"tickvals": list(range(len(labels))), "ticktext": labels}


def _settings(row: SweepRow, names: Sequence[str]) -> str:
    return " ".join(f"{name}={row.settings[name]}" for name in names)


def _hover(row: SweepRow, names: Sequence[str]) -> str:
    lines = [_settings(row, names)]
    for field, quantity in QUANTITIES.items():
        if (value := getattr(row, field)) is not None:
            lines.append(f"{quantity.name}: {value:{quantity.format}}")
    return "<br>".join(map(style.plain, lines + textwrap.wrap(row.failure or "", 70)))


def _origin(sweep: Sweep) -> str:
    shape = OPS[sweep.op].describe(sweep.shape) if sweep.op in OPS else sweep.shape
    stale = ", stale" if sweep.stale else ""
    return f"{sweep.op}/{sweep.variant} in {sweep.precision} at {shape}; {sweep.origin}{stale}, {sweep.gpu}"


def _winner(sweep: Sweep, names: Sequence[str]) -> str:
    if (best := sweep.best) is None:
        return "Every configuration failed"
    ratio = max(sweep.time_of(row) or 0 for row in sweep.rows) / (sweep.time_of(best) or 1)
    wins, takes = ("should win", "would take") if sweep.origin == "estimated" else ("wins", "takes")
    return f"{_settings(best, names)} {wins}; the slowest {takes} {ratio:.{2 if ratio < 10 else 0}f} times as long"


def _choice(rows: Sequence[SweepRow]) -> SweepRow:
    return min(rows, key=lambda row: row.predicted_microseconds or 0)


def _verdict(sweep: Sweep, rows: Sequence[SweepRow]) -> str:
    if sweep.origin == "estimated":
        return "Nothing was timed, so there is nothing to hold the estimates against"
    if len(rows) < 2:
        return "Too few configurations ran to judge the predictions"
    loss = _time(_choice(rows)) / min(map(_time, rows)) - 1
    order = "" if sweep.rank_correlation is None else f" (rank correlation {sweep.rank_correlation:.2f})"
    return (
        f"The predicted winner is {loss:,.0%} slower than the fastest" if loss >= 0.005 else "The predicted winner wins"
    ) + order


def sweeps(*results: Sweep) -> widgets.Widget:
    """Browse these results of `measure.sweep`, and every recording's sweeps. It measures nothing."""
    sources: list[tuple[str, Sequence[Sweep]]] = [("these results", [*map(checked, results)])] if results else []
    sources += [(f"{each.gpu}, recorded {each.date}", each.sweeps) for each in recordings() if each.sweeps]
    if not sources:
        raise LabError(
            "No recording holds a sweep. Pass the results of gpt2lab.measure.sweep, or run `gpt2lab record`."
        )
    return _Browser(sources)


class _Browser(Live):
    """The lists' values are positions, because two sweeps may be equal or have one label."""

    def __init__(self, sources: Sequence[tuple[str, Sequence[Sweep]]]) -> None:
        self._sweeps = [each for _, each in sources]
        self._source = _dropdown("From", [(name, index) for index, (name, _) in enumerate(sources)])
        self._sweep = _dropdown("Sweep", [], width="540px")
        self._show = _dropdown("Show", [(quantity.name, field) for field, quantity in QUANTITIES.items()])
        self._across = _dropdown("Columns", [])
        self._map, self._prediction = Canvas(), Canvas()
        self._updating = False
        rows = [self._source, self._sweep], [self._show, self._across]
        controls = [widgets.HBox(row, layout={"flex_flow": "row wrap"}) for row in rows]
        super().__init__([*controls, self._map, self._prediction])
        for control in self._source, self._sweep, self._show, self._across:
            control.observe(lambda change: self._update(change.owner), "value")
        self._update(self._source)

    def _update(self, moved: widgets.Dropdown) -> None:
        """Refill the lists that depend on the one that moved, and then draw once."""
        if self._updating:
            return
        self._updating = True
        try:
            on_offer = self._sweeps[self._source.value]
            if moved is self._source:
                self._sweep.options = [(_label(each), index) for index, each in enumerate(on_offer)]
                self._sweep.value = 0
            sweep = on_offer[self._sweep.value]
            if moved in (self._source, self._sweep):
                self._across.options = swept(sweep)
                self._across.value = widest(sweep)
                self._prediction.draw(sweep_prediction(sweep))
            self._map.draw(sweep_map(sweep, show=self._show.value, across=self._across.value))
        finally:
            self._updating = False


def _dropdown(description: str, options: list[tuple[str, Any]], width: str = "340px") -> widgets.Dropdown:
    return widgets.Dropdown(options=options, description=description, layout={"width": width})


def _label(sweep: Sweep) -> str:
    return f"{sweep.op}/{sweep.variant} over {', '.join(swept(sweep))}"
