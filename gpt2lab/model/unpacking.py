"""Converts a quantized matrix just before a product that takes only floats, such as those of a long prompt."""

import numpy as np

from gpt2lab.checkpoints.config import Config
from gpt2lab.model.routines import add_routine
from gpt2lab.ops.call import blocks_for
from gpt2lab.ops.quantized import Packing
from gpt2lab.ops.variant import Precision
from gpt2lab.runtime.device import Array
from gpt2lab.runtime.program import Program

_THREADS = 256


def add_unpacking(program: Program, config: Config, precision: Precision, packed: Array, packing: Packing) -> Array:
    """The layers' matrices all take turns in one buffer, so what it returns holds until the next call's step runs."""

    def on_host(w: np.ndarray, packed: np.ndarray, N: int) -> None:
        w[...] = packing.unpack(packed)

    N, size = len(packed), len(packed) * packing.K
    room = max(size, config.width * max(3 * config.width, config.mlp_width))
    w = program.buffer("unpacked", (room,), precision.weights)[:size].reshape(N, packing.K)
    in_eights = precision.weights == np.float16 and packing.K % 8 == 0 and program.device.address(w) % 16 == 0
    count = 8 if in_eights else 1
    grid = blocks_for(size // count, _THREADS)
    add_routine(
        program,
        "weights/unpack",
        on_host,
        grid,
        _THREADS,
        w,
        packed,
        N,
        Real=precision.c_type,
        COUNT=count,
        **packing.defines,
    )
    return w
