"""How long a warp takes with a multiprocessor to itself: it issues in order, and waits for the results it needs."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from gpt2lab.emulator.instructions.transfers import space_of
from gpt2lab.emulator.ptx.syntax import Address, Instruction
from gpt2lab.emulator.sampling.sample import Sample
from gpt2lab.emulator.sampling.slicing import is_access

Shares = defaultdict[Instruction, float]

_TIMED_VISITS = 6  # of a basic block. Later ones take as long as the last of these
_SHORT_BRANCH = 16  # instructions
_UNROLL, _SHORT_LOOP = 4, 80  # ptxas unrolls a short loop of one basic block again, so that its loads overlap


class Timing(NamedTuple):
    """Of one instruction, in cycles."""

    busy: float  # until the warp can issue its next
    unit: str  # that it keeps longest
    hold: float  # until that unit takes this warp's next
    latency: float  # until its result is there


@dataclass
class Duration:
    """Of one visit to a basic block."""

    busy: float = 0
    waits: Shares = field(default_factory=lambda: defaultdict(float))  # by the instruction that is waited for

    @property
    def waiting(self) -> float:
        return sum(self.waits.values())


class Chain:
    """Follows the first visits of each basic block. Within one, the compiler moves each instruction up."""

    def __init__(self, sample: Sample, timing: Callable[[Instruction], Timing], is_unrolled: bool) -> None:
        self._timing, self._now = timing, 0.0
        self._ready: dict[int, tuple[float, Instruction]] = {}  # by register
        self._groups: defaultdict[str, list[tuple[float, Instruction]]] = defaultdict(list)  # of work in flight
        self._free: defaultdict[str, float] = defaultdict(float)  # when each unit is
        self._open: dict[str, tuple[float, Instruction]] = {}
        visits: defaultdict[int, list[Duration]] = defaultdict(list)
        ran = [each.any() for each in sample.counts]
        ends = _straightened(sample)
        for at in filter(ends.__contains__, sample.trace):
            if len(visits[at]) == _TIMED_VISITS:
                continue
            blocks = [block for block, runs in zip(sample.code[at : ends[at] + 1], ran[at:], strict=False) if runs]
            code = [each for block in blocks for each in block if each.name != "bra" or block is blocks[-1]]
            is_short_loop = at in sample.successors[ends[at]] and len(code) < _SHORT_LOOP
            copies = _UNROLL if is_unrolled and is_short_loop and _has_fixed_step(code) else 1
            visits[at].append(_mean([self._visit(code[:-1] * (copies - 1) + code)], copies))
        self.durations: Mapping[int, Duration] = {
            at: _mean(each[len(each) // 2 :], len(each) - len(each) // 2) for at, each in visits.items()
        }

    def _visit(self, code: list[Instruction]) -> Duration:
        """Each run of an instruction is known by its place, since an unrolled loop has it several times."""
        makers: dict[int, int] = {}
        earliest: list[float] = []
        needs: list[list[int]] = []
        stores: dict[str | None, int] = {}  # the latest, by space
        fence: list[int] = []
        for at, instruction in enumerate(code):
            needed = [makers[each.index] for each in instruction.read if each.index in makers]
            older = [self._ready[each.index][0] for each in instruction.read if each.index in self._ready]
            follows = list(range(fence[0] if fence else 0, at)) if _is_fence(instruction) else fence
            if is_access(instruction) and (store := stores.get(space_of(instruction))) is not None:
                follows = [*follows, store] if _may_alias(instruction, code[store]) else follows
            starts = [earliest[each] + self._timing(code[each]).latency for each in needed]
            earliest.append(max([self._now, *older, *starts, *(earliest[each] for each in follows)]))
            needs.append(needed)
            makers |= {each.index: at for each in instruction.written}
            if instruction.name in ("st", "atom", "red"):
                stores[space_of(instruction)] = at
            fence = [at] if _is_fence(instruction) else fence

        duration, done = Duration(), dict[int, tuple[float, Instruction]]()
        for at in sorted(range(len(code)), key=earliest.__getitem__):
            instruction, timing = code[at], self._timing(code[at])
            results = [done[each] for each in needs[at]]
            results += [self._ready[each.index] for each in instruction.read if each.index in self._ready]
            results += self._awaited(instruction, timing)
            if results and timing.busy and (latest := max(results, key=lambda each: each[0]))[0] > self._now:
                duration.waits[latest[1]] += latest[0] - self._now
                self._now = latest[0]
            start = max(self._now, self._free[timing.unit])
            self._free[timing.unit] = start + timing.hold
            if not instruction.has("mma_async"):  # a wgmma queues, and the warp goes on
                duration.busy, self._now = duration.busy + start - self._now, start
            own = self._now + timing.latency + timing.hold * (not instruction.has("mma_async")), instruction
            done[at] = own if timing.busy else max([own, *results], key=lambda each: each[0])
            self._now += timing.busy
            duration.busy += timing.busy
        self._ready |= {register: done[at] for register, at in makers.items()}
        return duration

    def _awaited(self, instruction: Instruction, timing: Timing) -> list[tuple[float, Instruction]]:
        """What it waits for besides its registers: its own end, or a group of asynchronous copies or products."""
        if (kind := instruction.name) in ("cp", "wgmma") and not instruction.has("bulk"):
            if instruction.has("global", "mma_async"):
                self._open[kind] = max(self._now, self._free[timing.unit]) + timing.hold + timing.latency, instruction
            if instruction.has("commit_group", "wait_all"):
                self._groups[kind].append(self._open.pop(kind, (0, instruction)))
            if instruction.has("wait_group", "wait_all"):
                left = instruction.operands[0] if instruction.operands else 0
                assert isinstance(left, int)
                return self._groups[kind][-left - 1 :][: len(self._groups[kind]) > left]
        if instruction.name in ("bar", "barrier", "membar", "fence", "bra", "brx", "mbarrier"):
            return [(self._now + timing.latency, instruction)]
        return []


def _straightened(sample: Sample) -> dict[int, int]:
    """The first and the last basic block of each run of them in which ptxas turns the branches into predicates."""
    entries = Counter(to for successors in sample.successors for to in successors)
    ends, first, at = {}, 0, 0
    while at < len(sample.code):
        skips_one = sample.successors[at] == [at + 2, at + 1] and sample.successors[at + 1] == [at + 2]
        if skips_one and len(sample.code[at + 1]) <= _SHORT_BRANCH and entries[at + 1] + entries[at + 2] == 3:
            at += 2
        else:
            ends[first] = at
            first = at = at + 1
    return ends


def _has_fixed_step(loop: list[Instruction]) -> bool:
    """A loop that steps by a variable, such as blockDim.x, would need a division to count its laps. It stays rolled."""
    makers = {register.index: each for each in loop for register in each.written}
    tests = [makers[each.index] for each in loop[-1].read if each.index in makers]
    steps = [makers[each.index] for test in tests for each in test.read if each.index in makers]
    return not any(each.name == "add" and not isinstance(each.operands[2], int) for each in steps)


def _is_fence(instruction: Instruction) -> bool:
    """Nothing is moved across it."""
    is_wait = instruction.has("wait_group", "wait_all", "commit_group", "wait")
    return is_wait or instruction.name in ("bar", "barrier", "membar", "fence", "mbarrier", "bra", "brx", "exit")


def _may_alias(access: Instruction, store: Instruction) -> bool:
    """Not if the data is read-only, or if both add different constants to one register."""
    ours, theirs = (next(each for each in one.operands if isinstance(each, Address)) for one in (access, store))
    return not access.has("nc") and (ours.base != theirs.base or ours.offset == theirs.offset)


def _mean(durations: list[Duration], count: int) -> Duration:
    mean = Duration(sum(each.busy for each in durations) / count)
    for each in durations:
        for instruction, cycles in each.waits.items():
            mean.waits[instruction] += cycles / count
    return mean
