"""A recording on disk: a JSON object whose entries each take a line. docs/recordings.md describes it."""

import json
import os
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from gpt2lab._errors import LabError
from gpt2lab._user_files import read_versioned, update_whole
from gpt2lab.measure._handoffs import HANDOFFS
from gpt2lab.measure._plain import from_plain, to_plain
from gpt2lab.model._megakernel import MEGAKERNEL
from gpt2lab.ops._catalogue import variants
from gpt2lab.ops._fingerprint import fingerprint
from gpt2lab.ops._variant import Variant

_FORMAT, _VERSION = "gpt2lab recording", 1
_IMPLIED = ("gpu", "origin", "stale")  # fields of a result that the file as a whole gives

Address = tuple[str, str]  # an entry's kind and key


@dataclass(frozen=True, kw_only=True)
class Header:
    """Of the last run that wrote to the file."""

    gpu: str
    architecture: str
    driver: str
    nvrtc: str
    date: str


@dataclass(frozen=True, kw_only=True)
class Entry:
    kind: str
    key: str
    kernels: dict[str, str]  # the hash, when this was measured, of each shipped variant that it depends on
    data: dict[str, Any]

    @property
    def address(self) -> Address:
        return self.kind, self.key


def entry_for(kind: str, key: str, kernels: dict[str, str], result: Any) -> Entry:
    data = {name: value for name, value in to_plain(result).items() if name not in _IMPLIED}
    return Entry(kind=kind, key=key, kernels=kernels, data=data)


def hashes(used: Iterable[Variant] | None = None) -> dict[str, str]:
    """Of these variants as they are shipped, with their default settings; by default of them all."""
    used = [*variants(), MEGAKERNEL, HANDOFFS] if used is None else used
    return {f"{variant.op}/{variant.name}": fingerprint(variant) for variant in used}


def read_file(path: Path) -> tuple[Header, dict[Address, Entry]]:
    content = read_versioned(path, _FORMAT, _VERSION)
    try:
        entries = from_plain(list[Entry], content.get("entries"))
        return from_plain(Header, content), {entry.address: entry for entry in entries}
    except TypeError as error:
        raise damaged(path, error) from None


def damaged(path: Path, error: Exception) -> LabError:
    return LabError(f"The recording {path} is damaged ({error}). Copy it again, or delete it and run `gpt2lab record`.")


def read_for(path: Path, header: Header) -> tuple[Header, dict[Address, Entry]]:
    """What a run on the header's GPU adds to. The file need not exist yet."""
    if not os.path.exists(path):  # noqa: PTH110  (Path's own may raise)
        return header, {}
    earlier, entries = read_file(path)
    if earlier.gpu != header.gpu:
        raise LabError(f"{path} is a recording of {earlier.gpu}, and this GPU is {header.gpu}. Name another file.")
    return earlier, entries


def update_file(path: Path, header: Header, change: Callable[[dict[Address, Entry]], None], *, on_gpu: bool) -> None:
    """Change the entries that the file holds now, so that what another run has saved meanwhile stays.

    Only a run on the GPU renews the header.
    """

    def updated() -> str:
        latest, entries = read_for(path, header)
        change(entries)
        return _text(header if on_gpu else latest, entries.values())

    update_whole(path, updated)


def _text(header: Header, entries: Iterable[Entry]) -> str:
    """In a fixed order, so that a diff shows only what was measured again."""
    opening = json.dumps({"format": _FORMAT, "version": _VERSION, **asdict(header)})[:-1]
    lines = [json.dumps(vars(entry), separators=(",", ":")) for entry in sorted(entries, key=lambda each: each.address)]
    return opening + ', "entries": [\n' + ",\n".join(lines) + "\n]}\n"
