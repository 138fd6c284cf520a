"""What the compiler makes of a kernel, and how many of its blocks fit on a multiprocessor."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from gpt2lab.errors import KernelError
from gpt2lab.measure.kernel.case import ShapeLike, case_for, dry_run, target_for
from gpt2lab.measure.results import Footprint, Printed
from gpt2lab.ops.variant import Variant
from gpt2lab.runtime.cards import Card
from gpt2lab.runtime.device import Launch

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
class Resources(Printed):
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


def _main(launches: Sequence[Launch]) -> Launch:
    return max(launches, key=lambda launch: math.prod((*launch.grid, *launch.block)))
