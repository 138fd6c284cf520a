"""The lesson widget: toggle variants and shapes, and see time, traffic and the whole model's speed."""

from collections.abc import Sequence
from dataclasses import replace

import ipywidgets as widgets

from gpt2lab._errors import LabError
from gpt2lab.ops._variant import Variant
from gpt2lab.views import _theme
from gpt2lab.views._controls import Measuring, dropdown
from gpt2lab.views._lesson import Lesson, Row, Shapes
from gpt2lab.views._lesson_plot import METRICS, lesson_figure, telling_metric
from gpt2lab.views._transcript import message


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
    "shared wavefronts", "bank conflicts" or "DRAM bytes", by default the first in which the variants differ.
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
        # On a card that runs none of them, such as Hopper's kernels elsewhere, it starts on a recording.
        able = (bench for _, bench in self._bench.options if not all(map(bench.why_not, lesson.variants.values())))
        self._bench.value = next(able, self._bench.value)
        self._start([list(self._toggles.values()), [self._shape, self._metric, self._bench]], self._notes)

    def _redraw(self) -> None:
        lesson, bench = self._lesson, self._bench.value
        self.rows, self._notes.value = [], ""
        choices = {each.label: each for each in lesson.choices(bench)}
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
            rows.append(lesson.row(bench, choice, label))
        if bench.recording is None and choice not in self._counted:  # show the times while the profiler works
            metric = self._metric.value or next(iter(METRICS))
            self._canvas.draw(lesson_figure(rows, choice, metric, in_model=lesson.in_model))
        self._say("Counting the traffic, which takes a few seconds the first time...")
        traffic = lesson.traffic(bench, choice)
        self._counted.add(choice)

        self.rows = [replace(row, traffic=traffic.get(row.label)) for row in rows]
        self._metric.value = self._metric.value or telling_metric(traffic.values())
        self._canvas.draw(lesson_figure(self.rows, choice, self._metric.value, in_model=lesson.in_model))
        self._notes.value = "".join(message(f"{row.label}: {note}") for row in rows for note in row.notes)


def _toggle(label: str, variant: Variant) -> widgets.ToggleButton:
    layout = {"width": "auto", "border_bottom": f"3px solid {_theme.colour(variant.name)}"}
    return widgets.ToggleButton(True, description=label, tooltip=variant.idea, layout=layout)
