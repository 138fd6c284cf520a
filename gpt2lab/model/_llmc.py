"""Read llm.c's checkpoints: a header of 256 integers, then each kind of tensor for all the layers together."""

import math
from pathlib import Path

import numpy as np

from gpt2lab._errors import LabError
from gpt2lab.model._config import Config
from gpt2lab.model._tensors import Stored, bfloat16, saved_name

_MODEL = 20240326
# The magic numbers of the other files that llm.c names .bin.
_OTHERS = {20240327: "debug state", 20240328: "tokenizer", 20240520: "training data", 20240527: "optimizer state"}
_HEADER_BYTES = 4 * 256
_FLOAT32, _BFLOAT16 = 3, 5  # the header's version


def wrote(start: bytes) -> bool:
    """Whether a file that starts so is one of llm.c's."""
    return is_model(start) or _magic(start) in _OTHERS


def is_model(start: bytes) -> bool:
    return _magic(start) == _MODEL


def read(file: Path) -> Stored:
    with file.open("rb") as opened:
        config, padded, dtype = _read_header(file, opened.read(_HEADER_BYTES))
        shapes = _shapes(config, padded)
        size = file.stat().st_size
        expected = _HEADER_BYTES + dtype.itemsize * sum(map(math.prod, shapes.values()))
        if size != expected:
            raise LabError(
                f"{file} is cut off or damaged: it has {size:,} bytes, and its header implies {expected:,}. "
                "Download or save it again."
            )
        blocks = {name: np.fromfile(opened, dtype, math.prod(shape)).reshape(shape) for name, shape in shapes.items()}

    blocks["wte"] = blocks["wte"][: config.vocabulary]
    tensors: dict[str, np.ndarray] = {}
    for name, block in blocks.items():
        if name.startswith("*"):
            tensors |= {saved_name(name.replace("*", str(layer))): tensor for layer, tensor in enumerate(block)}
        else:
            tensors[saved_name(name)] = block
    return Stored(tensors, config)


def _magic(start: bytes) -> int:
    return int.from_bytes(start[:4], "little")


def _read_header(file: Path, header: bytes) -> tuple[Config, int, np.dtype]:
    if not is_model(header):
        raise LabError(f"{file} is llm.c's {_OTHERS[_magic(header)]}, not a model. Name one such as gpt2_124M.bin.")
    if len(header) < _HEADER_BYTES:
        raise LabError(f"{file} is cut off inside its header. Download or save it again.")
    _, version, context, vocabulary, layers, heads, width, padded = np.frombuffer(header, "<i4", 8).tolist()
    if version not in (_FLOAT32, _BFLOAT16):
        raise LabError(
            f"{file} is in version {version} of llm.c's format, and gpt2lab reads {_FLOAT32} (float32) and "
            f"{_BFLOAT16} (bfloat16). Write it again with llm.c's train_gpt2.py."
        )
    try:
        config = Config(layers=layers, heads=heads, width=width, context=context, vocabulary=vocabulary)
        if padded < vocabulary:
            raise LabError(f"The padded vocabulary ({padded}) is smaller than the vocabulary ({vocabulary}).")
    except LabError as error:
        raise LabError(f"{file} has a damaged header. {error} Download or save it again.") from None
    return config, padded, np.dtype("<f4") if version == _FLOAT32 else bfloat16()


def _shapes(config: Config, padded: int) -> dict[str, tuple[int, ...]]:
    """The file's blocks in order. A name with a * holds that tensor of every layer."""
    L, C = config.layers, config.width
    shapes: dict[str, tuple[int, ...]] = {"wte": (padded, C), "wpe": (config.context, C)}
    shapes |= {"*.norm1.gain": (L, C), "*.norm1.bias": (L, C)}
    shapes |= {"*.qkv.weight": (L, 3 * C, C), "*.qkv.bias": (L, 3 * C)}
    shapes |= {"*.proj.weight": (L, C, C), "*.proj.bias": (L, C)}
    shapes |= {"*.norm2.gain": (L, C), "*.norm2.bias": (L, C)}
    shapes |= {"*.up.weight": (L, 4 * C, C), "*.up.bias": (L, 4 * C)}
    shapes |= {"*.down.weight": (L, C, 4 * C), "*.down.bias": (L, C)}
    return shapes | {"final_norm.gain": (C,), "final_norm.bias": (C,)}
