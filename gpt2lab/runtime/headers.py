"""Finds every header of a source that is not the toolkit's.

NVRTC does not say which files it read. So the lab looks wherever NVRTC would, and hands over the texts, which
NVRTC takes before any file. What was compiled is then exactly what the caches and fingerprints know of.
"""

import os
import stat
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from gpt2lab.errors import KernelError, LabError
from gpt2lab.files import read_text
from gpt2lab.runtime.source_text import includes_of, macro_probe, probed_includes, renamed
from gpt2lab.runtime.toolkit import include_folders, why_no_compiler

_TICK_NANOSECONDS = 2 * 10**9  # the coarsest clock of a file system: two writes this close may get the same times


class Watched:
    """A file as it was when it was read, with a quick way to ask whether it has changed since.

    A relative path follows the working folder. `text` is None where there is no file.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self._status, self._settled = _status(path)
        self.text = self._read()

    def changed(self) -> bool:
        """One `stat`, unless the file was written so lately that only its text can tell."""
        if (unchanged := _unchanged.get()) is not None and self in unchanged:
            return False
        status, settled = _status(self.path)
        if status != self._status or (not self._settled and self._read() != self.text):
            return True
        self._settled = settled
        if unchanged is not None:
            unchanged.add(self)
        return False

    def _read(self) -> str | None:
        if self._status is None:
            return None
        try:
            return read_text(Path(self.path).absolute())
        except LabError as error:
            return f"#error {error}\n"  # it stops only a compilation that really includes the file


_files: "weakref.WeakValueDictionary[str, Watched]" = weakref.WeakValueDictionary()
_unchanged: ContextVar[set[Watched] | None] = ContextVar("unchanged", default=None)


@contextmanager
def looking_once(unchanged: set[Watched]) -> Iterator[None]:
    """Within it, a file that is found unchanged joins that set, and one that is in it is not looked at again."""
    token = _unchanged.set(unchanged)
    try:
        yield
    finally:
        _unchanged.reset(token)


def _watched(path: str) -> Watched:
    """The file as it is now. Many sources include the same headers, so they share one reading of each."""
    file = _files.get(path)
    if file is None or file.changed():
        file = _files[path] = Watched(path)
    return file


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


CompilerLog = Callable[[str, Mapping[str, str]], str]  # of a source with those headers

_SOURCE = ""  # the name of the source among its headers


class Headers:
    """The headers of one source, as they are now. `lab` is kernels/, and `folder` is that of the source's own name.

    The lab's headers are named by their path in kernels/, and the user's by one that starts with a dot or at the root.
    """

    def __init__(self, source: str, lab: Path, folder: Path, compiler_log: CompilerLog) -> None:
        self.files: dict[str, Watched] = {}  # every path that was tried, also those with no file
        self._lab, self._real_lab = lab, lab.resolve()
        self._texts: dict[str, str] = {}
        self._folders: dict[str, Path] = {}
        self._names: dict[str, dict[str, str]] = {}  # of each text, the header that each of its spellings means
        self._through_macros: dict[str, str] = {}  # the same for what a macro spells, which cannot be rewritten
        self._add(_SOURCE, source, folder)
        while self._follow_macros(compiler_log):
            pass
        headers = [name for name in self._texts if name != _SOURCE]
        order = sorted(filter(is_lab_header, headers)) + [name for name in headers if not is_lab_header(name)]
        self.texts = {name: self._texts[name] for name in order}
        self.depends_on_defines = any(includes_of(text).through_macro for text in self._texts.values())

    def changed(self) -> bool:
        """Whether a header has been edited, has gone, or has appeared where it would be found first."""
        return any(map(Watched.changed, self.files.values()))

    def for_compiler(self) -> tuple[str, dict[str, str]]:
        """The source and its headers. NVRTC finds a header by its spelling alone, so each gets a single one."""
        texts = {name: renamed(text, self._names[name]) for name, text in self._texts.items()}
        forwarding = {spelled: f'#include "{name}"\n' for spelled, name in self._through_macros.items()}
        return texts.pop(_SOURCE), forwarding | texts

    def _add(self, name: str, text: str, folder: Path) -> None:
        self._texts[name], self._folders[name], self._names[name] = text, folder, {}
        for spelling, _ in includes_of(text).written:
            if header := self._find(spelling, name):
                self._names[name][spelling] = header

    def _find(self, spelling: str, includer: str) -> str | None:
        """The header's name, or None if it is the toolkit's or is missing."""
        path, beside = spelling[1:-1], self._folders[includer]
        nvrtcs = Path(includer).parent  # NVRTC takes a header's name for a path, and looks beside that
        if spelling.startswith("<"):
            folders = [self._lab] if _in_toolkit(path) else [self._lab, Path()]
        elif is_lab_header(includer) and not (includer == _SOURCE and beside.is_absolute()):
            folders = [self._lab, beside, Path(), nvrtcs]
        else:
            folders = [beside, self._lab, Path(), nvrtcs]
        for candidate in (folder / path for folder in folders):
            file = self.files[str(candidate)] = self.files.get(str(candidate)) or _watched(str(candidate))
            if file.text is not None:
                if (name := self._name_of(candidate)) not in self._texts:
                    self._add(name, file.text, candidate.parent)
                return name
        return None

    def _name_of(self, path: Path) -> str:
        """One name however the file was reached, so that `#pragma once` holds."""
        if os.pardir not in path.parts and path.is_relative_to(self._lab):
            return path.relative_to(self._lab).as_posix()
        real = path.resolve()
        if real.is_relative_to(self._real_lab):
            return real.relative_to(self._real_lab).as_posix()
        return f"./{real.relative_to(Path.cwd()).as_posix()}" if real.is_relative_to(Path.cwd()) else real.as_posix()

    def _follow_macros(self, compiler_log: CompilerLog) -> bool:
        """Add what is included through macros, and say whether any of it was new: that may include more."""
        names = list(self._texts)
        includers = [name for name in names if includes_of(self._texts[name]).through_macro]
        if not includers:
            return False
        known = len(names), len(self._through_macros)
        # A fingerprint must also cover what only another card or precision would include.
        for spelling in [each for name in names for each in includes_of(self._texts[name]).in_macros]:
            for includer in includers:
                self._find(spelling, includer)

        source, headers = self.for_compiler()
        probes = {name: macro_probe(headers[name], number) for number, name in enumerate(names) if name != _SOURCE}
        others = {name: text for name, text in headers.items() if name not in self._texts}
        for number, spelling in probed_includes(compiler_log(macro_probe(source, 0), others | probes)):
            if header := self._find(spelling, names[number]):
                spelled = spelling[1:-1]
                meant = spelled if spelled in self._texts else self._through_macros.setdefault(spelled, header)
                if meant != header:
                    raise KernelError(
                        f"An #include through a macro spells {spelling}, which means both {meant} and {header}. "
                        "Rename one of them, or include it without the macro."
                    )
        return (len(self._texts), len(self._through_macros)) != known


def is_lab_header(name: str) -> bool:
    """A source that is no file counts as the lab's, so the working folder never replaces a header of the lab."""
    return not (name.startswith("./") or Path(name).is_absolute())


def _in_toolkit(path: str) -> bool:
    return not why_no_compiler() and any((folder / path).is_file() for folder in include_folders())
