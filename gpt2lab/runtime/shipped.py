"""What NVRTC made of the lab's own kernels, for a machine that has no NVRTC. `make ptx` writes the file.

An entry is found by the code, whatever its comments, its blank lines and its file's name. So the stored PTX counts
lines of code alone, and gets the real numbers back when it is read.
"""

import hashlib
import json
import lzma
import re
from bisect import bisect_right
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from gpt2lab.errors import KernelError, LabError
from gpt2lab.files import DATA
from gpt2lab.runtime.signature import PROBE
from gpt2lab.runtime.source_text import code_lines
from gpt2lab.runtime.toolkit import why_no_compiler

FILE = DATA / "ptx.json.xz"

_SOURCE = "<source>"  # stands for the name of the .cu file
_FILE = re.compile(r'(\.file\s+(\d+)\s+)"([^"]*)"')
_PLACE = re.compile(r"((?:\.loc|inlined_at)\s+(\d+)\s+)(\d+)")


@dataclass(frozen=True)
class Request:
    """One kernel to compile."""

    source: str
    name: str
    architecture: str
    file: str
    defines: tuple[tuple[str, Any], ...]
    headers: Mapping[str, str]  # the project's own that it includes

    @property
    def texts(self) -> dict[str, str]:
        return {_SOURCE: self.source, **self.headers}

    @property
    def key(self) -> str:
        code = {name: list(code_lines(text).values()) for name, text in self.texts.items()}
        defines = [f"{name}={value}" for name, value in self.defines]
        text = json.dumps([code, PROBE, self.name, self.architecture, defines])
        return hashlib.sha256(text.encode()).hexdigest()[:16]


def read(request: Request) -> dict[str, Any]:
    """The compiler's outputs, with a count of instructions in place of the machine code."""
    entry = contents()["kernels"].get(request.key)
    if entry and "error" in entry and entry["of"] == [request.file, request.source]:
        raise KernelError(entry["error"])
    if entry is None or "error" in entry:
        raise LabError(
            f"The lab ships no PTX for {request.file} with this source, these parameters and {request.architecture}, "
            f"and compiling it needs NVRTC. {why_no_compiler()}"
        )
    ptx = _renumbered(entry["ptx"], request, lambda numbers, index: numbers[index - 1])
    texts = {**entry, "ptx": ptx.replace(f'"{_SOURCE}"', f'"{request.file}"')}
    outputs = {name: texts[name].encode() for name in ("entry", "signature", "ptx", "log")}
    return {**outputs, "cubin": b"", "instructions": entry["instructions"]}


def entry_for(request: Request, outputs: Mapping[str, bytes], instructions: int) -> dict[str, Any]:
    """What `read` needs, with nothing of this machine or this run: no folders, and no compile times."""

    def without_folders(match: re.Match[str]) -> str:
        path = "/" + match[3].replace("\\", "/")
        own = [name for name in (request.file, *request.headers) if path.endswith(f"/{name}")]
        name = max(own, key=len, default=path.rpartition("/")[2])
        return f'{match[1]}"{_SOURCE if name == request.file else name}"'

    report = [line for line in outputs["log"].decode().splitlines() if line.startswith("ptxas")]
    return {
        "entry": outputs["entry"].decode(),
        "signature": outputs["signature"].decode(),
        "ptx": _renumbered(_FILE.sub(without_folders, outputs["ptx"].decode()), request, bisect_right),
        "log": "\n".join(line for line in report if "Compile time" not in line),
        "instructions": instructions,
    }


def failure_for(request: Request, error: KernelError) -> dict[str, Any]:
    """A notebook may show a mistake on purpose. The message quotes the text, so it holds for that very text alone."""
    return {"error": str(error), "of": [request.file, request.source]}


@cache
def contents() -> dict[str, Any]:
    """`kernels` has the entries by key, and `nvrtc` the compiler's version. The rest is for `make ptx`."""
    try:
        return json.loads(lzma.decompress(FILE.read_bytes()))
    except (OSError, ValueError, lzma.LZMAError) as error:
        raise LabError(
            f"The shipped PTX, {FILE}, is missing or damaged. Get the lab again, or compile without it, which needs "
            f"NVRTC. {why_no_compiler() or ''}"
        ) from error


def _renumbered(ptx: str, request: Request, change: Callable[[list[int], int], int]) -> str:
    """`change` is given the numbers of a file's lines of code, and a line that the PTX names. 0 means no line."""
    texts = request.texts
    numbers = {file: list(code_lines(texts[name])) for _, file, name in _FILE.findall(ptx) if name in texts}

    def moved(match: re.Match[str]) -> str:
        start, file, line = match.groups()
        return f"{start}{change(numbers[file], int(line))}" if file in numbers and int(line) else match[0]

    return _PLACE.sub(moved, ptx)
