"""The host's side of kernels/megakernel: which models it serves, how it is sized, and its launch."""

import dataclasses
from functools import cached_property, partial
from typing import Any

import numpy as np

from gpt2lab.checkpoints.config import Config
from gpt2lab.errors import KernelError
from gpt2lab.files import KERNELS
from gpt2lab.model.decoders import Batch, Decoding
from gpt2lab.model.planner import Decoder, Planner
from gpt2lab.ops.call import blocks_for
from gpt2lab.ops.catalogue import OPS
from gpt2lab.ops.gelu import gelu_defines
from gpt2lab.ops.sample import inverse_temperature
from gpt2lab.ops.softmax import clamped_mask
from gpt2lab.ops.variant import FLOAT16
from gpt2lab.runtime.compiler import Kernel
from gpt2lab.runtime.device import Device, Launch
from gpt2lab.runtime.launch import checked_launch
from gpt2lab.runtime.program import Program

_FILE, _KERNEL = "megakernel/decode.cu", "decode"
# These follow the kernel's own constants. It asserts the sizes that are worked out from them.
_CONSUMER_WARPS = 8
_LEAST_SLOTS = 2
_EVENTS = 3  # that the stopwatch records in each stage


def has_tma(device: Device) -> bool:
    """Whether the kernels of kernels/megakernel copy with the TMA on this device."""
    return device.capability in (90, 100)


@dataclasses.dataclass(frozen=True)
class Sizing:
    """The megakernel for one shape of model on one device."""

    decoder: Decoder
    config: Config
    device: Device

    def why_not(self) -> str | None:
        config, device = self.config, self.device
        if not device.runs_kernels:
            return 'The device "cpu" runs NumPy, not the megakernel. Use device="emulator" to run it with no GPU.'
        if device.capability < 80:
            return f"The megakernel needs a GPU of sm_80 or later; {device.description} is sm_{device.capability}."
        if (
            config.head_size not in (16, 32, 64)
            or config.width % 32
            or config.mlp_width / config.width not in (1, 2, 4)
        ):
            return (
                "The megakernel needs heads of 16, 32 or 64, a width that is a multiple of 32, and an MLP 1, 2 or 4 "
                f"times as wide. This model has {config.head_size}, {config.width} and {config.mlp_width}. "
                'Choose decoder="graph".'
            )
        if self.slots < _LEAST_SLOTS:
            return (
                f"The megakernel's ring for this model does not fit in the {device.shared_bytes:,} bytes of shared "
                f'memory of {device.description}. Choose decoder="graph".'
            )
        return None

    @property
    def uses_tma(self) -> bool:
        """Otherwise it takes its portable form."""
        return has_tma(self.device) and not self.decoder.settings["PORTABLE"]

    @property
    def blocks(self) -> int:
        """One an SM: a block takes all of its shared memory. The cooperative launch checks that they all fit."""
        return min(self.device.multiprocessors, self.config.width, self.decoder.settings["MOST_BLOCKS"])

    @property
    def slots(self) -> int:
        """As many as fit, but never a whole token's worth."""
        fitting = (self.device.shared_bytes - self._other_bytes) // self._slot_bytes
        of_a_token = 3 * self.config.layers + blocks_for(self.config.vocabulary, 8 * self.blocks)
        return min(fitting, of_a_token, self.decoder.settings["MOST_SLOTS"])

    @property
    def shared_bytes(self) -> int:
        return self._other_bytes + self.slots * self._slot_bytes

    @property
    def mailbox_words(self) -> int:
        config = self.config
        parts = blocks_for(config.context, self.decoder.settings["KEYS"]) * (config.width + 4 * config.heads)
        boxes = (
            config.width,
            3 * config.width,
            config.mlp_width,
            parts,
            2 * self.blocks,
            2 * self.blocks * _CONSUMER_WARPS,
        )
        return sum(2 * 32 * blocks_for(words, 32) for words in boxes)

    @property
    def stages(self) -> list[str]:
        """Of one token, as the stopwatch counts them."""
        return ["embed", *["qkv", "attention", "proj", "up", "down"] * self.config.layers, "head", "sample"]

    def compile(self, layer_bytes: int) -> Kernel:
        config, settings = self.config, self.decoder.settings
        defines: dict[str, Any] = {
            **{name: value for name, value in settings.items() if name != "PACE"},  # which is an argument
            "Real": FLOAT16.c_type,
            "LAYERS": config.layers,
            "HEADS": config.heads,
            "WIDTH": config.width,
            "HIDDEN": config.mlp_width,
            "CONTEXT": config.context,
            "VOCABULARY": config.vocabulary,
            "EPSILON": config.epsilon,
            **gelu_defines(config.exact_gelu),
            "BLOCKS": self.blocks,
            "SLOTS": self.slots,
            "BULK": int(self.uses_tma),
            "LAYER_BYTES": layer_bytes,
            "SHARED_BYTES": self.shared_bytes,
            "MAILBOX_BYTES": 4 * self.mailbox_words,
        }
        return self.device.compile(self.decoder.source or "", _KERNEL, _FILE, defines)

    def launch(self, kernel: Kernel, *arguments: Any) -> Launch:
        speed = self.device.peak_bytes_a_cycle / self.blocks * self.decoder.settings["PACE"] / 100
        arguments = *arguments, round(1024 / speed) if speed else 0
        launch = checked_launch(
            self.device, kernel, self.blocks, 32 * (_CONSUMER_WARPS + 2), arguments, self.shared_bytes
        )
        return dataclasses.replace(launch, cooperative=True)

    @property
    def _slot_bytes(self) -> int:
        """With its two barriers."""
        return 2 * max(8 * self.config.width + 64, self.decoder.settings["KEYS"] * self.config.head_size) + 16

    @property
    def _other_bytes(self) -> int:
        config = self.config
        inputs = 2 * (config.mlp_width // config.width) * (config.width + 32)
        scratch = 2 * _CONSUMER_WARPS * (4 * max(32, config.head_size + 4) + 16)
        rows = 4 * (blocks_for(config.width, self.blocks) + blocks_for(config.vocabulary, self.blocks))
        return inputs + scratch + rows + 256  # and room to align them


class PersistentRuns(Decoding):
    """After the prompt, one launch makes a whole run of tokens. The rows of a batch take turns."""

    def __init__(self, decoder: Decoder, batch: Batch) -> None:
        super().__init__(decoder, batch)
        device = batch.device
        self.sizing = Sizing(decoder, batch.weights.checkpoint.config, device)
        self.run_length = 64 if device.has_graphs else 1
        self.timestamps = device.empty((self.sizing.blocks, len(self.sizing.stages), _EVENTS), np.uint64)
        self._mailboxes = device.empty((self.sizing.mailbox_words,), np.uint32)
        self._timed_out = device.upload(np.zeros(1, np.uint32))
        self._programs: dict[int, Program] = {}

    def step_program(self, steps: int = 1) -> Program:
        if steps not in self._programs:
            program = Program(self.batch.device)
            for row in range(self.batch.shape[0]):
                program.add("mail: clear", partial(self.batch.device.fill_bytes, self._mailboxes, 0))
                launch = self.sizing.launch(self._kernel, *self._arguments(row, steps))
                program.add_launch(f"decode: decoder/{self.decoder.name}", launch)
            self._programs[steps] = program
        return self._programs[steps]

    def _prepare(self) -> None:
        self.step_program(self.run_length)  # compiles and loads the kernel

    def _run(self, steps: int) -> None:
        batch = self.batch
        fills_rows = batch.lengths.min() + steps >= batch.shape[1]  # then the usual run will do: it stops at the end
        self.step_program(max(steps, self.run_length) if fills_rows else steps).run()
        batch.lengths += steps
        if batch.device.download(self._timed_out)[0]:
            raise KernelError(
                "The megakernel gave up waiting for one of its blocks, so its tokens were thrown away. "
                'The model is still usable: try again, or choose decoder="graph".'
            )

    @cached_property
    def _kernel(self) -> Kernel:
        return self.sizing.compile(self.batch.weights.in_precision(self.batch.planner.precision)["layers"].shape[1])

    def _arguments(self, row: int, steps: int) -> tuple[Any, ...]:
        batch, planner, (B, S) = self.batch, self.batch.planner, self.batch.shape
        weights = batch.weights.in_precision(planner.precision)
        options = OPS["sample"].shape({"B": B, "S": S, "P": batch.logits.shape[1], **batch.sampling})
        V, temperature = options["V"], options["temperature"]
        return (
            *(batch.tokens[row], batch.positions[row : row + 1], batch.logits[row]),
            *(batch.cache.keys, batch.cache.values, self._mailboxes, self._timed_out, self.timestamps),
            *(weights[name] for name in ("wte", "wpe", "layers", "final_norm.gain", "final_norm.bias", "head.weight")),
            *(steps, row, B, S, *clamped_mask(planner.window, planner.sinks, S)),
            *(V, temperature and inverse_temperature(temperature), min(options["top_k"] or V, V)),  # 0 is greedy
            *(options["top_p"], (options["seed"] + row) % 2**64),
        )


def _suits(planner: Planner, rows: int) -> bool:
    """It is the fastest for one row on a GPU. It fuses and overlaps everything, so it would ignore those settings."""
    ignores_nothing = planner.fuse and planner.wants_overlap and planner.alignment is None
    return rows == 1 and planner.device.has_graphs and ignores_nothing


MEGAKERNEL = Decoder(
    name="megakernel",
    idea="Make a run of tokens in one launch, with weights passing through a ring and activations through mailboxes.",
    kernel=_KERNEL,
    file=_FILE,
    source=(KERNELS / _FILE).read_text(encoding="utf-8"),
    settings={
        "KEYS": 96,  # positions in a tile of the cache
        "IN_FLIGHT": 80,  # kilobytes that a producer warp has asked for, and not yet got
        "PACE": 100,  # the producer warps' top speed in percent of DRAM's peak, or 0 for none
        "EARLY_CHUNKS": 9,  # 16-byte packs of weights that a thread takes before its inputs come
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
    excludes=("matvec", "decode_attention", "sample"),  # the prompt's pass still runs the other two
    precisions=(FLOAT16.name,),
    needs=lambda decoder, config, device: Sizing(decoder, config, device).why_not(),
    suits=_suits,
    start=PersistentRuns,
)
