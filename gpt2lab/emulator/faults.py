"""What goes wrong in a running kernel, and how it is told."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpt2lab.emulator.cluster import LONE_BLOCKS, coordinates
from gpt2lab.emulator.lanes import WARP
from gpt2lab.emulator.ptx.syntax import Instruction, Location, line_of
from gpt2lab.errors import KernelError
from gpt2lab.limits import Triple


class KernelFaultError(KernelError):
    """A kernel did something that on a GPU would crash, hang or give wrong answers now and then."""

    kind: str  # such as "out of bounds"
    location: Location | None
    block: Triple
    thread: Triple


class Site(NamedTuple):
    """A thread at an instruction. The block is numbered through the grid, and the thread through the block."""

    block: int
    thread: int
    instruction: Instruction


@dataclass
class Finding(Exception):
    """A fault, before anyone has looked up the source. Raising it ends the launch."""

    kind: str
    detail: str
    site: Site
    other: Site | None = None  # a second thread that has a part in it
    origin: Instruction | None = None  # where an undefined value came from
    rank: int | None = None  # see `Findings`
    also: tuple[str, Instruction] | None = None  # one more line to look at, under these words

    def explained(
        self, grid: Triple, block: Triple, sources: Mapping[str, str], cluster: Triple = LONE_BLOCKS
    ) -> KernelFaultError:
        instruction = self.site.instruction
        where = coordinates(self.site.block, grid, cluster), coordinates(self.site.thread, block)
        lines = [
            f"{self.kind.capitalize()} at {place(instruction)}, block {where[0]}, thread {where[1]}: {self.detail}",
            *quoted(instruction, sources),
        ]
        if other := self.other:
            of_block = f" of block {coordinates(other.block, grid, cluster)}" * (other.block != self.site.block)
            lines += [f"The other is thread {coordinates(other.thread, block)}{of_block}, at:"]
            lines += quoted(other.instruction, sources)
        if self.origin and self.origin.locations != instruction.locations:
            lines += ["The value comes from:", *quoted(self.origin, sources)]
        if self.also:
            lines += [self.also[0], *quoted(self.also[1], sources)]
        error = KernelFaultError("\n".join(lines))
        error.kind = self.kind
        error.location = next(iter(instruction.locations), None)
        error.block, error.thread = where
        return error


class Findings:
    """The first sign of a fault does not always name its cause, so a finding with a rank lets the launch go on.

    An undefined value may be one that a missing barrier let a thread read too soon. A race within a warp may go on to
    cross warps, where __syncwarp() would not mend it. Of those that are held, the first of the highest rank is told.
    """

    def __init__(self) -> None:
        self.held: Finding | None = None

    def add(self, finding: Finding) -> None:
        if finding.rank is None:
            raise finding
        if self.held is None or finding.rank > (self.held.rank or 0):
            self.held = finding


class FaultError(Exception):
    """A fault as an instruction finds it: among the threads of a batch."""

    def __init__(
        self,
        kind: str,
        detail: str,
        threads: np.ndarray,
        instruction: Instruction | None = None,
        other: tuple[int, Instruction] | None = None,
        also: tuple[str, Instruction] | None = None,
    ) -> None:
        """`instruction` defaults to the running one. `other` is a second thread of the block, and where it was."""
        self.kind = kind
        self.detail = detail
        self.block, warp, lane = map(int, np.unravel_index(threads.argmax(), threads.shape))
        self.thread = warp * WARP + lane
        self.instruction = instruction
        self.other = other
        self.also = also

    def finding(self, first_block: int) -> Finding:
        assert self.instruction is not None
        block = first_block + self.block
        other = Site(block, *self.other) if self.other else None
        return Finding(self.kind, self.detail, Site(block, self.thread, self.instruction), other, also=self.also)


def place(instruction: Instruction) -> str:
    places = [f"{location.file}:{location.line}" for location in instruction.locations]
    return ", called from ".join(places) or f"the instruction {instruction.opcode}"


def quoted(instruction: Instruction, sources: Mapping[str, str]) -> list[str]:
    lines = []
    for location in instruction.locations:
        text = line_of(sources[location.file], location.line)
        lines.append(f"  {location.file}:{location.line}: {text.strip()}")
    return lines or [f"  {instruction.opcode}"]
