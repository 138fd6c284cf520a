"""GPT-2's byte-pair tokenizer: tiktoken, fed with the model's own vocabulary."""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from numbers import Integral
from typing import NamedTuple

import numpy as np
import tiktoken

from gpt2lab._errors import LabError

END_OF_TEXT = "<|endoftext|>"

# Merges never cross these pieces: a contraction, a word, a number, a run of punctuation, a run of spaces.
_PIECES = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"
# So a long text can be encoded in stretches that end where a word does.
_END_OF_WORD = re.compile(r"(?<=\S)[ \n]")
_STRETCH = 1 << 16  # characters

_SPACES = re.compile(r"\s+")
_SURROGATE = re.compile("[\ud800-\udfff]")

# A vocabulary spells each byte as one visible character: a printable byte as itself, the others from U+0100 up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
BYTE_OF_CHARACTER = {byte: byte for byte in _PRINTABLE} | dict(enumerate(_UNPRINTABLE, start=0x100))


class AddedToken(NamedTuple):
    """A token that is matched whole, before any merging."""

    id: int
    lstrip: bool = False  # it swallows the white space before it
    rstrip: bool = False  # and that after it
    single_word: bool = False  # it is not matched inside a word


class Tokenizer:
    """Turns text into token ids and back, exactly. A loaded model has one, as `model.tokenizer`."""

    def __init__(
        self, vocabulary: Mapping[str, int], added: Mapping[str, AddedToken], end_of_text: int, prefix_space: bool
    ) -> None:
        """`vocabulary` is spelled as in vocab.json, and numbered in merge order."""
        # An added token that is spelled in bytes, such as "é", may be a step of other merges, and so keeps its rank.
        ranks = {
            token.translate(BYTE_OF_CHARACTER).encode("latin-1"): token_id
            for token, token_id in vocabulary.items()
            if token not in added or all(ord(character) in BYTE_OF_CHARACTER for character in token)
        }
        ranked = set(ranks.values())
        others = {token: each.id for token, each in added.items() if each.id not in ranked}
        if len(ranks) + len(others) != len(vocabulary.keys() | added.keys()) or b"" in ranks:
            raise ValueError("some of its tokens are empty, or spell the same bytes")
        self._encoding = tiktoken.Encoding("gpt2", pat_str=_PIECES, mergeable_ranks=ranks, special_tokens=others)
        self._added, self._prefix_space = dict(added), prefix_space
        longest_first = sorted(added, key=len, reverse=True)
        self._added_pattern = re.compile("|".join(_pattern(token, added[token]) for token in longest_first))
        self.end_of_text = end_of_text

    def __len__(self) -> int:
        return self._encoding.n_vocab

    def __repr__(self) -> str:
        return f"<Tokenizer of {len(self):,} tokens>"

    def encode(self, text: str) -> list[int]:
        """The ids of `text`. "<|endoftext|>" in it becomes the end-of-text token, as in transformers."""
        return self._encode_array(text).tolist()

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`. A character that they leave unfinished becomes U+FFFD."""
        return self.decode_bytes(ids).decode(errors="replace")

    def decode_bytes(self, ids: Iterable[int]) -> bytes:
        """The UTF-8 bytes of `ids`, which may begin or end in the middle of a character."""
        try:
            tokens = list(ids)
        except TypeError as error:
            raise LabError(f"The tokenizer decodes a list of token ids, not {type(ids).__name__}.") from error
        size = len(self)
        for token in tokens:
            if isinstance(token, bool) or not isinstance(token, Integral) or not 0 <= int(token) < size:
                raise LabError(f"{token!r} is not a token id: ids are whole numbers from 0 to {size - 1}.")
        return self._encoding.decode_bytes([int(token) for token in tokens])

    def _encode_array(self, text: str) -> np.ndarray:
        """The ids as int32, which take a tenth of the memory of a list."""
        if not isinstance(text, str):
            raise LabError(f"The tokenizer encodes a str, not {type(text).__name__}.")
        if surrogate := _SURROGATE.search(text):
            raise LabError(
                f"Character {surrogate.start()} of the text, {surrogate[0]!r}, is not valid Unicode. "
                "Remove it, or read the text again in its right encoding."
            )
        return np.fromiter(chain.from_iterable(self._stretches(text)), np.int32)

    def _stretches(self, text: str) -> Iterator[list[int]]:
        done = 0
        for match in self._added_pattern.finditer(text):
            token, before = self._added[match[0]], text[done : match.start()]
            yield from self._ordinary(before.rstrip() if token.lstrip else before)
            yield [token.id]
            spaces = _SPACES.match(text, match.end()) if token.rstrip else None
            done = (spaces or match).end()
        yield from self._ordinary(text[done:])

    def _ordinary(self, text: str) -> Iterator[list[int]]:
        """The ids of a text that holds no added token, a stretch at a time."""
        if self._prefix_space and text and not text.startswith(" "):
            text = " " + text
        start = 0
        while start < len(text):
            cut = _END_OF_WORD.search(text, start + _STRETCH)
            end = cut.start() if cut else len(text)
            try:
                yield self._encoding.encode(text[start:end], disallowed_special=())
            except ValueError as error:
                raise LabError(f"The text has a run of white space too long to split ({error}). Shorten it.") from error
            start = end


def _pattern(token: str, flags: AddedToken) -> str:
    return rf"(?<!\w){re.escape(token)}(?!\w)" if flags.single_word else re.escape(token)
