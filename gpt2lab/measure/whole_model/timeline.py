"""Where does the time of a forward pass go?"""

import itertools
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpt2lab.errors import KernelError, LabError
from gpt2lab.measure.kernel.benchmark import time_graph
from gpt2lab.measure.model_results import NO_NOTE, STAGE_SUFFIX, TICK_NANOSECONDS, Span, Stopwatch, Timeline
from gpt2lab.measure.whole_model.phases import decode_program, prefill_program, random_ids
from gpt2lab.model.decoders import start_decoder
from gpt2lab.model.inputs import check_fits
from gpt2lab.model.megakernel import MEGAKERNEL, PersistentRuns
from gpt2lab.model.model import Model
from gpt2lab.runtime.detection import gpu
from gpt2lab.runtime.program import Program

_DEFAULTS = {"prefill": (4, 1024), "decode": (1, 256)}  # batch and tokens
_UNDONE: dict[str, dict[str, Any]] = {
    "graph": {"decoder": "graph"},  # whose step is launches, where the megakernel's is stages
    "unfused": {"fuse": False},
    "mma.sync": {"matmul": "rasterized", "attention": "flash"},  # what an A100 takes
}
_REPEATS = 5
_RUN = 32  # the megakernel's timed token is the last of a run, so that its producer warp is ahead as it usually is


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
    if decoding and batch == 1 and model.decoder().persistent:
        spans, microseconds = _stages(model, tokens)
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


def with_parameters(model: Model, **settings: Any) -> Model:
    """The model with the megakernel as its decoder, and other values of the megakernel's parameters."""
    usual = model.decoder() if model.decoder().persistent else MEGAKERNEL
    return model.using(decoder=usual.replace(**settings))


def read_stopwatch(model: Model, tokens: int) -> Stopwatch:
    """The megakernel's own timestamps for the step after that many tokens: the median in length of a few readings.

    CUDA events can time only a whole launch, so the kernel times its stages itself.
    """
    watched = with_parameters(model, STOPWATCH=1)
    readings = []
    for _ in range(_REPEATS):
        decoder, steps = _before_last_run(watched, tokens)
        decoder.advance(steps)
        readings.append(from_timestamps(gpu().download(decoder.timestamps), decoder.sizing.stages, tokens))
    return sorted(readings, key=lambda reading: sum(reading.stage_microseconds()))[_REPEATS // 2]


def time_token(model: Model, tokens: int) -> float:
    """The GPU's microseconds for a token of the same run, with the stopwatch off."""
    times = []
    for _ in range(_REPEATS):
        decoder, steps = _before_last_run(model, tokens)
        times.append(gpu().microseconds(decoder.step_program(steps).run) / steps)
    return statistics.median(times)


def from_timestamps(nanoseconds: np.ndarray, stages: list[str], tokens: int) -> Stopwatch:
    """`nanoseconds` is the kernel's array, which the kernel clears as it starts."""
    stamps = nanoseconds.astype(np.int64)
    began = stamps[:, :1, 1:2]  # the embedding has no weights to wait for
    made = stamps >= began  # any other timestamp is 0, or is left over from an earlier token
    made[:, :, -1] &= made[:, :, 1]  # a block with no work in a stage only passes through it
    times = np.where(made, (stamps - began.min()) // TICK_NANOSECONDS, 0).reshape(len(stamps), -1)
    ticks = np.diff(np.maximum.accumulate(times, axis=1), prepend=0)
    ticks[~made.reshape(ticks.shape)] = NO_NOTE
    return Stopwatch(tokens=int(tokens), stages=tuple(stages), ticks=tuple(map(tuple, ticks.tolist())))


def _before_last_run(model: Model, tokens: int) -> tuple[PersistentRuns, int]:
    """A decoder that has read its prompt, and the number of steps whose last follows `tokens` tokens."""
    (ids,) = random_ids(model, 1, tokens)
    check_fits(tokens + 1, model.config.context)
    prompt = ids[: max(1, tokens - _RUN)]
    decoder = start_decoder(model.weights, model.planner, [prompt], tokens + 1)
    assert isinstance(decoder, PersistentRuns)
    decoder.advance(1)
    return decoder, max(1, tokens - len(prompt))


def _launches(program: Program) -> tuple[tuple[Span, ...], float]:
    program.run()
    gpu().synchronize()
    return spans_from([step.label for step in program.steps], _time_steps(program)), time_graph(program.run)[0]


def _stages(model: Model, tokens: int) -> tuple[tuple[Span, ...], float]:
    stopwatch = read_stopwatch(model, tokens)
    labels = [stage + STAGE_SUFFIX for stage in stopwatch.stages]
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
