"""Puts the faults of engines.py into words. `here` is the access that is named first, and `there` the other."""

from gpt2lab.emulator.faults import Finding, Site
from gpt2lab.emulator.ptx.syntax import Instruction


def not_landed(here: Site, there: Site, place: str, kind: str, wait: Instruction | None) -> Finding:
    """`wait` is the last that any thread has passed at the copy's mbarrier."""
    detail = f"{_does(here, kind)} {place} before the bulk copy to it is sure to have landed. "
    if wait is None:
        return Finding("missing bulk copy wait", f"{detail}First wait at the copy's mbarrier.", here, there)
    detail += (
        "It has not waited for the phase of the mbarrier that counts this copy. Every thread that uses the tile must "
        "wait, each time, and the parity must flip with each use of the barrier."
    )
    return Finding("missing bulk copy wait", detail, here, there, also=("The last wait at that barrier was:", wait))


def refilled(here: Site, there: Site, place: str) -> Finding:
    detail = (
        f"its bulk copy writes {place} before the last copy to it is sure to have landed and been used. First wait "
        "until the stage's readers have released it, in every block that the copy goes to."
    )
    return Finding("tile still in use", detail, here, there)


def clash(here: Site, there: Site, place: str, kind: str, earlier: str) -> Finding:
    detail = f"{_does(here, kind)} {place}, which "
    if there.instruction.name == "wgmma":
        detail += "a wgmma may still be reading. Release a stage only after the wgmma.wait_group that covers its group."
    elif there.instruction.has("bulk"):
        detail += (
            "a bulk copy may still be reading. The thread that started it must commit its group and wait with "
            "cp.async.bulk.wait_group.read, and a barrier must follow."
        )
    else:
        verb = "reads" if earlier == "load" else "writes"
        detail += f"another thread {verb}, with nothing to order the two. Put a barrier between them."
        return Finding("shared-memory race", detail, here, there)
    return Finding("tile still in use", detail, here, there)


def unfenced(here: Site, there: Site, place: str) -> Finding:
    detail = (
        f"{_does(here, 'load')} {place}, and may miss what an ordinary store has put there. Each writing thread needs "
        "fence.proxy.async after its stores, and before the barrier."
    )
    return Finding("missing proxy fence", detail, here, there)


def unawaited(here: Site, there: Site, place: str) -> Finding:
    detail = f"it uses {place}, which a cp.async may still be writing. First commit the copy's group and wait for it."
    return Finding("missing cp.async wait", detail, here, there)


def left_too_soon(here: Site, owner: int) -> Finding:
    if here.block == owner:
        detail = (
            "its block ends, and gives up its shared memory, while this copy may still be using it. Before the end, "
            "wait at a load's mbarrier, or for a store's group with cp.async.bulk.wait_group.read."
        )
    else:
        detail = (
            "it uses the shared memory of another block of its cluster, which may have ended by then. That block must "
            "wait for this access: at the cluster's barrier, or at an mbarrier."
        )
    return Finding("block left too soon", detail, here)


def not_started(here: Site, owner: int) -> Finding:
    detail = (
        "it uses the shared memory of another block of its cluster, which may not have started. Meet at the cluster's "
        "barrier first."
    )
    return Finding("missing cluster barrier", detail, here)


def _does(site: Site, kind: str) -> str:
    instruction = site.instruction
    who = "its wgmma" if instruction.name == "wgmma" else "its bulk copy" if instruction.has("bulk") else "it"
    return f"{who} {'reads' if kind == 'load' else 'writes'}"
