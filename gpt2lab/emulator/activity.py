"""Notes what a launch did besides its traffic: who multiplied, who loaded, who waited, and what was on its way."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np

from gpt2lab.emulator.analysis.traffic import SECTOR, Counts, Trace, TrafficCounter
from gpt2lab.emulator.instructions.batch import Batch
from gpt2lab.emulator.instructions.steps import Step
from gpt2lab.emulator.kernel import EmulatedKernel
from gpt2lab.emulator.lanes import WARP, any_along, spread, uniform
from gpt2lab.emulator.ptx.syntax import Instruction
from gpt2lab.emulator.regions import Access, Pointer, Region
from gpt2lab.limits import Triple

_MATRIX_SHAPE = re.compile(r"\.m(\d+)n(\d+)k(\d+)\b")
_SECTORS = 1 << 42  # more than the address space has
_WARPS_OF_AN_INSTRUCTION = {"mma": 1, "wmma": 1, "wgmma": 4}


@dataclass
class Activity:
    """Of any number of launches. The first group of counts are sums, and the second the most in any launch."""

    opcodes: Counter[str] = field(default_factory=Counter)  # how often a warp ran each, branches aside
    threads: int = 0
    tensor_products: int = 0  # multiply-adds on tensor cores
    plain_products: int = 0  # multiplications, divisions and multiply-adds of floats, anywhere else
    overlapped_products: int = 0  # of either kind, while a cp.async of the same block was not yet waited for
    load_bytes: int = 0  # that threads asked of global memory
    copied_bytes: int = 0  # those of them that went straight to shared memory
    overlapped_bytes: int = 0  # those of the copied ones that were on their way during a product of their block
    global_requests: int = 0  # loads and stores, one for each warp's

    barriers: int = 0  # that one whole block passed
    drains: int = 0  # how often one thread waited for all of its copies, and then started more
    thread_load_bytes: int = 0
    shared_bytes: int = 0  # of a block
    local_bytes: int = 0  # of a thread: its arrays that are not in registers

    # Only if it is given as a list: for each launch, a row (block, sector) for each sector that a block loaded.
    footprints: list[np.ndarray] | None = None

    def raise_to(self, **counts: Any) -> None:
        for name, count in counts.items():
            setattr(self, name, max(getattr(self, name), int(np.max(count))))


class _BatchLog:
    """What one batch of blocks has done so far. Each array is a value in the sense of lanes.py."""

    def __init__(self) -> None:
        self.load_bytes = self.barriers = self.drains = uniform(0, np.int64)
        # Bit 0 is set if the thread's open group holds a copy, and bit i if its i-th newest closed group does.
        self.groups = uniform(0, np.int64)
        self.is_drained = uniform(0, bool)
        self.unhidden: list[np.ndarray] = []  # of the same groups, the bytes that no product has overlapped yet

    def start_copy(self, mask: np.ndarray) -> None:
        self.drains = self.drains + (mask & self.is_drained)
        self.is_drained = self.is_drained & ~mask
        self.groups = self.groups | mask

    def close_group(self, mask: np.ndarray) -> None:
        self.groups = np.where(mask, self.groups << 1, self.groups)
        if self.unhidden:
            none = uniform(0, np.int64)
            self.unhidden = [np.where(mask, new, old) for new, old in pairwise([none, *self.unhidden, none])]

    def keep_groups(self, mask: np.ndarray, bits: int) -> None:
        left = np.where(mask, self.groups & bits, self.groups)
        self.is_drained = self.is_drained | (self.groups != 0) & (left == 0)
        self.groups = left
        self.unhidden = [each if bits >> age & 1 else each * ~mask for age, each in enumerate(self.unhidden)]
        while self.unhidden and not self.unhidden[-1].any():
            self.unhidden.pop()

    def add_copied(self, copied: np.ndarray) -> None:
        self.unhidden[:1] = [sum(self.unhidden[:1], copied)]

    def overlap_copies(self, mask: np.ndarray, shape: tuple[int, ...]) -> int:
        """The bytes that a product of these threads is the first to overlap."""
        blocks = any_along(mask, (1, 2))
        overlapped = sum(int(spread(each * blocks, shape).sum()) for each in self.unhidden)
        self.unhidden = [] if blocks.all() else [each * ~blocks for each in self.unhidden]
        return overlapped


class _LaunchLog(TrafficCounter):
    """Sees every access, as a traffic counter does."""

    def __init__(self, warps: int, activity: Activity) -> None:
        super().__init__(warps, None, 0)
        self._activity = activity
        self.batches: defaultdict[range, _BatchLog] = defaultdict(_BatchLog)
        self.footprints: set[int] = set()

    def record(self, access: Access, region: Region, pointer: Pointer, offset: int, blocks: range) -> None:
        if region.space != "global":
            return
        activity, shape = self._activity, (len(blocks), self.warps, WARP)
        activity.global_requests += _warps_in(pointer.mask, shape)
        if access.kind != "load":
            return
        width, log = access.width - access.unread, self.batches[blocks]
        log.load_bytes = log.load_bytes + pointer.mask * width
        loaded = width * _threads_in(pointer.mask, shape)
        activity.load_bytes += loaded
        if access.instruction.name == "cp":
            activity.copied_bytes += loaded
            log.add_copied(pointer.mask * width)
        if activity.footprints is not None:
            sectors = (pointer.relative + pointer.lowest + offset) // SECTOR
            pairs = spread(np.array(blocks).reshape(-1, 1, 1) * _SECTORS + sectors, shape)
            self.footprints.update(np.unique(pairs[spread(pointer.mask, shape)]).tolist())


class ObservedKernel(EmulatedKernel):
    """Each of its launches adds to `activity`, and counts no traffic."""

    def __init__(self, ptx: str, entry: str, sources: Mapping[str, str], variables: Any, activity: Activity) -> None:
        super().__init__(ptx, entry, sources, variables)
        self._activity = activity
        self._steps = [replace(step, action=self._observed(step)) for step in self._steps]

    def run(self, grid: Triple, block: Triple, args: Sequence[Any], shared_bytes: int = 0, **options: Any) -> Counts:
        activity, warps = self._activity, -(-math.prod(block) // WARP)
        self._log = _LaunchLog(warps, activity)
        options |= {"races": False, "count": True}
        counts = super().run(grid, block, args, shared_bytes, **options)

        declared = Counter[str]()
        for variable in self._private:
            declared[variable.space] += variable.size
        activity.threads += math.prod(grid) * math.prod(block)
        activity.raise_to(shared_bytes=declared["shared"] + shared_bytes, local_bytes=declared["local"])
        for log in self._log.batches.values():
            activity.raise_to(thread_load_bytes=log.load_bytes, barriers=log.barriers, drains=log.drains)
        if activity.footprints is not None:
            activity.footprints.append(np.stack(np.divmod(np.fromiter(self._log.footprints, np.int64), _SECTORS), 1))
        return counts

    def _traffic_counter(self, grid: Triple, warps: int, trace: Trace | None) -> TrafficCounter:
        return self._log

    def _observed(self, step: Step) -> Callable[[Batch], None]:
        instruction, activity = step.instruction, self._activity
        tensor, plain = _tensor_products(instruction), _plain_products(instruction)

        def observed(batch: Batch) -> None:
            mask, log = batch.mask, self._log.batches[batch.memory.blocks]
            activity.opcodes[instruction.opcode] += (warps := _warps_in(mask, batch.shape))
            if tensor or plain:
                activity.tensor_products += tensor * warps
                activity.plain_products += plain * _threads_in(mask, batch.shape)
                if log.groups.any():
                    busy = mask & any_along(log.groups != 0, (1, 2))
                    products = tensor * _warps_in(busy, batch.shape) + plain * _threads_in(busy, batch.shape)
                    activity.overlapped_products += products
                    activity.overlapped_bytes += log.overlap_copies(mask, batch.shape)
            elif step.kind == "barrier":
                log.barriers = log.barriers + any_along(mask, (1, 2))
            elif instruction.name == "cp" and not instruction.has("bulk"):
                _follow_copies(instruction, mask, log)
            step.action(batch)

        return observed


def _follow_copies(instruction: Instruction, mask: np.ndarray, log: _BatchLog) -> None:
    """Copies that are handed to an mbarrier are followed no further: when they land depends on the scheduler."""
    if instruction.has("global"):
        log.start_copy(mask)
    elif instruction.has("commit_group"):
        log.close_group(mask)
    elif instruction.has("wait_group") and isinstance(pending := instruction.operands[0], int):
        log.keep_groups(mask, (2 << min(pending, 61)) - 1)
    else:
        log.keep_groups(mask, 0)


def _tensor_products(instruction: Instruction) -> int:
    """For each warp that runs it."""
    shape = _MATRIX_SHAPE.search(instruction.opcode)
    if not shape or instruction.name not in _WARPS_OF_AN_INSTRUCTION or instruction.has("load", "store"):
        return 0
    return math.prod(map(int, shape.groups())) // _WARPS_OF_AN_INSTRUCTION[instruction.name]


def _plain_products(instruction: Instruction) -> int:
    """For each thread that runs it."""
    if instruction.name not in ("mul", "fma", "mad", "div") or "f" not in instruction.types[-1]:
        return 0
    return 2 if instruction.types[-1].endswith("x2") else 1


def _threads_in(mask: np.ndarray, shape: tuple[int, ...]) -> int:
    return int(np.count_nonzero(mask)) * math.prod(shape) // mask.size


def _warps_in(mask: np.ndarray, shape: tuple[int, ...]) -> int:
    return _threads_in(mask if mask.shape[2] == 1 else any_along(mask, (2,)), shape[:2])
