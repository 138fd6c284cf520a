"""A recording on disk: a JSON object whose entries each take a line. docs/recordings.md describes it."""

import hashlib
import itertools
import json
import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from gpt2lab.checkpoints.checkpoint import Checkpoint
from gpt2lab.errors import LabError
from gpt2lab.files import update_whole
from gpt2lab.ops.stored.fingerprint import Fingerprint
from gpt2lab.ops.stored.migration import RECORDING, VERSION, damaged, read_stored

_IMPLIED = ("gpu", "origin", "stale")  # fields of a result that the file as a whole gives
_DIGITS = 5  # significant ones: no time or counter ratio repeats more exactly than this
_HASH_DIGITS = 16
_SAME_SCORE = 5e-4  # the relative difference in a perplexity that another device or precision may make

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
    fingerprint: Fingerprint | None = None  # of the launches that were measured, unless they were none of the lab's
    data: dict[str, Any]

    @property
    def address(self) -> Address:
        return self.kind, self.key


def entry_for(address: Address, fingerprint: Fingerprint | None, result: Any) -> Entry:
    """Raises a ValueError if the result holds a number that is not finite."""
    text = json.dumps(msgspec.to_builtins(result, enc_hook=lambda number: number.item()), allow_nan=False)
    fields = json.loads(text, parse_float=lambda number: float(f"{float(number):.{_DIGITS}g}"))
    data = {name: value for name, value in fields.items() if name not in _IMPLIED}
    return Entry(kind=address[0], key=address[1], fingerprint=fingerprint, data=data)


def read_file(path: Path) -> tuple[Header, dict[Address, Entry]]:
    content = read_stored(path, RECORDING)
    try:
        entries = msgspec.convert(content["entries"], list[Entry])
        return msgspec.convert(content, Header), {entry.address: entry for entry in entries}
    except msgspec.ValidationError as error:
        raise damaged(path, error) from None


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
    opening = json.dumps({"format": RECORDING, "version": VERSION, **asdict(header)})[:-1]
    lines = [msgspec.json.encode(entry).decode() for entry in sorted(entries, key=lambda each: each.address)]
    return opening + ', "entries": [\n' + ",\n".join(lines) + "\n]}\n"


@dataclass(frozen=True, kw_only=True)
class Subject:
    """The model and the text of a perplexity. Their folders are private, so only names and hashes are kept."""

    model: str
    text: str
    model_hash: str
    text_hash: str

    def key(self, window: int | None, sinks: int) -> str:
        return f"{self.model} on {self.text}, window {window}, {sinks} sinks"

    def named_among(self, entries: Mapping[Address, Entry]) -> "Subject":
        """With a number after a name that stands for other content in these entries."""
        scores = [entry.data for entry in entries.values() if entry.kind == "perplexity"]
        hashed = [score for score in scores if "text_hash" in score]
        model = _name(self.model, self.model_hash, {each.get("model"): each.get("model_hash") for each in hashed})
        unknown = {each.get("text"): None for each in scores if "text_hash" not in each and each.get("model") == model}
        text = _name(self.text, self.text_hash, {each.get("text"): each["text_hash"] for each in hashed} | unknown)
        return replace(self, model=model, text=text)


def subject_of(checkpoint: Checkpoint, model: str, text: str, ids: list[int]) -> Subject:
    config = checkpoint.config
    weights = hashlib.sha256(repr((config.heads, config.epsilon, config.exact_gelu)).encode())
    for name in sorted(checkpoint.tensors):
        weights.update(checkpoint.tensors[name].tobytes())
    tokens = hashlib.sha256(np.array(ids, "<i4").tobytes())
    return Subject(
        model=model,
        text=text,
        model_hash=weights.hexdigest()[:_HASH_DIGITS],
        text_hash=tokens.hexdigest()[:_HASH_DIGITS],
    )


def add_perplexity(entries: dict[Address, Entry], entry: Entry) -> Entry:
    """Replace only a score of the same model and text. Returns the entry under the names that it was given."""
    score = entry.data
    _claim_unhashed(entries, score)
    subject = Subject(**{name: score[name] for name in ("model", "text", "model_hash", "text_hash")})
    subject = subject.named_among(entries)
    named = replace(entry, key=subject.key(score["window"], score["sinks"]), data=score | vars(subject))
    entries[named.address] = named
    return named


def _name(name: str, content: str, taken: Mapping[Any, str | None]) -> str:
    """The name that this content has already, or else the first that is free."""
    names = [name, *(f"{name} ({number})" for number in range(2, len(taken) + 2))]
    own = (each for each in names if taken.get(each) == content)
    free = (each for each in names if each not in taken)
    return next(itertools.chain(own, free))


def _claim_unhashed(entries: dict[Address, Entry], score: dict[str, Any]) -> None:
    """Entries with no hashes are of this model and text if they have their names and, with no window, their score."""
    namesakes = [
        entry
        for entry in entries.values()
        if entry.kind == "perplexity"
        and "text_hash" not in entry.data
        and all(entry.data.get(field) == score[field] for field in ("model", "text", "tokens"))
    ]
    unwindowed = [entry.data.get("perplexity") for entry in namesakes if entry.data.get("window") is None]
    if score["window"] is None and any(
        isinstance(earlier, int | float) and math.isclose(earlier, score["perplexity"], rel_tol=_SAME_SCORE)
        for earlier in unwindowed
    ):
        hashes = {field: score[field] for field in ("model_hash", "text_hash")}
        entries.update({entry.address: replace(entry, data=entry.data | hashes) for entry in namesakes})
