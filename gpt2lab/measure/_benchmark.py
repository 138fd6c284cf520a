"""How long does a kernel take?"""

import statistics
from dataclasses import dataclass, field
from typing import Any

from gpt2lab._errors import KernelError, LabError
from gpt2lab.measure._check import check, tolerance_for
from gpt2lab.measure._output_error import WrongResultError, relative_error
from gpt2lab.measure._problem import Problem, ShapeLike
from gpt2lab.measure._trial import Trial, trial_for
from gpt2lab.ops._call import why_not_on
from gpt2lab.ops._catalogue import op_of
from gpt2lab.ops._variant import Variant
from gpt2lab.runtime._device import Action, Array
from gpt2lab.runtime._devices import gpu, why_no_gpu
from gpt2lab.runtime._program import Program

_GRAPH_MICROSECONDS = 300  # a graph repeats the kernel for about this long, so that its own launch does not count
_TIMING_MICROSECONDS = 100_000
_MOST_COPIES = 512


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    """The time of one use of a variant, with all its launches."""

    op: str
    variant: str
    settings: dict[str, int] = field(default_factory=dict)
    shape: dict[str, Any]
    precision: str
    l2: str  # "warm": the same arrays each time. "cold": arrays that have left the L2 cache
    alignment: int | None = None
    microseconds: float  # the median
    spread: float  # the interquartile range, in microseconds
    gigabytes_per_second: float  # of the fewest bytes that the op can move
    teraflops: float
    scratch_bytes: int = 0  # memory that the variant needs beyond the op's own arrays
    gpu: str
    origin: str = "live"
    stale: bool = False

    def __str__(self) -> str:
        return (
            f"{self.op}/{self.variant} in {self.precision}: {self.microseconds:,.1f} us (spread {self.spread:.1f}), "
            f"{self.gigabytes_per_second:,.0f} GB/s, {self.teraflops:,.1f} TFLOP/s; L2 {self.l2}; "
            f"{self.origin}{', stale' if self.stale else ''}, {self.gpu}"
        )


def benchmark(
    variant: Variant,
    *,
    shape: ShapeLike | None = None,
    precision: str | None = None,
    l2: str | None = None,
    alignment: int | None = None,
) -> Benchmark:
    """Time a kernel on random data, after checking it on the same data, and an edited one in the emulator too.

    By default the shape is the op's first real one, and L2 is as the model finds it: cold in decode, else warm.
    With an `alignment`, every array starts at an odd multiple of that many bytes.
    With no GPU that runs the variant, the result is the recorded time. An edited variant has none.
    """
    trial = trial_for(variant, shape, precision, l2, alignment)
    if reason := why_no_gpu() or why_not_on(variant, gpu()):
        from gpt2lab.measure._recordings import recorded

        options: dict[str, Any] = {"shape": shape, "precision": precision, "l2": l2, "alignment": alignment}
        what = f"the time of {trial} with a {trial.l2} L2"
        return recorded(lambda recording: recording.benchmark(variant, **options), what, reason, variant)
    return time_trial(trial)


def time_trial(trial: Trial) -> Benchmark:
    """Check the trial on the GPU, then time it."""
    variant, shape, op = trial.variant, trial.shape, op_of(trial.variant)
    if not (verdict := check(variant, "cuda", shape=shape, precision=trial.precision)):
        raise KernelError(f"A wrong kernel gets no time. {verdict.message}")

    problem = trial.problem
    program = Program(gpu(), trial.alignment)
    arrays = problem.add_to(program, variant)
    if trial.alignment is not None:
        _check_as_aligned(trial, problem, program, arrays)
    uses = _add_cold_copies(program, variant, problem, arrays) if trial.l2 == "cold" else 1
    microseconds, spread = (time / uses for time in time_graph(program.run))
    return Benchmark(
        op=op.name,
        variant=variant.name,
        settings=variant.settings,
        shape=shape,
        precision=trial.precision,
        l2=trial.l2,
        alignment=trial.alignment,
        microseconds=microseconds,
        spread=spread,
        gigabytes_per_second=trial.least_bytes / microseconds / 1e3,
        teraflops=op.flops(shape) / microseconds / 1e6,
        scratch_bytes=program.buffer_bytes,
        gpu=gpu().description,
    )


def time_graph(run: Action) -> tuple[float, float]:
    """The median and spread of `run`'s microseconds on the GPU, by CUDA events around replays of it as a graph."""
    device = gpu()
    once = device.capture(run)
    once()
    estimate = device.microseconds(once)
    repeats = max(1, min(round(_GRAPH_MICROSECONDS / estimate), 100))
    replay = device.capture(lambda: [run() for _ in range(repeats)])
    times = []
    for _ in range(max(5, min(round(_TIMING_MICROSECONDS / (2 * repeats * estimate)), 25))):
        replay()  # keeps the GPU busy while the timed replay is queued, so that Python's delay is not timed
        times.append(device.microseconds(replay) / repeats)
    return median_and_spread(times)


def median_and_spread(values: list[float]) -> tuple[float, float]:
    low, median, high = statistics.quantiles(values, n=4, method="inclusive")
    return median, high - low


def _check_as_aligned(trial: Trial, problem: Problem, program: Program, arrays: dict[str, Array]) -> None:
    """`check` gives a kernel well-aligned arrays, so it says nothing of these."""
    program.run()
    for name, expected in problem.expected.items():
        try:
            relative_error(name, program.device.download(arrays[name]), expected, tolerance_for(trial))
        except WrongResultError as failure:
            raise KernelError(f"A wrong kernel gets no time. {trial} gives a wrong {name}: {failure}") from None


def _add_cold_copies(program: Program, variant: Variant, problem: Problem, first: dict[str, Array]) -> int:
    """Use the variant on enough copies of its arrays to fill L2 three times. Returns how many uses that makes."""
    device = gpu()
    size = sum(array.nbytes for array in first.values())
    uses = -(-3 * device.l2_bytes // size)
    if uses > _MOST_COPIES:
        raise LabError(f'This shape has only {size:,} bytes, too few to time with a cold L2. Pass l2="warm".')
    for _ in range(uses - 1):
        copies = {name: program.allocate(array.shape, array.dtype) for name, array in first.items()}
        for name, array in copies.items():
            device.copy(array, first[name])
        problem.add_to(program, variant, copies)
    return uses
