"""The end of a decode step, from each row's logits to its next token."""

import numpy as np

from gpt2lab.model.forward import Pass
from gpt2lab.model.guards import guard_logits
from gpt2lab.model.inputs import Sampling
from gpt2lab.model.planner import Planner
from gpt2lab.model.routines import add_routine
from gpt2lab.model.slots import Slots
from gpt2lab.ops.call import blocks_for
from gpt2lab.ops.catalogue import OPS
from gpt2lab.runtime.device import Array
from gpt2lab.runtime.program import Program

_STRETCH, _LARGEST = 2048, 1e30  # as in kernels/slots/penalize.cu


def has_own_sampler(planner: Planner) -> bool:
    """A user's kernel takes one seed and adds each row's number to it. Its rows must therefore stay in order."""
    sampler = planner.kernel("sample")
    return sampler is not None and not OPS["sample"].is_shipped(sampler)


def sampling_program(slots: Slots, rows: int, sampling: Sampling, logits: Array | None = None) -> Program:
    """For the first `rows` slots, by default from their own logits.

    Draws from other `logits` may follow one another. None then starts early, as it needs the position of the last.
    """
    work, table = Pass(slots.weights, slots.planner, decoding=True), slots.table
    program, S, P = work.program, slots.capacity, slots.logits.shape[1]
    program.overlap &= logits is None
    tokens, positions = slots.tokens[:rows], table.positions[:rows]
    logits = slots.logits[:rows] if logits is None else logits
    arrays = {"tokens": tokens, "positions": positions, "logits": logits}
    options = {"V": sampling.V, "temperature": sampling.temperature, "top_k": sampling.top_k, "top_p": sampling.top_p}
    is_own = has_own_sampler(slots.planner)
    if is_own or not slots.device.runs_kernels:  # the shipped kernels leave a row that has overflowed where it is
        guard_logits(program, logits, table.limits[:rows], positions, sampling.V)
    if sampling.repetition_penalty != 1:
        arrays["logits"], grid = slots.penalized[:rows], (rows, blocks_for(P, _STRETCH))
        penalty = min(max(sampling.repetition_penalty, 1 / _LARGEST), _LARGEST)
        arguments = arrays["logits"], logits, tokens, positions, S, P, penalty
        add_routine(program, "slots/penalize", _penalize, grid, 256, *arguments)
    if is_own:
        options["seed"] = int(slots.host.seeds[0])
    elif sampling.temperature:
        arrays["seeds"], options["row_seeds"] = table.seeds[:rows], True
    work.op("sample", "sample", arrays, B=rows, S=S, P=P, **options)
    if sampling.logprobs:
        sizes = S, slots.weights.checkpoint.config.vocabulary, P
        arrays_read = logits, tokens, positions
        add_routine(program, "slots/logprob", _logprob, rows, 1024, slots.logprobs, table.scored, *arrays_read, *sizes)
    return program


def _penalize(
    penalized: np.ndarray, logits: np.ndarray, tokens: np.ndarray, positions: np.ndarray, S: int, P: int, penalty: float
) -> None:
    penalized[...] = logits
    for b, position in enumerate(positions):
        seen = tokens[b, : position + 1]
        old = logits[b, seen].astype(np.float64)
        penalized[b, seen] = np.clip(np.where(old < 0, old * penalty, old / penalty), -_LARGEST, _LARGEST)


def _logprob(
    logprobs: np.ndarray, scored: np.ndarray, logits: np.ndarray, tokens: np.ndarray, positions: np.ndarray, *sizes: int
) -> None:
    _S, V, _P = sizes
    for b, position in enumerate(positions):
        if position > scored[b]:
            row = logits[b, :V].astype(np.float64) - logits[b, :V].max()
            logprobs[b, position], scored[b] = row[tokens[b, position]] - np.log(np.exp(row).sum()), position
