"""The copy engine, for a walk: it moves nothing, and tells the watch what it would have."""

from typing import cast

import numpy as np

from gpt2lab.emulator.instructions.batch import Action, Batch, reader
from gpt2lab.emulator.lanes import first_of, uniform
from gpt2lab.emulator.ptx.syntax import TYPES, Address, Instruction, leaves
from gpt2lab.emulator.sampling.watch import Watch


def bulk_copy(instruction: Instruction) -> Action:
    is_load = instruction.which("global", "shared::cluster", "shared::cta", "shared") != "global"
    place = instruction.operands[is_load]
    assert isinstance(place, Address)
    read_target = reader(leaves(instruction.operands[not is_load])[0], TYPES["s64"])
    read_base = reader(place.base, TYPES["s64"])
    coordinates = [reader(each, TYPES["s32"]) for each in reversed(place.coordinates)]
    read_size = None if coordinates else reader(instruction.operands[2], TYPES["u32"])

    def copy(batch: Batch) -> None:
        watch, first = cast(Watch, batch.memory), read_base(batch) + place.offset
        if read_size:
            size = read_size(batch)
        elif (region := watch.region_at(first_of(batch.mask, first))) and region.mapped:
            mapped, start = region.mapped
            first, size = uniform(start, np.int64), uniform(mapped.tile_bytes, np.int64)
            for read, stride in zip(coordinates, mapped.array.strides, strict=True):
                first = first + read(batch).astype(np.int64) * stride
        else:
            return
        if site := watch.site_of(instruction, "load" if is_load else "store", first_of(batch.mask, first)):
            watch.note_bulk(site, first, size, batch.mask)
            watch.stages[instruction].add(first_of(batch.mask, read_target(batch)))

    return copy
