"""Read a tokenizer from the files that transformers saves: tokenizer.json, or vocab.json and its companions."""

from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import is_zipfile

from gpt2lab._errors import LabError
from gpt2lab._text_files import read_json, read_text
from gpt2lab.model._tokenizer import BYTE_OF_CHARACTER, END_OF_TEXT, AddedToken, Tokenizer

# A vocabulary's file and that of its merges, as transformers names them, and as OpenAI did.
VOCABULARIES = {"vocab.json": "merges.txt", "encoder.json": "vocab.bpe"}
# The usual files of other tokenizers. A folder can be listed, so there the patterns find those of any name too.
FOREIGN_FILES = ("spiece.model", "tokenizer.model", "sentencepiece.bpe.model", "sentencepiece.model", "vocab.txt")
_FOREIGN_PATTERNS = ("*.model", "*.spm", "*.tiktoken", "*vocab*.txt", "*-vocab.json", "bpe.codes")
# Besides GPT2Tokenizer, the classes that split text as it does, or that leave it all to their files.
_BYTE_LEVEL_CLASSES = (
    *("BartTokenizer", "CodeGenTokenizer", "GPTNeoXTokenizer", "RobertaTokenizer"),
    *("AutoTokenizer", "PreTrainedTokenizer", "TokenizersBackend"),
)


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
        _check(saved)
        end_of_text = saved.added[special.get("eos_token", END_OF_TEXT)].id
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
            if file.is_file() and not is_zipfile(file):  # some scripts give PyTorch's archives the ending .model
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
