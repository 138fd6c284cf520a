"""Prepares a parsed kernel for the scheduler, and refuses it if the emulator lacks one of its instructions."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from gpt2lab.emulator.faults import place
from gpt2lab.emulator.instructions import (
    arithmetic,
    bits,
    bulk_copies,
    clusters,
    debugging,
    mbarriers,
    tensor,
    transfers,
    warps,
    wgmma,
)
from gpt2lab.emulator.instructions.batch import Action, Batch, Reader, reader, special_registers
from gpt2lab.emulator.ptx.dataflow import Dataflow
from gpt2lab.emulator.ptx.flow import barriers_before, in_reconverging_order, live_registers, successors_of
from gpt2lab.emulator.ptx.syntax import TYPES, Function, Instruction, Symbol, UnsupportedError, leaves
from gpt2lab.emulator.regions import DYNAMIC_SHARED_BYTES
from gpt2lab.errors import NotEmulatedError

_FAMILIES = [
    each.decoders for each in (arithmetic, bits, transfers, mbarriers, warps, tensor, wgmma, clusters, debugging)
]
_BARRIER_MODIFIERS = {"sync", "arrive", "wait", "red", "popc", "and", "or", "pred", "u32", "aligned"}
_BARRIER_MODIFIERS |= {"warp", "cta", "cluster", "relaxed", "release", "acquire"}
_CLOCKS = {"%clock", "%clock64"}
_HOPPER_ONLY = {"wgmma", "setmaxnreg"}
_FROM_HOPPER_ON = {"stmatrix", "elect", "mapa", "griddepcontrol", "bulk", "cluster", "try_wait", "expect_tx"}
GRID_WORKSPACE = "%envreg1", "%envreg2"  # the halves of the address at which grid.sync() counts its blocks
_SPECIAL_REGISTERS = {*special_registers((1, 1, 1), (1, 1, 1), range(1), multiprocessors=1), DYNAMIC_SHARED_BYTES}


@dataclass(slots=True)
class Step:
    """An instruction, ready to run."""

    instruction: Instruction
    kind: str  # "plain", "warp" (waits for the lanes in `operand`), "barrier", "branch" or "exit"
    action: Action
    operand: Reader | None  # also a barrier's predicate, or a branch's index into its targets
    guard: Reader | None
    successors: list[int]  # the targets of a branch come first
    live: int  # a bit for each register that is needed on arrival
    dying: tuple[int, ...]  # the registers that nothing after it needs
    barriers: frozenset[int]  # for a store, the barriers that come before it in the source
    # For a branch: the threads that take neither side, if any, and where they go on. See execution/undefined.py.
    bypass: Callable[[Batch], tuple[int, np.ndarray] | None] | None = None


def prepare(function: Function) -> list[Step]:
    code = transfers.with_vector_atomics_split(clusters.with_async_stores_split(function.instructions))
    code = in_reconverging_order(code)
    _check_target(code, function.target)
    live = live_registers(code)
    steps = []
    refused: dict[str, Instruction] = {}
    known = {*_SPECIAL_REGISTERS, *GRID_WORKSPACE, *function.variables}
    if not any(each.name == "nanosleep" for each in code):
        known.remove("%globaltimer")  # it stands still, which harms only a wait's choice of how long to sleep
    if timers := [each for each in code if _reads_clock(each)]:
        dataflow = Dataflow(code)
        if all(dataflow.ends_of(each) <= {"bra"} for each in timers):  # they make pauses, and time nothing
            known |= _CLOCKS
    for instruction, successors, needed, before in zip(
        code, successors_of(code), live, barriers_before(code), strict=True
    ):
        for name in symbols_in(instruction) - known:
            refused.setdefault(name, instruction)
        try:
            kind, action, operand = decode(instruction)
        except UnsupportedError:
            refused.setdefault(instruction.opcode, instruction)
            continue
        touched = {register.index for register in instruction.read + instruction.written}
        dying = tuple(index for index in touched if not any(live[later] >> index & 1 for later in successors))
        guard = reader(instruction.guard, TYPES["pred"]) if instruction.guard else None
        # The compiler may join a store after a barrier with one before an early return. Such a store has no line.
        barriers = before if instruction.name in ("st", "atom", "red") and instruction.has_own_line else frozenset()
        steps.append(Step(instruction, kind, action, operand, guard, successors, needed, dying, barriers))
    if refused:
        listed = "; ".join(f"{name} (at {place(instruction)})" for name, instruction in refused.items())
        raise NotEmulatedError(f"The emulator does not support {listed}. This kernel needs a GPU.")
    return steps


def _check_target(code: list[Instruction], target: str) -> None:
    """ptxas refuses these, but it never sees the PTX that the emulator runs."""
    if target == "sm_90a":
        return
    lacking = _HOPPER_ONLY | (_FROM_HOPPER_ON if int(re.sub(r"\D", "", target)) < 90 else set())
    for each in code:
        is_stand_in = any(
            "_not_supported_before_SM_90" in name for name in (each.opcode, *symbols_in(each))
        )  # libcu++'s
        if each.name in lacking or not lacking.isdisjoint(each.modifiers) or is_stand_in:
            raise NotEmulatedError(
                f"{each.opcode} (at {place(each)}) needs a Hopper GPU, and the kernel is compiled for {target}. Have "
                'the emulator stand for one: with gpu="H100" in `emulate`, and elsewhere with device="emulator:H100".'
            )


def _reads_clock(instruction: Instruction) -> bool:
    return (
        instruction.name == "mov" and isinstance(source := instruction.operands[1], Symbol) and source.name in _CLOCKS
    )


def symbols_in(instruction: Instruction) -> set[str]:
    return {leaf.name for leaf in leaves(instruction.operands) if isinstance(leaf, Symbol)}


def modifiers_of(name: str) -> set[str]:
    """All that the emulator takes with an instruction of this name. None for a branch, an exit or an unknown name."""
    known = (
        _BARRIER_MODIFIERS if name in ("bar", "barrier") else {"mbarrier", "arrive", "noinc"} if name == "cp" else ()
    )
    return set(known).union(*(family.modifiers_of(name) for family in (*_FAMILIES, bulk_copies.decoders)))


def decode(instruction: Instruction) -> tuple[str, Action, Reader | None]:
    name, operands = instruction.name, instruction.operands
    if name in ("bra", "brx"):
        return "branch", _no_action, reader(operands[0], TYPES["u32"]) if operands else None
    if name == "exit":
        return "exit", _no_action, None
    if name in ("bar", "barrier"):
        return _decode_barrier(instruction)
    if _reads_clock(instruction):
        return "plain", transfers.read_clock(instruction), None
    if name == "cp" and instruction.has("bulk"):
        return "plain", bulk_copies.decoders.decode(instruction), None
    if name == "cp" and instruction.modifiers[:3] == ["async", "mbarrier", "arrive"]:
        # Without .noinc it first adds an arrival to wait for, and the copies here have landed already.
        return "plain", mbarriers.arrive(instruction, None, operands[0], int(instruction.has("noinc"))), None
    for family in _FAMILIES:
        if instruction in family:
            action = family.decode(instruction)
            if not instruction.has("sync"):
                return "plain", action, None
            return "warp", action, reader(-1 if instruction.has("aligned") else operands[-1], TYPES["u32"])
    raise UnsupportedError


def _decode_barrier(instruction: Instruction) -> tuple[str, Action, Reader | None]:
    operands = instruction.operands
    if instruction.has("cluster"):
        if instruction.has("arrive"):
            return "plain", partial(clusters.arrive, is_relaxed=instruction.has("relaxed")), None
        return "barrier", clusters.pass_barrier, None
    if instruction.has("warp"):
        return "warp", warps.warp_barrier(instruction), reader(operands[0], TYPES["u32"])
    if instruction.has("sync", "arrive"):
        return "barrier", _no_action, None
    if instruction.has("red") and len(operands) == 3:
        return "barrier", warps.block_vote(instruction), None
    raise UnsupportedError


def _no_action(batch: object) -> None:
    """The scheduler does all that this instruction asks for."""
