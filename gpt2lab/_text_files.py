"""Read text files as people save them, whatever the locale."""

import codecs
import json
import os
from pathlib import Path
from typing import Any

from gpt2lab._errors import LabError

LARGEST_BYTES = 2**30
_BLOCK = 2**20

# UTF-32 comes first because its little-endian mark begins with UTF-16's.
_MARKS = {
    "UTF-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "UTF-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


def read_text(path: str | os.PathLike[str]) -> str:
    """The file's text, without a byte order mark and with every line ending as "\\n". It may be a pipe."""
    try:
        with Path(os.path.expanduser(path)).open("rb") as file:  # noqa: PTH111  (Path's own raises on an unknown ~name)
            _check_size(path, os.fstat(file.fileno()).st_size)
            content = bytearray(file.read(_BLOCK))
            refuse_lfs_pointer(path, bytes(content))
            encoding = next((name for name, marks in _MARKS.items() if content.startswith(marks)), "UTF-8")
            if encoding == "UTF-8" and b"\0" in content:
                raise _binary(path)
            while block := file.read(_BLOCK):
                content += block
                _check_size(path, len(content))
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise LabError(f"Cannot read {path}: {reason}. Name a text file that you can read.") from error

    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        raise LabError(
            f"{path} is not valid {encoding} at byte {error.start}: it may be cut off, or in a legacy encoding "
            "such as Windows-1252. Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise _binary(path)
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object that the file holds."""
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise LabError(f"{path} is not valid JSON ({error}). Download or save it again.") from error
    if not isinstance(content, dict):
        raise LabError(f"{path} does not hold a JSON object. Download or save it again.")
    return content


def refuse_lfs_pointer(path: str | os.PathLike[str], start: bytes) -> None:
    """A clone made without Git LFS has a few lines of text in place of each large file."""
    if start.startswith(b"version https://git-lfs"):
        raise LabError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.")


def _check_size(path: str | os.PathLike[str], size: int) -> None:
    if size > LARGEST_BYTES:
        raise LabError(f"{path} is larger than the {LARGEST_BYTES:,} bytes that a text file may have. Split it.")


def _binary(path: str | os.PathLike[str]) -> LabError:
    return LabError(f"{path} is a binary or compressed file, or UTF-16 with no byte order mark. Save it as UTF-8 text.")
