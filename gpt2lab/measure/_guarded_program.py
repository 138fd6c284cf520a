"""A kernel's launches, on memory that shows what it should not have done."""

import math
import re
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from gpt2lab._errors import KernelError
from gpt2lab.measure._case import Case
from gpt2lab.measure._output_error import WrongResultError, relative_error
from gpt2lab.measure._problem import Problem
from gpt2lab.runtime._device import Array, Device
from gpt2lab.runtime._program import Program

_GUARD_BYTES = 512
_POISON = 0xFF  # bytes of this make a NaN in every float type
_DEVICE_VARIABLE = re.compile(r"\s\.global\s[^;=\[]*?([\w$]+)\s*[;=\[]")  # its declaration in PTX

Run = Callable[[Program], None]


class GuardedProgram(Program):
    """The launches of one case. Every array, scratch memory too, starts as NaN and lies between guard bytes."""

    def __init__(self, device: Device, case: Case) -> None:
        super().__init__(device)
        self._guards: list[tuple[Array, Array, Array]] = []
        self._scratch: list[Array] = []  # that holds anything when a launch starts
        self._zeroed: list[tuple[str, Array]] = []
        self._problem = case.problem
        self._arrays = self._problem.add_to(self, case.variant)

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        memory = self.device.empty((math.prod(shape) * np.dtype(dtype).itemsize + 2 * _GUARD_BYTES,), np.uint8)
        self.device.fill_bytes(memory, _POISON)
        array = memory[_GUARD_BYTES:-_GUARD_BYTES].view(dtype).reshape(shape)
        self._guards.append((array, memory[:_GUARD_BYTES], memory[-_GUARD_BYTES:]))
        return array

    def buffer(self, name: str, shape: tuple[int, ...], dtype: DTypeLike, *, zeroed: bool = False) -> Array:
        array = super().buffer(name, shape, dtype, zeroed=zeroed)
        if zeroed:
            self._zeroed.append((name, array))
        else:
            self._scratch.append(array)
        return array

    def largest_error(self, tolerance: float, run: Run) -> float:
        """The largest relative error of an output, over two launches if the first can leave anything to the second."""
        first = self._launch(self._problem, tolerance, run)
        if not (self._scratch or self._zeroed or self._has_device_variables()):
            return first

        # A library's call may have converted an input once and for all, as cuBLAS's does with the bias.
        is_library = any(step.launch is None for step in self.steps)
        dirty, problem = self._dirty_scratch(), self._problem if is_library else self._problem.with_other_values()
        for name, array in self._arrays.items():
            self.device.write(array, problem.arrays[name])
        try:
            second = self._launch(problem, tolerance, run)
        except (KernelError, WrongResultError) as failure:
            cause = dirty or "Look for scratch memory or a __device__ variable that the first leaves changed."
            raise WrongResultError(
                f"only its second launch fails. {cause} In the second launch: {failure}",
                getattr(failure, "error", math.nan),
            ) from None
        if dirty := dirty or self._dirty_scratch():
            raise WrongResultError(f"it leaves scratch memory dirty. {dirty}")
        return max(first, second)

    def _launch(self, problem: Problem, tolerance: float, run: Run) -> float:
        unread = [self._arrays[name] for name in problem.outputs if _is_blank(problem.arrays[name])]
        for array in *self._scratch, *unread:
            self.device.undefine(array)
        run(self)
        self._check_guards()
        for name, given in problem.arrays.items():
            if name not in problem.outputs and not np.array_equal(_bytes(self._download(name)), _bytes(given)):
                raise WrongResultError(f"it changed its input {name}.")
        return max(
            relative_error(name, self._download(name), expected, tolerance)
            for name, expected in problem.expected.items()
        )

    def _download(self, name: str) -> np.ndarray:
        return self.device.download(self._arrays[name])

    def _check_guards(self) -> None:
        for array, before, after in self._guards:
            name = next((name for name, each in self._arrays.items() if each is array), "its scratch memory")
            for where, guard in ("before the start", before), ("past the end", after):
                if (self.device.download(guard) != _POISON).any():
                    raise WrongResultError(f"it wrote {where} of {name}.")

    def _has_device_variables(self) -> bool:
        """One that is only declared does not count, as the compiler declares some of its own."""
        programs = [step.launch.kernel.ptx for step in self.steps if step.launch]
        return any(ptx.count(name) > 1 for ptx in programs for name in _DEVICE_VARIABLE.findall(ptx))

    def _dirty_scratch(self) -> str | None:
        for name, array in self._zeroed:
            if self.device.download(array).any():
                return f'The scratch memory "{name}" is zeroed only once, and a launch must leave it zero but does not.'
        return None


def _is_blank(array: np.ndarray) -> bool:
    """Whether it is an output that the op does not read."""
    return bool(np.isnan(array.flat[0]) and np.isnan(array).all())


def _bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).view(np.uint8)
