"""Measures a card's rates with the small kernels in kernels/rates/.

Each is timed with some laps and with twice as many. The difference is free of the launch and of any setting up.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from gpt2lab.emulator.lanes import WARP
from gpt2lab.emulator.sampling.watch import LINE
from gpt2lab.files import KERNELS, read_text
from gpt2lab.measure.estimate.rates import Rates
from gpt2lab.measure.kernel.benchmark import live_ceilings, time_graph
from gpt2lab.runtime.detection import gpu
from gpt2lab.runtime.device import Action, Device
from gpt2lab.runtime.launch import checked_launch

_THREADS, _CHAINS, _SHARED_WORDS = 256, 8, 256
_PACK_BYTES = 16  # of a float4
_MMA_FLOPS = 2 * 16 * 8 * 16
_L1_CHAIN_BYTES, _L2_CHAIN_BYTES = 8 << 10, 256 << 10


class Probes:
    """Each method gives the microseconds of one piece of work. `time` gives those of a launch."""

    def __init__(self, device: Device, time: Callable[[Action], float], laps: int) -> None:
        self._device, self._time, self._laps = device, time, laps
        self._blocks = device.multiprocessors * device.card.warps * WARP // _THREADS

    def launch(self, blocks: int = 1) -> float:
        return self._time(self._prepared("throughput", "do_nothing", blocks, _THREADS))

    def block_start(self) -> float:
        return self._each(lambda blocks: self._prepared("throughput", "do_nothing", blocks, WARP), 16 * self._laps)

    def multiply_add(self, dtype: type[np.floating]) -> float:
        """Of one lane, on a multiprocessor that does nothing else."""
        return self._arithmetic("multiply_add", dtype) / (self._device.card.warps * WARP)

    def mma(self) -> float:
        return self._arithmetic("multiply_tiles", np.float32) / self._device.card.warps

    def load(self, kernel: str, size: int) -> float:
        """In a chain of `size` bytes that visits its cache lines in a random order."""
        starts = np.random.default_rng(0).permutation(size // LINE).astype(np.uint32)
        starts *= LINE // starts.itemsize
        chain = np.zeros(size // starts.itemsize, np.uint32)
        chain[starts] = np.roll(starts, -1)
        arrays = self._device.upload(starts[:1]), self._device.upload(chain)
        return self._each(lambda laps: self._prepared("latency", kernel, 1, 1, *arrays, laps), self._laps)

    def l2_byte(self, most_bytes: int) -> float:
        threads, count = self._blocks * _THREADS, 1 << (most_bytes // _PACK_BYTES).bit_length() - 1
        totals, x = self._device.empty((threads,), np.float32), self._device.upload(np.ones((count, 4), np.float32))

        def prepared(laps: int) -> Action:
            return self._prepared("throughput", "read_l2", self._blocks, _THREADS, totals, x, count, laps)

        return self._each(prepared, self._laps) / (threads * _PACK_BYTES)

    def atomic(self) -> float:
        total, blocks = self._device.upload(np.zeros(1, np.float32)), self._device.multiprocessors
        return (
            self._each(
                lambda laps: self._prepared("throughput", "add_to_one_address", blocks, 1, total, laps), self._laps
            )
            / blocks
        )

    def _arithmetic(self, kernel: str, dtype: type[np.floating]) -> float:
        totals = self._device.empty((self._blocks * _THREADS,), dtype)
        number = "double" if dtype is np.float64 else "float"

        def prepared(laps: int) -> Action:
            return self._prepared("arithmetic", kernel, self._blocks, _THREADS, totals, 0.5, laps, number=number)

        return self._each(prepared, self._laps) / _CHAINS

    def _each(self, prepared: Callable[[int], Action], count: int) -> float:
        once, twice = (self._time(prepared(each)) for each in (count, 2 * count))
        return (twice - once) / count

    def _prepared(self, file: str, name: str, blocks: int, threads: int, *arguments: Any, number: str = "") -> Action:
        defines: dict[str, Any] = {"CHAINS": _CHAINS, "SHARED_WORDS": _SHARED_WORDS, "Number": number, "Real": "half"}
        kernel = self._device.compile(read_text(KERNELS / "rates" / f"{file}.cu"), name, f"rates/{file}.cu", defines)
        return self._device.prepare(checked_launch(self._device, kernel, blocks, threads, arguments))


def measured_rates(probes: Probes, gigahertz: float, l2_bytes: int) -> dict[str, float]:
    """A cycle is one of the highest clock. A card that cannot hold it under load seems to have fewer lanes."""
    cycles = 1e3 * gigahertz  # in a microsecond
    return {
        "l2_gigabytes_per_second": 1e-3 / probes.l2_byte(l2_bytes // 4),
        "float32_lanes": 1 / (cycles * probes.multiply_add(np.float32)),
        "float64_lanes": 1 / (cycles * probes.multiply_add(np.float64)),
        "mma_flops": _MMA_FLOPS / (cycles * probes.mma()),
        "shared_latency": cycles * probes.load("chase_in_shared", 4 * _SHARED_WORDS),
        "l1_latency": cycles * probes.load("chase_in_l1", _L1_CHAIN_BYTES),
        "l2_latency": cycles * probes.load("chase_past_l1", _L2_CHAIN_BYTES),
        "dram_latency": cycles * probes.load("chase_past_l1", 4 * l2_bytes),
        "atomic_cycles": cycles * probes.atomic(),
        "launch_microseconds": probes.launch(),
        "block_nanoseconds": 1e3 * probes.block_start(),
    }


@cache
def live_rates() -> Rates:
    """DRAM's rate is that of the ceilings' copy, and on Hopper wgmma's is that of cuBLAS."""
    device, ceilings = gpu(), live_ceilings()
    gigahertz = device.attribute("CLOCK_RATE") / 1e6
    matmul_flops = 1e3 * ceilings.teraflops["float16"] / gigahertz / device.multiprocessors
    with device.current():
        rates = measured_rates(Probes(device, lambda run: time_graph(run)[0], laps=2048), gigahertz, device.l2_bytes)
    return Rates(
        gpu=device.description,
        card=device.card,
        gigahertz=gigahertz,
        l2_bytes=device.l2_bytes,
        dram_gigabytes_per_second=ceilings.gigabytes_per_second,
        wgmma_flops=matmul_flops if device.capability == 90 else 0,
        origin="live",
        **rates,  # type: ignore[arg-type]
    )
