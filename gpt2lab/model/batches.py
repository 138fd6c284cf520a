"""Batches and memory: how many rows go through the model together, and what a failed call leaves behind."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from gpt2lab.checkpoints.config import Config
from gpt2lab.errors import OutOfMemoryError
from gpt2lab.ops.variant import Precision
from gpt2lab.runtime.device import Device

# Of one part. They keep every grid within CUDA's limits, and a larger part would be no faster.
_MOST_ROWS = 2**12
_MOST_TOKENS = 2**18
_SHARE = 4  # a part gets a quarter of the memory: the rest is for weights, scratch arrays and other programs

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def bucket(count: int, device: Device, least: int = 1) -> int:
    """The size to prepare for. A device with graphs keeps its passes, so it rounds up: to 8, 16, 24, 32, 48, 64..."""
    if not device.has_graphs:
        return count
    power = 1 << (max(count, least) - 1).bit_length()
    return 3 * power // 4 if power > 16 and max(count, least) <= 3 * power // 4 else power


def buckets(most: int, device: Device) -> list[int]:
    """Those of the counts up to `most`, in rising order."""
    return sorted({bucket(count, device) for count in range(1, most + 1)})


def row_bytes(config: Config, precision: Precision, *, tokens: int, logits: int, cached: int = 0) -> int:
    """The least memory for one row: the activations of `tokens` tokens, rows of logits, and tokens in a KV cache."""
    C, real = config.width, precision.activations.itemsize
    activations = 4 * C + real * (5 * C + config.mlp_width)
    return tokens * activations + logits * 4 * config.padded_vocabulary + cached * 2 * config.layers * C * real


def rows_that_fit(device: Device, tokens: int, bytes_each: int) -> int:
    """How many rows of so many tokens to try at once."""
    return max(1, min(_MOST_ROWS, _MOST_TOKENS // tokens, device.memory_bytes // _SHARE // bytes_each))


def in_parts(rows: int, most: int, work: Callable[[slice], object]) -> int:
    """Do the work of `most` rows at a time, in order. Out of memory halves `most`, whose last value is returned."""
    done = 0
    while done < rows:
        size = min(most, rows - done)
        try:
            work(slice(done, done + size))
            done += size
        except OutOfMemoryError:
            if size == 1:
                raise
            most = (size + 1) // 2
    return most


def frees_memory(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """A notebook keeps its last traceback, and through that every array of a call that was cut short. Drop it."""

    @wraps(function)
    def call(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        try:
            return function(*arguments, **options)
        except (OutOfMemoryError, KeyboardInterrupt) as error:
            error.__context__ = None
            raise error.with_traceback(None) from None

    return call
