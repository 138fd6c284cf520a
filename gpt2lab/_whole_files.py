"""Write files so that a reader, a crash or a full disk finds each either as it was or whole. All raise OSError."""

import errno
import os
import shutil
import stat
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path


def write_files(files: Mapping[Path, bytes]) -> None:
    """Write all under private names, then rename them: the first last, as it may link to the rest.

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
    """The status of the file that is there. A rename would also replace a read-only file, a pipe or a device."""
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
    """A member of the group may set the group, and only root the owner."""
    if hasattr(os, "chown"):
        with suppress(OSError):
            os.chown(draft, -1, earlier.st_gid)
            os.chown(draft, earlier.st_uid, -1)


def _refuse_existing(path: Path) -> None:
    if os.path.lexists(path):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(path))
