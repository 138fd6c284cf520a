"""Find a model on disk, or on the Hugging Face hub. A model in the hub's cache needs no network.

Where a function takes a `cache`, that is a folder to use in place of the hub's own.
"""

import os
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from gpt2lab._errors import LabError
from gpt2lab.model import _pytorch
from gpt2lab.model._config import read_config
from gpt2lab.model._snapshot import Snapshot, UnreachableError
from gpt2lab.model._tokenizer_files import FOREIGN_FILES, VOCABULARIES
from gpt2lab.model._weight_files import ADAPTER, ENDINGS, PYTORCH, SAFETENSORS, is_index, refuse_adapter, shard_names

T = TypeVar("T")

GPT2 = "openai-community/gpt2"

_SHORT_NAMES = {
    "gpt2": GPT2,
    "gpt2-medium": "openai-community/gpt2-medium",
    "gpt2-large": "openai-community/gpt2-large",
    "gpt2-xl": "openai-community/gpt2-xl",
    "distilgpt2": "distilbert/distilgpt2",
}
_HUB_NAME = re.compile(r"\w+([.-]\w+)*/\w+([.-]\w+)*", re.ASCII)
_TOKENIZERS = ("tokenizer.json", *VOCABULARIES)


def hub_repository(source: str | os.PathLike[str]) -> str | None:
    """The repository that `source` names, or None where it is a path."""
    if not isinstance(source, str):
        return None
    if source in _SHORT_NAMES:  # an unrelated folder named gpt2 does not hide the model
        return None if Path(source, "config.json").exists() else _SHORT_NAMES[source]
    if _HUB_NAME.fullmatch(source) and not source.endswith((*ENDINGS, ".json")) and not Path(source).exists():
        return source
    return None


def local_path(source: str | os.PathLike[str]) -> Path:
    """The folder or file that `source` names, which must exist."""
    path = Path(os.path.expanduser(source))  # noqa: PTH111  (Path.expanduser raises on an unknown ~name)
    if source == "" or not path.exists():
        raise LabError(
            f"There is no model at {os.fspath(source)!r}. Name a folder, a checkpoint file, a hub repository "
            f"as owner/name, or one of: {', '.join(_SHORT_NAMES)}."
        )
    return path


def cached_weights(repository: str) -> Path | None:
    """The repository's weights file, if it is in the cache. Makes no request."""
    snapshot = Snapshot.current(repository, None)
    return snapshot.cached(SAFETENSORS[0]) if snapshot else None


def read_repository(repository: str, read: Callable[[Path], T], cache: str | None, refresh: bool) -> T:
    """`read` of the weights' file: the cached commit's, or the latest's if that fails or `refresh` is set."""
    current, failure = Snapshot.current(repository, cache), None
    if current and not current.cached(*SAFETENSORS, *PYTORCH):
        current = None
    if current and not refresh:
        try:
            return read(_complete(current))
        except LabError as error:
            failure = error.with_traceback(None)  # its frames would keep the weights in memory
    try:
        latest = Snapshot.latest(repository, cache)
    except LabError as error:
        if failure:
            raise failure from error
        if not isinstance(error, UnreachableError):
            raise
        state = "keeps its cached copy, which may be out of date" if current else "is not in the cache"
        raise UnreachableError(f"{repository} {state}. {error}") from error
    _fetch_config(latest)
    _fetch_companions(latest)
    result = read(_fetch_weights(latest))
    latest.make_current()
    return result


def fetch_tokenizer(repository: str, cache: str | None = None) -> Path:
    """Bring the tokenizer's files into the cache, without the weights. Returns their folder."""
    snapshot = Snapshot.current(repository, cache) or Snapshot.latest(repository, cache)
    if not snapshot.cached(*_TOKENIZERS):
        _fetch_tokenizer(snapshot)
        snapshot.make_current()
    return snapshot.folder


def _complete(snapshot: Snapshot) -> Path:
    """Add what a cached commit lacks: another program may have downloaded only the files that it needed."""
    _fetch_config(snapshot)
    if snapshot.repository in _SHORT_NAMES.values():  # their other files are known to change nothing
        fetch_tokenizer(snapshot.repository, snapshot.cache)
        return _fetch_weights(snapshot)
    try:
        _fetch_companions(snapshot)
    except LabError as error:
        refuse_adapter(snapshot.folder)
        if not (snapshot.cached(*_TOKENIZERS) or snapshot.lacks("tokenizer.json")):
            raise  # GPT-2's tokenizer would stand in for one that the model may well have
        warnings.warn(
            f"{snapshot.repository} is loaded from its cached files, which may lack its adapter, tokenizer or end "
            f"tokens. With a network, `gpt2lab fetch {snapshot.repository}` completes them. {error}",
            stacklevel=1,
        )
    return _fetch_weights(snapshot)


def _fetch_config(snapshot: Snapshot) -> None:
    if not (file := snapshot.fetch("config.json")):
        _refuse_adapter(snapshot)
        raise LabError(f"{snapshot.repository} has no config.json. Check the name.")
    read_config(file)  # another architecture is refused before its weights come


def _refuse_adapter(snapshot: Snapshot) -> None:
    snapshot.fetch(*ADAPTER)
    refuse_adapter(snapshot.folder)


def _fetch_companions(snapshot: Snapshot) -> None:
    """The files besides the weights and config.json that change what the model says."""
    _refuse_adapter(snapshot)
    snapshot.fetch("generation_config.json")
    _fetch_tokenizer(snapshot)


def _fetch_tokenizer(snapshot: Snapshot) -> None:
    """The vocabulary comes last, so that a cache that has it has the files that qualify it too."""
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        snapshot.fetch(name)
    if snapshot.fetch("tokenizer.json"):
        return
    snapshot.fetch("added_tokens.json")
    for vocabulary, merges in VOCABULARIES.items():
        snapshot.fetch(merges)
        if snapshot.fetch(vocabulary):
            return
    snapshot.fetch(*FOREIGN_FILES)


def _fetch_weights(snapshot: Snapshot) -> Path:
    """Their one file, or the index of their shards. PyTorch's files are downloaded only if they can be read."""
    file = snapshot.cached(*SAFETENSORS, *(() if snapshot.asks_again else PYTORCH)) or snapshot.fetch(*SAFETENSORS)
    if file is None:
        _pytorch.safe_pytorch(f"{snapshot.repository} has no {SAFETENSORS[0]}. Its {PYTORCH[0]}, if it has one,")
        file = snapshot.fetch(*PYTORCH)
    if file is None:
        raise LabError(
            f"{snapshot.repository} has neither {SAFETENSORS[0]} nor {PYTORCH[0]}. "
            "Download its checkpoint yourself, and name that file."
        )
    for shard in shard_names(file) if is_index(file) else ():
        snapshot.fetch(shard)
    return file
