"""A model as it is stored: its shape, its weights on the host, and its tokenizer."""

import json
import math
import os
import tempfile
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from numbers import Integral
from pathlib import Path

import numpy as np

from gpt2lab._errors import LabError
from gpt2lab._host_memory import check_room
from gpt2lab._text_files import read_json
from gpt2lab.model import _hub
from gpt2lab.model._config import Config, config_from_transformers, published_heads
from gpt2lab.model._tensors import (
    check_finite,
    parameter_count,
    settings_from_shapes,
    tensor_shapes,
    tensors_from_transformers,
)
from gpt2lab.model._tokenizer import Tokenizer
from gpt2lab.model._tokenizer_files import read_tokenizer
from gpt2lab.model._weight_files import read_weights, weight_files


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """`tensors` has the names and shapes of `tensor_shapes`, and "head" where that differs from "wte".

    Each tensor keeps the dtype of its file and may be a transposed view. The vocabulary is not padded.
    """

    name: str
    config: Config
    tensors: Mapping[str, np.ndarray] = field(repr=False)
    tokenizer: Tokenizer | None


def read_checkpoint(source: str | os.PathLike[str], *, keep: bool = False) -> Checkpoint:
    """Read a hub name, a folder or a file. With `keep`, a download that the cache cannot take is an error."""
    if not isinstance(source, str | os.PathLike):
        raise LabError(f'A model is named by a str or a path, such as "gpt2", not by {type(source).__name__}.')
    try:
        try:
            return _read(source, cache=None)
        except _hub.UnwritableCacheError as error:
            if keep:
                raise
            warnings.warn(f"{error} Until then, each run downloads it again.", stacklevel=1)
        with tempfile.TemporaryDirectory(prefix="gpt2lab-") as cache:
            return _read(source, cache)
    except OSError as error:
        raise LabError(
            f"Cannot read {error.filename or source}: {error.strerror or error}. Check its name and its permissions."
        ) from error


def random_checkpoint(config: Config, seed: int) -> Checkpoint:
    """Random float32 weights. No bias is 0 and no gain is 1, so a kernel that forgets one gives other logits."""
    if not isinstance(config, Config):
        raise LabError(f"A random model needs a gpt2lab.Config, not {type(config).__name__}.")
    if not isinstance(seed, Integral) or seed < 0:
        raise LabError(f"seed must be a whole number of 0 or more, not {seed!r}.")
    check_room("The model's weights", 4 * parameter_count(config), "Choose a smaller Config.")
    generator = np.random.default_rng(seed)
    tensors = {}
    for name, shape in tensor_shapes(config):
        # A matrix with a deviation of 1 / sqrt(in) keeps activations near 1 at any width.
        deviation = 1 / math.sqrt(shape[1]) if len(shape) == 2 else 0.1
        mean = 1 if name.endswith(".gain") else 0
        span = math.sqrt(12) * deviation  # uniform values, which are drawn several times as fast as normal ones
        tensor = generator.random(shape, dtype=np.float32)
        tensor *= span
        tensor += mean - span / 2
        tensors[name] = tensor
    return Checkpoint("random", config, tensors, tokenizer=None)


def _read(source: str | os.PathLike[str], cache: str | None) -> Checkpoint:
    repository = _hub.hub_repository(source)
    files = weight_files(_download(repository, cache) if repository else _hub.local_path(source))
    folder = files[0].parent
    config, tensors = _read_tensors(files)
    tokenizer = read_tokenizer(folder) or _gpt2_tokenizer_for(config, cache)

    # Rows past the tokenizer's last id are padding. Without them, no id that has no text can be sampled.
    if tokenizer is not None and len(tokenizer) < config.vocabulary:
        config = replace(config, vocabulary=len(tokenizer))
        for name in tensors.keys() & {"wte", "head"}:
            tensors[name] = tensors[name][: config.vocabulary]
    check_finite(tensors)
    return Checkpoint(os.fspath(source), config, tensors, tokenizer)


def _download(repository: str, cache: str | None) -> Path:
    _read_config(_hub.fetch_config(repository, cache))  # another architecture is refused before its weights come
    _hub.fetch_tokenizer(repository, cache)
    return _hub.fetch_weights(repository, cache)


def _read_tensors(files: list[Path]) -> tuple[Config, dict[str, np.ndarray]]:
    """A shape in the weights' own file comes first, then a config.json beside it, then a published size."""
    config_file = files[0].parent / "config.json"
    if files[0].suffix == ".safetensors" and config_file.exists():
        _read_config(config_file)  # another architecture is refused before its weights are read
    size = sum(file.stat().st_size for file in files)
    check_room(f"Reading {files[0]}", size, "Choose a smaller model, or save its weights without an optimizer's state.")

    parts = [read_weights(file) for file in files]
    stored = [item for part in parts for item in part.tensors.items()]
    config = parts[0].config or (
        _read_config(config_file) if config_file.exists() else _published_config(stored, config_file)
    )
    return config, tensors_from_transformers(stored, config)


def _read_config(file: Path) -> Config:
    settings = read_json(file)
    try:
        return config_from_transformers(settings)
    except LabError as error:
        raise LabError(f"{file}: {error}") from error


def _published_config(stored: list[tuple[str, np.ndarray]], missing: Path) -> Config:
    """No tensor tells the number of heads, and a wrong one gives plausible nonsense. So it is never assumed quietly."""
    settings = settings_from_shapes(stored)
    heads = published_heads(settings["n_embd"])
    to_write = f'{json.dumps(settings)[:-1]}, "n_head": HEADS}}'
    if heads is None:
        raise LabError(
            f"{missing} is missing, and the weights do not tell the number of heads. "
            f"Put the model's config.json there, or write one: {to_write}"
        )
    warnings.warn(
        f"{missing} is missing, so the model is taken to have {heads} heads, like the published GPT-2 of its width. "
        f"If it has another number, write that file: {to_write}",
        stacklevel=1,
    )
    return config_from_transformers(settings | {"n_head": heads})


def _gpt2_tokenizer_for(config: Config, cache: str | None) -> Tokenizer | None:
    """GPT-2's own tokenizer, for a model that was saved without one and has a row for each of its ids."""
    if config.vocabulary < Config().vocabulary:
        return None
    try:
        folder = _hub.fetch_tokenizer(_hub.GPT2, cache)
    except LabError as error:
        raise type(error)(f"The model has no tokenizer.json or vocab.json, so it needs GPT-2's own. {error}") from error
    return read_tokenizer(folder) if folder else None
