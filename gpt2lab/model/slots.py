"""The rows of a generation on the device. A slot holds one row's tokens and KV cache, and can then take another's."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpt2lab.model.forward import KVCache
from gpt2lab.model.planner import Planner
from gpt2lab.model.prompts import move_rows, read_prompts
from gpt2lab.model.routines import add_routine
from gpt2lab.model.weights import Weights
from gpt2lab.ops.call import blocks_for
from gpt2lab.runtime.device import Array
from gpt2lab.runtime.kept import Kept
from gpt2lab.runtime.program import Program

MOST_STEPS = 64  # of one run
# `Report` in kernels/slots/collect.cu.
REPORT = np.dtype([("count", "i4"), ("timed_out", "i4"), ("tokens", "i4", MOST_STEPS), ("logprobs", "f4", MOST_STEPS)])
_ALIGNED_WORDS = 64  # 256 bytes, the alignment of an array of its own


class Table(NamedTuple):
    """A number for each slot, in views of one array. The host sends that array before each run of steps."""

    positions: Array  # of each row's last token. The sampler moves them on, so a step needs nothing from the host
    starts: Array  # the positions as the run began
    scored: Array  # the last position that has its log-probability
    limits: Array  # tokens after these positions are void
    timed_out: Array  # a single word, which a persistent kernel sets if it gives up waiting
    seeds: Array

    @classmethod
    def within(cls, words: Array, count: int) -> "Table":
        positions, starts, scored, limits = (words[line, :count] for line in range(4))
        seeds = words[5:].reshape(-1).view(np.uint64)[:count]
        return cls(positions, starts, scored, limits, words[4, :1].view(np.uint32), seeds)


class Slots:
    """Room for `count` rows of up to `capacity` tokens. A step works on the first few, so those are kept in use.

    A slot with no row is at position 0, where a step costs least. What a step makes of it is never read.
    """

    def __init__(self, weights: Weights, planner: Planner, count: int, capacity: int) -> None:
        self.weights, self.planner, self.device = weights, planner, weights.device
        self.count, self.capacity = count, capacity
        self.keeps_cache = planner.decoder(count).keeps_cache
        self.tokens = self.device.empty((count, capacity), np.int32)
        self.device.fill_bytes(self.tokens, 0)
        self.logprobs = self.device.empty((count, capacity), np.float32)
        self.logits = self._logits_array()  # of the last step
        self._host_words = np.zeros((7, _ALIGNED_WORDS * blocks_for(count, _ALIGNED_WORDS)), np.int32)
        self._words = self.device.upload(self._host_words)
        self.table = Table.within(self._words, count)
        self.host = Table.within(self._host_words, count)  # as it will be once all the started steps are done
        self.host.limits[:] = capacity

    @cached_property
    def cache(self) -> KVCache:
        return KVCache(self.weights, self.planner.precision, self.count, self.capacity)

    @cached_property
    def penalized(self) -> Array:
        """The logits after the repetition penalty."""
        return self._logits_array()

    @property
    def nbytes(self) -> int:
        arrays = [self.tokens, self.logprobs, self.logits, self.logits]
        return sum(array.nbytes for array in arrays) + (2 * self.cache.keys.nbytes if self.keeps_cache else 0)

    def admit(self, kept: Kept, slots: Sequence[int], prompts: Sequence[np.ndarray], seeds: Sequence[int]) -> None:
        """A step reads a row's last token and makes the next. So the cache is filled for all the tokens before it."""
        earlier = {slot: prompt[:-1] for slot, prompt in zip(slots, prompts, strict=True) if len(prompt) > 1}
        if self.keeps_cache and earlier:
            read_prompts(self.weights, self.planner, kept, list(earlier.values()), self.cache, list(earlier))
        for slot, prompt, seed in zip(slots, prompts, seeds, strict=True):
            self.device.write(self.tokens[slot, : len(prompt)], prompt)
            self.host.positions[slot], self.host.seeds[slot] = len(prompt) - 1, seed % 2**64

    def move(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        """Move rows to slots that are free."""
        pairs, host = list(zip(sources, targets, strict=True)), self.host
        if self.keeps_cache:
            moves = [(source, 0, target, int(host.positions[source])) for source, target in pairs]
            move_rows(self.device, self.cache, self.cache, moves)
        for source, target in pairs:
            self.device.copy(self.tokens[target], self.tokens[source])
            host.positions[target], host.seeds[target] = host.positions[source], host.seeds[source]

    def send_table(self) -> None:
        self.host.starts[:] = self.host.scored[:] = self.host.positions
        self.device.write(self._words, self._host_words)

    def count_steps(self, rows: int, steps: int) -> None:
        """Follow the device's positions on the host. A row that is full stays where it is."""
        positions = self.host.positions[:rows]
        np.minimum(positions + steps, self.capacity - 1, out=positions)

    def collecting(self, rows: int) -> tuple[Program, Array]:
        """A program that gathers the tokens made since `send_table`, and the words of the reports that it writes."""
        program, table = Program(self.device), self.table
        reports = self.device.empty((rows, REPORT.itemsize // 4), np.int32)
        arrays = self.tokens, self.logprobs, table.starts, table.positions, table.limits, table.timed_out
        add_routine(program, "slots/collect", _collect, rows, MOST_STEPS, reports, *arrays, self.capacity)
        return program, reports

    def download_logits(self) -> np.ndarray:
        """Those of the last step, (count, V)."""
        return self.device.download(self.logits)[:, : self.weights.checkpoint.config.vocabulary]

    def _logits_array(self) -> Array:
        shape = self.count, self.weights.checkpoint.config.padded_vocabulary
        return Program(self.device, self.planner.alignment).allocate(shape, np.float32)


def _collect(words: np.ndarray, tokens: np.ndarray, logprobs: np.ndarray, *table: np.ndarray) -> None:
    starts, positions, limits, timed_out, S = table
    reports, rows = words.view(REPORT)[:, 0], np.arange(len(words))
    reports["count"], reports["timed_out"] = (np.minimum(positions, limits) - starts)[rows], timed_out[0]
    places = rows[:, None], np.minimum(starts[rows, None] + 1 + np.arange(MOST_STEPS), S - 1)
    reports["tokens"], reports["logprobs"] = tokens[places], logprobs[places]
