"""Find a model on disk, or on the Hugging Face hub. A model in the hub's cache needs no network.

Where a function takes a `cache`, that is a folder to use in place of the hub's own.
"""

import errno
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gpt2lab._errors import LabError
from gpt2lab.model import _pytorch
from gpt2lab.model._weight_files import ENDINGS, PYTORCH, SAFETENSORS, is_index, shard_names

GPT2 = "openai-community/gpt2"

_SHORT_NAMES = {
    "gpt2": GPT2,
    "gpt2-medium": "openai-community/gpt2-medium",
    "gpt2-large": "openai-community/gpt2-large",
    "gpt2-xl": "openai-community/gpt2-xl",
    "distilgpt2": "distilbert/distilgpt2",
}
_HUB_NAME = re.compile(r"\w+([.-]\w+)*/\w+([.-]\w+)*", re.ASCII)
_UNWRITABLE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR)


class UnwritableCacheError(LabError):
    """The hub's cache cannot take a download."""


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
    return _cached(repository, SAFETENSORS[0], None)


def fetch_config(repository: str, cache: str | None = None) -> Path:
    """The repository's config.json. Its other files arrive in the same folder."""
    if config := _fetch_first(repository, ["config.json"], cache):
        return config
    raise LabError(f"{repository} is neither a folder here nor a hub model with a config.json. Check the name.")


def fetch_weights(repository: str, cache: str | None = None) -> Path:
    """Bring the weights into the cache. Returns their one file, or the index of their shards."""
    has_pytorch = _pytorch.is_installed()
    file = _fetch_first(repository, SAFETENSORS + PYTORCH if has_pytorch else SAFETENSORS, cache)
    if file is None and not has_pytorch:
        raise _pytorch.needs_pytorch(f"{repository} has no {SAFETENSORS[0]}. Its {PYTORCH[0]}, if it has one,")
    if file is None:
        raise LabError(
            f"{repository} has neither {SAFETENSORS[0]} nor {PYTORCH[0]}. "
            "Download its checkpoint yourself, and name that file."
        )
    for shard in shard_names(file) if is_index(file) else ():
        _fetch_first(repository, [shard], cache)
    return file


def fetch_tokenizer(repository: str, cache: str | None = None) -> Path | None:
    """Bring the tokenizer's files into the cache. Returns their folder, or None if the repository has none."""
    if file := _cached(repository, "tokenizer.json", cache) or _cached(repository, "vocab.json", cache):
        return file.parent
    if _known_absent(repository, "tokenizer.json", cache) and _known_absent(repository, "vocab.json", cache):
        return None
    # The vocabulary comes last, so that a cache that has it has the files that qualify it too.
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        _fetch_first(repository, [name], cache)
    if file := _fetch_first(repository, ["tokenizer.json"], cache):
        return file.parent
    for name in ("added_tokens.json", "merges.txt"):
        _fetch_first(repository, [name], cache)
    file = _fetch_first(repository, ["vocab.json"], cache)
    return file.parent if file else None


def _fetch_first(repository: str, names: Sequence[str], cache: str | None) -> Path | None:
    """One of `names`: from the cache if any is there, else the first that the hub has."""
    for find in (_cached, _downloaded):
        for name in names:
            if file := find(repository, name, cache):
                return file
    return None


def _cached(repository: str, name: str, cache: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    found = try_to_load_from_cache(repository, name, cache)
    return Path(found) if isinstance(found, str) else None


def _known_absent(repository: str, name: str, cache: str | None) -> bool:
    """Whether the cache remembers that the repository has no such file."""
    from huggingface_hub import try_to_load_from_cache

    return not isinstance(try_to_load_from_cache(repository, name, cache), str | None)


def _downloaded(repository: str, name: str, cache: str | None) -> Path | None:
    """The file, newly downloaded with a progress bar, or None if the repository has no such file."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url

    if _known_absent(repository, name, cache):
        return None
    config = _cached(repository, "config.json", cache)
    revision = config.parent.name if config else None  # every file comes from config.json's commit, and lies beside it
    token = None if _can_look_for_token() else False
    try:
        # With no network this fails at once, where the download would go on retrying for half a minute.
        with suppress(errors.HfHubHTTPError):
            get_hf_file_metadata(hf_hub_url(repository, name, revision=revision), token=token)
        return Path(hf_hub_download(repository, name, revision=revision, cache_dir=cache, token=token))
    except Exception as error:  # the hub's HTTP library, and so the type of a network error, depends on its version
        if isinstance(error, OSError) and error.filename and error.errno in _UNWRITABLE:
            raise UnwritableCacheError(
                f"{repository} cannot be saved in {error.filename} ({error.strerror}). "
                "Set HF_HOME to a folder that you can write to."
            ) from error
        cause = error.__cause__ or error  # a mirror's plain 404 arrives wrapped in another error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status in (401, 403) or isinstance(error, errors.RepositoryNotFoundError):
            raise LabError(
                f"{repository} is neither a folder here nor a model that you may read on huggingface.co. "
                "Check the name; for a private or gated model, set HF_TOKEN."
            ) from error
        if status == 404:
            return None
        reason = str(cause).strip().partition("\n")[0]
        raise LabError(
            f"The {name} of {repository} is not in the cache, and downloading it from huggingface.co failed "
            f"({reason}). Check the connection and the free disk space, or name a folder that holds the model."
        ) from error


def _can_look_for_token() -> bool:
    """The hub's client raises where the home folder cannot be entered, though a public model needs no token."""
    from huggingface_hub import get_token

    try:
        get_token()
    except OSError:
        return False
    return True
