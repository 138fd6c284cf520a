"""What the compiler makes of a kernel, how many of its blocks fit on a multiprocessor, and the time that predicts."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from gpt2lab.errors import KernelError
from gpt2lab.measure.kernel.case import Case, ShapeLike, case_for, dry_run, target_for
from gpt2lab.measure.results import Ceilings, Footprint
from gpt2lab.ops.variant import FLOAT16, FLOAT32, PRECISIONS, Variant
from gpt2lab.runtime.cards import Card
from gpt2lab.runtime.device import Launch

# Round figures, not fitted to any card.
_LAUNCH_MICROSECONDS = 1.0
_L2_OVER_DRAM = 2  # how many times as fast L2 is
_WARPS_TO_HIDE_LOADS = 32  # resident on a multiprocessor, when each has a load or two in flight
_WARPS_TO_HIDE_TILES = 8  # when each has a tile's worth, or is doing arithmetic

_LOAD = re.compile(r"\bld\.(global\.nc|global|const|shared)\b")


@dataclass(frozen=True, kw_only=True)
class LaunchResources:
    kernel: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    registers: int  # a thread's
    spill_store_bytes: int  # in the code, however often it runs
    spill_load_bytes: int
    local_bytes: int  # a thread's stack: spills, and arrays that did not become registers
    shared_bytes: int  # a block's, static and dynamic
    instructions: int  # in the machine code, however often they run
    resident_blocks: int  # on one multiprocessor. 0 means that the launch would fail
    occupancy: float  # theoretical: the share of a multiprocessor's warps that those blocks fill
    limited_by: str  # "warps", "blocks", "registers" or "shared memory"
    ptx: str = field(default="", repr=False)

    def __str__(self) -> str:
        spills = f"{self.spill_store_bytes:,} bytes spilled" if self.spill_store_bytes else "no spills"
        return (
            f"{self.kernel}: {self.registers} registers, {spills}, {self.shared_bytes:,} bytes shared, "
            f"{self.instructions:,} instructions, occupancy {self.occupancy:.0%} (limited by {self.limited_by})"
        )


@dataclass(frozen=True, kw_only=True)
class Resources:
    """What each launch of a variant takes of a multiprocessor."""

    op: str
    variant: str
    shape: dict[str, Any]
    precision: str
    architecture: str
    launches: tuple[LaunchResources, ...]
    origin: str = "compiled"

    def __str__(self) -> str:
        title = f"{self.op}/{self.variant} in {self.precision}, {self.origin} for {self.architecture}"
        return "\n  ".join([title, *map(str, self.launches)])


def resources(
    variant: Variant, *, architecture: str | None = None, shape: ShapeLike | None = None, precision: str | None = None
) -> Resources:
    """Registers, spills, shared memory, instructions, PTX and theoretical occupancy. It needs no GPU.

    `architecture` is "sm_75", "sm_80", "sm_86", "sm_89", "sm_90a" or "sm_120": by default this GPU's, or else
    "sm_90a". The default shape is the op's first real one.
    """
    case, target = case_for(variant, shape, precision), target_for(architecture)
    launches = tuple(launch_resources(launch, target.card) for launch in dry_run(case, target))
    return Resources(**case.identity, architecture=target.architecture, launches=launches)


def launch_resources(launch: Launch, card: Card) -> LaunchResources:
    kernel = launch.kernel
    report = re.search(
        rf"Function properties for {re.escape(kernel.entry)}\s.*?(\d+) bytes stack frame, (\d+) bytes spill stores, "
        r"(\d+) bytes spill loads.*?Used (\d+) registers",
        kernel.log,
        re.DOTALL,
    )
    if report is None:
        raise KernelError(f"ptxas did not report the registers of {kernel.name}. It said: {kernel.log or 'nothing'}")
    local_bytes, spill_store_bytes, spill_load_bytes, registers = map(int, report.groups())
    warps = -(-math.prod(launch.block) // 32)
    shared_bytes = launch.shared_bytes + kernel.static_shared_bytes
    limited_by, blocks = min(card.resident_blocks(warps, registers, shared_bytes).items(), key=lambda room: room[1])
    return LaunchResources(
        kernel=kernel.name,
        grid=launch.grid,
        block=launch.block,
        registers=registers,
        spill_store_bytes=spill_store_bytes,
        spill_load_bytes=spill_load_bytes,
        local_bytes=local_bytes,
        shared_bytes=shared_bytes,
        instructions=kernel.instructions,
        resident_blocks=blocks,
        occupancy=blocks * warps / card.warps,
        limited_by=limited_by,
        ptx=kernel.ptx,
    )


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
    """A formula of bytes and FLOPs, slowed by an uneven last wave and by too few warps.

    It knows nothing of instructions, bank conflicts or pipelining: where it is wrong, look to those.
    """
    used = launch_resources(_main(launches), card)
    blocks = math.prod(used.grid)
    busiest = math.ceil(blocks / card.multiprocessors)  # the blocks of the multiprocessor that gets most
    balance = blocks / (busiest * card.multiprocessors)
    warps = min(max(used.resident_blocks, 1), busiest) * math.ceil(math.prod(used.block) / 32)

    tile_bytes = _tile_bytes(case)
    memory = max(case.least_bytes, tile_bytes / _L2_OVER_DRAM) / ceilings.gigabytes_per_second / 1e3
    tensor_cores = "mma.sync" in used.ptx or "wgmma" in used.ptx
    teraflops = ceilings.teraflops[(FLOAT16 if tensor_cores else FLOAT32).name] / (2 if case.variant.tf32 else 1)
    arithmetic = case.op.flops(case.shape) / teraflops / 1e6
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
    return (
        PRECISIONS[case.precision].activations.itemsize
        * shape["M"]
        * shape["N"]
        * shape["K"]
        * (1 / rows + 1 / columns)
    )
