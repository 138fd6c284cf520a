"""One commit of a repository on the Hugging Face hub, as the hub's cache holds it.

The cache keeps a commit's files in snapshots/COMMIT, an empty file in .no_exist/COMMIT for each name that the commit
lacks, and in refs/main the commit that loads. Where a function takes a `cache`, that is a folder to use in its place.
"""

from __future__ import annotations

import errno
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from gpt2lab._errors import LabError

_UNWRITABLE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR)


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
