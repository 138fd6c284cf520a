"""Reports a use of a wgmma's sums before the wait that covers it.

The compiler believes that the sums are there at once, and may copy them from register to register. ptxas removes such
copies, so here a copy only passes on that they are unfinished.
"""

from dataclasses import replace

import numpy as np

from gpt2lab.emulator.faults import FaultError
from gpt2lab.emulator.instructions.batch import Action, Batch, Unfinished
from gpt2lab.emulator.instructions.steps import Step
from gpt2lab.emulator.lanes import compact, uniform
from gpt2lab.emulator.ptx.syntax import Instruction


def with_unfinished_sums(steps: list[Step]) -> list[Step]:
    code = [step.instruction for step in steps]
    sums = {register.index for each in code if each.name == "wgmma" for register in each.written}
    if not sums:
        return steps
    moves = [({r.index for r in each.read}, {r.index for r in each.written}) for each in code if each.name == "mov"]
    while more := {index for read, written in moves if read & sums for index in written} - sums:
        sums |= more

    def matters(each: Instruction) -> bool:
        return each.name == "wgmma" or any(register.index in sums for register in each.read + each.written)

    return [replace(step, action=_watched(step)) if matters(step.instruction) else step for step in steps]


def _watched(step: Step) -> Action:
    instruction, action = step.instruction, step.action
    written = [each.index for each in instruction.written]
    is_product, is_wait = instruction.has("mma_async"), instruction.has("wait_group")
    read = [each.index for each in instruction.read if not (is_product and each.index in written)]
    touched = frozenset(read + written)

    def run(batch: Batch) -> None:
        engines, unfinished = batch.memory.races and batch.memory.races.engines, batch.unfinished
        if not engines or (not is_product and not is_wait and touched.isdisjoint(unfinished)):
            action(batch)
            return
        inputs = [unfinished[index] for index in read if index in unfinished]
        for each in inputs if instruction.name != "mov" else ():
            if (early := batch.mask & (each.started > engines.wgmmas.done)).any():
                detail = (
                    "it uses the sums of a wgmma that may not have finished. First commit its group and wait for it "
                    "with wgmma.wait_group. If the code does, keep the compiler from moving this use above the wait."
                )
                raise FaultError("missing wgmma wait", detail, early, also=("The wgmma is at:", each.wgmma))
        action(batch)
        if is_wait:
            kinds = {id(each): each for each in unfinished.values()}
            done = {key for key, each in kinds.items() if (each.started <= engines.wgmmas.done).all()}
            batch.unfinished = {index: each for index, each in unfinished.items() if id(each) not in done}
        elif is_product:
            _set(batch, written, Unfinished(uniform(engines.now, np.int32), instruction))
        else:
            _set(batch, written, inputs[0] if inputs and instruction.name == "mov" else None)

    return run


def _set(batch: Batch, registers: list[int], new: Unfinished | None) -> None:
    """In the running threads. Registers that were alike stay alike."""
    merged: dict[int, tuple[Unfinished | None, Unfinished]] = {}
    for index in registers:
        old = batch.unfinished.get(index)
        if (either := new or old) is None:
            continue
        if id(old) not in merged:
            started = np.where(batch.mask, new.started if new else 0, old.started if old else 0)
            merged[id(old)] = old, Unfinished(compact(started), either.wgmma)
        batch.unfinished[index] = merged[id(old)][1]
