"""A model as it is stored: its shape, its weights on the host, its tokenizer, and the tokens that end a text."""

import json
import math
import os
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from pathlib import Path

import numpy as np

from gpt2lab.checkpoints import hub
from gpt2lab.checkpoints.config import Config, config_from_transformers, published_heads, read_config, settings_beside
from gpt2lab.checkpoints.formats import read_weights, weight_files
from gpt2lab.checkpoints.hub import UnwritableCacheError
from gpt2lab.checkpoints.tensors import (
    check_finite,
    parameter_count,
    settings_from_shapes,
    tensor_shapes,
    tensors_from_transformers,
)
from gpt2lab.checkpoints.tokenizer import END_OF_TEXT, ForeignTokenizerError, Tokenizer, read_tokenizer
from gpt2lab.errors import LabError
from gpt2lab.files import read_json
from gpt2lab.limits import check_room

_PADDED_ROWS = range(50264, 50305, 8)  # GPT-2's vocabulary, rounded up to a multiple of 8 to 128
_NO_TOKENIZER = "The model keeps all its rows and has no tokenizer, so it takes and gives token ids."
_GPT2_END = 50256


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """`tensors` has the names and shapes of `tensor_shapes`, and "head" where that differs from "wte".

    Each tensor keeps the dtype of its file and may be a transposed view. The vocabulary is not padded.
    """

    name: str
    config: Config
    tensors: Mapping[str, np.ndarray] = field(repr=False)
    tokenizer: Tokenizer | None
    end_tokens: frozenset[int] | None = None  # they end a generation; None leaves that to the tokenizer


def read_checkpoint(source: str | os.PathLike[str], *, refresh: bool = False) -> Checkpoint:
    """Read a hub name, a folder or a file. With `refresh`, the hub's latest commit must reach the cache."""
    if not isinstance(source, str | os.PathLike):
        raise LabError(f'A model is named by a str or a path, such as "gpt2", not by {type(source).__name__}.')
    try:
        try:
            return _read(source, None, refresh)
        except UnwritableCacheError as error:
            if refresh:
                raise
            warnings.warn(f"{error} Until then, each run downloads it again.", stacklevel=1)
        with tempfile.TemporaryDirectory(prefix="gpt2lab-") as cache:
            return _read(source, cache, refresh)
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


def _read(source: str | os.PathLike[str], cache: str | None, refresh: bool) -> Checkpoint:
    def read(path: Path) -> Checkpoint:
        return _read_files(os.fspath(source), weight_files(path), cache)

    repository = hub.hub_repository(source)
    return hub.read_repository(repository, read, cache, refresh) if repository else read(hub.local_path(source))


def _read_files(name: str, files: list[Path], cache: str | None) -> Checkpoint:
    folder = files[0].parent
    config, tensors, has_config_file = _read_tensors(files)
    settings_files = [folder / "generation_config.json", *([folder / "config.json"] if has_config_file else [])]
    ends = _stated_ids(settings_files, "eos_token_id")
    try:
        tokenizer = read_tokenizer(folder) or read_tokenizer(folder / "tokenizer")
    except ForeignTokenizerError as error:
        warnings.warn(f"{error} {_NO_TOKENIZER}", stacklevel=1)
        tokenizer = None
    else:
        if tokenizer is None and config.vocabulary > _GPT2_END:
            special = {*(ends or ()), *(_stated_ids(settings_files, "bos_token_id") or ())}
            tokenizer = _borrow_gpt2s_tokenizer(name, config.vocabulary, special, cache)

    # Rows past the tokenizer's last id are padding. Without them, no id that has no text can be sampled.
    if tokenizer is not None and len(tokenizer) < config.vocabulary:
        config = replace(config, vocabulary=len(tokenizer))
        for matrix in tensors.keys() & {"wte", "head"}:
            tensors[matrix] = tensors[matrix][: config.vocabulary]
    check_finite(tensors)
    return Checkpoint(name, config, tensors, tokenizer, _end_tokens(ends, tokenizer))


def _read_tensors(files: list[Path]) -> tuple[Config, dict[str, np.ndarray], bool]:
    """A shape in the weights' own file comes first, then a config.json beside it, then a published size.

    The last result is whether the folder has a config.json, and that is not another model's.
    """
    config_file = files[0].parent / "config.json"
    if files[0].suffix == ".safetensors" and config_file.exists():
        read_config(config_file)  # another architecture is refused before its weights are read
    size = sum(file.stat().st_size for file in files)
    check_room(f"Reading {files[0]}", size, "Choose a smaller model, or save its weights without an optimizer's state.")

    parts = [read_weights(file) for file in files]
    stored = [item for part in parts for item in part.tensors.items()]
    config = parts[0].config or (
        read_config(config_file) if config_file.exists() else _published_config(stored, config_file)
    )
    has_config_file = settings_beside(files[0], config) is not None if parts[0].config else config_file.exists()
    is_untied = has_config_file and read_json(config_file).get("tie_word_embeddings") is False
    return config, tensors_from_transformers(stored, config, is_untied), has_config_file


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


def _borrow_gpt2s_tokenizer(name: str, rows: int, special: set[int], cache: str | None) -> Tokenizer | None:
    """For a model that was saved without a tokenizer. Its rows and its special ids tell whether GPT-2's can be its."""
    has_other_ids = bool(special) and max(special) != _GPT2_END
    has_more_rows = rows > _GPT2_END + 1
    doubt = f"{name} was saved without a tokenizer, and its " + (
        f"first and last tokens, {sorted(special)}, are not GPT-2's."
        if has_other_ids
        else f"{rows:,} rows are not GPT-2's."
    )
    advice = "If it has a tokenizer of its own, save that beside the weights."
    if has_other_ids and has_more_rows:
        warnings.warn(f"{doubt} {_NO_TOKENIZER} {advice}", stacklevel=1)
        return None
    if has_other_ids or (has_more_rows and rows not in _PADDED_ROWS):
        warnings.warn(
            f"{doubt} It gets GPT-2's English tokenizer, and a row for each id of that. {advice}", stacklevel=1
        )
    try:
        return read_tokenizer(hub.fetch_tokenizer(hub.GPT2, cache))
    except LabError as error:
        raise type(error)(f"The model has no tokenizer.json or vocab.json, so it needs GPT-2's own. {error}") from error


def _stated_ids(files: Sequence[Path], key: str) -> frozenset[int] | None:
    """The ids under `key` in the first file that has it, or None if no file does. A null stands for no ids."""
    for file in files:
        if file.exists() and key in (settings := read_json(file)):
            value = settings[key]
            ids = [] if value is None else value if isinstance(value, list) else [value]
            if any(type(each) is not int for each in ids):
                raise LabError(f"{file}: {key} must be a token id, a list of them or null, not {value!r:.60}.")
            return frozenset(ids)
    return None


def _end_tokens(stated: frozenset[int] | None, tokenizer: Tokenizer | None) -> frozenset[int] | None:
    """The ids that end a generation, given `eos_token_id`."""
    if tokenizer is None or stated != {_GPT2_END}:
        return stated
    # transformers writes GPT-2's id unasked, also for a model whose tokenizer has another end or another vocabulary.
    is_an_end = tokenizer.encode(END_OF_TEXT) == [_GPT2_END]
    return frozenset([tokenizer.end_of_text, *([_GPT2_END] if is_an_end else [])])
