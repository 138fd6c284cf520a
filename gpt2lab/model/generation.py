"""The generation loop, which drives a decoder until every row has ended, and the text of each row."""

import codecs
import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from itertools import takewhile

import numpy as np

from gpt2lab.checkpoints.tokenizer import Tokenizer
from gpt2lab.errors import LaunchRefusedError
from gpt2lab.model.batches import frees_memory, in_parts, row_bytes, rows_that_fit
from gpt2lab.model.decoders import start_decoder
from gpt2lab.model.inputs import Request
from gpt2lab.model.planner import Planner
from gpt2lab.model.weights import Weights


@dataclass(frozen=True, kw_only=True)
class Generation:
    """What the model wrote after a prompt. The prompt itself is left out."""

    text: str  # ends before a stop string; empty if the model has no tokenizer
    tokens: list[int]  # without a closing end-of-text token, but with those that spell a stop string
    finish_reason: str | None  # "length", "eos", "stop" or "context"; None while a stream is still running
    seconds_to_first_token: float
    # The time of each token, the first with its prompt. Tokens that the GPU made in one run share its time equally.
    token_seconds: list[float] = field(repr=False)
    tokens_per_second: float  # of this row, after its first token; 0 if there was no second


class Continuation:
    def __init__(self, request: Request, room: int, tokenizer: Tokenizer | None) -> None:
        """`room` is how many more tokens the context holds."""
        self._request, self._tokenizer = request, tokenizer
        self._limit = min(request.max_new_tokens, room)
        self._reason_at_limit = "length" if request.max_new_tokens <= room else "context"
        self.finish_reason = None if self._limit else self._reason_at_limit
        self._tokens: list[int] = []
        self._seconds: list[float] = []
        self._first_seconds: float | None = None
        self._text = ""
        self._decoded_tokens = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")  # a character can span tokens

    @property
    def remaining(self) -> int:
        return 0 if self.finish_reason else self._limit - len(self._tokens)

    def extend(self, tokens: list[int], seconds_each: float) -> None:
        if self._first_seconds is None:
            self._first_seconds = seconds_each
        if not self._request.stop:  # the GPU waits meanwhile, so a run is taken whole where it can be
            self._take(tokens, seconds_each)
            return
        for token in tokens:
            self._take([token], seconds_each)
            self._decode()

    def certain_text(self) -> str:
        """The text so far, less any ending that may yet turn out to begin a stop string."""
        self._decode()
        if self.finish_reason:
            return self._text
        beginnings = (stop[:length] for stop in self._request.stop for length in range(1, len(stop)))
        held = max((len(beginning) for beginning in beginnings if self._text.endswith(beginning)), default=0)
        return self._text[: len(self._text) - held]

    def result(self) -> Generation:
        later = self._seconds[1:]
        return Generation(
            text=self.certain_text(),
            tokens=self._tokens.copy(),
            finish_reason=self.finish_reason,
            seconds_to_first_token=self._first_seconds or 0.0,
            token_seconds=self._seconds.copy(),
            tokens_per_second=len(later) / sum(later) if later else 0.0,
        )

    def _take(self, tokens: list[int], seconds_each: float) -> None:
        tokens, ends = tokens[: self.remaining], self._request.end_tokens
        if not ends.isdisjoint(tokens):
            tokens, self.finish_reason = list(takewhile(lambda token: token not in ends, tokens)), "eos"
        self._tokens += tokens
        self._seconds += [seconds_each] * len(tokens)
        if not self.finish_reason and len(self._tokens) == self._limit:
            self.finish_reason = self._reason_at_limit

    def _decode(self) -> None:
        """Bring the text up to date, and cut it at the first stop string."""
        if self._tokenizer is None or self.finish_reason == "stop":
            return
        new_bytes = self._tokenizer.decode_bytes(self._tokens[self._decoded_tokens :])
        self._decoded_tokens = len(self._tokens)
        self._text += self._decoder.decode(new_bytes, final=self.finish_reason is not None)
        if found := [index for stop in self._request.stop if (index := self._text.find(stop)) >= 0]:
            self._text, self.finish_reason = self._text[: min(found)], "stop"


def generate(weights: Weights, planner: Planner, request: Request) -> list[Generation]:
    """A batch that is too large for the device goes in parts, one after another."""
    results: list[Generation] = []

    def generate_part(part: slice) -> None:
        part_request = request.part(part)
        rows = _continuations(weights, part_request)
        for _ in _runs(weights, planner, part_request, rows, one_at_a_time=False):
            pass
        results.extend(row.result() for row in rows)

    if request.prompts:
        in_parts(len(request.prompts), _rows_at_once(weights, planner, request), generate_part)
    return results


class Stream(Iterator[str]):
    """The text of a generation, a piece for each token. The pieces join to `result.text`.

    A piece is empty while a character is unfinished, or while the text may be running into a stop string.
    """

    def __init__(self, weights: Weights, planner: Planner, request: Request) -> None:
        (self._row,) = _continuations(weights, request)
        self._runs = _runs(weights, planner, request, [self._row], one_at_a_time=True)
        self._characters_given = 0

    @frees_memory
    def __next__(self) -> str:
        next(self._runs)
        piece = self._row.certain_text()[self._characters_given :]
        self._characters_given += len(piece)
        if self._row.finish_reason:
            self.close()
            if self._row.finish_reason == "eos" and not piece:
                raise StopIteration
        return piece

    @property
    def result(self) -> Generation:
        """The generation so far."""
        return self._row.result()

    def close(self) -> None:
        """End the stream, and free its KV cache. Dropping the stream does the same."""
        self._runs.close()


def _rows_at_once(weights: Weights, planner: Planner, request: Request) -> int:
    config = weights.checkpoint.config
    capacity = request.capacity(config.context)
    keeps_cache = planner.decoder(len(request.prompts)).keeps_cache
    tokens, cached = (request.longest, capacity) if keeps_cache else (capacity, 0)
    bytes_each = row_bytes(config, planner.precision, tokens=tokens, logits=1, cached=cached)
    return rows_that_fit(weights.device, tokens, bytes_each)


def _continuations(weights: Weights, request: Request) -> list[Continuation]:
    checkpoint = weights.checkpoint
    rooms = [checkpoint.config.context - len(prompt) for prompt in request.prompts]
    return [Continuation(request, room, checkpoint.tokenizer) for room in rooms]


def _runs(
    weights: Weights, planner: Planner, request: Request, rows: list[Continuation], one_at_a_time: bool
) -> Generator[None, None, None]:
    """Extend the rows by one run of steps at a time. A stream's clock stands still while its reader has the turn."""
    if not any(row.remaining for row in rows):
        return
    clock = time.perf_counter()
    capacity = request.capacity(weights.checkpoint.config.context)
    decoder = start_decoder(weights, planner, request.prompts, capacity, request.sampling)
    made: list[list[int]] = [[] for _ in rows]
    refused: set[str] = set()
    steps = 1
    while steps:
        try:
            new_tokens = decoder.advance(steps, {index for index, row in enumerate(rows) if not row.remaining})
        except LaunchRefusedError as refusal:
            # The next plan goes on from the text so far. Random numbers depend on the position, so a seed still holds.
            planner.give_up(refusal, refused)
            texts = [np.array([*prompt, *new], np.int32) for prompt, new in zip(request.prompts, made, strict=True)]
            decoder, steps = start_decoder(weights, planner, texts, capacity, request.sampling), 1
            continue
        started, clock = clock, time.perf_counter()
        for row, so_far, tokens in zip(rows, made, new_tokens, strict=True):
            so_far.extend(tokens)
            row.extend(tokens, (clock - started) / steps)
        yield
        if one_at_a_time:
            clock = time.perf_counter()
        steps = min(1 if one_at_a_time else decoder.run_length, max(row.remaining for row in rows))
