"""Finds each student's answers in folders of .cu files and notebooks. Nothing in them is run."""

import json
import os
import re
import stat
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gpt2lab.course.contract import MARK
from gpt2lab.course.declarations import NAME, file_stem
from gpt2lab.course.kernel_files import MARKED_LINE
from gpt2lab.errors import LabError
from gpt2lab.files import NOTEBOOKS, real_path, refuse_lfs_pointer

MOST_SOURCE_BYTES = 200_000
MOST_NOTEBOOK_BYTES = 50_000_000

_ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".7z", ".rar")
_NAMES_EXERCISE = re.compile(rf"""(?:^|\s)--exercise[\s=]+["']?({NAME})""")


@dataclass(frozen=True)
class Answer:
    exercise: str
    source: str  # under its `// gpt2lab:` line
    place: str  # the file, and for a notebook the cell
    file: Path
    has_own_folder: bool  # if not, what lies beside the file belongs to others
    written: tuple[tuple[str, str], ...] = ()  # the name and text of each file that its notebook's cells would write


@dataclass
class HandIn:
    """All that one student gave."""

    student: str
    answers: list[Answer] = field(default_factory=list)
    problems: list[tuple[str, str]] = field(default_factory=list)  # a place, and why it gave no answer
    unmarked: list[str] = field(default_factory=list)  # .cu files that name no exercise


def find_hand_ins(
    paths: Sequence[Path], exercises: Collection[str], passed_over: Collection[Path] = ()
) -> list[HandIn]:
    """Each file or folder directly in a given folder is one student's, and so is each given file.

    But a file that still has the name which the lab gave it tells no name, and so belongs to the folder around it.
    """
    paths = [Path(os.path.abspath(path)) for path in dict.fromkeys(paths)]  # noqa: PTH100  (it follows no link)
    root = Path(os.path.commonpath([path if os.path.isdir(path) else path.parent for path in paths]))  # noqa: PTH112
    given_names = {*map(file_stem, exercises), *(path.stem for path in NOTEBOOKS.rglob("*.ipynb"))}
    ignored = {real_path(path) for path in passed_over}
    hand_ins: dict[str, HandIn] = {}
    for entry in dict.fromkeys(entry for path in paths for entry in _entries(path, may_be_link=len(paths) == 1)):
        if not entry.is_symlink() and real_path(entry) in ignored:
            continue
        is_folder = _is_folder(entry)
        owner = entry if is_folder else entry.parent if entry.stem in given_names else entry.with_name(entry.stem)
        student = root.name if owner == root else owner.relative_to(root).as_posix()
        hand_in = hand_ins.setdefault(student, HandIn(student))
        for file in _files_in(entry, hand_in, root) if is_folder else [entry]:
            place = file.relative_to(root).as_posix()
            try:
                _add_file(hand_in, file, place, is_folder, exercises)
            except LabError as error:
                hand_in.problems.append((place, str(error)))
    return [hand_ins[student] for student in sorted(hand_ins, key=str.casefold)]


def read_handed_in(file: Path, most_bytes: int) -> str:
    """Comments may be in any encoding. Code is ASCII, which reads the same in all but UTF-16 and UTF-32."""
    try:
        status = file.lstat()
        if not stat.S_ISREG(status.st_mode):
            raise LabError(f"{file.name} is a link or a special file, and is not followed. Ask for the file itself.")
        if status.st_size > most_bytes:
            raise LabError(f"{file.name} has {status.st_size:,} bytes, and may have {most_bytes:,}.")
        content = file.read_bytes()
    except OSError as error:
        raise LabError(f"Cannot read {file.name}: {error.strerror}.") from None
    refuse_lfs_pointer(file.name, content)
    return _plain(content.decode(json.detect_encoding(content), "replace"), file.name)


def _plain(text: str, name: str) -> str:
    if "\0" in text:
        raise LabError(f"{name} has NUL bytes, so it is no text.")
    return text.encode(errors="replace").decode().replace("\r\n", "\n").replace("\r", "\n")


def _entries(path: Path, may_be_link: bool) -> list[Path]:
    """Among several paths a link may be a student's, which the shell's * has matched."""
    try:
        path.lstat()
        if _is_folder(path) or (may_be_link and path.is_dir()):
            return sorted(filter(_is_shown, path.iterdir()))
    except OSError as error:
        raise LabError(f"Cannot read {path}: {error.strerror}. Name folders or files of hand-ins.") from None
    return [path]


def _files_in(folder: Path, hand_in: HandIn, root: Path) -> Iterator[Path]:
    """And the links to folders, which are not followed."""
    waiting = [folder]
    while waiting:
        try:
            entries = sorted(filter(_is_shown, (current := waiting.pop(0)).iterdir()))
            waiting += filter(_is_folder, entries)
            yield from [entry for entry in entries if not _is_folder(entry)]
        except OSError as error:
            hand_in.problems.append((current.relative_to(root).as_posix(), f"Cannot read it: {error.strerror}."))


def _is_folder(path: Path) -> bool:
    return not path.is_symlink() and path.is_dir()


def _is_shown(path: Path) -> bool:
    """Jupyter's checkpoints, a Mac's leavings and git's own files are not."""
    return not path.name.startswith(".") and path.name != "__MACOSX"


def _add_file(hand_in: HandIn, file: Path, place: str, has_own_folder: bool, exercises: Collection[str]) -> None:
    suffix = file.suffix.lower()
    if suffix in _ARCHIVES:
        raise LabError(f"{file.name} is an archive. Unpack it into the student's folder.")
    written: tuple[tuple[str, str], ...] = ()
    if suffix == ".ipynb":
        cells = list(_kernel_cells(file))
        sources = {f"{place}, cell {number}": text for number, _, text in cells}
        written = tuple((name, text) for _, name, text in cells if name and len(text) <= MOST_SOURCE_BYTES)
    elif suffix == ".cu" or os.path.isdir(file):  # noqa: PTH112  (Path's own raises where it may not look)
        sources = {place: read_handed_in(file, MOST_SOURCE_BYTES)}
    else:
        return
    for where, source in sources.items():
        first_line = MARKED_LINE.search(source)
        if not (named := first_line and _NAMES_EXERCISE.search(first_line[1])):
            hand_in.unmarked += [where] * (suffix == ".cu")
        elif named[1] not in exercises:
            hand_in.problems.append((where, f"It answers {named[1][:80]}, and there is no exercise of that name."))
        elif len(source) > MOST_SOURCE_BYTES:
            hand_in.problems.append((where, f"It has {len(source):,} characters, and may have {MOST_SOURCE_BYTES:,}."))
        else:
            hand_in.answers.append(Answer(named[1], source, where, file, has_own_folder, written))


def _kernel_cells(file: Path) -> Iterator[tuple[int, str, str]]:
    """The number, file name and text of each `%%writefile` cell, and of each `%%kernel` cell, which has no name."""
    try:
        cells = json.loads(read_handed_in(file, MOST_NOTEBOOK_BYTES))["cells"]
        texts = ["".join(cell["source"]) if cell["cell_type"] == "code" else "" for cell in cells]
    except (ValueError, RecursionError) as error:
        raise LabError(f"{file.name} is not valid JSON, so it may be cut off or badly merged: {error}.") from None
    except (KeyError, TypeError):
        raise LabError(f"{file.name} is JSON, but no notebook of Jupyter's format 4.") from None
    for number, text in enumerate(texts, 1):
        lines = text.splitlines(keepends=True)
        start = next((at for at, line in enumerate(lines) if line.strip() and not line.startswith("#")), 0)
        magic, options = [*"".join(lines[start : start + 1]).split(maxsplit=1), "", ""][:2]
        if magic in ("%%kernel", "%%writefile"):
            name, head = ("", f"{MARK} {options.strip()}\n") if magic == "%%kernel" else (options.strip(), "")
            yield number, name, _plain(head + "".join(lines[start + 1 :]), f"Cell {number} of {file.name}")
