"""Reads prompts into rows of a KV cache.

A graph writes to fixed addresses, so each pass fills a small cache of its own, and one launch then moves the rows.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from gpt2lab.model.forward import KVCache, Pass
from gpt2lab.model.packing import Layout, in_passes, single_layouts
from gpt2lab.model.planner import Planner
from gpt2lab.model.routines import add_kernel
from gpt2lab.model.texts import Texts
from gpt2lab.model.weights import Weights
from gpt2lab.runtime.device import Action, Array, Device
from gpt2lab.runtime.kept import Kept
from gpt2lab.runtime.program import Program

Move = tuple[int, int, int, int]  # the source's row, the first position there, the target's row, and the length

_MOVE_THREADS, _MOVE_BLOCKS = 256, 4  # for each head's keys


class _PromptPass:
    def __init__(self, weights: Weights, planner: Planner, layout: Layout) -> None:
        self.texts = Texts(planner, layout)
        self.staging = KVCache(weights, planner.precision, layout.rows, layout.tokens)
        work = Pass(weights, planner)
        work.whole_texts(self.texts, self.staging)
        self.program, self.replay = work.program, weights.device.capture(work.program.run)
        self.nbytes = self.program.buffer_bytes + 2 * self.staging.keys.nbytes


def read_prompts(
    weights: Weights, planner: Planner, kept: Kept, prompts: Sequence[np.ndarray], cache: KVCache, slots: Sequence[int]
) -> None:
    """Start the work that puts the keys and values of prompts[i] at the start of row slots[i], and nowhere else."""

    def read(layout: Layout, taken: list[int]) -> None:
        with kept.borrowed(("prompts", layout), partial(_PromptPass, weights, planner, layout)) as reader:
            firsts = reader.texts.write([prompts[index] for index in taken]).tolist()
            reader.replay()
            moves = [
                (first // layout.tokens, first % layout.tokens, slots[index], len(prompts[index]))
                for first, index in zip(firsts, taken, strict=True)
            ]
            move_rows(weights.device, cache, reader.staging, moves)

    in_passes(planner, [len(prompt) for prompt in prompts], read)


def prepare_prompts(weights: Weights, planner: Planner, kept: Kept) -> None:
    """Keep every pass that a single prompt of up to 1,024 tokens can need. Each runs once: a first replay is slow."""
    for layout in single_layouts(planner):
        with kept.borrowed(("prompts", layout), partial(_PromptPass, weights, planner, layout)) as reader:
            reader.replay()
            move_rows(weights.device, reader.staging, reader.staging, [(0, 0, 0, 0)])  # only to load its kernel


def prompt_program(weights: Weights, planner: Planner, batch: int, tokens: int) -> Program:
    """The launches of a pass over so many prompts of one length."""
    work = Pass(weights, planner)
    work.whole_texts(Texts(planner, Layout(batch, tokens)), KVCache(weights, planner.precision, batch, tokens))
    return work.program


def move_rows(device: Device, target: KVCache, source: KVCache, moves: Sequence[Move]) -> None:
    """Copy keys and values to the start of rows of `target`. No row is written twice, or both read and written."""
    if not device.runs_kernels:
        for row, first, target_row, length in moves if device.has_values else ():
            for to, array in (target.keys, source.keys), (target.values, source.values):
                to[:, target_row, :, :length] = array[:, row, :, first : first + length]
    elif moves:
        if source not in target.movers:
            target.movers[source] = _mover(device, target, source)
        table, run = target.movers[source]
        device.write(table[: len(moves) + 1], np.array([(len(moves), 0, 0, 0), *moves], np.int32))
        run()


def _mover(device: Device, target: KVCache, source: KVCache) -> tuple[Array, Action]:
    """The table of moves, and the launch that reads it."""
    (L, R, H, S, D), (_, source_R, _, source_S, _) = target.keys.shape, source.keys.shape
    key_bytes = D * target.keys.itemsize
    word, word_bytes = ("uint4", 16) if key_bytes % 16 == 0 else ("short", 2)
    program, table = Program(device), device.empty((R + 1, 4), np.int32)
    arrays = [array.view(np.uint8) for array in (target.keys, target.values, source.keys, source.values)]
    arguments = *arrays, table, R, S, source_R, source_S, H, key_bytes // word_bytes
    add_kernel(program, "texts/move_rows", (L * H, _MOVE_BLOCKS, 2), _MOVE_THREADS, *arguments, Word=word)
    return table, program.run
