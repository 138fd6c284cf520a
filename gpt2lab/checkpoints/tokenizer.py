"""GPT-2's byte-pair tokenizer: tiktoken, fed with the model's own vocabulary.

It is read from the files that transformers saves: tokenizer.json, or vocab.json and its companions.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, pairwise
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import is_zipfile

import numpy as np
import tiktoken

from gpt2lab.errors import LabError
from gpt2lab.files import read_json, read_text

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
# A vocabulary's file and that of its merges, as transformers names them, and as OpenAI did.
VOCABULARIES = {"vocab.json": "merges.txt", "encoder.json": "vocab.bpe"}
# The usual files of other tokenizers. A folder can be listed, so there the patterns find those of any name too.
FOREIGN_FILES = ("spiece.model", "tokenizer.model", "sentencepiece.bpe.model", "sentencepiece.model", "vocab.txt")
_FOREIGN_PATTERNS = (
    *("*.model", "*.spm", "*.vocab", "*.tiktoken", "*vocab*.txt", "*vocab*.json", "*merges.txt", "*.bpe", "bpe.codes"),
    *("*tokenizer*.json", "*tokenizer*.pkl", "*tokenizer*.pickle"),
)
# Besides GPT2Tokenizer, the classes that split text as it does, or that leave it all to their files.
_BYTE_LEVEL_CLASSES = (
    *("BartTokenizer", "CodeGenTokenizer", "GPTNeoXTokenizer", "RobertaTokenizer"),
    *("AutoTokenizer", "PreTrainedTokenizer", "TokenizersBackend"),
)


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
        return self.encode_array(text).tolist()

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
        return self.bytes_of([int(token) for token in tokens])

    def bytes_of(self, ids: list[int]) -> bytes:
        """`decode_bytes` for ids that are known to be valid, as a model's own are. It is ten times as fast."""
        return self._encoding.decode_bytes(ids)

    def encode_array(self, text: str) -> np.ndarray:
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


class ForeignTokenizerError(LabError):
    """The model has a tokenizer of its own, which gpt2lab cannot run."""

    def __init__(self, folder: Path, evidence: str) -> None:
        super().__init__(f"The tokenizer in {folder} is not a byte-level BPE in GPT-2's files: {evidence}.")


class _Saved(NamedTuple):
    vocabulary: dict[str, int]
    merges: list[str]  # the token that each merge makes
    added: dict[str, AddedToken]
    prefix_space: bool


def read_tokenizer(folder: Path) -> Tokenizer | None:
    """The tokenizer that a model's folder holds, or None if it shows no sign of one."""
    file = next((folder / name for name in ("tokenizer.json", *VOCABULARIES) if (folder / name).exists()), None)
    _refuse_foreign(folder, has_vocabulary=file is not None)
    if file is None:
        return None
    try:
        settings = _optional_json(folder / "tokenizer_config.json") | _optional_json(folder / "special_tokens_map.json")
        saved = _read_vocab_json(file, settings) if file.name in VOCABULARIES else _read_tokenizer_json(file)
        special = {key: _content(token) for key, token in settings.items() if key.endswith("_token") and token}
        for token in (END_OF_TEXT, *special.values()):
            if token in saved.vocabulary:
                saved.added.setdefault(token, AddedToken(saved.vocabulary[token]))
        new = AddedToken(len(saved.vocabulary.keys() | saved.added.keys()))  # transformers adds an end that is lacking
        end_of_text = saved.added.setdefault(special.get("eos_token", END_OF_TEXT), new).id
        _check(saved)
        prefix_space = bool(settings.get("add_prefix_space", saved.prefix_space))
        return Tokenizer(saved.vocabulary, saved.added, end_of_text, prefix_space)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise LabError(
            f"The tokenizer in {folder} is damaged, or is not of GPT-2's kind ({type(error).__name__}: {error}). "
            "Save it again with save_pretrained()."
        ) from error


def _refuse_foreign(folder: Path, has_vocabulary: bool) -> None:
    """As in transformers, the class that the settings name outranks the files that lie about."""
    named = (_optional_json(folder / name).get("tokenizer_class") for name in ("tokenizer_config.json", "config.json"))
    if name := next(filter(None, named), None):
        usable = ("GPT2Tokenizer", *(_BYTE_LEVEL_CLASSES if has_vocabulary else ()))
        if str(name).removesuffix("Fast") not in usable:
            raise ForeignTokenizerError(folder, f"its tokenizer_class is {name}")
    for pattern in () if has_vocabulary else _FOREIGN_PATTERNS:
        for file in folder.glob(pattern):
            # Some scripts give PyTorch's archives the ending .model.
            if file.is_file() and file.name != "tokenizer_config.json" and not is_zipfile(file):
                raise ForeignTokenizerError(folder, f"it is saved as {file.name}")


def _read_tokenizer_json(file: Path) -> _Saved:
    content = read_json(file)
    model, splitter = content["model"], content.get("pre_tokenizer") or {}
    if model.get("type", "BPE") != "BPE":
        raise ForeignTokenizerError(file.parent, f"its model is {model['type']}")
    if content.get("normalizer") or splitter.get("type") != "ByteLevel" or not splitter.get("use_regex", True):
        raise ForeignTokenizerError(file.parent, "it has a normalizer, or a pre_tokenizer other than GPT-2's")
    merges = ["".join(merge).replace(" ", "") for merge in model["merges"]]  # saved as "a b" or as ["a", "b"]
    added = {token["content"]: _added(token["id"], token) for token in content.get("added_tokens", [])}
    return _Saved(model["vocab"], merges, added, splitter.get("add_prefix_space", False))


def _read_vocab_json(file: Path, settings: dict[str, Any]) -> _Saved:
    folder, merges_file = file.parent, file.with_name(VOCABULARIES[file.name])
    lines = read_text(merges_file).split("\n") if merges_file.exists() else []
    merges = [line.replace(" ", "") for line in lines if line and not line.startswith("#version")]
    added = {token: AddedToken(token_id) for token, token_id in _optional_json(folder / "added_tokens.json").items()}
    for token_id, token in settings.get("added_tokens_decoder", {}).items():
        added[token["content"]] = _added(int(token_id), token)
    return _Saved(read_json(file), merges, added, prefix_space=False)


def _added(token_id: int, flags: dict[str, Any]) -> AddedToken:
    return AddedToken(token_id, *(bool(flags.get(flag)) for flag in ("lstrip", "rstrip", "single_word")))


def _content(token: Any) -> Any:
    """A special token is saved as its text, or as an object that holds it."""
    return token["content"] if isinstance(token, dict) else token


def _optional_json(file: Path) -> dict[str, Any]:
    return read_json(file) if file.exists() else {}


def _check(saved: _Saved) -> None:
    """Raise ValueError unless tiktoken, which always merges the pair with the lowest id, would tokenize rightly."""
    vocabulary, added = saved.vocabulary, {token: each.id for token, each in saved.added.items()}
    if any(chr(character) not in vocabulary for character in BYTE_OF_CHARACTER):
        raise ValueError("it lacks a token for some of the 256 bytes")
    if "" in added:
        raise ValueError("it has an empty added token")
    ids = sorted(token_id for _, token_id in vocabulary.items() | added.items())
    if ids != list(range(len(ids))) or any(type(token_id) is not int for token_id in ids):
        raise ValueError("its ids have gaps or repeats")
    if any(vocabulary[first] > vocabulary[second] for first, second in pairwise(dict.fromkeys(saved.merges))):
        raise ValueError("its ids are not in the order of its merges")
