"""How fast can this card go?"""

import statistics
from dataclasses import dataclass
from functools import cache

import numpy as np

from gpt2lab.measure._attributes import attribute
from gpt2lab.measure._benchmark import time_graph
from gpt2lab.ops._call import add_op
from gpt2lab.ops._catalogue import op_named
from gpt2lab.runtime._devices import gpu
from gpt2lab.runtime._program import Program

_COPY_BYTES = 512 << 20  # several times any L2
_COPIES = 4
_MATMULS = {"float32": (4096, 4096, 4096), "float16": (4096, 4096, 8192)}
# FLOPs a clock of one multiprocessor, by capability: float32, and tensor cores on float16 with float32 sums.
_FLOPS_A_CLOCK = {
    75: (128, 1024),
    80: (128, 2048),
    86: (256, 1024),
    89: (256, 1024),
    90: (256, 4096),
    100: (256, 8192),
    120: (256, 1024),
}


@dataclass(frozen=True, kw_only=True)
class Ceilings:
    """A card's limits: as measured, and in theory at its highest clocks. TFLOP/s are by precision."""

    gpu: str
    gigabytes_per_second: float  # of a large copy, reads and writes together
    teraflops: dict[str, float]  # of a large matmul in cuBLAS
    theoretical_gigabytes_per_second: float
    theoretical_teraflops: dict[str, float]  # empty for an architecture whose rates are not known here
    origin: str = "live"

    def __str__(self) -> str:
        parts = [f"{self.gigabytes_per_second:,.0f} GB/s (in theory {self.theoretical_gigabytes_per_second:,.0f})"]
        for precision, rate in self.teraflops.items():
            peak = self.theoretical_teraflops.get(precision)
            parts.append(f"{precision} {rate:,.1f} TFLOP/s" + (f" (in theory {peak:,.1f})" if peak else ""))
        return f"{', '.join(parts)}; {self.origin}, {self.gpu}"


def theoretical_teraflops(name: str, capability: int, multiprocessors: int, kilohertz: int) -> dict[str, float]:
    if capability not in _FLOPS_A_CLOCK:
        return {}
    plain, tensor = (flops * multiprocessors * kilohertz / 1e9 for flops in _FLOPS_A_CLOCK[capability])
    return {"float32": plain, "float16": tensor / 2 if "GeForce" in name else tensor}  # those sum float32 at half rate


@cache
def live_ceilings() -> Ceilings:
    device = gpu()
    transfers_a_second = 2e3 * attribute("MEMORY_CLOCK_RATE")  # two in each cycle of a clock given in kHz
    return Ceilings(
        gpu=device.description,
        gigabytes_per_second=_copy_rate(),
        teraflops={precision: _matmul_rate(precision) for precision in _MATMULS},
        theoretical_gigabytes_per_second=transfers_a_second * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8e9,
        theoretical_teraflops=theoretical_teraflops(
            device.description, device.capability, device.multiprocessors, attribute("CLOCK_RATE")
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
