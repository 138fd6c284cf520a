"""GPT-2's byte-pair tokenizer: tiktoken, fed with the model's own vocabulary.

It is read from the files that transformers saves: tokenizer.json, or vocab.json and its companions.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import is_zipfile

import numpy as np
import regex  # its \w is Unicode's, as in transformers. Python's own also has such signs as ²
import tiktoken

from gpt2lab.checkpoints.merges import Pair, reachable_tokens
from gpt2lab.errors import LabError
from gpt2lab.files import LFS_POINTER, read_json, read_text

END_OF_TEXT = "<|endoftext|>"

# Merges never cross these pieces: a contraction, a word, a number, a run of punctuation, a run of spaces.
_PIECES = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"
# So a long text can be encoded in stretches that end where a word does.
_END_OF_WORD = re.compile(r"(?<=\S)[ \n]")
_STRETCH = 1 << 16  # characters

_SPACES = re.compile(r"[^\S\x1c-\x1f]+")  # Unicode's white space, which lacks four characters of Python's
_SURROGATE = re.compile("[\ud800-\udfff]")

# A vocabulary spells each byte as one visible character: a printable byte as itself, the others from U+0100 up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
BYTE_OF_CHARACTER = {byte: byte for byte in _PRINTABLE} | dict(enumerate(_UNPRINTABLE, start=0x100))
# A vocabulary's file and that of its merges, as transformers names them, and as OpenAI did.
VOCABULARIES = {"vocab.json": "merges.txt", "encoder.json": "vocab.bpe"}
TOKENIZERS = ("tokenizer.json", *VOCABULARIES)
# The usual files of other tokenizers. A folder can be listed, so there the patterns find those of any name too.
FOREIGN_FILES = ("spiece.model", "tokenizer.model", "sentencepiece.bpe.model", "sentencepiece.model", "vocab.txt")
_FOREIGN_PATTERNS = (
    *("*.model", "*.spm", "*.vocab", "*.tiktoken", "*vocab*.txt", "*vocab*.json", "*merges.txt", "*.bpe", "bpe.codes"),
    *("*tokenizer*.json", "*tokenizer*.pkl", "*tokenizer*.pickle"),
)
_LEAST_VOCABULARY_BYTES = 2**15  # a smaller file cannot list as many tokens as GPT-2 has, whatever its name
# The settings that name a special token, in the order in which transformers numbers any that the vocabulary lacks.
_SPECIAL_KEYS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_SPECIAL_LISTS = ("additional_special_tokens", "extra_special_tokens")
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
    special: bool = False
    normalized: bool = False  # it is looked for only in the text that the other added tokens leave


class SavedTokenizer(NamedTuple):
    vocabulary: dict[str, int]  # spelled as in vocab.json, and numbered in merge order
    merges: list[Pair]
    added: dict[str, AddedToken]
    prefix_space: bool
    ignores_merges: bool  # any two neighbours that spell a token merge


class Tokenizer:
    """Turns text into token ids and back, exactly. A loaded model has one, as `model.tokenizer`."""

    def __init__(self, saved: SavedTokenizer, end_of_text: int, splits_special: bool) -> None:
        vocabulary, merges, self._added, self._prefix_space, ignores_merges = saved
        # An added token that is spelled in bytes, such as "é", may be a step of other merges, and so keeps its rank.
        spelled = {
            token: token.translate(BYTE_OF_CHARACTER).encode("latin-1")
            for token in vocabulary
            if token not in self._added or all(ord(character) in BYTE_OF_CHARACTER for character in token)
        }
        if len(set(spelled.values()) - {b""}) != len(spelled):
            raise ValueError("some of its tokens are empty, or spell the same bytes")
        self._bytes = {each.id: token.encode() for token, each in self._added.items()}
        self._bytes |= {vocabulary[token]: each for token, each in spelled.items()}
        merged = spelled if ignores_merges else reachable_tokens(merges)
        ranks = {each: vocabulary[token] for token, each in spelled.items() if len(each) == 1 or token in merged}
        self._encoding = tiktoken.Encoding("gpt2", pat_str=_PIECES, mergeable_ranks=ranks, special_tokens={})
        patterns: dict[bool, list[str]] = {False: [], True: []}
        for token in sorted(self._added, key=len, reverse=True):
            if not ((flags := self._added[token]).special and splits_special):
                patterns[flags.normalized].append(_pattern(token, flags))
        self._added_patterns = [regex.compile("|".join(each)) for each in patterns.values() if each]
        self.end_of_text = end_of_text

    def __len__(self) -> int:
        return len(self._bytes)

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
            tokens = list(ids.tolist() if hasattr(ids, "tolist") else ids)
        except TypeError as error:
            raise LabError(f"The tokenizer decodes a list of token ids, not {type(ids).__name__}.") from error
        size = len(self)
        for token in tokens:
            if isinstance(token, bool) or not isinstance(token, Integral) or not 0 <= int(token) < size:
                raise LabError(f"{token!r} is not a token id: ids are whole numbers from 0 to {size - 1}.")
        return self.bytes_of([int(token) for token in tokens])

    def bytes_of(self, ids: list[int]) -> bytes:
        """`decode_bytes` for ids that are known to be valid, as a model's own are. It is ten times as fast."""
        return b"".join(map(self._bytes.__getitem__, ids))

    def encode_array(self, text: str) -> np.ndarray:
        """The ids as int32, which take a tenth of the memory of a list."""
        if not isinstance(text, str):
            raise LabError(f"The tokenizer encodes a str, not {type(text).__name__}.")
        if surrogate := _SURROGATE.search(text):
            raise LabError(
                f"Character {surrogate.start()} of the text, {surrogate[0]!r}, is not valid Unicode. "
                "Remove it, or read the text again in its right encoding."
            )
        return np.fromiter(chain.from_iterable(self._stretches(text, self._added_patterns)), np.int32)

    def _stretches(self, text: str, patterns: Sequence[regex.Pattern[str]]) -> Iterator[list[int]]:
        """The first pattern splits the text at its added tokens, and the others split what lies between them."""
        if not patterns:
            yield from self._ordinary(text)
            return
        done = 0
        for match in patterns[0].finditer(text):
            token, before = self._added[match[0]], text[done : match.start()]
            before = before[: len(before) - _spaces_end(before[::-1], 0)] if token.lstrip else before
            yield from self._stretches(before, patterns[1:])
            yield [token.id]
            done = _spaces_end(text, match.end()) if token.rstrip else match.end()
        yield from self._stretches(text[done:], patterns[1:])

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


def _spaces_end(text: str, start: int) -> int:
    spaces = _SPACES.match(text, start)
    return spaces.end() if spaces else start


def _pattern(token: str, flags: AddedToken) -> str:
    return rf"(?<!\w){regex.escape(token)}(?!\w)" if flags.single_word else regex.escape(token)


class ForeignTokenizerError(LabError):
    """The model has a tokenizer of its own, which gpt2lab cannot run."""

    def __init__(self, folder: Path, evidence: str) -> None:
        super().__init__(f"The tokenizer in {folder} is not a byte-level BPE in GPT-2's files: {evidence}.")


def read_tokenizer(folder: Path) -> Tokenizer | None:
    """The tokenizer that a model's folder holds, or None if it shows no sign of one."""
    prefix = _prefix(folder)
    name = next((name for name in TOKENIZERS if (folder / f"{prefix}{name}").exists()), None)
    _refuse_foreign(folder, has_vocabulary=name is not None)
    if name is None:
        return None
    try:
        settings = _optional_json(folder / f"{prefix}tokenizer_config.json")
        settings |= _optional_json(folder / f"{prefix}special_tokens_map.json")
        if name in VOCABULARIES:
            saved = _read_vocab_json(folder, prefix, name, settings)
        else:
            saved = _read_tokenizer_json(folder / f"{prefix}{name}")
        settings["eos_token"] = settings.get("eos_token") or END_OF_TEXT
        _add_special_tokens(saved, settings)
        _check(saved, folder)
        saved = saved._replace(prefix_space=bool(settings.get("add_prefix_space", saved.prefix_space)))
        end_of_text = saved.added[_flags(settings["eos_token"])["content"]].id
        return Tokenizer(saved, end_of_text, bool(settings.get("split_special_tokens")))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise LabError(
            f"The tokenizer in {folder} is damaged, or is not of GPT-2's kind ({type(error).__name__}: {error}). "
            "Save it again with save_pretrained()."
        ) from error


def _prefix(folder: Path) -> str:
    """What the names of the tokenizer's files start with, as in Megatron's gpt2-vocab.json and gpt2-merges.txt."""
    if any((folder / name).exists() for name in TOKENIZERS):
        return ""
    prefixes = [file.name.removesuffix("vocab.json") for file in folder.glob("[!.]*vocab.json")]
    paired = [prefix for prefix in prefixes if (folder / f"{prefix}merges.txt").exists()]
    return paired[0] if len(paired) == 1 else ""


def _refuse_foreign(folder: Path, has_vocabulary: bool) -> None:
    """As in transformers, the class that the settings name outranks the files that lie about."""
    named = (_optional_json(folder / name).get("tokenizer_class") for name in ("tokenizer_config.json", "config.json"))
    if name := next(filter(None, named), None):
        usable = ("GPT2Tokenizer", *(_BYTE_LEVEL_CLASSES if has_vocabulary else ()))
        if str(name).removesuffix("Fast") not in usable:
            raise ForeignTokenizerError(folder, f"its tokenizer_class is {name}")
    for pattern in () if has_vocabulary else _FOREIGN_PATTERNS:
        for file in folder.glob(pattern):
            if file.is_file() and (file.name in FOREIGN_FILES or _may_hold_a_vocabulary(file)):
                raise ForeignTokenizerError(folder, f"it is saved as {file.name}")


def _may_hold_a_vocabulary(file: Path) -> bool:
    """Some scripts give PyTorch's archives the ending .model."""
    with file.open("rb") as opened:
        start = opened.read(_LEAST_VOCABULARY_BYTES)
    is_large = len(start) == _LEAST_VOCABULARY_BYTES or start.startswith(LFS_POINTER)
    return is_large and file.name != "tokenizer_config.json" and not is_zipfile(file)


def _read_tokenizer_json(file: Path) -> SavedTokenizer:
    content = read_json(file)
    model, splitter = content["model"], content.get("pre_tokenizer") or {}
    if model.get("type", "BPE") != "BPE":
        raise ForeignTokenizerError(file.parent, f"its model is {model['type']}")
    if content.get("normalizer") or splitter.get("type") != "ByteLevel" or not splitter.get("use_regex", True):
        raise ForeignTokenizerError(file.parent, "it has a normalizer, or a pre_tokenizer other than GPT-2's")
    if model.get("end_of_word_suffix") or model.get("continuing_subword_prefix"):
        raise ForeignTokenizerError(file.parent, "its tokens mark where a word ends or goes on")
    added = {token["content"]: _added(token["id"], token) for token in content.get("added_tokens", [])}
    prefix_space, ignores_merges = splitter.get("add_prefix_space", False), model.get("ignore_merges", False)
    return SavedTokenizer(model["vocab"], _pairs(model["merges"]), added, prefix_space, ignores_merges)


def _read_vocab_json(folder: Path, prefix: str, name: str, settings: dict[str, Any]) -> SavedTokenizer:
    merges_file = folder / f"{prefix}{VOCABULARIES[name]}"
    lines = read_text(merges_file).split("\n") if merges_file.exists() else []
    merges = _pairs(line for line in lines if line and not line.startswith("#version"))
    listed = _optional_json(folder / f"{prefix}added_tokens.json")
    special = {each["content"] for each in _special_tokens(settings)}
    added = {token: _added(token_id, {"special": token in special}) for token, token_id in listed.items()}
    for token_id, token in settings.get("added_tokens_decoder", {}).items():
        added[token["content"]] = _added(int(token_id), token)
    return SavedTokenizer(
        read_json(folder / f"{prefix}{name}"), merges, added, False, ignores_merges=not merges_file.exists()
    )


def _pairs(merges: Iterable[str | list[str]]) -> list[Pair]:
    """A merge is saved as "a b" or as ["a", "b"]."""
    return [(left, right) for left, right in (each.split() if isinstance(each, str) else each for each in merges)]


def _add_special_tokens(saved: SavedTokenizer, settings: dict[str, Any]) -> None:
    """As in transformers, one that the vocabulary lacks gets the next id."""
    usual = [_flags(END_OF_TEXT)] if END_OF_TEXT in saved.vocabulary else []
    for flags in *_special_tokens(settings), *usual:
        if (token := flags["content"]) not in saved.added:
            size = len(saved.vocabulary) + sum(each not in saved.vocabulary for each in saved.added)
            saved.added[token] = _added(saved.vocabulary.get(token, size), flags | {"special": True})


def _special_tokens(settings: dict[str, Any]) -> list[dict[str, Any]]:
    tokens = [settings.get(key) for key in (*_SPECIAL_KEYS, *(key for key in settings if key.endswith("_token")))]
    for listed in (settings.get(key) or [] for key in _SPECIAL_LISTS):
        tokens += listed.values() if isinstance(listed, dict) else listed
    return [_flags(token) for token in tokens if token and isinstance(token, str | dict)]


def _flags(token: str | dict[str, Any]) -> dict[str, Any]:
    """A special token is saved as its text, or as an object that holds it."""
    return token if isinstance(token, dict) else {"content": token}


def _added(token_id: int, flags: dict[str, Any]) -> AddedToken:
    flags = {"normalized": not flags.get("special")} | flags
    return AddedToken(token_id, *(bool(flags.get(flag)) for flag in AddedToken._fields[1:]))


def _optional_json(file: Path) -> dict[str, Any]:
    return read_json(file) if file.exists() else {}


def _check(saved: SavedTokenizer, folder: Path) -> None:
    """Raise unless tiktoken, which always merges the pair with the lowest id, would tokenize rightly."""
    vocabulary, added = saved.vocabulary, {token: each.id for token, each in saved.added.items()}
    if any(chr(character) not in vocabulary for character in BYTE_OF_CHARACTER):
        raise ForeignTokenizerError(folder, "it lacks a token for some of the 256 bytes")
    if "" in added:
        raise ValueError("it has an empty added token")
    ids = sorted(token_id for _, token_id in vocabulary.items() | added.items())
    if ids != list(range(len(ids))) or any(type(token_id) is not int for token_id in ids):
        raise ValueError("its ids have gaps or repeats")
    merged = dict.fromkeys(left + right for left, right in saved.merges)
    if any(vocabulary[first] > vocabulary[second] for first, second in pairwise(merged)):
        raise ForeignTokenizerError(folder, "its ids are not in the order of its merges")
    if saved.ignores_merges and saved.merges:  # tiktoken cannot keep a token for whole words alone
        unreachable = vocabulary.keys() - added.keys() - reachable_tokens(saved.merges)
        if token := next((each for each in unreachable if len(each) > 1), None):
            raise ForeignTokenizerError(
                folder, f"it has ignore_merges, and tokens such as {token!r} that no merge makes"
            )
