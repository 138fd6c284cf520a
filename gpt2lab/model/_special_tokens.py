"""What config.json and generation_config.json say of the tokens that begin and end a text."""

from collections.abc import Sequence
from pathlib import Path

from gpt2lab._errors import LabError
from gpt2lab._text_files import read_json
from gpt2lab.model._tokenizer import END_OF_TEXT, Tokenizer

GPT2_END = 50256


def stated_ids(files: Sequence[Path], key: str) -> frozenset[int] | None:
    """The ids under `key` in the first file that has it, or None if no file does. A null stands for no ids."""
    for file in files:
        if file.exists() and key in (settings := read_json(file)):
            value = settings[key]
            ids = [] if value is None else value if isinstance(value, list) else [value]
            if any(type(each) is not int for each in ids):
                raise LabError(f"{file}: {key} must be a token id, a list of them or null, not {value!r:.60}.")
            return frozenset(ids)
    return None


def end_tokens(stated: frozenset[int] | None, tokenizer: Tokenizer | None) -> frozenset[int] | None:
    """The ids that end a generation, given `eos_token_id`."""
    if tokenizer is None or stated != {GPT2_END}:
        return stated
    # transformers writes GPT-2's id unasked, also for a model whose tokenizer has another end or another vocabulary.
    is_an_end = tokenizer.encode(END_OF_TEXT) == [GPT2_END]
    return frozenset([tokenizer.end_of_text, *([GPT2_END] if is_an_end else [])])
