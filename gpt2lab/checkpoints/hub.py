"""Find a model on disk, or on the Hugging Face hub. A model in the hub's cache needs no network.

The cache keeps a commit's files in snapshots/COMMIT, an empty file in .no_exist/COMMIT for each name that the commit
lacks, and in refs/main the commit that loads. Where a function takes a `cache`, that is a folder to use in its place.
"""

from __future__ import annotations

import errno
import os
import re
import secrets
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from gpt2lab.checkpoints import formats
from gpt2lab.checkpoints.config import read_config
from gpt2lab.checkpoints.formats import ADAPTER, ENDINGS, PYTORCH, SAFETENSORS, is_index, refuse_adapter, shard_names
from gpt2lab.checkpoints.tokenizer import FOREIGN_FILES, TOKENIZERS, VOCABULARIES
from gpt2lab.errors import LabError

_UNWRITABLE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR)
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


class UnwritableCacheError(LabError):
    """The hub's cache cannot take a download."""


class UnreachableError(LabError):
    """A request got no answer, or a download broke off."""


@dataclass(frozen=True)
class Snapshot:
    repository: str
    commit: str
    cache: str | None
    asks_again: bool = False  # for the files that the cache remembers as absent

    @classmethod
    def current(cls, repository: str, cache: str | None) -> Snapshot | None:
        """The commit that the cache loads, if it has one. Makes no request."""
        try:
            commit = (_storage(repository, cache) / "refs" / "main").read_text(encoding="ascii").strip()
        except (OSError, ValueError):
            return None
        return cls(repository, commit, cache) if commit else None

    @classmethod
    def latest(cls, repository: str, cache: str | None) -> Snapshot:
        """The commit that the hub has now."""
        from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

        with _explained(repository, f"Asking huggingface.co for the latest {repository}"):
            try:
                commit = get_hf_file_metadata(hf_hub_url(repository, "config.json"), token=_token()).commit_hash
            except errors.HfHubHTTPError as error:  # the hub names the commit also where it lacks the file
                if _status(error) != 404 or not (commit := error.response.headers.get("X-Repo-Commit")):
                    raise
            if commit and commit.isalnum():  # it becomes a folder's name
                return cls(repository, commit, cache, asks_again=True)
            raise ConnectionError("the answer names no commit, so it may be a proxy's")
        raise LabError(f"{repository} is neither a folder here nor a hub model with a config.json. Check the name.")

    @property
    def folder(self) -> Path:
        return _storage(self.repository, self.cache) / "snapshots" / self.commit

    def cached(self, *names: str) -> Path | None:
        """The first of these files that is in the cache. Makes no request."""
        return next((self.folder / name for name in names if (self.folder / name).is_file()), None)

    def lacks(self, name: str) -> bool:
        """Whether the cache remembers that the commit has no such file."""
        return self._absence(name).is_file()

    def fetch(self, *names: str) -> Path | None:
        """One of these files: from the cache if any is there, else the first that the hub has."""
        return self.cached(*names) or next(filter(None, map(self._download, names)), None)

    def make_current(self) -> None:
        """Called once all the files have come and been read, so that a failed download never hides a whole model."""
        current = Snapshot.current(self.repository, self.cache)
        if current and current.commit == self.commit:
            return
        refs = _storage(self.repository, self.cache) / "refs"
        with _explained(self.repository, f"Saving {self.repository}"):
            refs.mkdir(parents=True, exist_ok=True)
            private = refs / f"main.{secrets.token_hex(4)}.tmp"
            private.write_text(self.commit, encoding="ascii")
            private.replace(refs / "main")

    def _absence(self, name: str) -> Path:
        return _storage(self.repository, self.cache) / ".no_exist" / self.commit / name

    def _download(self, name: str) -> Path | None:
        """The file, newly downloaded with a progress bar, or None if the commit has no such file."""
        from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url

        repository, commit, token, absent = self.repository, self.commit, _token(), self._absence(name)
        if not self.asks_again and self.lacks(name):
            return None
        with _explained(repository, f"The {name} of {repository} is not in the cache, and downloading it"):
            # With no network this fails at once, where the download would go on retrying for half a minute.
            try:
                get_hf_file_metadata(hf_hub_url(repository, name, revision=commit), token=token)
            except errors.HfHubHTTPError as error:
                if _status(error) == 404:
                    raise
            file = Path(hf_hub_download(repository, name, revision=commit, cache_dir=self.cache, token=token))
            absent.unlink(missing_ok=True)
            return file
        with suppress(OSError):  # a cache that cannot remember the answer only costs the question again
            absent.parent.mkdir(parents=True, exist_ok=True)
            absent.touch()
        return None


def _storage(repository: str, cache: str | None) -> Path:
    from huggingface_hub import constants

    return Path(cache or constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")


@contextmanager
def _explained(repository: str, attempt: str) -> Iterator[None]:
    """Turns the client's errors into the lab's. "No such file" is no error: it only ends the block."""
    from huggingface_hub import errors

    try:
        yield
    except Exception as error:  # the hub's HTTP library, and so the type of a network error, depends on its version
        if isinstance(error, OSError) and error.filename and error.errno in _UNWRITABLE:
            raise UnwritableCacheError(
                f"{repository} cannot be saved in {error.filename} ({error.strerror}). "
                "Set HF_HOME to a folder that you can write to."
            ) from error
        if _status(error) in (401, 403) or isinstance(error, errors.RepositoryNotFoundError):
            raise LabError(
                f"{repository} is neither a folder here nor a model that you may read on huggingface.co. "
                "Check the name; for a private or gated model, set HF_TOKEN."
            ) from error
        if isinstance(error, errors.RevisionNotFoundError):
            raise LabError(f"The hub no longer has this commit of {repository}. Fetch the model again.") from error
        if _status(error) != 404:
            reason = str(error.__cause__ or error).strip().partition("\n")[0]
            raise UnreachableError(
                f"{attempt} failed ({reason}). "
                "Check the connection and the free disk space, or name a folder that holds the model."
            ) from error


def _status(error: BaseException) -> int | None:
    """The HTTP status. A mirror's plain 404 arrives wrapped in another error."""
    return getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)


def _token() -> bool | None:
    """The hub's client raises where the home folder cannot be entered, though a public model needs no token."""
    from huggingface_hub import get_token

    try:
        get_token()
    except OSError:
        return False
    return None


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
    if not snapshot.cached(*TOKENIZERS):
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
        if not (snapshot.cached(*TOKENIZERS) or snapshot.lacks("tokenizer.json")):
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
        formats.safe_pytorch(f"{snapshot.repository} has no {SAFETENSORS[0]}. Its {PYTORCH[0]}, if it has one,")
        file = snapshot.fetch(*PYTORCH)
    if file is None:
        raise LabError(
            f"{snapshot.repository} has neither {SAFETENSORS[0]} nor {PYTORCH[0]}. "
            "Download its checkpoint yourself, and name that file."
        )
    for shard in shard_names(file) if is_index(file) else ():
        snapshot.fetch(shard)
    return file
