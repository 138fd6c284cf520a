"""Batches: what a step costs as rows are added, and how a batch's slots fill and empty."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import ipywidgets as widgets
import numpy as np
import plotly.graph_objects as go

from gpt2lab.checkpoints.config import Config
from gpt2lab.errors import LabError
from gpt2lab.measure.recorded.recording import Recording
from gpt2lab.measure.whole_model.phases import NEW_TOKENS, PROMPT
from gpt2lab.ops.op import is_whole
from gpt2lab.ops.variant import FLOAT16
from gpt2lab.views import style
from gpt2lab.views.figures.kv_cache import cache_use
from gpt2lab.views.still import Canvas, Live, toggles

_BATCHES = 1, 8, 32, 256
_POLICIES = {"static": "Static batches", "continuous": "Continuous batching"}
_MOST_REQUESTS = 4096


class Turn(NamedTuple):
    """A request holds a slot from step `start` until before `end`."""

    slot: int
    start: int
    end: int


@dataclass(frozen=True)
class Schedule:
    policy: str
    slots: int
    turns: tuple[Turn, ...]  # one for each request, in their order

    @property
    def steps(self) -> int:
        return max(turn.end for turn in self.turns)

    @property
    def busy_share(self) -> float:
        return sum(turn.end - turn.start for turn in self.turns) / (self.slots * self.steps)


def schedule(lengths: Sequence[int], slots: int, policy: str = "continuous") -> Schedule:
    """Deal answers of these lengths to slots. Under "static", a slot waits until the whole batch has ended."""
    is_list = isinstance(lengths, Sequence | np.ndarray) and 0 < len(lengths) <= _MOST_REQUESTS
    if not is_list or not all(is_whole(length, 0) for length in lengths) or not any(lengths):
        raise LabError(f"lengths must be a list of 1 to {_MOST_REQUESTS:,} numbers of tokens, and not all 0.")
    if not is_whole(slots, 1) or slots > _MOST_REQUESTS:
        raise LabError(f"slots must be a whole number from 1 to {_MOST_REQUESTS:,}, not {slots!r}.")
    if policy not in _POLICIES:
        raise LabError(f'policy must be "static" or "continuous", not {policy!r}.')
    turns: list[Turn] = []
    free: list[tuple[int, int]] = []  # slots, each after the step from which it is free
    for length in lengths:
        if not free:
            free = [(max((turn.end for turn in turns[-slots:]), default=0), slot) for slot in range(slots)]
        start, slot = heapq.heappop(free)
        turns.append(Turn(slot, start, start + int(length)))
        if policy == "continuous":
            heapq.heappush(free, (turns[-1].end, slot))
    return Schedule(policy, slots, tuple(turns))


def slots(lengths: Sequence[int]) -> Live:
    """A widget of slots that fill and empty, as answers of these lengths are written. Its `schedule` is the data."""
    last = schedule(lengths, 2, "static").steps
    policy = toggles("Policy", list(_POLICIES), value="continuous", layout={"width": "300px"})
    count = widgets.Dropdown(description="Slots", options=[2, 4, 8, 16, 32], value=8, layout={"width": "170px"})
    step = widgets.IntSlider(description="Step", max=last, continuous_update=False)
    controls, canvas = [policy, count, step], Canvas()
    box = Live([widgets.HBox(controls, layout={"flex_flow": "row wrap"}), canvas])

    def redraw(_change: object = None) -> None:
        box.schedule = schedule(lengths, count.value, policy.value)
        step.max = schedule(lengths, count.value, "static").steps  # one axis for both, so that they can be compared
        canvas.draw(_slots_figure(box.schedule, step.value, step.max))

    step.value = schedule(lengths, count.value).steps // 2
    for control in controls:
        control.observe(redraw, "value")
    redraw()
    return box


def _slots_figure(plan: Schedule, now: int, last: int) -> go.Figure:
    figure = style.empty_figure(x="Decode step", y="Slot")
    look = {"orientation": "h", "width": 0.8, "marker_line": {"color": "white", "width": 1.5}}
    slots = list(range(plan.slots))
    figure.add_bar(x=[plan.steps] * plan.slots, y=slots, name="idle", marker_color="#f5cdb0", hoverinfo="skip", **look)
    states = {
        "finished": (style.DARK, lambda turn: turn.end <= now),
        "being written": (style.BLUE, lambda turn: turn.start <= now < turn.end),
        "waiting": ("#b5dcf3", lambda turn: now < turn.start),
    }
    for name, (colour, holds) in states.items():
        turns = {index: turn for index, turn in enumerate(plan.turns) if holds(turn)}
        figure.add_bar(
            base=[turn.start for turn in turns.values()],
            x=[turn.end - turn.start for turn in turns.values()],
            y=[turn.slot for turn in turns.values()],
            hovertext=[f"Request {index}: {turn.end - turn.start} tokens" for index, turn in turns.items()],
            hoverinfo="text",
            name=f"{name}: {len(turns)}",
            marker_color=colour,
            **look,
        )
    figure.add_vline(now, line={"color": "#1f2933", "dash": "dash", "width": 1.5})
    finding = f"{_POLICIES[plan.policy]}: {plan.steps:,} steps, with the slots busy for {plan.busy_share:.0%} of them"
    origin = f"Modelled, for {style.counted(len(plan.turns), 'answer')} of the given lengths. A prompt takes no time."
    figure.update_layout(title=style.title(finding, origin), barmode="overlay", xaxis_range=[0, last])
    figure.update_yaxes(autorange="reversed", dtick=max(1, plan.slots // 8), showgrid=False)
    return figure


def plot_batches(recording: Recording) -> go.Figure:
    """The time that a decode step's bytes need, by its number of rows, under the steps that were recorded."""
    if not isinstance(recording, Recording):
        raise LabError(f"plot_batches takes what measure.load_recording returns, not a {type(recording).__name__}.")
    use, bytes_a_microsecond = cache_use(Config(), FLOAT16.name, 1, 0), 1e3 * recording.ceilings.gigabytes_per_second
    row_bytes = use.token_bytes * (PROMPT + NEW_TOKENS // 2)

    figure = style.empty_figure(x="Rows in the batch", y="Time of a step (µs)")
    for name, sizes, colour in [
        ("floor: reading the weights", [use.weight_bytes] * len(_BATCHES), style.DARK),
        ("floor: reading the KV cache", [rows * row_bytes for rows in _BATCHES], style.colour("graph")),
    ]:
        floors = [size / bytes_a_microsecond for size in sizes]
        figure.add_bar(x=[str(rows) for rows in _BATCHES], y=floors, name=name, marker_color=colour)

    steps = {rows: time for rows in _BATCHES if (time := recording.workloads.get(f"decode batch {rows}"))}
    if steps:
        times = {str(rows): step.microseconds for rows, step in steps.items()}
        texts = [f"{time:,.0f} µs, {style.amount(1e6 * int(rows) / time)} tokens/s" for rows, time in times.items()]
        look = {"mode": "markers+text", "textposition": "top center", "marker": {"size": 11, "color": style.RED}}
        figure.add_scatter(x=list(times), y=list(times.values()), text=texts, name="a step", cliponaxis=False, **look)
    finding = f"From {use.weight_bytes / row_bytes:.0f} rows on, the KV cache outweighs the weights"
    measured = style.origin(steps.values()) if steps else f"{recording.gpu}, with no step recorded"
    origin = f"{measured}. The floors are computed, at the card's measured copy rate."
    figure.update_layout(title=style.title(finding, origin), barmode="stack", legend_traceorder="normal")
    figure.update_layout(xaxis_type="category", yaxis_tickformat=",")
    return figure
