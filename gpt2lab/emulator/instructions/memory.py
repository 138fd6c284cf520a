"""Loads, stores and atomics. Each is checked, and shown to the traffic counter, the race detector and the shadows."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace

import numpy as np

from gpt2lab.emulator.analysis.history import BLOCK_SHIFT
from gpt2lab.emulator.analysis.races import RaceDetector
from gpt2lab.emulator.analysis.racy_reads import RacyShadow
from gpt2lab.emulator.analysis.shadow import Origin, Shadow
from gpt2lab.emulator.analysis.traffic import TrafficCounter
from gpt2lab.emulator.cluster import pointer_in_cluster
from gpt2lab.emulator.faults import FaultError, Finding, Findings, Site
from gpt2lab.emulator.lanes import EVERYONE, common_shape, first_of, spread
from gpt2lab.emulator.regions import Access, Pieces, Pointer, Region, element_type, select, slot_of

_POINTERS_KEPT = 64
_VERBS = {"load": "reads", "store": "writes", "copy": "writes", "atomic": "updates"}


class Memory:
    """Memory as one batch of blocks sees it. `base` is an address register, and `offset` a constant added to it."""

    def __init__(
        self,
        regions: list[Region],
        blocks: range,
        traffic: TrafficCounter | None = None,
        races: RaceDetector | None = None,
        shadows: Mapping[Region, Shadow | RacyShadow] | None = None,
        findings: Findings | None = None,
        is_quiet: bool = False,
        cluster: int = 1,
    ) -> None:
        self.regions = {slot_of(region.start).start: region for region in regions}
        self.blocks = blocks
        self.cluster = cluster  # how many blocks one has
        self.traffic = traffic
        self.races = races
        self.findings = findings or Findings()
        self.is_quiet = is_quiet  # a launch that is run again has printed already
        self.changes = 0  # how many instructions may have changed it
        self.visited: set[int] = set()  # the lowest address of each access to global memory
        self.met_undefined: Origin | None = None  # set by a load or an atomic that finds undefined bits
        self._shadows = shadows or {}
        self._pointers: dict[Hashable, Pointer] = {}

    def load(self, access: Access, base: np.ndarray, offset: int, mask: np.ndarray) -> np.ndarray:
        """Each thread's bytes, as one element along a fourth axis of length 1."""
        loaded = None
        for pointer in self.pointer(base, mask).parts():
            part = pointer.read(self._admit(access, pointer, offset), offset, access)
            loaded = part if loaded is None else np.where(pointer.mask, part, loaded)
        assert loaded is not None
        return loaded[..., None]

    def store(self, access: Access, base: np.ndarray, offset: int, mask: np.ndarray, vector: np.ndarray) -> None:
        """Write each thread's bytes, which lie along the fourth axis of `vector`."""
        value = vector.view(element_type(access.width))[..., 0]
        for pointer in self.pointer(base, mask).parts():
            pointer.write(self._admit(access, pointer, offset, value), offset, value)
        self.changes += 1

    def update(
        self,
        access: Access,
        base: np.ndarray,
        offset: int,
        mask: np.ndarray,
        combine: Callable[..., np.ndarray],
        operands: list[np.ndarray],
    ) -> np.ndarray:
        """Replace each element by `combine(element, *operands)`, in the order of the threads. Gives the old values.

        The operands are written out for every thread, because threads that agree must still each take a turn.
        """
        shape = common_shape(*operands)
        before = np.zeros(shape, operands[0].dtype)
        for pointer in self.pointer(base, mask).parts():
            elements, index = pointer.locate(self._admit(access, pointer, offset), offset, access.width)
            elements = elements.view(before.dtype)
            index, *values = select(pointer.mask, index, *operands)
            initial = elements[index]
            found = np.empty_like(initial)
            for turn in _turns(index):
                found[turn] = elements[index[turn]]
                elements[index[turn]] = combine(found[turn], *(value[turn] for value in values))
            before[spread(pointer.mask, shape)] = found
            self.changes += initial.tobytes() != elements[index].tobytes()
        return before

    def locate(
        self, access: Access, base: np.ndarray, offset: int, mask: np.ndarray
    ) -> tuple[Region, np.ndarray, np.ndarray]:
        """The array that the threads point into, its elements, and each thread's index. It counts as no traffic."""
        pointer = self.pointer(base, mask)
        region = self._check(access, pointer, offset)
        if self.races:
            self.races.record(access, region, pointer, offset, None)
        return region, *pointer.locate(region, offset, access.width)

    def load_undefined(self, access: Access, base: np.ndarray, offset: int, mask: np.ndarray) -> np.ndarray:
        """The undefined bits of what `load` gives."""
        bits = np.zeros((1, 1, 1), element_type(access.width))
        for pointer in self.pointer(base, mask).parts():
            if shadow := self._shadows.get(self._check(access, pointer, offset)):
                bits = np.where(pointer.mask, shadow.read(access, pointer, offset), bits)
        return bits[..., None]

    def store_undefined(
        self, access: Access, base: np.ndarray, offset: int, mask: np.ndarray, bits: np.ndarray, origin: Origin
    ) -> list[tuple[Region, np.ndarray]]:
        """Note the undefined bits of a store. Gives each global array that some went to, with the threads at fault."""
        escaped = []
        for pointer in self.pointer(base, mask).parts():
            region, threads = self._check(access, pointer, offset), pointer.mask & bits.any(axis=3)
            shadow = self._shadows.get(region)
            if not threads.any():
                if shadow:
                    shadow.define(access, pointer, offset)
            elif not region.is_private and not (region.holds_structs and origin.is_copy):
                escaped.append((region, threads))
            elif isinstance(shadow, Shadow):
                shadow.undefine(pointer, offset, bits.view(element_type(access.width))[..., 0], origin)
        return escaped

    def pieces(
        self,
        access: Access,
        addresses: np.ndarray,
        blocks: np.ndarray,
        threads: np.ndarray,
        mask: np.ndarray = EVERYONE,
        owners: np.ndarray | None = None,
    ) -> Pieces:
        """Check what an engine is to move. The other arrays have an item for each row of `addresses`."""
        blocks, threads = blocks[:, None, None], threads.reshape(len(blocks), -1, 1)
        homes = blocks if owners is None else owners[:, None, None]
        pointer = Pointer(addresses, mask, homes if access.space == "shared" else None)
        try:
            return Pieces(access, self._check(access, pointer, 0), pointer, blocks, threads)
        except FaultError as fault:
            fault.block, fault.thread = blocks.item(fault.block), int(threads[fault.block, 0, 0])
            raise

    def load_pieces(self, pieces: Pieces) -> np.ndarray:
        self._admit_pieces(pieces, None)
        if (shadow := self._shadow_for(pieces)) and not shadow.is_defined(pieces.access, pieces.pointer, 0):
            self.met_undefined = shadow.origin(pieces.access.instruction)
        return pieces.pointer.read(pieces.region, 0, pieces.access)

    def undefined_in(self, pieces: Pieces) -> np.ndarray:
        """The undefined bits of what `load_pieces` gives."""
        if shadow := self._shadow_for(pieces):
            return shadow.read(pieces.access, pieces.pointer, 0)
        return np.zeros(pieces.pointer.relative.shape, element_type(pieces.access.width))

    def store_pieces(self, pieces: Pieces, values: np.ndarray, bits: np.ndarray | None, origin: Origin | None) -> None:
        """`bits` are the values' undefined ones, if they have any."""
        self._admit_pieces(pieces, values)
        pieces.pointer.write(pieces.region, 0, values)
        self._pass_on_undefined(pieces, bits, origin)

    def reduce_pieces(
        self,
        pieces: Pieces,
        values: np.ndarray,
        bits: np.ndarray | None,
        origin: Origin | None,
        combine: np.ufunc,
        dtype: np.dtype,
    ) -> None:
        """Combine the values with what global memory holds, element by element."""
        self._admit_pieces(pieces, None)
        if (shadow := self._shadow_for(pieces)) and not shadow.is_defined(pieces.access, pieces.pointer, 0):
            bits, origin = self.undefined_in(pieces), shadow.origin(pieces.access.instruction)
        elements, index = pieces.pointer.locate(pieces.region, 0, pieces.access.width)
        places, chosen = select(pieces.pointer.mask, index, values)
        count = pieces.access.width // dtype.itemsize
        combine.at(elements.view(dtype), (places[:, None] * count + np.arange(count)).ravel(), chosen.view(dtype))
        self._pass_on_undefined(pieces, bits, origin)

    def region_at(self, address: int) -> Region | None:
        return self.regions.get(slot_of(address).start)

    def pointer(self, base: np.ndarray, mask: np.ndarray) -> Pointer:
        key = _identity(base), _identity(mask)
        pointer = self._pointers.get(key)
        if pointer is None:
            if len(self._pointers) == _POINTERS_KEPT:
                del self._pointers[next(iter(self._pointers))]
            is_alone = self.cluster == 1
            pointer = (
                Pointer(base, mask) if is_alone else pointer_in_cluster(base, mask, len(self.blocks), self.cluster)
            )
            self._pointers[key] = pointer
        return pointer

    def _admit(self, access: Access, pointer: Pointer, offset: int, value: np.ndarray | None = None) -> Region:
        """Check an access and record it. Gives the region that it touches."""
        region = self._check(access, pointer, offset)
        if self.traffic:
            self.traffic.record(access, region, pointer, offset, self.blocks)
        if region.space == "global":
            self.visited.add(pointer.lowest + offset)
        if self.races:
            self.races.record(access, region, pointer, offset, value)
        if shadow := self._shadows.get(region):
            if value is not None:
                shadow.define(access, pointer, offset)
            elif not shadow.is_defined(access, pointer, offset):
                self.met_undefined = shadow.origin(access.instruction)
        return region

    def _admit_pieces(self, pieces: Pieces, values: np.ndarray | None) -> None:
        if pieces.region.space == "global":
            self.visited.add(pieces.pointer.lowest)
            if self.traffic:
                self.traffic.record_copy(pieces, self.blocks)
        if self.races:
            self.races.record_pieces(pieces, values)
        self.changes += pieces.access.kind != "load"

    def _shadow_for(self, pieces: Pieces) -> Shadow | RacyShadow | None:
        shadow = self._shadows.get(pieces.region)
        if isinstance(shadow, RacyShadow):
            return replace(shadow, actors=pieces.blocks + self.blocks.start << BLOCK_SHIFT | pieces.threads)
        return shadow

    def _pass_on_undefined(self, pieces: Pieces, bits: np.ndarray | None, origin: Origin | None) -> None:
        shadow, region = self._shadows.get(pieces.region), pieces.region
        if shadow:
            shadow.define(pieces.access, pieces.pointer, 0)
        if bits is None or origin is None:
            return
        if isinstance(shadow, Shadow) and region.is_private:
            shadow.undefine(pieces.pointer, 0, bits, origin)
        elif (spoiled := pieces.pointer.mask & bits[..., None].view(np.uint8).any(axis=3)).any():
            block, thread = first_of(spoiled, pieces.blocks), first_of(spoiled, pieces.threads)
            site = Site(self.blocks.start + block, thread, pieces.access.instruction)
            detail = f"it writes an undefined value to global array {region.name}. The value comes from {origin.what}."
            self.findings.add(Finding("undefined value", detail, site, origin=origin.instruction, rank=0))

    def _check(self, access: Access, pointer: Pointer, offset: int) -> Region:
        lowest = pointer.lowest + offset
        region = self.region_at(lowest)
        if (
            region is None
            or access.space not in (None, region.space)
            or lowest < region.start
            or lowest + pointer.span + access.width - access.unread > region.start + region.size
            or (lowest | pointer.bits) % access.width
            or (access.kind != "load" and not region.data.flags.writeable)
        ):
            raise _diagnose(access, pointer, offset, region)
        return region


def _identity(value: np.ndarray) -> Hashable:
    """A loop recomputes the same shared addresses on every lap, so those are told apart by their contents.

    For any other value its identity will do: it never changes, and the pointer keeps it alive.
    """
    return (value.shape, value.tobytes()) if len(value) == 1 and value.itemsize < 8 else id(value)


def _turns(index: np.ndarray) -> list[np.ndarray]:
    """Split the threads into rounds, so that no two in a round name the same element."""
    order = np.argsort(index, kind="stable")
    earlier = np.arange(len(index)) - np.searchsorted(index[order], index[order])
    return np.split(order[np.argsort(earlier, kind="stable")], np.cumsum(np.bincount(earlier))[:-1])


def _diagnose(access: Access, pointer: Pointer, offset: int, region: Region | None) -> FaultError:
    addresses = pointer.relative + pointer.lowest + offset
    action = f"it {_VERBS[access.kind]} {access.width} bytes"
    if region is None or access.space not in (None, region.space):
        address = first_of(pointer.mask, addresses) % 2**64
        hint = " Is the pointer null?" if address < 1 << 23 else ""
        where = f"no {access.space} array" if access.space else "no array"
        return FaultError(
            "out of bounds", f"{action} at address {address:#x}, which is in {where}.{hint}", pointer.mask
        )
    offsets = addresses - region.start
    array = f"{region.space} array {region.name}"
    outside = pointer.mask & ((offsets < 0) | (offsets + access.width - access.unread > region.size))
    if outside.any():
        detail = f"{action} at byte {first_of(outside, offsets)} of {array}, which has {region.size} bytes."
        return FaultError("out of bounds", detail, outside)
    misaligned = pointer.mask & (addresses % access.width != 0)
    if misaligned.any():
        detail = (
            f"{action} at byte {first_of(misaligned, offsets)} of {array}. That address is "
            f"{first_of(misaligned, addresses) % access.width} past a multiple of {access.width}."
        )
        return FaultError("misaligned access", detail, misaligned)
    return FaultError("read-only write", f"{action} of {array}, which is read-only.", pointer.mask)
