"""Barriers in shared memory, at which arriving and waiting are separate.

The state of one lies in its own eight bytes, so a barrier that was never initialised, or was overwritten, shows.
"""

from collections.abc import Iterator

import numpy as np

from gpt2lab.emulator.faults import FaultError
from gpt2lab.emulator.instructions.batch import Action, Batch, Decoders, Reader, reader
from gpt2lab.emulator.instructions.transfers import address_of
from gpt2lab.emulator.lanes import any_along, compact, first_of, spread
from gpt2lab.emulator.ptx.syntax import TYPES, Instruction, Operand, UnsupportedError
from gpt2lab.emulator.regions import Access, select

decoders = Decoders()
_MOST_ARRIVALS = (1 << 20) - 1
# From the lowest bit: the parity of the open phase, a flag, the arrivals to come, those of a whole phase, and a mark.
_PARITY = 1
_UNSEEN = 2  # a phase has ended, and no wait has noticed yet
_PENDING_SHIFT, _EXPECTED_SHIFT, _MARK_SHIFT = 2, 22, 42
_MARK = 0x1BA221
_SCOPES = "shared shared::cta release acquire relaxed cta cluster"


class _Named:
    """The barriers that the running threads name: `words[index]` is each thread's."""

    def __init__(self, batch: Batch, access: Access, address: tuple[Reader, int]) -> None:
        self.batch = batch
        read_base, offset = address
        self.base, self.offset = read_base(batch), offset
        self.region, words, self.index = batch.memory.locate(access, self.base, offset, batch.mask)
        self.words = words.view(np.int64)

    def states(self) -> np.ndarray:
        states = self.words.take(self.index)
        self.refuse(states >> _MARK_SHIFT != _MARK, "that no mbarrier.init has set up, or that was overwritten since.")
        return states

    def by_address(self, mask: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Each barrier that these threads name, and those that name it."""
        for base in np.unique(select(mask, self.base)[0]).tolist():
            yield base + self.offset, mask & (self.base == base)

    def refuse(self, threads: np.ndarray, why: str) -> None:
        if (threads := threads & self.batch.mask).any():
            detail = f"it uses an mbarrier in shared array {self.region.name} {why}"
            raise FaultError("mbarrier misuse", detail, threads)


def _access(instruction: Instruction) -> Access:
    """To the race detector, setting a barrier up is a write, and every use is a read."""
    return Access(instruction, "store" if instruction.has("init") else "load", "shared", 8)


@decoders.register("mbarrier", "init inval arrive arrive_drop noComplete test_wait try_wait parity " + _SCOPES)
def _mbarrier(instruction: Instruction) -> Action:
    if instruction.has("init", "inval"):
        return _initialise(instruction)
    if instruction.has("test_wait", "try_wait"):
        return _test(instruction)
    if not instruction.has("arrive", "arrive_drop"):
        raise UnsupportedError
    return arrive(instruction, *instruction.operands)


def _initialise(instruction: Instruction) -> Action:
    access, address = _access(instruction), address_of(instruction.operands[0])
    read_count = reader(instruction.operands[1] if instruction.has("init") else 1, TYPES["u32"])
    mark = _MARK << _MARK_SHIFT if instruction.has("init") else 0

    def initialise(batch: Batch) -> None:
        named, count = _Named(batch, access, address), read_count(batch).astype(np.int64)
        named.refuse((count < 1) | (count > _MOST_ARRIVALS), f"with a count that is not from 1 to {_MOST_ARRIVALS:,}.")
        places, counts = select(batch.mask, named.index, count)
        named.words[places] = mark | counts << _EXPECTED_SHIFT | counts << _PENDING_SHIFT
        batch.memory.changes += 1

    return initialise


def arrive(instruction: Instruction, result: Operand, barrier: Operand, count: Operand = 1) -> Action:
    """Each running thread arrives `count` times. Its result names the phase, for a wait without `.parity`."""
    access, address, read_count = _access(instruction), address_of(barrier), reader(count, TYPES["u32"])

    def arrive(batch: Batch) -> None:
        named = _Named(batch, access, address)
        states = named.states()
        index = spread(named.index, batch.shape)
        named_places, counts = select(batch.mask, index, read_count(batch))
        places, which = np.unique(named_places, return_inverse=True)
        arrivals = np.bincount(which, counts).astype(np.int64)
        before = named.words[places]
        expected = before >> _EXPECTED_SHIFT & _MOST_ARRIVALS
        pending = (before >> _PENDING_SHIFT & _MOST_ARRIVALS) - arrivals
        if (surplus := (pending < 0) | (before & _UNSEEN != 0) & (arrivals > 0)).any():
            threads = batch.mask & np.isin(index, places[surplus])
            count = first_of(threads, states >> _EXPECTED_SHIFT & _MOST_ARRIVALS)
            why = f"that gets too many arrivals: more than its count of {count} before any wait has seen the phase end."
            named.refuse(threads, why)
        ended = (pending == 0) & (arrivals > 0)
        after = before - (arrivals << _PENDING_SHIFT)
        if instruction.has("arrive_drop"):  # later phases do not wait for these threads
            after, expected = after - (arrivals << _EXPECTED_SHIFT), expected - arrivals
        named.words[places] = np.where(ended, after + (expected << _PENDING_SHIFT) ^ (_PARITY | _UNSEEN), after)
        batch.memory.changes += 1
        batch.meetings += bool(ended.any())
        if races := batch.memory.races:
            flipped = (named.words.take(named.index) ^ states) & _PARITY != 0
            for key, threads in named.by_address(batch.mask):
                races.arrive(key, threads, any_along(threads & flipped, (1, 2)), for_copies=instruction.name == "cp")
        batch.write(result, states & _PARITY)

    return arrive


def _test(instruction: Instruction) -> Action:
    result, barrier, phase = instruction.operands[:3]  # a try_wait may also say how long to sleep
    access, address, read_phase = _access(instruction), address_of(barrier), reader(phase, TYPES["u32"])

    def test(batch: Batch) -> None:
        named = _Named(batch, access, address)
        ended = (named.states() ^ read_phase(batch)) & _PARITY != 0
        passing = batch.mask & ended
        if passing.any():
            named.words[select(passing, named.index)[0]] &= ~_UNSEEN
            if races := batch.memory.races:
                for key, threads in named.by_address(passing):
                    races.pass_wait(key, threads)
        batch.polls[instruction] = b""
        batch.is_polling |= bool((batch.mask & ~ended).any())
        batch.write(result, compact(ended))

    return test
