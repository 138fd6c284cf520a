"""The few rates and latencies of a card that an estimate rests on."""

import re
from dataclasses import dataclass, replace
from typing import Any

from gpt2lab.runtime.cards import CARDS, Card, card_named

_MIB = 1 << 20
_LEAST_L1 = 28 << 10


@dataclass(frozen=True, kw_only=True)
class Rates:
    """Rates are of one multiprocessor in one cycle, and latencies are in cycles, unless the name says otherwise."""

    gpu: str
    card: Card
    gigahertz: float
    l2_bytes: int
    dram_gigabytes_per_second: float
    l2_gigabytes_per_second: float
    float32_lanes: float
    float64_lanes: float
    mma_flops: float  # on halves, with float32 sums
    wgmma_flops: float = 0
    shared_latency: float
    l1_latency: float
    l2_latency: float
    dram_latency: float
    atomic_cycles: float  # between two atomics on one address in L2
    launch_microseconds: float  # of an empty kernel in a graph
    block_nanoseconds: float  # between the starts of two blocks, anywhere on the GPU
    origin: str = "published"  # or "live" or "recorded"

    @property
    def l1_bytes(self) -> int:
        """With shared memory, which takes its part first."""
        return self.card.shared_bytes + _LEAST_L1


_AMPERE = Rates(
    gpu="A100",
    card=CARDS["sm_80"],
    gigahertz=1.41,
    l2_bytes=40 * _MIB,
    dram_gigabytes_per_second=1400,
    l2_gigabytes_per_second=4500,
    float32_lanes=64,
    float64_lanes=32,
    mma_flops=2048,
    shared_latency=29,
    l1_latency=38,
    l2_latency=260,
    dram_latency=570,
    atomic_cycles=3.5,
    launch_microseconds=1.0,
    block_nanoseconds=0.8,
)
_CONSUMER = replace(_AMPERE, float32_lanes=128, float64_lanes=2, mma_flops=1024)
# As `probes.live_rates` measured them.
_H200 = Rates(
    gpu="H200",
    card=CARDS["sm_90a"],
    gigahertz=1.98,
    l2_bytes=60 * _MIB,
    dram_gigabytes_per_second=4193,
    l2_gigabytes_per_second=9363,
    float32_lanes=123.9,
    float64_lanes=64,
    mma_flops=2412,
    wgmma_flops=2810,
    shared_latency=29.2,
    l1_latency=40,
    l2_latency=285,
    dram_latency=671,
    atomic_cycles=3.47,
    launch_microseconds=0.598,
    block_nanoseconds=0.605,
    origin="recorded",
)
# The same chip, with less L2 and slower DRAM.
_H100 = replace(_H200, gpu="H100", l2_bytes=50 * _MIB, dram_gigabytes_per_second=3000, origin="published")


def _consumer(gpu: str, gigahertz: float, l2_mebibytes: int, dram: float, l2: float, **more: Any) -> Rates:
    rates = {"dram_gigabytes_per_second": dram, "l2_gigabytes_per_second": l2, **more}
    return replace(_CONSUMER, gpu=gpu, card=card_named(gpu), gigahertz=gigahertz, l2_bytes=l2_mebibytes * _MIB, **rates)


# But for Hopper's, clocks, sizes and lanes are the data sheets', DRAM gives nine tenths of its sheet's rate, and the
# others are round figures near the H100's.
PUBLISHED = {
    rates.gpu: rates
    for rates in (
        _consumer("T4", 1.59, 4, 290, 1270, float32_lanes=64, mma_flops=700),
        _AMPERE,
        _consumer("A40", 1.74, 6, 630, 2400),
        _consumer("RTX 4090", 2.52, 72, 910, 5000, mma_flops=512, block_nanoseconds=0.5),
        _H100,
        _H200,
        _consumer("RTX 5090", 2.41, 96, 1610, 7000, mma_flops=512, block_nanoseconds=0.5),
    )
}


def published(name: str) -> Rates:
    """By a name such as "H100" or "rtx4090", or by an architecture."""
    card = card_named(name)
    return PUBLISHED.get(str(name).strip().upper()) or next(each for each in PUBLISHED.values() if each.card == card)


def published_for(description: str) -> Rates | None:
    """By the name that the driver gives a GPU."""
    return next((each for name, each in PUBLISHED.items() if re.search(rf"\b{name}\b", description)), None)
