"""The lesson widget: toggle variants and shapes, and see time, traffic and the whole model's speed."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import ipywidgets as widgets
import plotly.graph_objects as go

from gpt2lab.errors import LabError
from gpt2lab.measure.results import Traffic
from gpt2lab.ops.catalogue import op_named
from gpt2lab.ops.variant import PRECISIONS, Variant
from gpt2lab.views import style
from gpt2lab.views.figures.panels import Bar, Panel, model_panels, panels, times_panel
from gpt2lab.views.style import amount, duration, origin, times, with_precision
from gpt2lab.views.widgets.controls import Measuring, dropdown, message
from gpt2lab.views.widgets.lesson_data import Choice, Lesson, Row, Shapes

_ALIKE = 1.05  # closer than this, two figures are called the same


def compare(
    op: str,
    names: Sequence[str | Variant],
    shapes: Shapes | None = None,
    *,
    precision: str | None = None,
    traffic: str | None = None,
) -> "Comparer":
    """Toggles for some variants of an op, with their time, their traffic and their effect on GPT-2 124M.

    `shapes` is a list of shapes, or a dict of them by label; by default GPT-2's own. Of those, a recording offers the
    ones that it holds. `precision` keeps to one precision. `traffic` is the count shown first: "global sectors",
    "shared wavefronts", "bank conflicts", "DRAM bytes" (those read) or "DRAM writes", by default the first in which the
    variants differ.
    """
    if traffic not in (None, *METRICS):
        raise LabError(f"traffic must be one of {', '.join(map(repr, METRICS))}, not {traffic!r}.")
    return Comparer(Lesson(op, names, shapes, precision), traffic)


class Comparer(Measuring):
    """`rows` is the data on show, and `figure` the figure."""

    def __init__(self, lesson: Lesson, metric: str | None) -> None:
        super().__init__()
        self.rows: list[Row] = []
        self._lesson = lesson
        self._toggles = {label: _toggle(label, variant) for label, variant in lesson.variants.items()}
        self._shape = dropdown("Shape", [])
        self._metric = dropdown("Traffic", list(METRICS))
        self._metric.value = metric
        self._counted: set[object] = set()
        self._notes = widgets.HTML()
        # Where the GPU can run none of the variants, the widget starts on a recording: if possible one of your own.
        able = [source for _, source in self._source.options if lesson.has_times(source)]
        with_own = (source for source in able if lesson.has_times(source, only_own=True))
        self._source.value = next(with_own, next(iter(able), self._source.value))
        self._start([list(self._toggles.values()), [self._shape, self._metric, self._source]], self._notes)

    def _redraw(self) -> None:
        lesson, source = self._lesson, self._source.value
        self.rows, self._notes.value = [], ""
        choices = {each.label: each for each in lesson.choices(source)}
        if self._shape.options != tuple(choices):
            before, self._shape.options = self._shape.value, tuple(choices)
            self._shape.value = before if before in choices else next(iter(choices))
        choice = choices[self._shape.value]
        labels = [label for label, toggle in self._toggles.items() if toggle.value]
        for toggle in self._toggles.values():
            toggle.icon = "check" if toggle.value else ""
        if not labels:
            raise LabError("Switch on at least one variant.")

        rows = []
        for number, label in enumerate(labels, 1):
            self._say(f"Checking and timing {label} ({number} of {len(labels)})...")
            rows.append(lesson.row(source, choice, label))
        if source.recording is None and choice not in self._counted:  # show the times while the profiler works
            metric = self._metric.value or next(iter(METRICS))
            self._canvas.draw(lesson_figure(rows, choice, metric, in_model=lesson.in_model))
        self._say("Counting the traffic, which takes a few seconds the first time...")
        traffic = lesson.traffic(source, choice)
        self._counted.add(choice)

        self.rows = [replace(row, traffic=traffic.get(row.label)) for row in rows]
        self._metric.value = self._metric.value or telling_metric(traffic.values())
        self._canvas.draw(lesson_figure(self.rows, choice, self._metric.value, in_model=lesson.in_model))
        self._notes.value = "".join(message(f"{row.label}: {note}") for row in rows for note in row.notes)


def _toggle(label: str, variant: Variant) -> widgets.ToggleButton:
    layout = {"width": "auto", "border": f"2px solid {style.colour(variant.name)}"}
    return widgets.ToggleButton(value=True, description=label, tooltip=variant.idea, layout=layout)


class Metric(NamedTuple):
    axis: str
    fields: tuple[str, ...]  # of Traffic, added up
    floor: Callable[[Traffic], float | None] = lambda traffic: None

    def of(self, traffic: Traffic | None) -> int | None:
        counts = [getattr(traffic, field, None) for field in self.fields]
        if None in counts:
            return None
        atomic = getattr(traffic, "global_atomic_sectors", None) if "global_load_sectors" in self.fields else None
        return sum(filter(None, counts)) + 2 * (atomic or 0)  # an atomic both reads and writes


def _least_read(traffic: Traffic) -> float:
    """Each input once. Writes have no such floor in DRAM, because a launch can end with them still in L2."""
    op, precision = op_named(traffic.op), PRECISIONS[traffic.precision]
    shape, sizes = op.shape(traffic.shape), Counter[str]()
    for array in op.arrays_at(shape).values():
        sizes[array.role] += math.prod(array.shape_at(shape)) * array.dtype_at(shape, precision).itemsize
    return min(sizes["in"] + sizes["inout"], traffic.least_bytes - sizes["out"])  # a mask or a table is read in part


METRICS = {
    "global sectors": Metric(
        "32-byte sectors, loaded and stored",
        ("global_load_sectors", "global_store_sectors"),
        lambda traffic: traffic.least_bytes / 32,
    ),
    "shared wavefronts": Metric("Wavefronts, loaded and stored", ("shared_load_wavefronts", "shared_store_wavefronts")),
    "bank conflicts": Metric("Wavefronts beyond the ideal number", ("bank_conflicts",)),
    "DRAM bytes": Metric("Bytes read from DRAM", ("dram_read_bytes",), _least_read),
    "DRAM writes": Metric("Bytes written; others stay in L2", ("dram_write_bytes",)),
}


def telling_metric(traffics: Iterable[Traffic]) -> str:
    """The first in which the variants differ."""
    traffics = list(traffics)
    for name, metric in METRICS.items():
        counts = [count for count in map(metric.of, traffics) if count is not None]
        if counts and max(counts) > 1.2 * min(counts):
            return name
    return next(iter(METRICS))


def lesson_figure(rows: Sequence[Row], choice: Choice, metric: str, *, in_model: bool) -> go.Figure:
    """The kernel's time and traffic, and below them the whole model's prefill and decode."""
    if any(row.precision != choice.precision for row in rows):
        rows = [replace(row, label=with_precision(row.label, row.precision)) for row in rows]
    grid = [_time_panel(rows), _traffic_panel(rows, choice, metric)]
    if in_model:
        grid += model_panels([(row.label, _colour(row), row.model) for row in rows], ", by graph")
    subtitle = (
        f"{rows[0].variant.op} at {choice.label}. A black tick is the floor: the card's roofline, or the fewest bytes."
    )
    return panels(_finding(rows), subtitle, grid)


def _colour(row: Row) -> str:
    return style.colour(row.variant.name)


def _time_panel(rows: Sequence[Row]) -> Panel:
    known = [row.benchmark for row in rows if row.benchmark]
    timed = [(row.label, _colour(row), row.benchmark.microseconds if row.benchmark else None) for row in rows]
    heading = "The kernel's time" + (f", L2 {known[0].l2}" if known else "")
    return times_panel(heading, origin(known), timed, [row.floor_microseconds for row in rows])


def _traffic_panel(rows: Sequence[Row], choice: Choice, name: str) -> Panel:
    """The heading names the shape only if it is not the one in the figure's subtitle."""
    metric, bars = METRICS[name], []
    for row in rows:
        count = metric.of(row.traffic)
        if count is None or row.traffic is None:
            bars.append(Bar(row.label, None, "not counted", _colour(row)))
        else:
            bars.append(Bar(row.label, count, amount(count), _colour(row), metric.floor(row.traffic)))
    known = [row.traffic for row in rows if row.traffic]
    elsewhere = known and op_named(known[0].op).shape(known[0].shape) != choice.shape
    where = f" at {op_named(known[0].op).describe(known[0].shape)}" if elsewhere else ""
    return Panel(f"{name[0].upper()}{name[1:]}{where}", origin(known) or "no counts", metric.axis, bars)


def _finding(rows: Sequence[Row]) -> str:
    """The fastest against the first, or where the first is the fastest, against the slowest."""
    timed = {row.label: row.benchmark.microseconds for row in rows if row.benchmark}
    if not timed:
        return "None of these variants has a time here"
    first, best, worst = next(iter(timed)), min(timed, key=timed.__getitem__), max(timed, key=timed.__getitem__)
    if len(timed) == 1:
        return f"{first} takes {duration(timed[first])}"
    if timed[worst] < _ALIKE * timed[best]:
        return f"These variants take the same time, to within {_ALIKE - 1:.0%}: about {duration(timed[best])}"
    other = worst if timed[first] < _ALIKE * timed[best] else first
    both = f"{duration(timed[best])} against {duration(timed[other])}"
    return f"{best} is {times(timed[other] / timed[best])} as fast as {other}: {both}"
