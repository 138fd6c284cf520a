"""Making a model."""

import os
import sys
from collections.abc import Callable

from gpt2lab.model._checkpoint import Checkpoint, random_checkpoint, read_checkpoint
from gpt2lab.model._config import Config
from gpt2lab.model._model import Model
from gpt2lab.model._settings import Settings
from gpt2lab.model._weights import Weights
from gpt2lab.ops._precision import FLOAT16, FLOAT32
from gpt2lab.runtime._device import Device
from gpt2lab.runtime._devices import open_device, why_no_gpu
from gpt2lab.runtime._shape_device import ShapeDevice


def load(model: str | os.PathLike[str] = "gpt2", device: str = "auto", precision: str | None = None) -> Model:
    """Load GPT-2 by its name on the Hugging Face hub, or from a folder or file.

    `device` is "cuda", "cpu" (NumPy), "emulator" (the CUDA kernels, on the CPU) or "auto", which says on standard
    error whether it took `cuda` or `cpu`. `precision` is by default "float16" for kernels and "float32" on `cpu`.
    """
    return _make(lambda: read_checkpoint(model), device, precision)


def random_model(config: Config, seed: int = 0, device: str = "auto", precision: str | None = None) -> Model:
    """A model with random weights, for tests and timings. It has no tokenizer, so it takes and gives token ids."""
    return _make(lambda: random_checkpoint(config, seed), device, precision)


def shapes_only(config: Config, device: ShapeDevice, name: str = "shapes") -> Model:
    """A model with no weights. It has a plan and lists its launches, and it cannot compute."""
    return Model(Weights.of_shape(config, device, name), _default_settings(device))


def _default_settings(device: Device) -> Settings:
    return Settings((FLOAT16 if device.runs_kernels else FLOAT32).name)


def _make(read: Callable[[], Checkpoint], device_name: str, precision: str | None) -> Model:
    device = open_device(device_name)  # a mistake here or in the precision shows before any download
    settings = _default_settings(device).changed(None, {"precision": precision})
    model = Model(Weights(read(), device), settings)
    if device_name == "auto":
        reason = why_no_gpu()
        print(f"Using cpu, because {reason}" if reason else f"Using cuda: {device.description}.", file=sys.stderr)
    return model
