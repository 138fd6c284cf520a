"""The generation loop: it drives a decoder until every row has ended."""

import time
from collections.abc import Generator, Iterator

import numpy as np

from gpt2lab._errors import LaunchRefusedError
from gpt2lab.model._batches import frees_memory, in_parts, row_bytes, rows_that_fit
from gpt2lab.model._continuation import Continuation, Generation
from gpt2lab.model._decoders import start_decoder
from gpt2lab.model._inputs import Request
from gpt2lab.model._planner import Planner
from gpt2lab.model._weights import Weights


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
