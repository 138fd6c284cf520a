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
from gpt2lab.views.alike import AnySource
from gpt2lab.views.figures.panels import Bar, Panel, model_panels, panels, times_panel
from gpt2lab.views.style import amount, duration, origin, times, with_precision
from gpt2lab.views.widgets.controls import Measuring, dropdown, message
from gpt2lab.views.widgets.lesson_data import Choice, Lesson, Row, Shapes

_ESTIMATE = "Estimate the whole model"
_HOPPER = 90
_ALIKE = 1.05  # closer than this, two figures are called the same


def compare(
    op: str,
    names: Sequence[str | Variant],
    shapes: Shapes | None = None,
    *,
    precision: str | None = None,
    traffic: str | None = None,
    estimate_model: bool = True,
) -> "Comparer":
    """Toggles for some variants of an op, with their time, their traffic and their effect on GPT-2 124M.

    `shapes` is a list of shapes, or a dict of them by label; by default GPT-2's own. What a recording lacks is
    estimated, and so is any other card. `precision` keeps to one precision. `traffic` is the count shown first:
    "global sectors", "shared wavefronts", "bank conflicts", "DRAM bytes" (those read) or "DRAM writes"; by default the
    first in which the variants differ. The whole model's times are estimated where they are not recorded, which
    takes seconds a variant the first time; `estimate_model=False` starts without them.
    """
    if traffic not in (None, *METRICS):
        raise LabError(f"traffic must be one of {', '.join(map(repr, METRICS))}, not {traffic!r}.")
    return Comparer(Lesson(op, names, shapes, precision), traffic, estimate_model)


class Comparer(Measuring):
    """`rows` is the data on show, and `figure` the figure."""

    def __init__(self, lesson: Lesson, metric: str | None, estimate_model: bool) -> None:
        super().__init__()
        self.rows: list[Row] = []
        self._lesson = lesson
        self._toggles = {label: _toggle(label, variant) for label, variant in lesson.variants.items()}
        self._shape = dropdown("Shape", [])
        self._metric = dropdown("Traffic", list(METRICS))
        self._metric.value = metric
        self._estimate_model = widgets.Checkbox(value=bool(estimate_model), description=_ESTIMATE, indent=False)
        self._estimate_model.layout.width = "auto"
        self._notes, lesson.memory = widgets.HTML(), self._memory
        # Where the GPU can run none of the variants, the widget starts on a recording: if possible one of your own.
        offered = [(source, each) for source in self._sources for each in lesson.choices(source)]
        start = max(offered, key=lambda it: (lesson.measured(*it, only_own=True) > 0, lesson.measured(*it) > 0))[0]
        self._source.value = start
        self._start(
            [list(self._toggles.values()), [self._shape, self._metric], [self._source, self._estimate_model]],
            self._notes,
        )

    def _redraw(self) -> None:
        lesson, source = self._lesson, self._chosen_source()
        self.rows, self._notes.value = [], ""
        choice = self._offer_shapes(source)
        labels = [label for label, toggle in self._toggles.items() if toggle.value]
        for toggle in self._toggles.values():
            toggle.icon = "check" if toggle.value else ""
        if not labels:
            raise LabError("Switch on at least one variant.")

        def draw() -> None:
            metric = self._metric.value or telling_metric(row.traffic for row in rows if row.traffic)
            self._canvas.draw(lesson_figure(rows, choice, metric, in_model=lesson.in_model))

        rows = lesson.timed(source, choice, labels)
        if self.figure is not None:  # a reader is waiting, and the rest can take seconds
            self._memory.once(("drawn", source, choice, self._estimate_model.value), draw)
        lesson.add_traffic(source, choice, rows)
        wanted = self._estimate_model.value
        left_out = lesson.in_model and lesson.add_models(source, rows, estimate=wanted)
        self._estimate_model.layout.display = None if left_out or (wanted and lesson.in_model) else "none"
        self.rows = rows
        self._metric.value = self._metric.value or telling_metric(row.traffic for row in rows if row.traffic)
        draw()
        phases = [each for row in rows if row.model for each in (row.model.prefill, row.model.decode)]
        notes = [f"{row.label}: {note}" for row in rows for note in dict.fromkeys(row.notes)]
        if self._metric.value == "global sectors" and any(map(_hides_copies, rows)):
            notes.append("Nsight Compute's sectors leave out what Hopper's copy engine moves. DRAM bytes include it.")
        notes += self._known_error([*phases, *(each for row in rows for each in (row.time, row.traffic))])
        notes += [f'Tick "{_ESTIMATE}" for its missing times. That takes seconds a variant, once.'] * left_out
        self._notes.value = "".join(map(message, notes))

    def _offer_shapes(self, source: AnySource) -> Choice:
        """The chosen one. The menu starts where most is measured, and keeps its place when the source changes."""
        choices = {each.label: each for each in self._lesson.choices(source)}
        if self._shape.options != tuple(choices):
            before, self._shape.options = self._shape.value, tuple(choices)
            most = max(choices, key=lambda label: self._lesson.measured(source, choices[label]))
            self._shape.value = before if before in choices else most
        return choices[self._shape.value]


def _hides_copies(row: Row) -> bool:
    return bool(row.traffic and row.traffic.origin != "estimated" and (row.variant.min_arch or 0) >= _HOPPER)


def _toggle(label: str, variant: Variant) -> widgets.ToggleButton:
    layout = {"width": "auto", "border": f"2px solid {style.colour(variant.name)}"}
    return widgets.ToggleButton(value=True, description=label, tooltip=variant.idea, layout=layout)


class Metric(NamedTuple):
    axis: str
    fields: tuple[str, ...]  # of Traffic, added up
    floor: Callable[[Traffic], float | None] = lambda traffic: None

    def of(self, traffic: Traffic | None) -> int | None:
        counts = [getattr(traffic, field, None) for field in self.fields]
        if traffic is None or None in counts:
            return None
        if "global_load_sectors" in self.fields:
            copied = (traffic.bulk_load_bytes or 0) + (traffic.bulk_store_bytes or 0)
            counts += [2 * (traffic.global_atomic_sectors or 0), copied // 32]  # an atomic both reads and writes
        return sum(filter(None, counts))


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
    grid = [_time_panel(rows), _traffic_panel(rows, metric)]
    if in_model:
        grid += model_panels([(row.label, _colour(row), row.model) for row in rows], ", by graph")
    subtitle = f"{rows[0].variant.op} at {choice.label}. A black tick is the floor: the roofline, or the fewest bytes."
    return panels("Estimated: " * any(row.estimate for row in rows) + _finding(rows), subtitle, grid)


def _colour(row: Row) -> str:
    return style.colour(row.variant.name)


def _time_panel(rows: Sequence[Row]) -> Panel:
    known = [row.time for row in rows if row.time]
    timed = [(row.label, _colour(row), row.time.microseconds if row.time else None) for row in rows]
    heading = "The kernel's time" + (f", L2 {known[0].l2}" if known else "")
    return times_panel(heading, origin(known), timed, [row.floor_microseconds for row in rows])


def _traffic_panel(rows: Sequence[Row], name: str) -> Panel:
    """Among counted ones, an estimated count is marked."""
    metric, bars = METRICS[name], []
    known = [row.traffic for row in rows if row.traffic]
    mark = "\N{ALMOST EQUAL TO}" if len({each.origin for each in known}) > 1 else ""
    for row in rows:
        count = metric.of(row.traffic)
        if count is None or row.traffic is None:
            bars.append(Bar(row.label, None, "not counted", _colour(row)))
        else:
            text = f"{mark * (row.traffic.origin == 'estimated')} {amount(count)}".strip()
            bars.append(Bar(row.label, count, text, _colour(row), metric.floor(row.traffic)))
    where = origin(known).replace("estimated", f"estimated ({mark})" if mark else "estimated")
    return Panel(f"{name[0].upper()}{name[1:]}", where or "no counts", metric.axis, bars)


def _finding(rows: Sequence[Row]) -> str:
    """The fastest against the first, or where the first is the fastest, against the slowest."""
    timed = {row.label: row.time.microseconds for row in rows if row.time}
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
