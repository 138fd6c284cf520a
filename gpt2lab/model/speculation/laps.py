"""A lap is one pass of a model over several adjacent tokens of a row, with a draw after some of them."""

import numpy as np

from gpt2lab.model.forward import Pass
from gpt2lab.model.inputs import Sampling
from gpt2lab.model.megakernel import add_batch_step, takes_together
from gpt2lab.model.planner import Planner
from gpt2lab.model.sampling import has_own_sampler, sampling_program
from gpt2lab.model.slots import Slots
from gpt2lab.runtime.device import Action, Array
from gpt2lab.runtime.program import Program

_KEPT_REPLAYS = 16


def lap_is_one_launch(planner: Planner, tokens: int) -> bool:
    return planner.decoder(tokens).persistent and takes_together(planner.decoder(tokens), planner, tokens)


class Laps:
    """Of the first slot's row, from the position that `start` holds on the device."""

    def __init__(self, slots: Slots, start: Array) -> None:
        self._slots, self._start = slots, start
        self._passes: dict[int, tuple[Program, Array]] = {}  # by their tokens, each with its logits
        self._replays: dict[tuple[object, ...], Action] = {}

    @property
    def nbytes(self) -> int:
        return sum(program.buffer_bytes for program, _ in self._passes.values())

    def prepared(self, start: int, tokens: int, draws: int, sampling: Sampling) -> Action:
        """It appends a token to the row for each of the last `draws` rows of logits, with the sampler of a plain step.

        With a KV cache, it serves any position. With none, it serves `start` alone.
        """
        slots, planner = self._slots, self._slots.planner
        if not slots.keeps_cache:
            return self._with_draws(*self._whole_pass(start, tokens), draws, sampling).run
        key = tokens, draws, sampling, int(slots.host.seeds[0]) if has_own_sampler(planner) else 0
        if key not in self._replays:
            if len(self._replays) == _KEPT_REPLAYS:
                del self._replays[next(iter(self._replays))]
            run, decoder = self._with_draws(*self.cached_pass(tokens), draws, sampling).run, planner.decoder(tokens)
            as_graph = decoder.replays_graph or (decoder.persistent and not lap_is_one_launch(planner, tokens))
            self._replays[key] = slots.device.capture(run) if as_graph else run
        return self._replays[key]

    def cached_pass(self, tokens: int) -> tuple[Program, Array]:
        if tokens not in self._passes:
            self._passes[tokens] = self._lay_out(tokens)
        return self._passes[tokens]

    def _lay_out(self, tokens: int) -> tuple[Program, Array]:
        slots, planner = self._slots, self._slots.planner
        work = Pass(slots.weights, planner, decoding=True)
        if lap_is_one_launch(planner, tokens):
            logits = work.program.buffer("logits", (tokens, slots.logits.shape[1]), np.float32)
            add_batch_step(work.program, planner.decoder(tokens), slots, range(1), logits, self._start)
        else:
            x = work.layers(slots.tokens[:1], self._start, tokens, slots.cache.first_rows(1))
            logits = work.head(work.norm("final_norm", x))
        return work.program, logits

    def _whole_pass(self, start: int, tokens: int) -> tuple[Program, Array]:
        slots = self._slots
        work = Pass(slots.weights, slots.planner)
        x = work.layers(slots.tokens[:1], slots.device.upload(np.zeros(1, np.int32)), start + tokens)
        return work.program, work.head(work.norm("final_norm", work.pick_rows(x, list(range(start, start + tokens)))))

    def _with_draws(self, passing: Program, logits: Array, draws: int, sampling: Sampling) -> Program:
        program = Program(self._slots.device)
        program.steps += passing.steps
        for row in range(len(logits) - draws, len(logits)):
            program.steps += sampling_program(self._slots, 1, sampling, logits[row : row + 1]).steps
        return program
