"""The decoders: four ways to make the next token of every row of a batch."""

from collections.abc import Container, Sequence
from functools import partial
from typing import Any

import numpy as np

from gpt2lab._errors import KernelError
from gpt2lab.model._forward import Pass
from gpt2lab.model._kv_cache import KVCache
from gpt2lab.model._megakernel import MOMENTS
from gpt2lab.model._overflow import guard_logits, overflow_error
from gpt2lab.model._own_kernels import is_own
from gpt2lab.model._planner import Planner
from gpt2lab.model._weights import Weights
from gpt2lab.ops._call import blocks_for
from gpt2lab.ops._catalogue import OPS
from gpt2lab.ops._mask import clamped_mask
from gpt2lab.ops._sample import inverse_temperature
from gpt2lab.runtime._device import Action, Array
from gpt2lab.runtime._program import Program

_ALIGNED_WORDS = 64  # 256 bytes, the alignment of an array of its own


class Recompute:
    """Runs the whole text through the model again for every token.

    A decoder owns all the state of one generation, so generations can interleave, and one that is dropped leaves
    nothing behind. Short prompts are padded on the right, where the causal mask hides the padding from them.
    """

    run_length = 1  # how many steps are worth starting before the host looks at the tokens

    def __init__(
        self, weights: Weights, planner: Planner, prompts: Sequence[np.ndarray], capacity: int, sampling: dict[str, Any]
    ) -> None:
        self._weights, self._planner, self._sampling = weights, planner, sampling
        self._device = weights.device
        self._lengths = np.array([len(prompt) for prompt in prompts], np.int32)
        self._shape = len(prompts), capacity
        self._row_words = _ALIGNED_WORDS * blocks_for(len(prompts), _ALIGNED_WORDS)  # room for a word a row
        state = np.zeros(2 * self._row_words + len(prompts) * capacity, np.int32)
        tokens, positions, limits = self._parts(state)
        for row, prompt in zip(tokens, prompts, strict=True):
            row[: len(prompt)] = prompt
        positions[:], limits[:] = self._lengths - 1, capacity
        self._state = self._device.upload(state)
        # A position is that of the row's last token, and `sample` moves it on. Tokens after a row's limit are void.
        self.tokens, self.positions, self._limits = self._parts(self._state)
        self._overflowed: set[int] = set()  # rows
        self.logits: Array | None = None  # of the latest step
        self._steps_done = 0

    def advance(self, steps: int, finished: Container[int] = ()) -> list[list[int]]:
        """Each row's next tokens. A row that reaches the capacity gets fewer, and so does one that overflows.

        The tokens before an overflow may end the row. So it raises only once a row that is not `finished` gets none.
        """
        starts = (self._lengths + self._steps_done).tolist()
        self._run(steps)
        tokens, positions, limits = self._parts(self._device.download(self._state))
        new_tokens = []
        for row, (start, last) in enumerate(zip(starts, np.minimum(positions, limits).tolist(), strict=True)):
            new_tokens.append([] if row in self._overflowed else tokens[row, start : last + 1].tolist())
            if last + 1 < min(start + steps, self._shape[1]):
                self._overflowed.add(row)
        if any(row not in finished and not new_tokens[row] for row in self._overflowed):
            raise overflow_error(self._planner.precision)
        return new_tokens

    def step_program(self) -> Program:
        """The launches of the next step."""
        return self._whole_pass()

    def _parts(self, state: Array) -> tuple[Array, Array, Array]:
        """The tokens, positions and limits. They are one array, so that one copy brings them all to the host."""
        (B, S), words = self._shape, self._row_words
        return state[2 * words :].reshape(B, S), state[:B], state[words : words + B]

    def _run(self, steps: int) -> None:
        for _ in range(steps):
            self._step()
            self._steps_done += 1

    def _step(self) -> None:
        self._whole_pass().run()

    def _whole_pass(self, cache: KVCache | None = None) -> Program:
        B, S = self.tokens.shape
        lengths = np.minimum(self._lengths + self._steps_done, S).tolist()
        T = max(lengths)
        work = Pass(self._weights, self._planner)
        x = work.layers(self.tokens, self._device.upload(np.zeros(B, np.int32)), T, cache)
        self._sample(work, work.pick_rows(x, [b * T + length - 1 for b, length in enumerate(lengths)]))
        return work.program

    def _sample(self, work: Pass, x: Array) -> None:
        self.logits = work.head(work.norm("final_norm", x), self.logits)
        arrays = {"tokens": self.tokens, "positions": self.positions, "logits": self.logits}
        (B, S), P = self.tokens.shape, self.logits.shape[1]
        sampler = self._planner.kernel("sample", {})
        if sampler is None or is_own(sampler):  # the shipped kernels leave a row that has overflowed where it is
            guard_logits(work.program, self.logits, self._limits, self.positions, self._sampling["V"])
        work.op("sample", "sample", arrays, B=B, S=S, P=P, **self._sampling)


class Cached(Recompute):
    """Keeps every token's keys and values, so that a step works on one new token a row."""

    _replay: Action

    def step_program(self) -> Program:
        """The launches of any step after the first. They read the positions from the device, so they never change."""
        return self._next_token

    def _step(self) -> None:
        if self._steps_done > 0:
            self._replay()
            return
        cache = KVCache(self._weights, self._planner.precision, *self.tokens.shape)
        self._whole_pass(cache).run()
        work = Pass(self._weights, self._planner, decoding=True)
        self._sample(work, work.layers(self.tokens, self.positions, 1, cache))
        self._next_token = work.program
        self._replay = self._prepare(work.program)

    def _prepare(self, program: Program) -> Action:
        return program.run


class Graph(Cached):
    """Replays the step as one CUDA graph: one launch from Python in place of dozens."""

    def _prepare(self, program: Program) -> Action:
        self.run_length = 32 if self._device.has_graphs else 1
        return self._device.capture(program.run)


class Megakernel(Recompute):
    """After the prompt, one launch makes a whole run of tokens. The rows of a batch take turns."""

    def step_program(self) -> Program:
        return self._program_for(1)

    def _run(self, steps: int) -> None:
        if self._steps_done == 0:
            self._start()
            self._steps_done, steps = 1, steps - 1
        if steps:
            ends = self._lengths.min() + self._steps_done + steps >= self.tokens.shape[1]  # the kernel stops there
            self._program_for(max(steps, self.run_length) if ends else steps).run()
            self._steps_done += steps
            if self._device.download(self._alarm)[0]:
                raise KernelError(
                    "The megakernel gave up waiting for one of its blocks, so its tokens were thrown away. "
                    'The model is still usable: try again, or choose decoder="graph".'
                )

    def _start(self) -> None:
        device, sizing = self._device, self._planner.megakernel
        self.run_length = 64 if device.has_graphs else 1
        self._cache = KVCache(self._weights, "float16", *self.tokens.shape)
        self._whole_pass(self._cache).run()
        self._kernel = sizing.compile(self._weights.in_precision("float16")["layers"].shape[1])
        self._mail = device.empty((sizing.mail_words,), np.uint32)
        self._alarm = device.upload(np.zeros(1, np.uint32))
        self.nanoseconds = device.empty((sizing.blocks, len(sizing.stages), MOMENTS), np.uint64)
        self._programs: dict[int, Program] = {}
        self._program_for(self.run_length)  # loads the kernel, within the time to the first token

    def _program_for(self, steps: int) -> Program:
        if steps not in self._programs:
            program = Program(self._device)
            for row in range(len(self.tokens)):
                program.add("mail: clear", partial(self._device.fill_bytes, self._mail, 0))
                launch = self._planner.megakernel.launch(self._kernel, *self._arguments(row, steps))
                program.add_launch("decode: decoder/megakernel", launch)
            self._programs[steps] = program
        return self._programs[steps]

    def _arguments(self, row: int, steps: int) -> tuple[Any, ...]:
        assert self.logits is not None
        weights, planner, (B, S) = self._weights.in_precision("float16"), self._planner, self.tokens.shape
        options = OPS["sample"].shape({"B": B, "S": S, "P": self.logits.shape[1], **self._sampling})
        V, temperature = options["V"], options["temperature"]
        return (
            *(self.tokens[row], self.positions[row : row + 1], self.logits[row], self._cache.keys, self._cache.values),
            *(self._mail, self._alarm, self.nanoseconds),
            *(weights[name] for name in ("wte", "wpe", "layers", "final_norm.gain", "final_norm.bias", "head.weight")),
            *(steps, row, B, S, *clamped_mask(planner.window, planner.sinks, S)),
            *(V, temperature and inverse_temperature(temperature), min(options["top_k"] or V, V)),  # 0 is greedy
            *(options["top_p"], (options["seed"] + row) % 2**64),
        )


DECODER_CLASSES = {"recompute": Recompute, "cached": Cached, "graph": Graph, "megakernel": Megakernel}


def start_decoder(
    weights: Weights, planner: Planner, prompts: Sequence[np.ndarray], capacity: int, sampling: dict[str, Any]
) -> Recompute:
    """The decoder that the plan has for this many rows."""
    name = planner.decoder if len(prompts) == 1 else planner.batch_decoder
    return DECODER_CLASSES[name](weights, planner, prompts, capacity, sampling)
