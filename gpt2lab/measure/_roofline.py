"""How near does a kernel come to its card's ceilings, live or recorded?"""

from dataclasses import dataclass
from typing import Any

from gpt2lab._errors import LabError
from gpt2lab.measure._benchmark import Benchmark
from gpt2lab.measure._ceilings import Ceilings, live_ceilings
from gpt2lab.measure._recording import NotRecordedError, Recording
from gpt2lab.measure._recordings import recorded
from gpt2lab.ops._catalogue import variants
from gpt2lab.runtime._devices import gpu, why_no_gpu


@dataclass(frozen=True, kw_only=True)
class Roofline:
    """A kernel's place under the measured ceilings."""

    op: str
    variant: str
    shape: dict[str, Any]
    precision: str
    intensity: float  # FLOPs for each of the fewest bytes that the op can move
    teraflops: float
    attainable_teraflops: float  # the roof at that intensity
    share: float  # of the roof. Arrays that stay in L2 can take it above 1
    bound: str  # which part of the roof that is: "memory" or "compute"
    gpu: str
    origin: str  # the benchmark's
    stale: bool = False

    def __str__(self) -> str:
        return (
            f"{self.op}/{self.variant} in {self.precision}: {self.intensity:,.1f} FLOP/byte, {self.share:.0%} of the "
            f"{self.bound} roof; {self.origin}{', stale' if self.stale else ''}, {self.gpu}"
        )


def ceilings() -> Ceilings:
    """This GPU's bandwidth and matmul rates, measured once in a process. With no GPU, the recorded ones."""
    return ceilings_of()


def ceilings_of(gpu_name: str | None = None) -> Ceilings:
    """Live if the GPU is this machine's, and else recorded. By default of this machine's, or else of any."""
    reason = why_no_gpu()
    if not reason and gpu_name in (None, gpu().description):
        return live_ceilings()

    def look_up(recording: Recording) -> Ceilings:
        if gpu_name not in (None, recording.gpu):
            raise NotRecordedError
        return recording.ceilings

    return recorded(look_up, f"the ceilings of {gpu_name or 'a card'}", reason or "this machine's is another")


def roofline(benchmark: Benchmark, ceilings: Ceilings | None = None) -> Roofline:
    """Place a benchmark under the ceilings of its GPU: live if that is this machine's, and else recorded."""
    if not isinstance(benchmark, Benchmark) or not isinstance(ceilings, Ceilings | None):
        raise LabError("roofline takes the result of gpt2lab.benchmark, and optionally that of ceilings().")
    ceilings = ceilings or ceilings_of(benchmark.gpu)
    if ceilings.gpu != benchmark.gpu:
        raise LabError(f"The benchmark is of {benchmark.gpu} and the ceilings of {ceilings.gpu}. Use one GPU for both.")

    tf32 = any(each.tf32 and each.name == benchmark.variant for each in variants(benchmark.op))
    peak = ceilings.teraflops["float16"] / 2 if tf32 else ceilings.teraflops[benchmark.precision]
    intensity = 1e3 * benchmark.teraflops / benchmark.gigabytes_per_second
    shares = {
        "memory": benchmark.gigabytes_per_second / ceilings.gigabytes_per_second,
        "compute": benchmark.teraflops / peak,
    }
    bound = max(shares, key=shares.__getitem__)
    return Roofline(
        op=benchmark.op,
        variant=benchmark.variant,
        shape=benchmark.shape,
        precision=benchmark.precision,
        intensity=intensity,
        teraflops=benchmark.teraflops,
        attainable_teraflops=min(peak, intensity * ceilings.gigabytes_per_second / 1e3),
        share=shares[bound],
        bound=bound,
        gpu=benchmark.gpu,
        origin=benchmark.origin,
        stale=benchmark.stale,
    )
