"""A checkpoint's tensors on a device."""

import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import numpy as np

from gpt2lab.checkpoints.checkpoint import Checkpoint
from gpt2lab.checkpoints.config import Config
from gpt2lab.checkpoints.tensors import tensor_shapes
from gpt2lab.errors import LabError
from gpt2lab.model.guards import keys_could_overflow
from gpt2lab.model.quantization import packing_of, quantized
from gpt2lab.ops.quantized import Packing
from gpt2lab.ops.variant import Precision
from gpt2lab.runtime.device import Array, Device

_CHUNK_ROWS = 256
_ALIGNMENT = 128
_SAMPLE = 32  # values, that are looked at to estimate the range of a whole vector
_BRANCH_ENDS = ("proj.weight", "proj.bias", "down.weight", "down.bias")
# In the order of `Layer` in kernels/megakernel/shape.cuh.
_LAYER_TENSORS = [
    f"{part}.{tensor}"
    for part in ("norm1", "qkv", "proj", "norm2", "up", "down")
    for tensor in ("gain" if part.startswith("norm") else "weight", "bias")
]


class Weights:
    """Converted on first use, once for each way of storing them, and shared by all the models that `using` makes."""

    def __init__(self, checkpoint: Checkpoint, device: Device) -> None:
        self.checkpoint, self.device = checkpoint, device
        self._converted: dict[tuple[np.dtype, int | None], dict[str, Array]] = {}
        self._widened: dict[int, np.ndarray] = {}

    @classmethod
    def of_shape(cls, config: Config, device: Device, name: str = "shapes") -> "Weights":
        """Weights with no values, for the device that has only shapes."""
        return cls(Checkpoint(name, config, {}, None), device)

    def in_precision(self, precision: Precision) -> Mapping[str, Array]:
        """Matrices are stored as the precision says. Vectors and position embeddings are small, and stay float32.

        The layers' tensors are all views of "layers", which has a row of bytes for each layer. A quantized matrix is
        rows of bytes. The token embeddings are never quantized, as a step reads only one row of them.
        """
        key = precision.weights, precision.bits
        if key not in self._converted:
            arrays = self._make_room(*key)
            if self.device.has_values:
                self._fill(arrays, precision.bits)
            arrays.setdefault("head.weight", arrays["wte"])
            arrays["head.bias"] = self.device.upload(np.zeros(self.checkpoint.config.padded_vocabulary, np.float32))
            self._converted[key] = arrays
        return self._converted[key]

    def widened(self, matrix: Array, packing: Packing | None = None) -> Array:
        """One of them in float32, for NumPy, to which converting it would cost more than a step's product."""
        if matrix.dtype == np.float32 or not self.device.has_values:
            return matrix
        if id(matrix) not in self._widened:
            self._widened[id(matrix)] = packing.unpack(matrix) if packing else matrix.astype(np.float32)
        return self._widened[id(matrix)]

    @cached_property
    def layers_with_large_keys(self) -> set[int]:
        """Those whose keys could overflow float16. GPT-2 has none."""
        layers = [int(name.partition(".")[0]) for name in self.checkpoint.tensors if name.endswith(".qkv.weight")]
        return {layer for layer in layers if keys_could_overflow(self.checkpoint, layer)}

    def _make_room(self, matrices: np.dtype, bits: int | None) -> dict[str, Array]:
        config = self.checkpoint.config
        shapes = dict(tensor_shapes(config))
        if bits or "head" in self.checkpoint.tensors:
            shapes["head.weight"] = shapes["wte"]
        packed = {name for name in shapes if bits and name.endswith(".weight")}
        for name in packed:
            shapes[name] = shapes[name][0], packing_of(config, name.removesuffix(".weight"), bits or 0).row_bytes

        def dtype_of(name: str) -> np.dtype:
            if name in packed:
                return np.dtype(np.uint8)
            return matrices if len(shapes[name]) == 2 and name != "wpe" else np.dtype(np.float32)

        places, end = {}, 0
        for name in _LAYER_TENSORS:
            size = math.prod(shapes[f"0.{name}"]) * dtype_of(f"0.{name}").itemsize
            places[name] = slice(end, end + size)
            end += size + -size % _ALIGNMENT

        arrays = {"layers": self.device.empty((config.layers, end), np.uint8)}
        for name, shape in shapes.items():
            layer, _, within = name.partition(".")
            if within in places:
                arrays[name] = arrays["layers"][int(layer), places[within]].view(dtype_of(name)).reshape(shape)
            else:
                rows = config.padded_vocabulary if name in ("wte", "head.weight") else shape[0]
                arrays[name] = self.device.empty((rows, *shape[1:]), dtype_of(name))
        return arrays

    def _fill(self, arrays: Mapping[str, Array], bits: int | None) -> None:
        head = "head" if "head" in self.checkpoint.tensors else "wte"
        if (bits or arrays["wte"].dtype == np.float16) and _is_mostly_mean(self.checkpoint.tensors[head]):
            raise LabError(
                f"The values of the tensor {head} lie so close around a large mean that "
                f"{'quantizing' if bits else 'float16'} would lose their differences. "
                f'Use precision="float32"{", with no quantized weights" if bits else ""}.'
            )
        waiting = {name: array for name, array in arrays.items() if name != "layers"}
        with ThreadPoolExecutor() as pool:
            for name, tensor in quantized(self.checkpoint.config, self._tensor, bits, pool) if bits else ():
                self._convert(name, tensor, waiting.pop(name), pool)
            for name, array in waiting.items():
                self._convert(name, self._tensor(name), array, pool)

    def _tensor(self, name: str) -> np.ndarray:
        """The checkpoint's, centred if it is added to the residual stream and nothing else."""
        tensors = self.checkpoint.tensors
        if name == "head.weight":
            return tensors.get("head", tensors["wte"])
        if name == "wpe" or (name == "wte" and "head" in tensors):
            return _centred(tensors[name].T).T
        return _centred(tensors[name]) if name.endswith(_BRANCH_ENDS) else tensors[name]

    def _convert(self, name: str, tensor: np.ndarray, array: Array, pool: ThreadPoolExecutor) -> None:
        host = np.zeros(array.shape, array.dtype)

        def convert_rows(first: int) -> None:
            chunk = tensor[first : first + _CHUNK_ROWS]
            with np.errstate(over="raise"):
                host[first : first + len(chunk)] = chunk

        try:
            list(pool.map(convert_rows, range(0, len(tensor), _CHUNK_ROWS)))
        except FloatingPointError:
            raise LabError(
                f'The tensor {name} has values too large for {array.dtype}. Use precision="float32".'
            ) from None
        self.device.write(array, host)


def step_bytes(config: Config, precision: Precision) -> int:
    """Of the matrices, all of which a decode step reads."""

    def of(name: str, N: int, K: int) -> int:
        bits = precision.bits
        return N * (packing_of(config, name, bits).row_bytes if bits else K * precision.weights.itemsize)

    C, hidden = config.width, config.mlp_width
    layer = of("qkv", 3 * C, C) + of("proj", C, C) + of("up", hidden, C) + of("down", C, hidden)
    return config.layers * layer + of("head", config.padded_vocabulary, C)


def _is_mostly_mean(head: np.ndarray) -> bool:
    """The head's mean is part of the logits, so it cannot be taken out. At 64 deviations it costs a half 6 bits."""
    sample = head[:_SAMPLE].astype(np.float64)
    with np.errstate(invalid="ignore"):
        return bool(0 < 64 * sample.std() < abs(sample.mean()))


def _centred(tensor: np.ndarray) -> np.ndarray:
    """Of vectors along axis 0 that are added to the residual stream: each less its mean, if that dwarfs its range.

    Only LayerNorms read the stream, and they take its mean out, so the model is the same. But a large mean would use up
    the digits of every number on the way there.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        sample = tensor[:_SAMPLE].astype(np.float32)
        large = np.abs(sample.mean(axis=0)) > np.ptp(sample, axis=0)
        if not large.any():
            return tensor
        return tensor.astype(np.float64) - np.where(large, tensor.mean(axis=0, dtype=np.float64), 0)
