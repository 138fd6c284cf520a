"""Puts a race into words, with the advice that fits it."""

from dataclasses import dataclass
from enum import IntEnum

from gpt2lab.emulator.analysis.flags import Reach
from gpt2lab.emulator.faults import Finding, Site
from gpt2lab.emulator.ptx.dataflow import Role
from gpt2lab.emulator.regions import Access, Region

_VERBS = {"load": "reads", "store": "writes", "copy": "writes", "atomic": "updates"}


class Distance(IntEnum):
    """How far apart two threads are, and so what it takes to order them."""

    SAME_WARP = 1
    SAME_BLOCK = 2
    OTHER_BLOCK = 3


@dataclass(frozen=True)
class Party:
    site: Site
    access: Access
    role: Role


@dataclass(frozen=True, kw_only=True)
class Race:
    later: Party
    earlier: Party
    region: Region
    byte: int
    distance: Distance
    reach: Reach = Reach.NONE  # how far flags vouch for the earlier access
    is_crowded: bool = False  # several threads write one address in the later instruction
    has_waits: bool = False  # the kernel has a loop that waits for other blocks
    is_unawaited: bool = False  # the earlier access is a copy that nobody has waited for

    @property
    def may_be_harmless(self) -> bool:
        """If the read's value is dropped: see racy_reads.py."""
        has_read = Role.READ in (self.later.role, self.earlier.role)
        return has_read and self.region.space == "global" and self.reach < Reach.KNOWN and not self.is_crowded

    def finding(self) -> Finding:
        touch = f"it {_VERBS[self.later.access.kind]} byte {self.byte} of {self.region.space} array {self.region.name}"
        other = "a thread of another block" if self.distance is Distance.OTHER_BLOCK else "another thread"
        theirs = f"{other} {_VERBS[self.earlier.access.kind]}"
        if self.is_unawaited:
            kind = "missing cp.async wait"
            why = "a cp.async may still be writing. First commit the copy's group and wait for it, or for its mbarrier."
        elif self.later.access.instruction.has("nc"):
            kind = "stale read"
            why = (
                "this launch has written. A load through __ldg or a const __restrict__ pointer may give the old value, "
                "whatever barriers come between. Use a plain pointer."
            )
        elif self.reach >= Reach.KNOWN:
            kind, why = "missing fence", f"{theirs} before it sets a flag or a count. {self._advice_on_fences()}"
        else:
            kind, why = f"{self.region.space}-memory race", f"{theirs}, with nothing to order the two. {self._advice()}"
        # Where a barrier is the advice, threads that are further apart may yet turn out to race, and need another.
        furthest = Distance.SAME_BLOCK if self.region.space == "shared" else Distance.OTHER_BLOCK
        may_widen = kind.endswith("race") and self.distance < furthest and not self.is_crowded
        rank = self.distance if may_widen else None
        return Finding(kind, f"{touch}, which {why}", self.later.site, self.earlier.site, rank=rank)

    def _advice_on_fences(self) -> str:
        if self.reach is Reach.FENCED_FOR_BLOCK:
            return "Its fence reaches only its own block. Use __threadfence()."
        fence = "__threadfence()" if self.distance is Distance.OTHER_BLOCK else "__threadfence_block()"
        advice = f"Put {fence} between the two, or set the flag with a release."
        # An atomic counts as a flag of its own, so the barrier that it lacks shows as a missing fence too.
        if self.earlier.role is Role.ATOMIC:
            advice += " If one thread sets the flag for its block, __syncthreads() must come before that."
        return f"With no fence, the flag can arrive first. {advice}"

    def _advice(self) -> str:
        roles = {self.later.role, self.earlier.role}
        if Role.BLOCK_ATOMIC in roles and roles <= {Role.BLOCK_ATOMIC, Role.ATOMIC, Role.POLL}:
            return "An atomic of block scope is atomic only within its block. Use the one without _block."
        if self.is_crowded:
            return (
                "Several threads write this element. Give each element one owner, or use an atomic such as atomicAdd."
            )
        if self.distance is Distance.OTHER_BLOCK and self.region.space == "shared":
            return "Put the cluster's barrier between them."
        if self.distance is not Distance.OTHER_BLOCK:
            return f"Put {'__syncwarp() or ' * (self.distance is Distance.SAME_WARP)}__syncthreads() between them."
        if roles == {Role.POLL, Role.WRITE} or (roles == {Role.ATOMIC, Role.WRITE} and self.has_waits):
            return "Write a flag with an atomic, or through a volatile pointer."
        if self.reach is Reach.SENT_LATER:
            return (
                "That block sets a flag or a count, but the thread that sets it does not wait for this access. "
                "Put __syncthreads() before the flag is set."
            )
        if roles == {Role.ATOMIC, Role.WRITE}:
            return (
                "Blocks run in any order, so the plain store may come after the atomic and undo it. Set the starting "
                "value in an earlier launch, and change it here only with atomics."
            )
        if roles == {Role.ATOMIC, Role.READ}:
            return (
                "Blocks run in any order, so the read may miss their updates. Read the total in a later launch, or "
                "count the blocks that are done, with __threadfence() and an atomic, and let the last one read it."
            )
        return (
            "Blocks run in any order, and no barrier joins them. Give each element one owner, use an atomic, split "
            "the work into two launches, or hand the data over with __threadfence() and a flag."
        ) + " If a wait is meant to do that, it ends too soon: look at the count that it waits for." * self.has_waits
