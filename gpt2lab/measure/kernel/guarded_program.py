"""A kernel's launches, on memory that shows what it should not have done, and how far its outputs are off."""

import math
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import DTypeLike

from gpt2lab.errors import KernelError
from gpt2lab.measure.kernel.case import Case, Values
from gpt2lab.runtime.device import Array, Device
from gpt2lab.runtime.emulated import Emulator
from gpt2lab.runtime.program import Program

_GUARD_BYTES = 512
_POISON = 0xFF  # bytes of this make a NaN in every float type
_DEVICE_VARIABLE = re.compile(r"\s\.global\s[^;=\[]*?([\w$]+)\s*[;=\[]")  # its declaration in PTX
_ELEMENT_SLACK = 10  # one element may be off by this many tolerances of its own size plus its row's typical size
_CHUNK_ELEMENTS = 1 << 20
_CAUSES_OF_NAN = " (an output starts as NaN, so it may never have been written; or else look for inf - inf or 0 / 0)"

Run = Callable[[Program], None]


class WrongResultError(Exception):
    def __init__(self, message: str, error: float = math.nan) -> None:
        super().__init__(message)
        self.error = error


class GuardedProgram(Program):
    """The launches of one case. Every array, scratch memory too, starts as NaN and lies between guard bytes."""

    def __init__(self, device: Device, case: Case) -> None:
        super().__init__(device, case.alignment)
        self._guards: list[tuple[Array, Array, Array]] = []
        self._scratch: list[Array] = []  # that holds anything when a launch starts
        self._zeroed: list[tuple[str, Array]] = []
        self._case, self._declared = case, case.op.arrays_at(case.shape)
        self._arrays = case.add_to(self)
        if isinstance(device, Emulator):
            activations = (name for name, array in self._declared.items() if array.is_in_flight)
            device.activations = [self._arrays[name] for name in activations]

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        start = _GUARD_BYTES + self._offset
        memory = self.device.empty((start + math.prod(shape) * np.dtype(dtype).itemsize + _GUARD_BYTES,), np.uint8)
        self.device.fill_bytes(memory, _POISON)
        array = memory[start:-_GUARD_BYTES].view(dtype).reshape(shape)
        self._guards.append((array, memory[:start], memory[-_GUARD_BYTES:]))
        return array

    def buffer(self, name: str, shape: tuple[int, ...], dtype: DTypeLike, *, zeroed: bool = False) -> Array:
        array = super().buffer(name, shape, dtype, zeroed=zeroed)
        if zeroed:
            self._zeroed.append((name, array))
        else:
            self._scratch.append(array)
        return array

    def largest_error(self, run: Run) -> float:
        """The largest relative error of an output, over two launches if the first can leave anything to the second."""
        first = self._launch(values := self._case.values, run)
        if not (self._scratch or self._zeroed or self._has_device_variables()):
            return first

        # A library's call may have converted an input once and for all, as cuBLAS's does with the bias.
        is_library = any(step.launch is None for step in self.steps)
        dirty, values = self._dirty_scratch(), values if is_library else values.redrawn()
        for name, array in self._arrays.items():
            self.device.write(array, values.arrays[name])
        try:
            second = self._launch(values, run)
        except (KernelError, WrongResultError) as failure:
            cause = dirty or "Look for scratch memory or a __device__ variable that the first leaves changed."
            raise WrongResultError(
                f"only its second launch fails. {cause} In the second launch: {failure}",
                getattr(failure, "error", math.nan),
            ) from None
        if dirty := dirty or self._dirty_scratch():
            raise WrongResultError(f"it leaves scratch memory dirty. {dirty}")
        return max(first, second)

    def _launch(self, values: Values, run: Run) -> float:
        unread = [self._arrays[name] for name, array in self._declared.items() if array.role == "out"]
        for array in *self._scratch, *unread:
            self.device.undefine(array)
        run(self)
        self._check_guards()
        for name, given in values.arrays.items():
            if self._declared[name].role == "in" and not np.array_equal(_bytes(self._download(name)), _bytes(given)):
                raise WrongResultError(f"it changed its input {name}.")
        return max(self._error(name, expected) for name, expected in values.expected.items())

    def _error(self, name: str, expected: np.ndarray) -> float:
        columns = self._declared[name].columns
        real = np.s_[..., : self._case.shape[columns] if columns else None]
        return relative_error(name, self._download(name)[real], expected[real], self._case.tolerance)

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
        programs = [launch.kernel.ptx for launch in self.launches]
        return any(ptx.count(name) > 1 for ptx in programs for name in _DEVICE_VARIABLE.findall(ptx))

    def _dirty_scratch(self) -> str | None:
        for name, array in self._zeroed:
            if self.device.download(array).any():
                return f'The scratch memory "{name}" is zeroed only once, and a launch must leave it zero but does not.'
        return None


def relative_error(name: str, got: np.ndarray, expected: np.ndarray, tolerance: float) -> float:
    """The relative L2 error, if it and every single element are within bounds. Integers must be equal.

    Where the reference leaves a NaN, as in the unused end of a KV cache, the kernel must leave one too.
    """
    slack = _ELEMENT_SLACK * tolerance if got.dtype.kind == "f" else 0
    finest = np.finfo(got.dtype).smallest_subnormal if slack else 0  # no kernel can come nearer than its type allows
    width = got.shape[-1]
    got_rows, expected_rows = got.reshape(-1, width), expected.reshape(-1, width)
    step = max(1, _CHUNK_ELEMENTS // width)

    def compare_rows(first: int) -> tuple[float, float, int, int]:
        """The squared error, the squared size, how many elements are out of bounds, and the first of them."""
        right = expected_rows[first : first + step].astype(np.float64, copy=False)
        given = got_rows[first : first + step]
        with np.errstate(all="ignore"):
            difference = np.abs(given - right)
            difference[difference <= finest] = 0
            if (unused := np.isnan(right)).any():
                difference[unused & np.isnan(given)] = 0
                right = np.where(unused, 0, right)
            squares = np.square(right).sum(axis=1, keepdims=True)
            wrong = ~(difference <= slack * (np.abs(right) + np.sqrt(squares / width)))  # so that NaN is wrong
            return np.square(difference).sum(), squares.sum(), int(wrong.sum()), first * width + int(wrong.argmax())

    with ThreadPoolExecutor() as pool:  # GPT-2's logits are 200 million numbers
        parts = list(pool.map(compare_rows, range(0, len(got_rows), step)))
    error = math.sqrt(sum(part[0] for part in parts) / (sum(part[1] for part in parts) or 1))
    if wrong_count := sum(part[2] for part in parts):
        index = np.unravel_index(next(part[3] for part in parts if part[2]), got.shape)
        note = _CAUSES_OF_NAN if np.isnan(got[index]) else ""
        should = "have been left alone" if np.isnan(expected[index]) else f"be {expected[index]:.6g}"
        raise WrongResultError(
            f"{name}[{', '.join(map(str, index))}] is {got[index]:.6g}{note}, and should {should}. "
            f"{wrong_count:,} of {got.size:,} elements are wrong.",
            error,
        )
    if not error <= tolerance:
        raise WrongResultError(f"the relative error of {name} is {error:.1e}, above {tolerance:.0e}.", error)
    return error


def _bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).view(np.uint8)
