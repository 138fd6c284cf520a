"""A lap over one proposal and the draft's next best tokens for the same position.

They cost the draft no further step, and the lap only rows that ride along. The megakernel alone can run such a lap.
"""

import numpy as np

from gpt2lab.model.inputs import Sampling
from gpt2lab.model.megakernel import add_batch_step
from gpt2lab.model.routines import add_kernel
from gpt2lab.model.sampling import sampling_program
from gpt2lab.model.slots import Slots
from gpt2lab.ops.call import blocks_for
from gpt2lab.ops.sample import inverse_temperature
from gpt2lab.runtime.device import Array
from gpt2lab.runtime.program import Program

RUNNERS_UP = 3
_THREADS, _PACK_BYTES = 256, 16


class WideLap:
    """`before` is the position before the row's last token. `promoted` counts the runners-up that were right."""

    def __init__(self, model: Slots, draft: Slots, draft_logits: Array, before: Array, promoted: Array) -> None:
        self._model, self._draft, self._draft_logits, self._before = model, draft, draft_logits, before
        self._lap, self._promote = Program(model.device, overlap=model.planner.overlap), Program(model.device)
        self._logits = self._lap.buffer("logits", (2 + RUNNERS_UP, model.logits.shape[1]), np.float32)
        add_batch_step(self._lap, model.planner.decoder(2), model, range(1), self._logits, runners_up=RUNNERS_UP)

        config, cache = model.planner.config, model.cache
        P, D = self._logits[0].nbytes // _PACK_BYTES, cache.keys.itemsize * config.head_size // _PACK_BYTES
        heads = config.layers * config.heads
        arrays = self._logits[1:], cache.keys, cache.values, draft.tokens[0], promoted, model.tokens[0], before
        grid, sizes = blocks_for(max(P, heads * D), _THREADS), (P, heads, model.capacity, D)
        add_kernel(self._promote, "slots/promote", grid, _THREADS, *arrays, *sizes, RUNNERS_UP=RUNNERS_UP)
        self._last: tuple[Sampling, Program] | None = None

    @property
    def nbytes(self) -> int:
        return self._lap.buffer_bytes

    def program(self, sampling: Sampling) -> Program:
        """It appends two tokens to the model's row, as the check of one proposal does."""
        if self._last is None or self._last[0] != sampling:
            model, program = self._model, Program(self._model.device)
            arrays = model.tokens[0], self._draft.tokens[0], self._before, self._draft_logits, model.table.seeds
            options = sampling.V, sampling.temperature == 0, inverse_temperature(sampling.temperature or 1)
            add_kernel(program, "slots/runners_up", 1, 1024, *arrays, *options, RUNNERS_UP=RUNNERS_UP)
            first, second = (sampling_program(model, 1, sampling, self._logits[row : row + 1]) for row in (0, 1))
            program.steps += [*self._lap.steps, *first.steps, *self._promote.steps, *second.steps]
            self._last = sampling, program
        return self._last[1]
