"""A kernel's time from a formula: bytes and FLOPs, slowed by an uneven last wave and by too few warps."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpt2lab.measure._case import Case
from gpt2lab.measure._ceilings import Ceilings
from gpt2lab.measure._resources import launch_resources
from gpt2lab.ops._catalogue import op_of
from gpt2lab.runtime._launch import Launch
from gpt2lab.runtime._target import Card

# Round figures, not fitted to any card.
_LAUNCH_MICROSECONDS = 1.0
_L2_OVER_DRAM = 2  # how many times as fast L2 is
_WARPS_TO_HIDE_LOADS = 32  # resident on a multiprocessor, when each has a load or two in flight
_WARPS_TO_HIDE_TILES = 8  # when each has a tile's worth, or is doing arithmetic

_LOAD = re.compile(r"\bld\.(global\.nc|global|const|shared)\b")


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """What the compiler made of a variant's main launch, which is the one with the most threads."""

    registers: int
    spill_bytes: int
    shared_bytes: int
    instructions: int
    occupancy: float
    waves: float
    loads: dict[str, int]  # load instructions in the PTX, by the memory that they read


def footprint(launches: Sequence[Launch], card: Card) -> Footprint:
    used = launch_resources(_main(launches), card)
    return Footprint(
        registers=used.registers,
        spill_bytes=used.spill_store_bytes,
        shared_bytes=used.shared_bytes,
        instructions=used.instructions,
        occupancy=used.occupancy,
        waves=math.prod(used.grid) / (max(used.resident_blocks, 1) * card.multiprocessors),
        loads=dict(sorted(Counter(_LOAD.findall(used.ptx)).items())),
    )


def predicted_microseconds(case: Case, launches: Sequence[Launch], card: Card, ceilings: Ceilings) -> float:
    """It knows nothing of instructions, bank conflicts or pipelining: where it is wrong, look to those."""
    used = launch_resources(_main(launches), card)
    blocks = math.prod(used.grid)
    busiest = math.ceil(blocks / card.multiprocessors)  # the blocks of the multiprocessor that gets most
    balance = blocks / (busiest * card.multiprocessors)
    warps = min(max(used.resident_blocks, 1), busiest) * math.ceil(math.prod(used.block) / 32)

    tile_bytes = _tile_bytes(case)
    memory = max(case.least_bytes, tile_bytes / _L2_OVER_DRAM) / ceilings.gigabytes_per_second / 1e3
    tensor_cores = "mma.sync" in used.ptx or "wgmma" in used.ptx
    teraflops = ceilings.teraflops["float16" if tensor_cores else "float32"] / (2 if case.variant.tf32 else 1)
    arithmetic = op_of(case.variant).flops(case.shape) / teraflops / 1e6
    busy = max(
        memory / min(1, warps / (_WARPS_TO_HIDE_TILES if tile_bytes else _WARPS_TO_HIDE_LOADS)),
        arithmetic / min(1, warps / _WARPS_TO_HIDE_TILES),
    )
    return _LAUNCH_MICROSECONDS * len(launches) + busy / balance


def _main(launches: Sequence[Launch]) -> Launch:
    return max(launches, key=lambda launch: math.prod((*launch.grid, *launch.block)))


def _tile_bytes(case: Case) -> float:
    """What a tiled matmul's blocks read through L2: each its rows of x and its rows of W."""
    settings, shape = case.variant.settings, case.shape
    rows, columns = (settings.get(name, settings.get("TILE")) for name in ("BLOCK_M", "BLOCK_N"))
    if case.variant.op != "matmul" or not rows or not columns:
        return 0
    return np.dtype(case.precision).itemsize * shape["M"] * shape["N"] * shape["K"] * (1 / rows + 1 / columns)
