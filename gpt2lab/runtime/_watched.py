"""A file as it was when it was read, and a quick way to ask whether it has changed since."""

import os
import stat
import sys
import time
from pathlib import Path

from gpt2lab._errors import LabError
from gpt2lab._text_files import read_text

_TICK_NANOSECONDS = 2 * 10**9  # the coarsest clock of a file system: two writes this close may get the same times


class Watched:
    """A relative path follows the working folder. `text` is None where there is no file."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._status, self._settled = _status(path)
        self.text = self._read()

    def changed(self) -> bool:
        """One `stat`, unless the file was written so lately that only its text can tell."""
        status, settled = _status(self.path)
        if status != self._status or (not self._settled and self._read() != self.text):
            return True
        self._settled = settled
        return False

    def _read(self) -> str | None:
        if self._status is None:
            return None
        try:
            return read_text(Path(self.path).absolute())
        except LabError as error:
            return f"#error {error}\n"  # it stops only a compilation that really includes the file


def _status(path: str) -> tuple[tuple[int, ...] | None, bool]:
    """What tells one state of a file from another, and whether the next write is sure to change it.

    An editor can put a file's mtime back, but not its ctime. On Windows, ctime is only when the file was created.
    """
    now = time.time_ns()
    try:
        found = os.stat(path)  # noqa: PTH116  (Path would double the cost)
    except (OSError, ValueError):
        return None, True
    if not stat.S_ISREG(found.st_mode):
        return None, True
    settled = sys.platform != "win32" and now - found.st_ctime_ns > _TICK_NANOSECONDS
    return (found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns), settled
