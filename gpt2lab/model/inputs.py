"""What the user gives a model, checked on the host before anything is launched."""

import math
import os
import secrets
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from gpt2lab.checkpoints.checkpoint import Checkpoint
from gpt2lab.checkpoints.config import Config
from gpt2lab.checkpoints.tokenizer import Tokenizer
from gpt2lab.errors import LabError
from gpt2lab.ops.op import is_whole

Ids = Sequence[int] | np.ndarray
Prompt = str | Ids


@dataclass(frozen=True)
class Sampling:
    """What the rows of a generation share. Each has a seed of its own."""

    V: int  # the tokens that may be drawn
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    logprobs: bool = False

    @property
    def is_plain(self) -> bool:
        """Whether the sampler is all that reads the logits."""
        return self.repetition_penalty == 1 and not self.logprobs


@dataclass(frozen=True)
class Request:
    prompts: list[np.ndarray]
    max_new_tokens: int
    stop: tuple[str, ...]
    end_tokens: frozenset[int]  # any of them ends a row
    sampling: Sampling
    seed: int  # of the first row

    @cached_property
    def longest(self) -> int:
        return max(len(prompt) for prompt in self.prompts)


class Passage(NamedTuple):
    """A text to score, after its context."""

    ids: np.ndarray
    first_scored: int  # at least 1. The tokens before it are context alone


def token_array(ids: Any, vocabulary: int) -> np.ndarray:
    """Token ids of any shape, as int32."""
    if isinstance(ids, str | bytes):
        raise LabError(f"Expected token ids, not {type(ids).__name__}. model.tokenizer.encode gives the ids of a str.")
    try:
        array = np.asarray(ids)
    except ValueError:
        raise LabError("Token ids must be a list of whole numbers, or rows of equal length.") from None
    except (TypeError, RuntimeError):
        raise LabError(f"Token ids must be on the host. Pass this {type(ids).__name__}'s .tolist().") from None
    if array.ndim == 0 or (array.size and array.dtype.kind not in "iu"):
        raise LabError(f"Token ids must be a list of whole numbers from 0 to {vocabulary - 1}, not {ids!r:.60}.")
    if array.size and not (array.item(array.argmin()) >= 0 and array.item(array.argmax()) < vocabulary):
        bad = array[(array < 0) | (array >= vocabulary)][0]
        raise LabError(f"{bad} is not a token id of this model: its ids run from 0 to {vocabulary - 1}.")
    return array.astype(np.int32)


def token_rows(ids: Any, config: Config) -> np.ndarray:
    """The input of a forward pass: one row of ids, or several of one length."""
    tokens = token_array(ids, config.vocabulary)
    if tokens.ndim > 2 or tokens.size == 0:
        raise LabError(f"Expected ids of shape (T,) or (B, T), with at least one token, not {tokens.shape}.")
    check_fits(tokens.shape[-1], config.context)
    return tokens


def sequence(text: Prompt, checkpoint: Checkpoint) -> np.ndarray:
    """The ids of one text."""
    if isinstance(text, bytes | os.PathLike):
        raise LabError(f"A text is a str or a list of token ids, not {type(text).__name__}. Read or decode it first.")
    if isinstance(text, list | tuple) and text and isinstance(text[0], str):
        raise LabError("Expected one text, not several. Join them, or make a call for each.")
    vocabulary = checkpoint.config.vocabulary
    if isinstance(text, str):
        tokenizer = tokenizer_of(checkpoint, "Text")
        ids = tokenizer.encode_array(text)
        return ids if len(tokenizer) <= vocabulary else token_array(ids, vocabulary)
    ids = token_array(text, vocabulary)
    if ids.ndim != 1:
        raise LabError(f"Expected one str or one list of token ids, not an array of shape {ids.shape}.")
    return ids


def check_fits(length: int, context: int) -> None:
    if length > context:
        raise LabError(f"The input has {length:,} tokens, and the model's context holds {context:,}. Shorten it.")


def tokenizer_of(checkpoint: Checkpoint, what: str) -> Tokenizer:
    if checkpoint.tokenizer is None:
        raise LabError(f"{what} needs a tokenizer, and this model has none. Pass token ids instead.")
    return checkpoint.tokenizer


def is_batch(prompt: Any) -> bool:
    """Whether it holds prompts, and not ids. An array may be NumPy's, PyTorch's or a column of pandas."""
    dimensions = getattr(prompt, "ndim", None)
    if not (dimensions or isinstance(prompt, list | tuple)):
        return False
    if (dimensions or 1) > 1:
        return True
    one_of_each_type = dict(zip(map(type, prompt), prompt, strict=True)).values()
    return any(isinstance(each, Sequence) or getattr(each, "ndim", 0) for each in one_of_each_type)


def request(
    checkpoint: Checkpoint,
    prompts: Sequence[Prompt],
    max_new_tokens: int,
    temperature: float,
    top_k: int | None,
    top_p: float,
    seed: int | None,
    stop: str | Sequence[str] | None,
    ignore_eos: bool,
    logprobs: bool,
    repetition_penalty: float,
) -> Request:
    if not is_whole(max_new_tokens, 0):
        raise LabError(f"max_new_tokens must be a whole number of 0 or more, not {max_new_tokens!r}.")
    if not 0 <= _as_float(temperature) < math.inf:
        raise LabError(f"temperature must be a finite number of 0 or more (0 is greedy), not {temperature!r}.")
    if top_k is not None and not is_whole(top_k, 1):
        raise LabError(f"top_k must be a whole number of 1 or more, or None to keep every token, not {top_k!r}.")
    if not isinstance(top_p, Real) or not 0 <= top_p <= 1:
        raise LabError(f"top_p must be a number from 0 to 1, not {top_p!r}.")
    if seed is not None and not is_whole(seed, 0):
        raise LabError(f"seed must be a whole number of 0 or more, or None for a random one, not {seed!r}.")
    for name, switch in ("ignore_eos", ignore_eos), ("logprobs", logprobs):
        if not isinstance(switch, bool | np.bool_):
            raise LabError(f"{name} must be True or False, not {switch!r}.")
    if not 0 < _as_float(repetition_penalty) < math.inf:
        raise LabError(f"repetition_penalty must be a finite number above 0 (1 is none), not {repetition_penalty!r}.")
    stops = (stop,) if isinstance(stop, str) else () if stop is None else stop
    if not isinstance(stops, list | tuple | Set) or not all(isinstance(each, str) and each for each in stops):
        raise LabError(f"stop must be a str or a list of them, none empty, not {stop!r}.")
    if stops:
        tokenizer_of(checkpoint, "A stop string")

    tokenizer, config = checkpoint.tokenizer, checkpoint.config
    rows = []
    for index, prompt in enumerate(prompts):
        try:
            rows.append(_prompt_ids(prompt, checkpoint))
        except LabError as error:
            raise LabError(f"Prompt {index} of the batch: {error}" if len(prompts) > 1 else str(error)) from None
    sampling = Sampling(
        V=min(config.vocabulary, len(tokenizer)) if tokenizer else config.vocabulary,
        temperature=0.0 if top_k == 1 else float(temperature),
        top_k=top_k and int(top_k),
        top_p=float(top_p),
        repetition_penalty=float(repetition_penalty),
        logprobs=bool(logprobs),
    )
    seed = secrets.randbits(32) if seed is None else int(seed)
    ends = checkpoint.end_tokens
    if ends is None:
        ends = frozenset([tokenizer.end_of_text] if tokenizer else [])
    return Request(rows, int(max_new_tokens), tuple(stops), frozenset() if ignore_eos else ends, sampling, seed)


def passages(checkpoint: Checkpoint, texts: Any, contexts: Any) -> list[Passage]:
    """What `score` was given."""
    for name, given in ("texts", texts), ("contexts", [] if contexts is None else contexts):
        if isinstance(given, str | bytes | Mapping | Set) or not isinstance(given, Iterable):
            raise LabError(f"{name} must be a list of strs or of id lists, not {type(given).__name__}.")
    texts = list(texts)
    contexts = [None] * len(texts) if contexts is None else list(contexts)
    if len(contexts) != len(texts):
        raise LabError(f"Each text needs one context, but there are {len(texts)} texts and {len(contexts)} contexts.")
    found = []
    for index, (text, context) in enumerate(zip(texts, contexts, strict=True)):
        try:
            found.append(_passage(text, context, checkpoint))
        except LabError as error:
            raise LabError(f"Text {index} of the list: {error}") from None
    return found


def _passage(text: Prompt, context: Prompt | None, checkpoint: Checkpoint) -> Passage:
    if isinstance(text, Integral):
        raise LabError(f"{text} is one id, and a text is a list of them. For a single text, pass [ids].")
    ids, first_scored = sequence(text, checkpoint), 1
    if context is not None:
        before = _prompt_ids(context, checkpoint)
        ids, first_scored = np.concatenate([before, ids]), len(before)
    check_fits(len(ids), checkpoint.config.context)
    return Passage(ids, first_scored)


def _as_float(value: object) -> float:
    """NaN for anything that a float cannot hold."""
    try:
        return float(value) if isinstance(value, Real) else math.nan
    except OverflowError:
        return math.nan


def _prompt_ids(prompt: Prompt, checkpoint: Checkpoint) -> np.ndarray:
    ids = sequence(prompt, checkpoint)
    check_fits(len(ids), checkpoint.config.context)
    if len(ids):
        return ids
    if (start := tokenizer_of(checkpoint, "An empty prompt").end_of_text) >= checkpoint.config.vocabulary:
        raise LabError("An empty prompt starts from the end-of-text token, which this model lacks. Give it some text.")
    return np.array([start], np.int32)
