"""The figure of `compare`: the kernel's time and traffic, and below them the whole model's prefill and decode."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import plotly.graph_objects as go

from gpt2lab.measure._traffic import Traffic
from gpt2lab.ops._catalogue import op_named
from gpt2lab.views import _theme
from gpt2lab.views._bars import Bar, Panel, amount, duration, panels, time_unit, times
from gpt2lab.views._bench import ModelTime, origin
from gpt2lab.views._lesson import Choice, Row

_ALIKE = 1.05  # closer than this, two figures are called the same


class Metric(NamedTuple):
    axis: str
    fields: tuple[str, ...]  # of Traffic, added up
    floor: Callable[[Traffic], float | None] = lambda traffic: None

    def of(self, traffic: Traffic | None) -> int | None:
        counts = [getattr(traffic, field, None) for field in self.fields]
        return None if None in counts else sum(filter(None, counts))


METRICS = {
    "global sectors": Metric(
        "32-byte sectors, loaded and stored",
        ("global_load_sectors", "global_store_sectors"),
        lambda traffic: traffic.least_bytes / 32,
    ),
    "shared wavefronts": Metric("Wavefronts, loaded and stored", ("shared_load_wavefronts", "shared_store_wavefronts")),
    "bank conflicts": Metric("Wavefronts beyond the ideal number", ("bank_conflicts",)),
    "DRAM bytes": Metric(
        "Bytes moved; some writes stay in L2",
        ("dram_read_bytes", "dram_write_bytes"),
        lambda traffic: traffic.least_bytes,
    ),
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
    grid = [_time_panel(rows, choice), _traffic_panel(rows, choice, metric)]
    if in_model:
        grid += model_panels([(row.label, _colour(row), row.model) for row in rows], ", by graph")
    subtitle = (
        f"{rows[0].variant.op} at {choice.label}. A black tick is the floor: the card's roofline, or the fewest bytes."
    )
    return panels(_finding(rows), subtitle, grid)


def model_panels(models: Sequence[tuple[str, str, ModelTime | None]], decoder: str = "") -> list[Panel]:
    """Prefill and decode of models, each with a name and a colour."""
    known = [time for *_, time in models if time]
    sizes = f" of {known[0].batch} x {known[0].tokens} tokens" if known else ""
    prefills = [(name, colour, time.prefill_microseconds if time else None) for name, colour, time in models]
    decodes = [(name, colour, time.decode_microseconds if time else None) for name, colour, time in models]
    decoded = [replace(time, origin=time.decode_origin or time.origin) for time in known if time.decode_microseconds]
    floors = [None] * len(models)
    return [
        _times_panel(f"Whole model: prefill{sizes}", origin(known), prefills, floors),
        _times_panel(f"Whole model: decode of one token{decoder}", origin(decoded), decodes, floors),
    ]


def _colour(row: Row) -> str:
    return _theme.colour(row.variant.name)


def _times_panel(
    heading: str, where: str, timed: Sequence[tuple[str, str, float | None]], floors: Sequence[float | None]
) -> Panel:
    """Each bar says how many times as fast as the first it is."""
    known = [time for *_, time in timed if time]
    size, unit = time_unit(max(known, default=1))
    bars = [
        Bar(name, time / size, f"{duration(time)}, {times(known[0] / time)}", colour, floor and floor / size)
        if time
        else Bar(name, None, "no time", colour)
        for (name, colour, time), floor in zip(timed, floors, strict=True)
    ]
    return Panel(heading, where or "no times", f"Time ({unit})", bars)


def _time_panel(rows: Sequence[Row], choice: Choice) -> Panel:
    def name(row: Row) -> str:
        other = row.benchmark and row.benchmark.precision != choice.precision
        return f"{row.label} (fp{row.variant.precisions[0][-2:]})" if other else row.label

    known = [row.benchmark for row in rows if row.benchmark]
    timed = [(name(row), _colour(row), row.benchmark.microseconds if row.benchmark else None) for row in rows]
    heading = "The kernel's time" + (f", L2 {known[0].l2}" if known else "")
    return _times_panel(heading, origin(known), timed, [row.floor_microseconds for row in rows])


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
