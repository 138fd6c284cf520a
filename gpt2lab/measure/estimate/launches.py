"""Samples a case's launches, on arrays that hold values only where a branch or an address needs them."""

from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

import numpy as np

from gpt2lab.emulator.sampling.sample import Sample, SampledKernel
from gpt2lab.limits import check_room, owner_of
from gpt2lab.measure.kernel.case import Case
from gpt2lab.ops.call import add_op
from gpt2lab.ops.variant import PRECISIONS
from gpt2lab.runtime.compiler import Kernel
from gpt2lab.runtime.device import Launch
from gpt2lab.runtime.emulated import emulated_arguments
from gpt2lab.runtime.launch import TensorMap
from gpt2lab.runtime.program import Program
from gpt2lab.runtime.shapes import ShapeArray, ShapeDevice

_MOST_DRAWN_ELEMENTS = 1 << 22  # up to here, the values are those of a check and of a benchmark
_PATTERN = 65_521  # a prime, so that no two rows of a larger array repeat each other


class _Allocations(ShapeDevice):
    """Notes the size of every array that is asked for."""

    sizes: dict[object, int]

    def empty(self, shape: tuple[int, ...], dtype: Any) -> ShapeArray:
        array = super().empty(shape, dtype)
        self.sizes[array.allocation] = array.nbytes
        return array


class CaseLaunches:
    """The launches that a case would give a card."""

    def __init__(self, case: Case, target: ShapeDevice) -> None:
        device = _Allocations.like(target, compiles=True)
        self._case, device.sizes, program = case, {}, Program(device, case.alignment)
        self._sizes, self._declared = device.sizes, case.op.arrays_at(case.shape)
        precision = PRECISIONS[case.precision]
        self._arrays = {
            name: program.allocate(each.shape_at(case.shape), each.dtype_at(case.shape, precision))
            for name, each in self._declared.items()
        }
        add_op(program, case.op, case.variant, case.precision, self._arrays, case.shape)
        self.launches, self.has_library_calls = program.launches, len(program.launches) < len(program.steps)

    def samples(self) -> list[Sample]:
        """Memory that is never touched takes no room, so most of a large array costs nothing."""
        check_room(f"An estimate of {self._case}", max(self._sizes.values()), "Use a smaller shape.")
        self._memory = {allocation: np.zeros(size, np.uint8) for allocation, size in self._sizes.items()}
        self._unfilled = {id(self._memory[array.allocation]): name for name, array in self._arrays.items()}
        return [self._sample(launch) for launch in self.launches]

    def _sample(self, launch: Launch) -> Sample:
        arguments = emulated_arguments(replace(launch, arguments=tuple(map(self._in_memory, launch.arguments))))
        return _sampled(launch.kernel).sample(launch.grid, launch.block, arguments, launch.shared_bytes, self._fill)

    def _in_memory(self, given: Any) -> Any:
        if isinstance(given, TensorMap):
            return replace(given, array=self._in_memory(given.array))
        if isinstance(given, ShapeArray):
            return np.ndarray(given.shape, given.dtype, self._memory[given.allocation], given.address, given.strides)
        return given

    def _fill(self, argument: np.ndarray) -> None:
        if (name := self._unfilled.pop(id(owner_of(argument)), None)) is None or self._declared[name].role == "out":
            return
        case, array = self._case, self._in_memory(self._arrays[name]).reshape(-1)
        if case.op.elements(case.shape) <= _MOST_DRAWN_ELEMENTS:
            array[:] = case.arrays[name].reshape(-1)
        elif typical := self._declared[name].typical:
            array[:] = np.ravel(typical(case.shape))
        elif array.dtype.kind == "f":
            pattern, whole = _pattern(array.dtype), array.size // _PATTERN * _PATTERN
            array[:whole].reshape(-1, _PATTERN)[:], array[whole:] = pattern, pattern[: array.size - whole]


@cache
def _pattern(dtype: np.dtype) -> np.ndarray:
    """Positive, so that every function is defined for them."""
    return abs(np.random.default_rng(0).standard_normal(_PATTERN)).astype(dtype)


@lru_cache(maxsize=32)
def _sampled(kernel: Kernel) -> SampledKernel:
    return SampledKernel(kernel.ptx, kernel.entry, kernel.sources)
