"""One input for one op, and the float64 answer that a kernel is held to."""

from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from gpt2lab._errors import LabError
from gpt2lab._host_memory import check_room
from gpt2lab.measure._layouts import elements
from gpt2lab.ops._call import add_op
from gpt2lab.ops._op import Op
from gpt2lab.ops._variant import PRECISIONS, Shape, Variant
from gpt2lab.runtime._device import Array
from gpt2lab.runtime._program import Program

ShapeLike = Shape | Sequence[int] | str

_MOST_REDRAWN_ELEMENTS = 1 << 22


class Problem:
    def __init__(self, op: Op, shape: Shape, precision: str, seed: int = 0) -> None:
        self.op, self.shape, self.precision = op, shape, precision
        needed = elements(op, shape) * np.dtype(precision).itemsize
        check_room(f"{op.name} at {op.describe(shape)}", needed, "Use a smaller shape.")
        try:
            self.arrays = op.arguments(shape, np.dtype(precision), np.random.default_rng(seed))
        except MemoryError:
            raise LabError(f"{op.name} at {op.describe(shape)} does not fit in memory. Use a smaller shape.") from None
        self.outputs = [name for name in op.outputs if name in self.arrays]

    @cached_property
    def expected(self) -> dict[str, np.ndarray]:
        """The reference's outputs, in float64, from the very inputs that the kernel gets."""
        wide = {
            name: array.astype(np.float64 if array.dtype.kind == "f" else array.dtype)
            for name, array in self.arrays.items()
        }
        self.op.reference(**wide, **self.shape)
        return {name: wide[name] for name in self.outputs}

    @cached_property
    def _redrawn(self) -> "Problem":
        return Problem(self.op, self.shape, self.precision, seed=1)

    def with_other_values(self) -> "Problem":
        """The same shape with other random inputs. A large problem gives itself, as its reference takes seconds."""
        return self._redrawn if elements(self.op, self.shape) <= _MOST_REDRAWN_ELEMENTS else self

    def add_to(self, program: Program, variant: Variant, arrays: Mapping[str, Array] | None = None) -> dict[str, Array]:
        """Add the variant's launches to a program: on `arrays`, or else on fresh copies of the inputs."""
        if arrays is None:
            arrays = {name: program.allocate(host.shape, host.dtype) for name, host in self.arrays.items()}
            for name, array in arrays.items():
                program.device.write(array, self.arrays[name])
        add_op(program, self.op, variant, self.precision, arrays, self.shape)
        return dict(arrays)


def problem_for(op: Op, shape: Shape, precision: str) -> Problem:
    """The last few problems are kept, because a large reference takes seconds, and an op's variants all share it."""
    return _cached_problem(op, tuple(shape.items()), precision)


@lru_cache(maxsize=3)
def _cached_problem(op: Op, shape: tuple[tuple[str, Any], ...], precision: str) -> Problem:
    return Problem(op, dict(shape), precision)


def precision_for(variant: Variant, precision: str | None) -> str:
    """The precision asked for, or by default float16 if the variant has it."""
    if precision is None:
        return "float16" if "float16" in variant.precisions else "float32"
    if precision not in PRECISIONS:
        raise LabError(f"There is no precision {precision!r}. Choose from: {', '.join(PRECISIONS)}.")
    if precision not in variant.precisions:
        raise LabError(f"{variant.op}/{variant.name} runs in {' and '.join(variant.precisions)} only, not {precision}.")
    return precision
