"""What an exercise can hold an answer to: counts of what its kernels executed in the emulator."""

import re
from difflib import get_close_matches
from functools import cached_property

import numpy as np

from gpt2lab.emulator.activity import Activity, ObservedKernel
from gpt2lab.emulator.instructions.steps import modifiers_of
from gpt2lab.emulator.kernel import EmulatedKernel
from gpt2lab.errors import LabError
from gpt2lab.measure.kernel.case import Case
from gpt2lab.measure.kernel.traffic import emulated_traffic
from gpt2lab.measure.results import Traffic
from gpt2lab.ops.call import emulated_card
from gpt2lab.runtime.cards import Card
from gpt2lab.runtime.compiler import Kernel
from gpt2lab.runtime.emulated import Emulator
from gpt2lab.runtime.program import Program

_OF_TRAFFIC = {
    "launches": "launches",
    "global_load_sectors": "global load sectors",
    "global_store_sectors": "global store sectors",
    "global_atomic_sectors": "global atomic sectors",
    "shared_load_wavefronts": "shared load wavefronts",
    "shared_store_wavefronts": "shared store wavefronts",
    "bank_conflicts": "bank conflicts",
    "atomics": "atomics",
    "bulk_load_bytes": "bytes loaded by the TMA",
    "bulk_store_bytes": "bytes stored by the TMA",
}
_OF_ACTIVITY = {
    "threads": "threads",
    "tensor_products": "multiply-adds on tensor cores",
    "plain_products": "multiplications outside tensor cores",
    "overlapped_percent": "percent of overlap between multiplications and copies in flight",
    "copied_percent": "percent of the loaded bytes copied by cp.async",
    "uncopied_bytes": "bytes loaded without cp.async",
    "drains": "waits that empty the pipeline before its last copy",
    "barriers": "barriers that a block passes",
    "global_requests": "global loads and stores by warps",
    "thread_load_bytes": "bytes loaded by the busiest thread",
    "block_sectors": "different sectors loaded by the busiest block",
    "shared_bytes": "bytes of shared memory a block",
    "local_bytes": "bytes of local memory a thread",
    "scratch_bytes": "bytes of scratch memory",
}
_INSTRUCTIONS = re.compile(r"instructions:([a-z][a-z0-9]*(?:\.[\w:]+)*)")
_CACHE_HINT = re.compile(r"L[12]::(?:(?:64|128|256)B|cache_hint|no_allocate|evict_(?:first|last|normal|unchanged))")
_WAVE = re.compile(r"wave_sectors:([1-9][0-9]{0,5})")


def words_for(count: str) -> str:
    if match := _INSTRUCTIONS.fullmatch(count):
        _check_opcode(match[1])
        return f"{match[1]} instructions by warps"
    if match := _WAVE.fullmatch(count):
        return f"sectors loaded if each {match[1]} consecutive blocks share theirs"
    known = _OF_TRAFFIC | _OF_ACTIVITY
    if count not in known:
        raise LabError(
            f"There is no count {count!r}. Choose from: {', '.join(known)}, instructions:OPCODE, wave_sectors:BLOCKS."
        )
    return known[count]


def _check_opcode(opcode: str) -> None:
    """One that can never run would count as 0, and so keep to any budget."""
    name, *modifiers = opcode.split(".")
    if not (known := modifiers_of(name)):
        raise LabError(
            f"There is no count of {opcode!r}: {name} is a branch, or no instruction that the emulator runs."
        )
    for word in modifiers:
        if word not in known and not _CACHE_HINT.fullmatch(word):
            close = "".join(f" Did you mean .{each}?" for each in get_close_matches(word, known, 1))
            raise LabError(f"There is no count of {opcode!r}: the emulator runs no {name} with .{word}.{close}")


class Execution:
    """The counts of one case. It is run only for those that are asked for."""

    def __init__(self, case: Case) -> None:
        self._case = case

    @cached_property
    def traffic(self) -> Traffic:
        return emulated_traffic(self._case)

    def count(self, name: str) -> int:
        if name in _OF_TRAFFIC:
            return getattr(self.traffic, name)
        if match := _WAVE.fullmatch(name):
            # What DRAM would deliver to a GPU that runs so many blocks at a time, and whose L2 holds no more.
            return sum(len(np.unique(pairs // (int(match[1]), 1), axis=0)) for pairs in self._footprints)
        if name == "block_sectors":
            return max((int(np.bincount(pairs[:, 0], minlength=1).max()) for pairs in self._footprints), default=0)
        activity, scratch_bytes = self._observed
        if name == "scratch_bytes":
            return scratch_bytes
        if name == "uncopied_bytes":
            return activity.load_bytes - activity.copied_bytes
        if match := _INSTRUCTIONS.fullmatch(name):
            first, *others = match[1].split(".")
            ran = ((opcode.split("."), times) for opcode, times in activity.opcodes.items())
            return sum(times for words, times in ran if words[0] == first and set(others) <= set(words))
        if name == "overlapped_percent":
            products = activity.overlapped_products / max(1, activity.tensor_products + activity.plain_products)
            return int(100 * min(products, activity.overlapped_bytes / max(1, activity.copied_bytes)))
        if name == "copied_percent":
            return 100 * activity.copied_bytes // max(1, activity.load_bytes)
        return getattr(activity, name)

    @cached_property
    def _observed(self) -> tuple[Activity, int]:
        return self._observe(Activity())

    @cached_property
    def _footprints(self) -> list[np.ndarray]:
        return self._observe(Activity(footprints=[]))[0].footprints or []

    def _observe(self, activity: Activity) -> tuple[Activity, int]:
        """With the bytes of global memory that it had beyond the op's arrays."""
        observer = _Observer(emulated_card(self._case.variant), activity)
        program = Program(observer, self._case.alignment)
        self._case.add_to(program)
        program.run()
        return activity, program.buffer_bytes + observer.variable_bytes


class _Observer(Emulator):
    def __init__(self, card: Card, activity: Activity) -> None:
        super().__init__(card)
        self._activity = activity
        self._variables: dict[object, dict] = {}  # the kernels of one source share its __device__ variables

    @property
    def variable_bytes(self) -> int:
        return sum(array.nbytes for variables in self._variables.values() for array in variables.values())

    def load(self, kernel: Kernel) -> EmulatedKernel:
        variables = self._variables.setdefault(kernel.module, {})
        return ObservedKernel(kernel.ptx, kernel.entry, kernel.sources, variables, self._activity)
