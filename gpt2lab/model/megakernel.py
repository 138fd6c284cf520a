"""The decoder whose steps are the persistent kernels of kernels/megakernel: one for a single row, one for a few."""

from functools import cached_property, partial
from typing import Any

import numpy as np

from gpt2lab.files import KERNELS
from gpt2lab.model.decoders import CachedSteps, Decoding
from gpt2lab.model.megakernel_sizing import BATCH_FILE, BATCH_TOKENS, FILE, KERNEL, BatchSizing, Sizing
from gpt2lab.model.planner import Decoder, Planner
from gpt2lab.model.slots import MOST_STEPS, Slots
from gpt2lab.ops.sample import inverse_temperature
from gpt2lab.ops.softmax import clamped_mask
from gpt2lab.ops.variant import FLOAT16
from gpt2lab.runtime.compiler import Kernel
from gpt2lab.runtime.device import Action, Array
from gpt2lab.runtime.program import Program

_SOURCE = (KERNELS / FILE).read_text(encoding="utf-8")
_WEIGHTS = "wte", "wpe", "layers", "final_norm.gain", "final_norm.bias"
_EVENTS = 3  # that the stopwatch records in each stage


class PersistentRuns(CachedSteps):
    """One launch makes a whole run of a row's tokens, and the rows take turns.

    A penalty or a log-probability needs each step's logits. A launch then makes one step, and a sampler follows it.
    """

    def __init__(self, decoder: Decoder, slots: Slots, rows: int) -> None:
        super().__init__(decoder, slots, rows)
        device = self.device
        self.sizing = Sizing(decoder, slots.planner.config, device, bits=slots.planner.precision.bits)
        self.run_length = MOST_STEPS if device.has_graphs else 1
        self.timestamps = device.empty((self.sizing.blocks, len(self.sizing.stages), _EVENTS), np.uint64)
        self._mailboxes = device.empty((self.sizing.mailbox_words,), np.uint32)

    @property
    def is_one_launch(self) -> bool:
        return self.sampling.is_plain and self.rows == 1

    def step_program(self, steps: int = 1) -> Program:
        if not self.sampling.is_plain:
            return super().step_program()
        program, sampling = Program(self.device), self.sampling
        heat = sampling.temperature and inverse_temperature(sampling.temperature)  # 0 is greedy
        options = sampling.V, heat, min(sampling.top_k or sampling.V, sampling.V), sampling.top_p
        for row in range(self.rows):
            seed = int(self.slots.host.seeds[row])
            self._add_launch(program, row, self.slots.table.positions, steps, *options, seed)
        return program

    def _lay_out(self) -> Program:
        """The kernel moves a copy of the positions on, and the sampler then overwrites the token that it chose."""
        program = Program(self.device)
        positions = program.buffer("positions", (self.rows,), np.int32)
        program.add("positions: copy", partial(self.device.copy, positions, self.slots.table.positions[: self.rows]))
        for row in range(self.rows):
            self._add_launch(program, row, positions, 1, self.sizing.config.vocabulary, 0.0, 1, 1.0, 0)
        return program

    def stepper(self, steps: int) -> Action:
        if not self.sampling.is_plain:
            return super().stepper(steps)
        return partial(self._replay, self.step_program(steps).run, 1, steps)

    @cached_property
    def _kernel(self) -> Kernel:
        return self.sizing.compile(_weights(self.slots)[2].shape[1])

    def _add_launch(self, program: Program, row: int, positions: Array, steps: int, *sampling: Any) -> None:
        slots, planner, S = self.slots, self.slots.planner, self.slots.capacity
        launch = self.sizing.launch(
            self._kernel,
            *(slots.tokens[row], positions[row : row + 1], slots.logits[row], slots.cache.keys, slots.cache.values),
            *(self._mailboxes, slots.table.timed_out, self.timestamps, *_weights(slots)),
            *(steps, row, slots.count, S, *clamped_mask(planner.window, planner.sinks, S), *sampling),
        )
        program.add("mailboxes: clear", partial(self.device.fill_bytes, self._mailboxes, 0))
        program.add_launch(f"decode: decoder/{self.decoder.name}", launch)


class BatchSteps(CachedSteps):
    """One launch makes the logits of up to 16 rows, and a sampler follows it. More rows take turns in such groups."""

    def _lay_out(self) -> Program:
        slots = self.slots
        program = Program(self.device, overlap=slots.planner.overlap)
        for first in range(0, self.rows, BATCH_TOKENS):
            end = min(first + BATCH_TOKENS, self.rows)
            add_batch_step(program, self.decoder, slots, range(first, end), slots.logits[first:end])
        return program


def add_batch_step(
    program: Program,
    decoder: Decoder,
    slots: Slots,
    rows: range,
    logits: Array,
    starts: Array | None = None,
    runners_up: int = 0,
) -> None:
    """With several rows of `logits` for each slot, a slot takes that many tokens, from its position or start on."""
    planner, S, weights = slots.planner, slots.capacity, _weights(slots)
    sizing = BatchSizing(
        decoder,
        planner.config,
        slots.device,
        len(rows),
        len(logits) // len(rows),
        runners_up,
        bits=planner.precision.bits,
    )
    mailboxes = program.buffer(f"mailboxes {rows.start}", (sizing.mailbox_words,), np.uint32, zeroed=True)
    starts = slots.table.positions[rows.start :] if starts is None else starts
    layer_stride = slots.cache.keys[0].size
    first = rows.start * layer_stride // slots.count
    launch = sizing.launch(
        sizing.compile(weights[2].shape[1]),
        *(logits, slots.cache.keys.reshape(-1)[first:], slots.cache.values.reshape(-1)[first:]),
        *(mailboxes, slots.table.timed_out, slots.tokens[rows.start :], starts, *weights),
        *(len(rows), S, layer_stride, *clamped_mask(planner.window, planner.sinks, S)),
    )
    program.add_launch(f"decode: decoder/{decoder.name}", launch)


def _weights(slots: Slots) -> list[Array]:
    """The kernels count in halves, also in a quantized head."""
    weights = slots.weights.in_precision(slots.planner.precision)
    return [*(weights[name] for name in _WEIGHTS), weights["head.weight"].view(np.float16)]


def takes_together(decoder: Decoder, planner: Planner, rows: int) -> bool:
    """A source that the user has edited must run, and that is the kernel for one row."""
    sizing = BatchSizing(decoder, planner.config, planner.device, min(rows, BATCH_TOKENS))
    return rows > 1 and decoder.source == _SOURCE and sizing.fits


def _start(decoder: Decoder, slots: Slots, rows: int) -> Decoding:
    return (BatchSteps if takes_together(decoder, slots.planner, rows) else PersistentRuns)(decoder, slots, rows)


def _suits(planner: Planner, rows: int) -> bool:
    """It fuses and overlaps everything, so it would ignore those settings. Batches have been timed on Hopper alone."""
    ignores_nothing = planner.fuse and planner.wants_overlap and planner.alignment is None
    is_few = rows <= BATCH_TOKENS and planner.device.capability == 90 and takes_together(MEGAKERNEL, planner, rows)
    return (rows == 1 or is_few) and planner.device.has_graphs and ignores_nothing


MEGAKERNEL = Decoder(
    name="megakernel",
    idea="Make a run of tokens in one launch, with weights passing through a ring and activations through mailboxes.",
    kernel=KERNEL,
    files=(FILE, BATCH_FILE),
    source=_SOURCE,
    settings={
        "KEYS": 96,  # positions in a tile of the cache
        "IN_FLIGHT": 80,  # kilobytes that a producer warp has asked for, and not yet got
        "PACE": 100,  # the producer warps' top speed in percent of DRAM's peak, or 0 for none
        "EARLY_CHUNKS": 9,  # 16-byte packs of weights that a thread takes before its inputs come
        "EARLY_WORDS": 66,  # the same in registers, for quantized weights that stay codes
        "HEAD_KEPT": 2,  # eighths of the head that should stay in L2
        "PAUSE": 850,  # cycles before the first poll of a mailbox
        "PAUSE_IDLE": 2900,  # the same, for a block that has no part in the attention
        "MOST_SLOTS": 32,
        "MOST_BLOCKS": 1024,
        "PORTABLE": 0,
        "STOPWATCH": 0,
        "MOST_LAPS": 2**20,
    },
    replaces=("embed", "layernorm", "matvec", "decode_attention", "sample"),
    excludes=("matvec", "quantized_matvec", "decode_attention", "sample"),  # the prompt's pass still runs the other two
    precisions=(FLOAT16.name,),
    needs=lambda decoder, config, device: Sizing(decoder, config, device).why_not(),
    suits=_suits,
    start=_start,
)
