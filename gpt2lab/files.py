"""Where the lab keeps its files, how it reads text, and how it writes a file without ever leaving half of one."""

import errno
import json
import os
import re
import shutil
import stat
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from gpt2lab.errors import LabError

_PACKAGE = Path(__file__).resolve().parent
# A wheel carries these folders inside the package; a checkout has them beside it.
_ROOT = _PACKAGE / "_bundled" if (_PACKAGE / "_bundled").is_dir() else _PACKAGE.parent
KERNELS = _ROOT / "kernels"
NOTEBOOKS = _ROOT / "notebooks"
DATA = _ROOT / "data"

MAX_TEXT_BYTES = 2**30
LFS_POINTER = b"version https://git-lfs"  # how one starts


def cache_folder() -> Path:
    """Files here can be deleted at any time: they are made again when needed."""
    return _folder("GPT2LAB_CACHE", "XDG_CACHE_HOME", ".cache")


def user_folder() -> Path:
    """Holds recordings and sweep winners. Unlike the cache, it cannot be made again without the GPU."""
    return _folder("GPT2LAB_DATA", "XDG_DATA_HOME", ".local/share")


def _folder(own_variable: str, xdg_variable: str, under_home: str) -> Path:
    if chosen := os.environ.get(own_variable):
        return Path(chosen)
    try:
        return Path(os.environ.get(xdg_variable) or Path.home() / under_home) / "gpt2lab"
    except RuntimeError:  # some containers give the user no home; nothing can be found or written under this path
        return Path(os.devnull) / "gpt2lab"


def file_name(gpu_name: str) -> str:
    """For "NVIDIA H100 80GB HBM3", nvidia-h100-80gb-hbm3.json."""
    return "-".join(re.findall(r"[a-z0-9]+", gpu_name.lower())) + ".json"


def read_text(path: str | os.PathLike[str]) -> str:
    """The file's text, without a byte order mark and with every line ending as "\\n". It may be a pipe."""
    from charset_normalizer import from_bytes

    content = _read_bytes(path)
    refuse_lfs_pointer(path, content)
    # These options allow only exact decodings, so a legacy encoding is refused and never guessed.
    decoded = from_bytes(
        content,
        cp_isolation=["utf_8", "utf_16", "utf_32"],
        threshold=1e9,
        preemptive_behaviour=False,
        enable_fallback=False,
    ).best()
    if decoded is None:
        raise LabError(
            f"{path} is not valid UTF-8, nor UTF-16 or UTF-32 with a byte order mark. It may be in a legacy encoding "
            "such as Windows-1252, cut off, or a binary or compressed file. Save it as UTF-8 text."
        )
    if "\0" in (text := str(decoded)):
        raise LabError(f"{path} has NUL bytes: it is binary, or UTF-16 with no byte order mark. Save it as UTF-8 text.")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _read_bytes(path: str | os.PathLike[str]) -> bytes:
    """A file that is too large is refused unread, and a pipe as soon as it passes the limit."""
    content = bytearray()
    try:
        with Path(os.path.expanduser(path)).open("rb") as file:  # noqa: PTH111  (Path's own raises on an unknown ~name)
            size = os.fstat(file.fileno()).st_size
            while max(size, len(content)) <= MAX_TEXT_BYTES:
                if not (block := file.read(2**20)):
                    return bytes(content)
                content += block
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise LabError(f"Cannot read {path}: {reason}. Name a text file that you can read.") from error
    raise LabError(f"{path} is larger than the {MAX_TEXT_BYTES:,} bytes that a text file may have. Split it.")


def refuse_lfs_pointer(path: str | os.PathLike[str], start: bytes) -> None:
    """A clone made without Git LFS has a few lines of text in place of each large file."""
    if start.startswith(LFS_POINTER):
        raise LabError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.")


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object that the file holds."""
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise LabError(f"{path} is not valid JSON ({error}). Download or save it again.") from error
    if not isinstance(content, dict):
        raise LabError(f"{path} does not hold a JSON object. Download or save it again.")
    return content


def read_versioned(path: Path, kind: str, version: int) -> dict[str, Any]:
    """The content of a JSON file that names its `format` as `kind`, in a version that this release reads."""
    content = read_json(path)
    if content.get("format") != kind or type(content.get("version")) is not int:
        raise LabError(f"{path} is not a {kind} file. Move it away, or name another file.")
    if content["version"] > version:
        raise LabError(
            f"{path} is in version {content['version']} of its format, and this gpt2lab reads up to {version}. "
            "Upgrade gpt2lab."
        )
    return content


def update_whole(path: Path, updated: Callable[[], str]) -> None:
    """Write the text that `updated` makes of the file as it is now. No other update comes between the two.

    A reader, or a crash, finds the old file or the new one.
    """
    try:
        with locked(path):
            write_files({path: updated().encode()})
    except OSError as error:
        raise LabError(
            f"Cannot write {path}: {error.strerror}. Free some space, or use a file and folder that you can write to "
            "(GPT2LAB_DATA moves the default one)."
        ) from error


def write_files(files: Mapping[Path, bytes]) -> None:
    """Write files so that a reader, a crash or a full disk finds each either as it was or whole. Raises OSError.

    All are written under temporary names and then renamed. The first is renamed last, as it may link to the others.
    A symlink is written through. A file that is there keeps its permissions and, as far as this user may, its owner.
    """
    with ExitStack() as stack:
        renames = []
        for path, content in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            target = real_path(path)
            renames.append((stack.enter_context(_draft(target, content)), target))
        for draft, target in reversed(renames):
            draft.replace(target)


def create_file(path: Path, content: bytes) -> None:
    """Write a new file. If the name is taken, even by a symlink to nothing, that is a FileExistsError."""
    _refuse_existing(path)
    with _draft(path, content) as draft:
        _refuse_existing(path)  # again: the writing took time
        draft.rename(path)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Take turns with other threads and processes at reading, changing and writing a file, by any of its names."""
    from filelock import FileLock

    path.parent.mkdir(parents=True, exist_ok=True)
    target = real_path(path)
    with FileLock(target.with_name(f".{target.name}.lock"), mode=0o666):  # it may stay, and another user may be next
        yield


def real_path(path: Path) -> Path:
    """Where a write to `path` lands. Unlike Path.resolve, it leaves a loop of symlinks for the write to report."""
    return Path(os.path.realpath(path))


@contextmanager
def _draft(target: Path, content: bytes) -> Iterator[Path]:
    """A file beside `target` that is ready to take its place. It is deleted unless it has."""
    earlier = _replaceable(target)
    mode = stat.S_IMODE(earlier.st_mode) if earlier else 0o666
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if earlier:
                _copy_ownership(earlier, draft)
                with suppress(PermissionError):  # a file system with no permissions, such as FAT
                    shutil.copystat(target, draft)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        yield draft
    finally:
        with suppress(OSError):
            draft.unlink()


def _replaceable(target: Path) -> os.stat_result | None:
    """The status of the file, if there is one. A read-only file, a pipe or a device must not be renamed over."""
    try:
        status = target.stat()
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "Not a regular file", str(target))
    if not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, "The file is read-only", str(target))
    return status


def _copy_ownership(earlier: os.stat_result, draft: Path) -> None:
    """The group is set first, because any of its members may do that, while only root may set the owner."""
    if hasattr(os, "chown"):
        with suppress(OSError):
            os.chown(draft, -1, earlier.st_gid)
            os.chown(draft, earlier.st_uid, -1)


def _refuse_existing(path: Path) -> None:
    if os.path.lexists(path):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(path))
