"""The instructions by which the lanes of a warp exchange values."""

from collections.abc import Callable

import numpy as np

from gpt2lab.emulator.instructions.batch import Action, Batch, Decoders, Reader, reader
from gpt2lab.emulator.lanes import ALL_LANES, EVERYONE, LANE, ballot, by_lane, common_shape, compact, spread
from gpt2lab.emulator.ptx.syntax import TYPES, Instruction, leaves

decoders = Decoders()
_WORD = TYPES["u32"]
_REDUCTIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


@decoders.register("shfl", "sync up down bfly idx")
def _shuffle(instruction: Instruction) -> Action:
    result, *in_range = leaves(instruction.operands[0])
    read_value, read_sources = reader(instruction.operands[1], TYPES["s32"]), _sources(instruction)

    def shuffle(batch: Batch) -> None:
        (source, valid), value = read_sources(batch), by_lane(read_value(batch))
        if source.shape[:2] == (1, 1):
            batch.write(result, value.take(source[0, 0], axis=2))
        else:
            shape = common_shape(source, value)
            batch.write(result, np.take_along_axis(spread(value, shape), spread(source, shape), axis=2))
        for register in in_range:
            batch.write(register, valid)

    return shuffle


def _sources(shuffle: Instruction) -> Callable[[Batch], tuple[np.ndarray, np.ndarray]]:
    """A reader of the lane that each thread takes from, and of whether that is in range. If not, it is its own."""
    read_lane, read_limits = (reader(operand, TYPES["s32"]) for operand in shuffle.operands[2:4])
    mode = shuffle.which("up", "down", "bfly", "idx")

    def read(batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        given, limits = read_lane(batch) & 31, read_limits(batch)
        segment_bits = limits >> 8 & 31  # the bits of a lane's number that name its part of the warp
        bound = LANE & segment_bits | limits & 31 & ~segment_bits
        if mode == "idx":
            source = LANE & segment_bits | given & ~segment_bits
        else:
            source = LANE - given if mode == "up" else LANE + given if mode == "down" else LANE ^ given
        valid = source >= bound if mode == "up" else source <= bound
        return np.where(valid, source, LANE), valid

    return read


def lanes_without_source(shuffle: Instruction) -> Reader:
    """A reader of the threads that take from a lane which has no part in the shuffle."""
    read_sources, read_members = _sources(shuffle), reader(shuffle.operands[-1], _WORD)

    def read(batch: Batch) -> np.ndarray:
        members = read_members(batch)
        if batch.mask.shape[2] == 1 and (members == ALL_LANES).all():
            return ~EVERYONE
        return (ballot(batch.mask) & members) >> read_sources(batch)[0] & 1 == 0

    return read


@decoders.register("activemask")
def _active_mask(instruction: Instruction) -> Action:
    return lambda batch: batch.write(instruction.operands[0], ballot(batch.mask))


@decoders.register("elect", "sync")
def _elect(instruction: Instruction) -> Action:
    """The lowest lane of the mask is chosen."""
    leader, is_leader = leaves(instruction.operands[0])
    read_members = reader(instruction.operands[1], _WORD)

    def elect(batch: Batch) -> None:
        lane = ((ballot(batch.mask) & read_members(batch)) >> LANE & 1).argmax(axis=2, keepdims=True)
        batch.write(leader, compact(lane).astype(np.uint32))
        batch.write(is_leader, compact(lane) == LANE)

    return elect


@decoders.register("setmaxnreg", "inc dec sync aligned")
def _move_registers(instruction: Instruction) -> Action:
    """PTX has as many registers as it likes. It is execution/warpgroup_registers.py that checks the count."""
    return lambda batch: None


@decoders.register("vote", "sync all any uni ballot")
def _vote(instruction: Instruction) -> Action:
    result, predicate, members = instruction.operands
    read_predicate, read_members = reader(predicate, TYPES["pred"]), reader(members, _WORD)
    mode = str(instruction.which("all", "any", "uni", "ballot"))

    def vote(batch: Batch) -> None:
        voters = ballot(batch.mask) & read_members(batch)
        ayes = ballot(read_predicate(batch)) & voters
        outcomes = {"ballot": ayes, "any": ayes != 0, "all": ayes == voters, "uni": (ayes == 0) | (ayes == voters)}
        batch.write(result, outcomes[mode])

    return vote


@decoders.register("match", "sync any all")
def _match(instruction: Instruction) -> Action:
    result, *all_agree = leaves(instruction.operands[0])
    read_value, read_members = (
        reader(instruction.operands[1], instruction.dtype),
        reader(instruction.operands[2], _WORD),
    )

    def match(batch: Batch) -> None:
        value, members = by_lane(read_value(batch)), ballot(batch.mask) & read_members(batch)
        equal = np.packbits(value[..., None] == value[..., None, :], axis=3, bitorder="little").view(np.uint32)
        peers = equal[..., 0] & members
        batch.write(result, peers if instruction.has("any") else peers * (peers == members))
        for register in all_agree:
            batch.write(register, peers == members)

    return match


@decoders.register("redux", "sync " + " ".join(_REDUCTIONS))
def _reduce(instruction: Instruction) -> Action:
    result, operand, members = instruction.operands
    read_value, read_members = reader(operand, instruction.dtype), reader(members, _WORD)
    name, limits = str(instruction.which(*_REDUCTIONS)), np.iinfo(instruction.dtype)
    neutral = {"min": limits.max, "max": limits.min, "and": limits.max}.get(name, 0)

    def reduce(batch: Batch) -> None:
        lanes = (ballot(batch.mask) & read_members(batch))[..., None] >> LANE & 1
        values = np.where(lanes, by_lane(read_value(batch))[..., None, :], neutral)
        batch.write(result, _REDUCTIONS[name].reduce(values, axis=3, dtype=values.dtype))

    return reduce


def warp_barrier(instruction: Instruction) -> Action:
    """The action of __syncwarp, once the scheduler has gathered the lanes."""
    read_members = reader(instruction.operands[0], _WORD)

    def synchronise(batch: Batch) -> None:
        if batch.memory.races:
            batch.memory.races.warp_barrier(batch.mask, read_members(batch))

    return synchronise


def block_vote(instruction: Instruction) -> Action:
    """The action of __syncthreads_count, _and and _or, once the scheduler has gathered the block."""
    result, _, predicate = instruction.operands
    read = reader(predicate, TYPES["pred"])

    def vote(batch: Batch) -> None:
        def count(threads: np.ndarray) -> np.ndarray:
            return spread(batch.mask & threads, batch.shape).sum(axis=(1, 2), keepdims=True, dtype=np.uint32)

        if instruction.has("and"):
            batch.write(result, count(~read(batch)) == 0)
        else:
            batch.write(result, count(read(batch)) > 0 if instruction.has("or") else count(read(batch)))

    return vote
