"""Where does the time of a forward pass go?"""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gpt2lab._errors import KernelError, LabError
from gpt2lab.measure._benchmark import time_graph
from gpt2lab.measure._stopwatch import read_stopwatch, time_token
from gpt2lab.measure._workloads import decode_program, prefill_program
from gpt2lab.model._model import Model
from gpt2lab.runtime._devices import gpu
from gpt2lab.runtime._program import Program

_DEFAULTS = {"prefill": (4, 1024), "decode": (1, 256)}  # batch and tokens
_UNDONE: dict[str, dict[str, Any]] = {
    "graph": {"decoder": "graph"},  # whose step is launches, where the megakernel's is stages
    "unfused": {"fuse": False},
    "mma.sync": {"matmul": "rasterized", "attention": "flash"},  # what an A100 takes
}
_REPEATS = 5
_MEGAKERNEL = ": decoder/megakernel"


@dataclass(frozen=True, kw_only=True)
class Span:
    """One launch, or one stage of the megakernel, from the end of the one before it to its own end."""

    label: str  # such as "qkv: matmul/pipelined"
    start: float  # microseconds since the first launch began
    microseconds: float


@dataclass(frozen=True, kw_only=True)
class Timeline:
    """The launches of one prefill, or of one step of decode, in order."""

    model: str
    phase: str
    batch: int
    tokens: int
    precision: str
    spans: tuple[Span, ...]
    microseconds: float  # of the same launches with no events between them
    overhead: float  # the microseconds that timing it added to a span, on average. They have not been taken off
    gpu: str
    origin: str = "live"
    stale: bool = False

    @property
    def parts(self) -> str:
        """What its spans are: "launches", or the "stages" of the megakernel."""
        return "stages" if self.spans and self.spans[0].label.endswith(_MEGAKERNEL) else "launches"

    def by_label(self) -> dict[str, float]:
        """The microseconds of each label over all layers, the longest first."""
        totals: defaultdict[str, float] = defaultdict(float)
        for span in self.spans:
            totals[span.label] += span.microseconds
        return dict(sorted(totals.items(), key=lambda item: -item[1]))

    def __str__(self) -> str:
        title = (
            f"{self.phase} of {self.batch} x {self.tokens} tokens: {self.microseconds:,.0f} us in {len(self.spans)} "
            f"{self.parts}, each timed about {max(self.overhead, 0):.1f} us too long below; "
            f"{self.origin}{', stale' if self.stale else ''}, {self.gpu}"
        )
        return "\n".join([title, *(f"{time:12,.1f} us  {label}" for label, time in self.by_label().items())])


def timeline(model: Model, phase: str = "prefill", *, batch: int | None = None, tokens: int | None = None) -> Timeline:
    """Time each launch of the model on the GPU, by events inside one CUDA graph, so that Python's delays play no part.

    "prefill" is by default 4 x 1024 tokens. "decode" is one step after `tokens` tokens, by default 1 x 256.
    The megakernel is a single launch, so its spans are its stages, by its own stopwatch.
    """
    if not isinstance(phase, str) or phase not in _DEFAULTS:
        raise LabError(f'phase must be "prefill" or "decode", not {phase!r}.')
    if not isinstance(model, Model) or model.device != "cuda":
        raise LabError(f'A timeline needs a model on "cuda", not {model!r}.')
    decoding = phase == "decode"
    batch = _DEFAULTS[phase][0] if batch is None else batch
    tokens = min(_DEFAULTS[phase][1], model.config.context - decoding) if tokens is None else tokens
    if decoding and (model.plan.decoder if batch == 1 else model.plan.batch_decoder) == "megakernel":
        spans, microseconds = _stages(model, batch, tokens)
    else:
        spans, microseconds = _launches((decode_program if decoding else prefill_program)(model, batch, tokens))
    return Timeline(
        model=model.name,
        phase=phase,
        batch=int(batch),
        tokens=int(tokens),
        precision=model.precision,
        spans=spans,
        microseconds=microseconds,
        overhead=(sum(span.microseconds for span in spans) - microseconds) / len(spans),
        gpu=gpu().description,
    )


def model_named(model: Model, name: str) -> Model:
    """A preset, or `fastest` with something undone."""
    return model.using("fastest", **_UNDONE[name]) if name in _UNDONE else model.using(name)


def spans_from(labels: Sequence[str], runs: Sequence[Sequence[float]]) -> tuple[Span, ...]:
    """Each step's median over the runs, laid end to end."""
    times = [statistics.median(step) for step in zip(*runs, strict=True)]
    starts = itertools.accumulate(times[:-1], initial=0.0)
    return tuple(
        Span(label=label, start=start, microseconds=time)
        for label, start, time in zip(labels, starts, times, strict=True)
    )


def _launches(program: Program) -> tuple[tuple[Span, ...], float]:
    program.run()
    gpu().synchronize()
    return spans_from([step.label for step in program.steps], _time_steps(program)), time_graph(program.run)[0]


def _stages(model: Model, batch: int, tokens: int) -> tuple[tuple[Span, ...], float]:
    if batch != 1:
        raise LabError(f'The megakernel takes a row at a time. Use batch=1, not {batch!r}, or choose decoder="graph".')
    stopwatch = read_stopwatch(model, tokens)
    labels = [stage + _MEGAKERNEL for stage in stopwatch.stages]
    return spans_from(labels, [stopwatch.stage_microseconds()]), time_token(model, tokens)


def _time_steps(program: Program) -> list[list[float]]:
    """For each of a few runs, the microseconds of each step."""
    import cupy
    from cuda.bindings import driver

    device = gpu()
    events = [cupy.cuda.Event() for _ in range(len(program.steps) + 1)]

    def record(event: Any) -> None:
        external = int(driver.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL)  # makes it a node of the graph
        (status,) = driver.cuEventRecordWithFlags(event.ptr, cupy.cuda.get_current_stream().ptr, external)
        if status != 0:
            raise KernelError(f"The CUDA driver could not put an event in a graph: {status.name}.")

    def run() -> None:
        record(events[0])
        for step, event in zip(program.steps, events[1:], strict=True):
            step.run()
            record(event)

    replay, keep_busy = device.capture(run), device.capture(program.run)
    replay()
    runs = []
    for _ in range(_REPEATS):
        keep_busy()  # so that the whole graph is queued before its first kernel starts
        replay()
        device.synchronize()
        runs.append([1e3 * cupy.cuda.get_elapsed_time(*pair) for pair in itertools.pairwise(events)])
    return runs
