"""Gives a launch's arguments and variables their places in the address space."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from gpt2lab.emulator.lanes import uniform
from gpt2lab.emulator.ptx.syntax import Variable
from gpt2lab.emulator.regions import DYNAMIC_SHARED_BYTES, WIDEST_ACCESS, Region, slot_start
from gpt2lab.emulator.tiles import MAP_BYTES, MappedArray
from gpt2lab.errors import KernelError
from gpt2lab.limits import owner_of

_MOST_SHARED_BYTES = 227 * 1024  # an H100's limit for one block
_STATIC_LIMITS = {
    "shared": ("static shared memory", 48 * 1024, "Use smaller arrays, or an extern __shared__ one and shared_bytes."),
    "const": ("constant memory", 64 * 1024, "Keep the larger tables in global memory."),
    "local": ("local memory a thread", 512 * 1024, "Keep the larger arrays in global memory."),
}
_ALLOCATION_ALIGNMENT = 256  # that of cudaMalloc
_POINTER_BYTES = 8
_UNINITIALISED = 0xFF  # as a float of any width, NaN

Argument = np.ndarray | np.generic | MappedArray


class Layout:
    """The regions of one launch, and the address of each variable."""

    def __init__(self) -> None:
        self.regions: list[Region] = []
        self.addresses: dict[str, np.ndarray] = {}
        self.targets: dict[str, Region] = {}  # the array that each pointer parameter, or variable, leads to

    def add_arguments(
        self,
        parameters: list[Variable],
        arguments: Sequence[Argument],
        names: Sequence[str],
        structs: Collection[int] = (),
    ) -> None:
        if len(arguments) != len(parameters):
            raise KernelError(f"The kernel takes {len(parameters)} arguments, but {len(arguments)} were given.")
        arrays: dict[tuple[int, int, bool], Region] = {}
        for number, (parameter, passed) in enumerate(zip(parameters, arguments, strict=True)):
            argument = passed.memory if isinstance(passed, MappedArray) else passed
            if not isinstance(argument, np.ndarray | np.generic):
                raise KernelError(f"Argument {number} must be a NumPy array or scalar, not {type(argument).__name__}.")
            value: np.ndarray | np.generic = argument
            if isinstance(argument, np.ndarray):
                if not argument.flags.c_contiguous:
                    raise KernelError(f"Argument {number} must be C-contiguous.")
                identity = argument.ctypes.data, argument.nbytes, argument.flags.writeable
                if identity not in arrays:  # an array that is passed twice has one address
                    data = argument.reshape(-1).view(np.uint8)
                    name = names[number] if names else f"argument {number}"
                    offset = (argument.ctypes.data - owner_of(argument).ctypes.data) % _ALLOCATION_ALIGNMENT
                    region = replace(self._add(name, "global", data, offset), holds_structs=number in structs)
                    arrays[identity] = self.regions[-1] = region
                self.targets[parameter.name] = arrays[identity]
                value = np.uint64(arrays[identity].start)
            given = "a pointer" if value is not argument else f"a {value.dtype}"
            if isinstance(passed, MappedArray):
                given, value = "a tensor map", np.zeros(MAP_BYTES, np.uint8)
                if parameter.size == _POINTER_BYTES:
                    value = np.uint64(self._add("a tensor map", "global", value, 0).start)
                    self._map_last(passed, parameter)
            if value.nbytes != parameter.size:
                raise KernelError(f"Parameter {number} has {parameter.size} bytes, but it was given {given}.")
            self.add_variables([parameter], {parameter.name: np.frombuffer(value.tobytes(), np.uint8)})
            if isinstance(passed, MappedArray) and parameter.size == MAP_BYTES:
                self._map_last(passed, parameter)

    def add_variables(self, variables: list[Variable], contents: Mapping[str, np.ndarray]) -> None:
        """Place variables of which there is one copy for all threads."""
        for variable in variables:
            data = contents[variable.name].view()
            data.flags.writeable = variable.space == "global"
            region = self._add(readable_name(variable.name), variable.space, data, 0)
            self._name(variable, region.start)
            self.targets.setdefault(variable.name, region)

    def add_grid_workspace(self, high: str, low: str) -> None:
        """What the driver gives a cooperative launch, with the registers that hold its address."""
        region = self._add("the grid's barrier", "global", np.zeros(8, np.uint8), 0)
        for name, half in zip((high, low), divmod(region.start, 2**32), strict=True):
            self.addresses[name], self.targets[name] = uniform(half, np.uint32), region

    def add_private(self, variables: list[Variable], dynamic_bytes: int) -> None:
        """Place the variables of which each block, or each thread, has its own copy."""
        offsets, static_bytes = pack_shared(variables)
        if static_bytes + dynamic_bytes > _MOST_SHARED_BYTES:
            raise KernelError(
                f"A block asks for {static_bytes + dynamic_bytes:,} bytes of shared memory. "
                f"The most is {_MOST_SHARED_BYTES:,}."
            )
        self.addresses[DYNAMIC_SHARED_BYTES] = uniform(dynamic_bytes, np.uint32)
        dynamic_start = None  # every extern __shared__ array names the same memory
        for variable in variables:
            if variable.size:
                self._name(variable, self._add_private(variable, variable.size, offsets.get(variable.name, 0)))
            else:
                dynamic_start = dynamic_start or self._add_private(variable, dynamic_bytes, static_bytes)
                self._name(variable, dynamic_start)

    def private_bytes(self, threads: int) -> int:
        """The shared and local memory of one block."""
        copies = {"shared": 1, "local": threads}
        return sum(region.size * copies.get(region.space, 0) for region in self.regions)

    def regions_for(self, shape: tuple[int, int, int]) -> list[Region]:
        """The regions, with fresh shared and local memory for a batch of this shape."""
        copies = {"shared": (shape[0], 1, 1), "local": shape}
        regions = []
        for region in self.regions:
            if region.space in copies:
                size = _round_up(region.start % WIDEST_ACCESS + region.size, WIDEST_ACCESS)
                byte = _UNINITIALISED if region.starts_undefined else 0
                region = replace(region, data=np.full((*copies[region.space], size), byte, np.uint8))
            regions.append(region)
        return regions

    def _add(self, name: str, space: str, data: np.ndarray, offset: int, size: int | None = None) -> Region:
        number = sum((region.space == "shared") == (space == "shared") for region in self.regions)
        start = slot_start(space, number) + offset
        self.regions.append(Region(name, space, start, data.size if size is None else size, data))
        return self.regions[-1]

    def _map_last(self, mapped: MappedArray, parameter: Variable) -> None:
        """The newest region is the tensor map that this parameter is, or points to."""
        self.regions[-1] = replace(self.regions[-1], mapped=(mapped, self.targets[parameter.name].start))

    def _add_private(self, variable: Variable, size: int, offset: int) -> int:
        name = readable_name(variable.name) if variable.space == "shared" else "of its thread"  # PTX keeps no name
        return self._add(name, variable.space, np.empty(0, np.uint8), offset, size).start

    def _name(self, variable: Variable, start: int) -> None:
        self.addresses[variable.name] = uniform(start, np.uint32 if variable.space == "shared" else np.uint64)


def check_static_sizes(variables: list[Variable]) -> None:
    """ptxas refuses these, but it never sees the PTX that the emulator runs."""
    for space, (what, most, fix) in _STATIC_LIMITS.items():
        own = [each for each in variables if each.space == space and each.size]
        if (size := _pack(own)[1]) > most:
            raise KernelError(f"The kernel has {size:,} bytes of {what}, and a GPU allows {most:,}. {fix}")


def pack_shared(variables: list[Variable]) -> tuple[dict[str, int], int]:
    """The offset of each shared array in a block's memory, and that of the dynamic memory, which comes last."""
    offsets, used = _pack([variable for variable in variables if variable.space == "shared" and variable.size])
    dynamic = [variable for variable in variables if not variable.size]
    used = _round_up(used, max([WIDEST_ACCESS, *(variable.alignment for variable in dynamic)]))
    return offsets | {variable.name: used for variable in dynamic}, used


def _pack(variables: list[Variable]) -> tuple[dict[str, int], int]:
    offsets, used = {}, 0
    for variable in variables:
        offsets[variable.name] = _round_up(used, variable.alignment)
        used = offsets[variable.name] + variable.size
    return offsets, used


def readable_name(symbol: str) -> str:
    """The last name in a mangled C++ symbol: `tile` for _ZZ6matmulE4tile."""
    if symbol.startswith("_Z"):
        stem = symbol.removesuffix("E")
        for length in range(1, len(stem)):
            name = stem[-length:]
            if stem[:-length].endswith(str(length)) and not name[0].isdigit():
                return name
    return symbol


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
