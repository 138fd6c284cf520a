"""Decoding: a batch of rows on the device, and the decoders that extend it with the forward pass."""

from abc import ABC, abstractmethod
from collections.abc import Container, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from gpt2lab.model.forward import KVCache, Pass
from gpt2lab.model.guards import guard_logits, is_own, overflow_error
from gpt2lab.model.planner import Decoder, Planner
from gpt2lab.model.weights import Weights
from gpt2lab.ops.call import blocks_for
from gpt2lab.runtime.device import Action, Array
from gpt2lab.runtime.program import Program

_ALIGNED_WORDS = 64  # 256 bytes, the alignment of an array of its own


class Batch:
    """The rows of one generation, on the device, and the passes that add a token to each.

    It owns all of that generation's state, so generations can interleave, and one that is dropped leaves nothing
    behind. Short prompts are padded on the right, where the causal mask hides the padding from them.
    """

    def __init__(
        self, weights: Weights, planner: Planner, prompts: Sequence[np.ndarray], capacity: int, sampling: dict[str, Any]
    ) -> None:
        self.weights, self.planner, self.sampling, self.device = weights, planner, sampling, weights.device
        self.shape = len(prompts), capacity
        self.lengths = np.array([len(prompt) for prompt in prompts], np.int32)  # once all the started steps are done
        state = np.zeros(2 * self._row_words + len(prompts) * capacity, np.int32)
        tokens, positions, limits = self._parts(state)
        for row, prompt in zip(tokens, prompts, strict=True):
            row[: len(prompt)] = prompt
        positions[:], limits[:] = self.lengths - 1, capacity
        self._state = self.device.upload(state)
        # A position is that of the row's last token, and `sample` moves it on. Tokens after a row's limit are void.
        self.tokens, self.positions, self._limits = self._parts(self._state)
        logits_shape = len(prompts), weights.checkpoint.config.padded_vocabulary
        self.logits = Program(self.device, planner.alignment).allocate(logits_shape, np.float32)  # of the last step

    @cached_property
    def cache(self) -> KVCache:
        return KVCache(self.weights, self.planner.precision, *self.shape)

    def whole_pass(self, fills_cache: bool) -> Program:
        """A pass over all the text so far, which samples each row's next token."""
        lengths = np.minimum(self.lengths, self.shape[1]).tolist()
        T, starts = max(lengths), self.device.upload(np.zeros(len(lengths), np.int32))
        work = Pass(self.weights, self.planner)
        x = work.layers(self.tokens, starts, T, self.cache if fills_cache else None)
        return self._sample(work, work.pick_rows(x, [b * T + length - 1 for b, length in enumerate(lengths)]))

    def cached_step(self) -> Program:
        """A pass over each row's last token. It reads the positions from the device, so it serves every step."""
        work = Pass(self.weights, self.planner, decoding=True)
        return self._sample(work, work.layers(self.tokens, self.positions, 1, self.cache))

    def download(self) -> tuple[np.ndarray, list[int]]:
        """The tokens, and the position of each row's last one that counts."""
        tokens, positions, limits = self._parts(self.device.download(self._state))
        return tokens, np.minimum(positions, limits).tolist()

    def download_logits(self) -> np.ndarray:
        """Those of the last step, (B, V)."""
        return self.device.download(self.logits)[:, : self.weights.checkpoint.config.vocabulary]

    @property
    def _row_words(self) -> int:
        """Room for a word a row."""
        return _ALIGNED_WORDS * blocks_for(self.shape[0], _ALIGNED_WORDS)

    def _parts(self, state: Array) -> tuple[Array, Array, Array]:
        """The tokens, positions and limits. They are one array, so that one copy brings them all to the host."""
        (B, S), words = self.shape, self._row_words
        return state[2 * words :].reshape(B, S), state[:B], state[words : words + B]

    def _sample(self, work: Pass, x: Array) -> Program:
        work.head(work.norm("final_norm", x), self.logits)
        arrays = {"tokens": self.tokens, "positions": self.positions, "logits": self.logits}
        (B, S), P = self.shape, self.logits.shape[1]
        sampler = self.planner.kernel("sample")
        if sampler is None or is_own(sampler):  # the shipped kernels leave a row that has overflowed where it is
            guard_logits(work.program, self.logits, self._limits, self.positions, self.sampling["V"])
        work.op("sample", "sample", arrays, B=B, S=S, P=P, **self.sampling)
        return work.program


class Decoding(ABC):
    """A decoder at work on a batch. The first token always comes from a whole pass; a subclass makes the others."""

    run_length = 1  # how many steps are worth starting before the host looks at the tokens

    def __init__(self, decoder: Decoder, batch: Batch) -> None:
        self.decoder, self.batch = decoder, batch
        self._has_read_prompts = False
        self._overflowed: set[int] = set()  # rows

    def advance(self, steps: int, finished: Container[int] = ()) -> list[list[int]]:
        """Each row's next tokens. A row that reaches the capacity gets fewer, and so does one that overflows.

        The tokens before an overflow may end the row. So it raises only once a row that is not `finished` gets none.
        """
        batch, starts, later_steps = self.batch, self.batch.lengths.tolist(), steps
        if not self._has_read_prompts:
            self.prompt_program().run()
            batch.lengths += 1
            self._has_read_prompts, later_steps = True, steps - 1
            self._prepare()
        if later_steps:
            self._run(later_steps)

        tokens, lasts = batch.download()
        new_tokens = []
        for row, (start, last) in enumerate(zip(starts, lasts, strict=True)):
            new_tokens.append([] if row in self._overflowed else tokens[row, start : last + 1].tolist())
            if last + 1 < min(start + steps, batch.shape[1]):
                self._overflowed.add(row)
        if any(row not in finished and not new_tokens[row] for row in self._overflowed):
            raise overflow_error(batch.planner.precision)
        return new_tokens

    def prompt_program(self) -> Program:
        """The launches that read the prompts and make the first token."""
        return self.batch.whole_pass(fills_cache=self.decoder.keeps_cache)

    @abstractmethod
    def step_program(self) -> Program:
        """The launches of the next step after that."""

    @abstractmethod
    def _prepare(self) -> None:
        """Get ready for `_run`. The GPU is reading the prompts meanwhile, and this counts towards the first token."""

    @abstractmethod
    def _run(self, steps: int) -> None:
        """Start that many steps, and add them to the batch's lengths."""


class WholePasses(Decoding):
    def step_program(self) -> Program:
        return self.batch.whole_pass(fills_cache=False)

    def _prepare(self) -> None:
        """Each step is longer than the last, so none can be laid out ahead."""

    def _run(self, steps: int) -> None:
        for _ in range(steps):
            self.step_program().run()
            self.batch.lengths += 1


class CachedSteps(Decoding):
    _replay: Action

    def step_program(self) -> Program:
        return self._step

    @cached_property
    def _step(self) -> Program:
        return self.batch.cached_step()

    def _prepare(self) -> None:
        device, as_graph = self.batch.device, self.decoder.replays_graph
        self._replay = device.capture(self._step.run) if as_graph else self._step.run
        self.run_length = 32 if as_graph and device.has_graphs else 1

    def _run(self, steps: int) -> None:
        for _ in range(steps):
            self._replay()
        self.batch.lengths += steps


RECOMPUTE = Decoder(
    name="recompute",
    idea="Run the whole text through the model again for every token.",
    keeps_cache=False,
    excludes=("matvec", "decode_attention", "store_kv"),
    start=WholePasses,
)
CACHED = Decoder(
    name="cached",
    idea="Keep every token's keys and values, so that a step works on one new token a row.",
    start=CachedSteps,
)
GRAPH = Decoder(
    name="graph",
    idea="Replay the cached step as one CUDA graph: one launch from Python in place of dozens.",
    replays_graph=True,
    suits=lambda planner, rows: planner.device.has_graphs,
    start=CachedSteps,
)


def start_decoder(
    weights: Weights, planner: Planner, prompts: Sequence[np.ndarray], capacity: int, sampling: dict[str, Any]
) -> Decoding:
    """Put the prompts on the device, for the decoder that the planner picks. A row may grow to `capacity` tokens."""
    decoder = planner.decoder(len(prompts))
    decoding: Decoding = decoder.start(decoder, Batch(weights, planner, prompts, capacity, sampling))
    return decoding


def at_position(weights: Weights, planner: Planner, rows: int, position: int, **sampling: Any) -> Decoding:
    """A decoder whose rows hold `position` zeros and have room for one token more. It is for listing launches."""
    prompts, V = list(np.zeros((rows, position), np.int32)), weights.checkpoint.config.vocabulary
    return start_decoder(weights, planner, prompts, position + 1, {"V": V, **sampling})
