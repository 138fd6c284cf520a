"""Finding recordings. The user's own come before those that ship with the lab."""

import os
import warnings
from functools import lru_cache
from pathlib import Path

from gpt2lab.errors import LabError
from gpt2lab.files import DATA, user_folder
from gpt2lab.measure.recorded.recording import Recording, lab_state, read_recording

SHIPPED = DATA / "recordings"


def recordings() -> list[Recording]:
    """Every recording, in order of preference: yours, then the shipped ones; in each group the latest first.

    One that has your own kernels and nothing else comes last.
    A file among them that is not a sound recording is named in a warning, and left out.
    """
    return sorted(_in_folder(own_folder()) + _in_folder(SHIPPED), key=lambda recording: recording.has_only_own)


def load_recording(source: str | os.PathLike[str] | None = None, *, own: bool = True) -> Recording:
    """The recording in a file, or the preferred one of a GPU such as "H100", or the preferred one of all.

    `own=False` passes over your own recordings, as a lesson does where its text discusses the shipped figures.
    """
    if not isinstance(source, str | os.PathLike | None):
        raise LabError(f'A recording is named by its path or by its GPU, such as "H100", not by {source!r}.')
    if source is not None and (not isinstance(source, str) or source.endswith(".json") or os.path.isfile(source)):  # noqa: PTH113
        return _read(Path(os.path.expanduser(source)))  # noqa: PTH111  (Path's own raise on odd names)
    known = recordings() if own else _in_folder(SHIPPED)
    if not known:
        raise LabError(f"There is no recording. Run `gpt2lab record` on a GPU, and put its file in {own_folder()}.")
    for recording in known:
        if (source or "").lower() in recording.gpu.lower():
            return recording
    names = ", ".join(dict.fromkeys(recording.gpu for recording in known))
    raise LabError(f"{source!r} is neither a file nor a recorded GPU. There are recordings of: {names}.")


def own_folder() -> Path:
    return user_folder() / "recordings"


def _in_folder(folder: Path) -> list[Recording]:
    try:
        files = sorted(file for file in folder.iterdir() if file.suffix == ".json" and not file.name.startswith("."))
    except OSError as error:
        if os.path.lexists(folder):
            warnings.warn(f"The recordings in {folder} cannot be listed: {error.strerror}.", stacklevel=1)
        return []
    found = []
    for file in files:
        try:
            if not os.path.isfile(file):  # noqa: PTH113  (Path's own may raise; a pipe would block its reader)
                raise LabError(f"{file} is not a file, nor a link to one. Move it away.")
            recording = _read(file)
            if recording.is_empty:
                raise LabError(f"{file} holds no figures. Run `gpt2lab record`, or delete it.")
            found.append(recording)
        except LabError as error:
            warnings.warn(f"A file among the recordings is left out. {error}", stacklevel=1)
    return sorted(found, key=lambda recording: recording.date, reverse=True)


def _read(path: Path) -> Recording:
    try:
        status = path.stat()
    except OSError as error:
        raise LabError(f"Cannot read the recording {path}: {error.strerror}. Check its name.") from None
    on_disk = status.st_ino, status.st_mtime_ns, status.st_ctime_ns, status.st_size
    result = _read_once(path.absolute(), on_disk, lab_state())  # what is stale follows the kernels
    if isinstance(result, str):
        raise LabError(result)
    return result


@lru_cache(maxsize=64)
def _read_once(path: Path, *_versions: object) -> Recording | str:
    """The recording, or why the file is none: every figure that is looked up goes through all the files."""
    try:
        return read_recording(path)
    except LabError as error:
        return str(error)
