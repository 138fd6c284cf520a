"""Barriers in shared memory, at which arriving and waiting are separate, and which can count a copy's bytes.

The state of one lies in its own eight bytes, so a barrier that was never initialised, or was overwritten, shows. Only
the bytes that it still expects are kept aside, in `Batch.owed`.
"""

from collections.abc import Iterator

import numpy as np

from gpt2lab.emulator.faults import FaultError
from gpt2lab.emulator.instructions.batch import Action, Batch, Decoders, reader
from gpt2lab.emulator.instructions.transfers import address_of
from gpt2lab.emulator.lanes import compact, first_of, spread, uniform
from gpt2lab.emulator.ptx.syntax import TYPES, Instruction, Operand, UnsupportedError
from gpt2lab.emulator.regions import Access, select

decoders = Decoders()
_MOST = (1 << 20) - 1  # arrivals, or bytes
# From the lowest bit: the parity of the open phase, a flag, the arrivals to come, those of a whole phase, and a mark.
_PARITY = 1
_UNSEEN = 2  # a phase has ended, and no wait has noticed yet
_PENDING_SHIFT, _EXPECTED_SHIFT, _MARK_SHIFT = 2, 22, 42
_MARK = 0x1BA221
_SCOPES = "shared shared::cta shared::cluster release acquire relaxed cta cluster"
_NONE = uniform(0, np.int64)


class Barriers:
    """The barriers that the threads in `mask` name: `words[index]` is each thread's."""

    def __init__(self, batch: Batch, access: Access, base: np.ndarray, offset: int, mask: np.ndarray) -> None:
        self.batch, self.instruction, self.mask = batch, access.instruction, mask
        self.region, words, index = batch.memory.locate(access, base, offset, mask)
        self.words = self.region.data.reshape(-1).view(np.int64)
        self.index = index + (len(self.words) - len(words))
        self._pointer, self._offset = batch.memory.pointer(base, mask), offset

    @property
    def owed(self) -> np.ndarray:
        """Beside each word, the bytes that its barrier has been told to expect, less those that have come."""
        if self.region not in self.batch.owed:
            self.batch.owed[self.region] = np.zeros(len(self.words), np.int32)
        return self.batch.owed[self.region]

    @property
    def addresses(self) -> np.ndarray:
        return self._pointer.relative + self._pointer.lowest + self._offset

    def states(self) -> np.ndarray:
        states = self.words.take(self.index)
        self.refuse(states >> _MARK_SHIFT != _MARK, "that no mbarrier.init has set up, or that was overwritten since.")
        return states

    def by_address(self, mask: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Each barrier that these threads name, and those that name it."""
        addresses = self.addresses
        for address in np.unique(select(mask, addresses)[0]).tolist() if self._pointer.span else [addresses.item(0)]:
            yield address, mask & (addresses == address) if self._pointer.span else mask

    def refuse(self, threads: np.ndarray, why: str) -> None:
        if (threads := threads & self.mask).any():
            detail = f"it uses an mbarrier in shared array {self.region.name} {why}"
            raise FaultError("mbarrier misuse", detail, threads)

    def wrong_byte_count(self, threads: np.ndarray, detail: str) -> FaultError:
        fault = FaultError("wrong byte count", detail, threads, self.instruction)
        promise = self.batch.promises.get(first_of(threads, self.addresses))
        if promise and promise is not self.instruction:
            fault.also = "The barrier is told how many bytes to expect at:", promise
        return fault

    def advance(self, counts: np.ndarray, new_bytes: np.ndarray) -> np.ndarray:
        """Each thread arrives `counts` times, and expects `new_bytes` more, or if negative delivers them.

        Gives the parity of the phase in which that happens.
        """
        batch, states = self.batch, self.states()
        named, *amounts = select(self.mask, spread(self.index, batch.shape), counts, new_bytes)
        places, which = np.unique(named, return_inverse=True)
        arrivals, added = (np.bincount(which, each).astype(np.int64) for each in amounts)
        before, owed = self.words[places], self.owed[places] + added
        expected = before >> _EXPECTED_SHIFT & _MOST
        pending = (before >> _PENDING_SHIFT & _MOST) - arrivals
        is_unseen = before & _UNSEEN != 0
        if (surplus := (pending < 0) | is_unseen & (arrivals > 0)).any():
            threads = self.mask & np.isin(self.index, places[surplus])
            count = first_of(threads, states >> _EXPECTED_SHIFT & _MOST)
            why = f"that gets too many arrivals: more than its count of {count} before any wait has seen the phase end."
            self.refuse(threads, f"{why} Look at the count, and for a wait that is missing or has the wrong parity.")
        if (surplus := (owed < 0) & ((pending == 0) | is_unseen)).any():
            threads = self.mask & np.isin(self.index, places[surplus])
            detail = (
                f"an mbarrier in shared array {self.region.name} gets {-owed[surplus][0]:,} bytes more than its phase "
                "expects. Expect the bytes of all the phase's copies, also of a tile's parts outside the array, and "
                "let one thread start each copy."
            )
            raise self.wrong_byte_count(threads, detail)
        ended = (pending == 0) & (owed == 0) & ((arrivals > 0) | (added != 0))
        after = before - (arrivals << _PENDING_SHIFT)
        if self.instruction.has("arrive_drop"):  # later phases do not wait for these threads
            after, expected = after - (arrivals << _EXPECTED_SHIFT), expected - arrivals
        self.words[places] = np.where(ended, after + (expected << _PENDING_SHIFT) ^ (_PARITY | _UNSEEN), after)
        self.owed[places] = owed
        batch.memory.changes += 1
        batch.meetings += bool(ended.any())
        if batch.memory.races:
            self._tell_detector(places[ended])
        return states & _PARITY

    def _tell_detector(self, ended: np.ndarray) -> None:
        races, owners, cluster = self.batch.memory.races, self._pointer.owners, self.batch.memory.cluster
        assert races is not None
        for address, threads in self.by_address(self.mask):
            if owners is None:
                races.arrive(self.instruction, address, threads)
            else:
                for rank in np.unique(select(threads, owners)[0] % cluster).tolist():
                    races.arrive(self.instruction, address, threads & (owners % cluster == rank), rank)
        blocks, words = np.divmod(ended, len(self.words) // self.batch.shape[0])
        for word in set(words.tolist()):
            ending = np.zeros((self.batch.shape[0], 1, 1), bool)
            ending[blocks[words == word]] = True
            races.end_phase(self.region.origin + 8 * word, compact(ending))


def access_to_barrier(instruction: Instruction) -> Access:
    """To the race detector, setting a barrier up is a write, and every use is a read."""
    return Access(instruction, "store" if instruction.has("init") else "load", "shared", 8)


@decoders.register(
    "mbarrier", "init inval arrive arrive_drop noComplete expect_tx complete_tx test_wait try_wait parity " + _SCOPES
)
def _mbarrier(instruction: Instruction) -> Action:
    if instruction.has("init", "inval"):
        return _initialise(instruction)
    if instruction.has("test_wait", "try_wait"):
        return _test(instruction)
    if instruction.has("expect_tx", "complete_tx"):
        return _count_bytes(instruction)
    if not instruction.has("arrive", "arrive_drop"):
        raise UnsupportedError
    return arrive(instruction, *instruction.operands)


def _initialise(instruction: Instruction) -> Action:
    access, (read_base, offset) = access_to_barrier(instruction), address_of(instruction.operands[0])
    read_count = reader(instruction.operands[1] if instruction.has("init") else 1, TYPES["u32"])
    mark = _MARK << _MARK_SHIFT if instruction.has("init") else 0

    def initialise(batch: Batch) -> None:
        named = Barriers(batch, access, read_base(batch), offset, batch.mask)
        count = read_count(batch).astype(np.int64)
        named.refuse((count < 1) | (count > _MOST), f"with a count that is not from 1 to {_MOST:,}.")
        places, counts = select(batch.mask, named.index, count)
        named.words[places] = mark | counts << _EXPECTED_SHIFT | counts << _PENDING_SHIFT
        named.owed[places] = 0
        batch.memory.changes += 1

    return initialise


def arrive(instruction: Instruction, result: Operand, barrier: Operand, count: Operand = 1) -> Action:
    """Each running thread arrives `count` times. Its result names the phase, for a wait without `.parity`."""
    access, (read_base, offset) = access_to_barrier(instruction), address_of(barrier)
    read_count = reader(count, TYPES["u32"])

    def arrive(batch: Batch) -> None:
        named = Barriers(batch, access, read_base(batch), offset, batch.mask)
        batch.write(result, named.advance(read_count(batch), _NONE))

    return arrive


def _count_bytes(instruction: Instruction) -> Action:
    result, barrier, amount = (None, *instruction.operands)[-3:]
    access, (read_base, offset) = access_to_barrier(instruction), address_of(barrier)
    read_amount, arrivals = reader(amount, TYPES["u32"]), uniform(int(instruction.has_result), np.int64)

    def count(batch: Batch) -> None:
        named = Barriers(batch, access, read_base(batch), offset, batch.mask)
        amounts = read_amount(batch).astype(np.int64)
        named.refuse(amounts > _MOST, f"with a count of bytes that is not from 0 to {_MOST:,}.")
        if instruction.has("expect_tx"):
            batch.promises |= {address: instruction for address, _ in named.by_address(batch.mask)}
        batch.write(result, named.advance(arrivals, amounts if instruction.has("expect_tx") else -amounts))

    return count


def _test(instruction: Instruction) -> Action:
    result, barrier, phase = instruction.operands[:3]  # a try_wait may also say how long to sleep
    access, (read_base, offset) = access_to_barrier(instruction), address_of(barrier)
    read_phase = reader(phase, TYPES["u32"])

    def test(batch: Batch) -> None:
        named = Barriers(batch, access, read_base(batch), offset, batch.mask)
        ended = (named.states() ^ read_phase(batch)) & _PARITY != 0
        passing, failing = batch.mask & ended, batch.mask & ~ended
        if passing.any():
            named.words[select(passing, named.index)[0]] &= ~_UNSEEN
            if races := batch.memory.races:
                for address, threads in named.by_address(passing):
                    races.pass_wait(instruction, address, threads)
        batch.polls[instruction] = b""
        batch.stalls.pop(instruction, None)
        if failing.any():
            batch.is_polling = True
            batch.stalls[instruction] = lambda stuck: _why_stalled(named, failing & stuck)
        batch.write(result, compact(ended))

    return test


def _why_stalled(named: Barriers, threads: np.ndarray) -> FaultError | None:
    """For threads that will wait for ever: what is wrong with the barrier, if it shows."""
    states, owed = named.words.take(named.index), named.owed.take(named.index)
    barrier = f"an mbarrier in shared array {named.region.name}"
    if (short := threads & (states >> _PENDING_SHIFT & _MOST == 0)).any():
        detail = f"it waits for ever at {barrier}, which expects {first_of(short, owed):,} bytes more than have come."
        return named.wrong_byte_count(short, detail)
    if (early := threads & (states & _UNSEEN != 0)).any():
        parity = first_of(early, states) & _PARITY
        detail = (
            f"it waits for ever at {barrier} for a phase of parity {parity}. The phase that has just ended, and that "
            f"nobody has waited for, has parity {1 - parity}. The parity starts at 0, and flips with each phase."
        )
        return FaultError("wrong phase", detail, early, named.instruction)
    return None
