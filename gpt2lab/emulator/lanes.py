"""Values that many threads hold at once.

A value is an array that broadcasts to (blocks, warps, 32), and it never changes once made. An axis along which all
threads agree has length 1: a loop counter is (1, 1, 1), and threadIdx.x is (1, warps, 32). Most index arithmetic is
therefore done once for all blocks. A mask is such a value of booleans.
"""

import numpy as np

WARP = 32
WARPGROUP = 128
LANE: np.ndarray = np.arange(WARP, dtype=np.int32).reshape(1, 1, WARP)
ALL_LANES = 0xFFFFFFFF
EVERYONE = np.ones((1, 1, 1), bool)


def uniform(number: int | np.generic, dtype: np.dtype | type) -> np.ndarray:
    """The same number in every thread. An integer wraps around."""
    wrapped = np.uint64(number % 2**64) if isinstance(number, int) else number
    return np.full((1, 1, 1), wrapped).astype(dtype)


def compact(value: np.ndarray) -> np.ndarray:
    """The same value, with every axis along which the threads agree cut to length 1."""
    for axis in range(3):
        if value.shape[axis] > 1:
            first = value[(slice(None),) * axis + (slice(1),)]
            if (value == first).all():
                value = first
    return value


def any_along(mask: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """Whether any thread is in the mask: of each warp for axes (2,), of each block for (1, 2)."""
    return np.asarray(mask.any(axis=axes, keepdims=True))


def spread(value: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return value if value.shape == shape else np.broadcast_to(value, shape)


def by_lane(value: np.ndarray) -> np.ndarray:
    """The same value with all 32 lanes written out."""
    return spread(value, (*value.shape[:2], WARP, *value.shape[3:]))


def common_shape(*values: np.ndarray) -> tuple[int, ...]:
    shapes = {value.shape for value in values}
    return shapes.pop() if len(shapes) == 1 else tuple(map(max, *shapes))


def side_by_side(values: list[np.ndarray]) -> np.ndarray:
    """Several values of one type as a vector, along a fourth axis."""
    if len(values) == 1:
        return values[0][..., None]
    vector = np.empty((*common_shape(*values), len(values)), values[0].dtype)
    for index, value in enumerate(values):
        vector[..., index] = value
    return vector


def ballot(mask: np.ndarray) -> np.ndarray:
    """For each warp, a word with a bit for each lane in the mask."""
    return np.packbits(np.ascontiguousarray(by_lane(mask)), axis=2, bitorder="little").view(np.uint32)


def first_of(mask: np.ndarray, value: np.ndarray) -> int:
    """What the first thread in the mask holds."""
    shape = common_shape(mask, value)
    return int(spread(value, shape).flat[spread(mask, shape).argmax()])
