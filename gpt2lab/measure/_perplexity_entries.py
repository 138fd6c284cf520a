"""A recording's perplexities. Models and texts are told apart by their content, since two files can share a name."""

import hashlib
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpt2lab.measure._recording_file import Address, Entry
from gpt2lab.model._checkpoint import Checkpoint

_HASH_DIGITS = 16
_SAME_SCORE = 5e-4  # the relative difference that another device or precision may make


@dataclass(frozen=True, kw_only=True)
class Subject:
    """A model and a text. Only their names are kept: their folders are no one else's business."""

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
