"""Times a kernel on the GPU, and measures the ceilings that no kernel on that GPU can pass."""

import statistics
from functools import cache

import numpy as np

from gpt2lab.errors import KernelError, LabError
from gpt2lab.measure.kernel.case import Case
from gpt2lab.measure.kernel.check import check_case
from gpt2lab.measure.results import Benchmark, Ceilings
from gpt2lab.ops.call import add_op
from gpt2lab.ops.catalogue import op_named, op_of
from gpt2lab.runtime.cards import theoretical_teraflops
from gpt2lab.runtime.detection import gpu
from gpt2lab.runtime.device import Action, Array
from gpt2lab.runtime.program import Program

_GRAPH_MICROSECONDS = 300  # a graph repeats the kernel for about this long, so that its own launch does not count
_TIMING_MICROSECONDS = 100_000
_MOST_COPIES = 512

_COPY_BYTES = 512 << 20  # several times any L2
_COPIES = 4
_MATMULS = {"float32": (4096, 4096, 4096), "float16": (4096, 4096, 8192)}


def time_case(case: Case) -> Benchmark:
    """Check the case on the GPU, then time it."""
    if not (verdict := check_case(case)):
        raise KernelError(f"A wrong kernel gets no time. {verdict.message}")
    return time_unchecked(case)


def time_unchecked(case: Case) -> Benchmark:
    """For a caller that has checked the case in its own way."""
    variant, shape, op = case.variant, case.shape, op_of(case.variant)
    program = Program(gpu(), case.alignment)
    arrays = case.add_to(program)
    uses = _add_cold_copies(program, case, arrays) if case.l2 == "cold" else 1
    microseconds, spread = (time / uses for time in time_graph(program.run))
    return Benchmark(
        op=op.name,
        variant=variant.name,
        settings=variant.settings,
        shape=shape,
        precision=case.precision,
        l2=case.l2,
        alignment=case.alignment,
        microseconds=microseconds,
        spread=spread,
        gigabytes_per_second=case.least_bytes / microseconds / 1e3,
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
    low, median, high = np.percentile(values, [25, 50, 75]).tolist()
    return median, high - low


def _add_cold_copies(program: Program, case: Case, first: dict[str, Array]) -> int:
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
        case.add_to(program, copies)
    return uses


@cache
def live_ceilings() -> Ceilings:
    device = gpu()
    transfers_a_second = 2e3 * device.attribute("MEMORY_CLOCK_RATE")  # two in each cycle of a clock given in kHz
    return Ceilings(
        gpu=device.description,
        gigabytes_per_second=_copy_rate(),
        teraflops={precision: _matmul_rate(precision) for precision in _MATMULS},
        theoretical_gigabytes_per_second=transfers_a_second * device.attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8e9,
        theoretical_teraflops=theoretical_teraflops(
            device.description, device.capability, device.multiprocessors, device.attribute("CLOCK_RATE")
        ),
    )


def _copy_rate() -> float:
    device = gpu()
    target, source = (device.empty((_COPY_BYTES,), np.uint8) for _ in range(2))
    device.fill_bytes(source, 0x5A)

    def copies() -> None:
        for _ in range(_COPIES):
            device.copy(target, source)

    times = []
    for _ in range(7):
        device.copy(target, source)  # keeps the GPU busy while the timed copies are queued
        times.append(device.microseconds(copies))
    return 2 * _COPIES * _COPY_BYTES / statistics.median(times) / 1e3


def _matmul_rate(precision: str) -> float:
    device, op = gpu(), op_named("matmul")
    M, N, K = _MATMULS[precision]
    rows = np.random.default_rng(0).standard_normal((64, K), np.float32).astype(precision)  # repeated, to save time
    arrays = {
        "y": device.empty((M, N), precision),
        "x": device.upload(np.tile(rows, (M // 64, 1))),
        "w": device.upload(np.tile(rows[::-1] / 64, (N // 64, 1))),
        "bias": device.upload(np.ones(N, np.float32)),
    }
    program, shape = Program(device), op.shape((M, N, K))
    add_op(program, op, op.variant("cublas"), precision, arrays, shape)
    program.run()  # cuBLAS sets itself up in its first call, which a graph cannot hold
    device.synchronize()
    return op.flops(shape) / time_graph(program.run)[0] / 1e6
