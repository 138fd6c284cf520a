"""Holds a kernel to Hopper's two rules for registers: the fence before a wgmma, and the counts of setmaxnreg."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gpt2lab.emulator.faults import FaultError
from gpt2lab.emulator.instructions.batch import Batch
from gpt2lab.emulator.instructions.steps import Step
from gpt2lab.emulator.lanes import WARP, compact, spread
from gpt2lab.emulator.ptx.dataflow import Dataflow
from gpt2lab.emulator.ptx.syntax import Instruction, Register, leaves

_COUNTS = range(24, 257, 8)


def with_wgmma_fences(steps: list[Step], dataflow: Dataflow) -> list[Step]:
    """A fence must come before a thread's first wgmma, and after other instructions have set a wgmma's registers.

    The compiler may move such an instruction past the fence. So any fence since the thread's last wait will do, unless
    the source too has the instruction between that fence and the wgmma.
    """
    products = [step.instruction for step in steps if step.instruction.has("mma_async")]
    if not products:
        return steps
    setters = {each: _setters(each, dataflow) for each in products}
    all_setters = set[Instruction]().union(*setters.values())

    def note_setter(batch: Batch, instruction: Instruction) -> None:
        batch.set_since_wait[instruction] = batch.set_since_fence[instruction] = batch.mask

    def check(batch: Batch, instruction: Instruction) -> None:
        if instruction.has("fence"):
            batch.never_fenced = compact(batch.never_fenced & ~batch.mask)
            batch.unfenced = compact(batch.unfenced & ~batch.mask)
            batch.set_since_fence, batch.last_fence = {}, instruction
        elif instruction.has("wait_group"):
            batch.unfenced, batch.set_since_wait = compact(batch.unfenced | batch.mask), {}
        elif instruction in setters and (unfenced := batch.mask & batch.unfenced).any():
            if (first := unfenced & batch.never_fenced).any():
                raise FaultError("missing wgmma fence", "its first wgmma needs a wgmma.fence before it.", first)
            for setter, threads in batch.set_since_wait.items():
                if setter in setters[instruction] and (late := unfenced & threads).any():
                    detail = "its wgmma takes registers that were set since the last wait. Put a wgmma.fence between."
                    raise FaultError("missing wgmma fence", detail, late, also=("They are set at:", setter))
        elif instruction in setters and batch.last_fence:
            for setter, threads in batch.set_since_fence.items():
                is_late = setter in setters[instruction] and _lies_between(batch.last_fence, setter, instruction)
                if is_late and (late := batch.mask & threads).any():
                    detail = "its wgmma takes registers that were set after the wgmma.fence. Set them before it."
                    raise FaultError("missing wgmma fence", detail, late, also=("They are set at:", setter))

    def watched(step: Step) -> Step:
        if step.instruction.name == "wgmma":
            return _preceded(step, check)
        return _preceded(step, note_setter) if step.instruction in all_setters else step

    return list(map(watched, steps))


def _lies_between(fence: Instruction, setter: Instruction, product: Instruction) -> bool:
    """By their lines, from the outermost caller in. A constant has no line of its own."""
    first, middle, last = ([(at.file, at.line) for at in reversed(each.locations)] for each in (fence, setter, product))
    return setter.has_own_line and setter.name != "mov" and first < middle < last


def _setters(product: Instruction, dataflow: Dataflow) -> set[Instruction]:
    """The other instructions that make its sums, or its A. ptxas removes a copy, so that is looked through."""
    sums, a = product.operands[:2]
    makers = dataflow.sources([sums, a if isinstance(a, tuple) else None], through=_is_copy)
    return {each for each in makers if each.name != "wgmma" and not _is_copy(each)}


def _is_copy(instruction: Instruction) -> bool:
    return instruction.name == "mov" and any(isinstance(each, Register) for each in leaves(instruction.operands[1]))


def with_register_counts(steps: list[Step], most_registers: int | None) -> list[Step]:
    """`most_registers` is what the kernel's bounds allow a thread. With none, ptxas ignores a valid setmaxnreg."""
    code = (step.instruction for step in steps)
    counts = {each: count for each in code if each.name == "setmaxnreg" and isinstance(count := each.operands[0], int)}
    if not counts:
        return steps
    at_start = min(most_registers or 0, max(counts.values()))
    fewest = min([at_start, *(count for each, count in counts.items() if each.has("dec"))])
    most = max([at_start, *(count for each, count in counts.items() if each.has("inc"))])

    def check(batch: Batch, instruction: Instruction) -> None:
        count, grows = counts[instruction], instruction.has("inc")
        threads = batch.mask
        if count not in _COUNTS:
            detail = f"setmaxnreg takes a multiple of 8 from 24 to 256, not {count}."
        elif not at_start:
            return
        elif count < fewest if grows else count > most:
            detail = (
                f"a thread starts with {at_start} registers, and cannot {'grow' if grows else 'shrink'} to {count}. "
                "Use .dec to hand registers over, and .inc to take them."
            )
        else:
            warps = spread(batch.mask[..., :1], (*batch.shape[:2], 1)).sum(axis=1, keepdims=True)
            needed, held = (warps * count + (batch.shape[1] - warps) * fewest) * WARP, batch.shape[1] * at_start * WARP
            threads = batch.mask & (needed > held) & grows
            detail = (
                f"it waits for ever for {count} registers a thread. The block has {held:,}, which is {at_start} a "
                f"thread, and would need {np.max(needed):,} even with its other warps at {fewest}. Ask for fewer."
            )
        if threads.any():
            raise FaultError("wrong register count", detail, threads)

    return [_preceded(step, check) if step.instruction in counts else step for step in steps]


def _preceded(step: Step, check: Callable[[Batch, Instruction], None]) -> Step:
    instruction, action = step.instruction, step.action

    def run(batch: Batch) -> None:
        check(batch, instruction)
        action(batch)

    return replace(step, action=run)
