"""Which models the kernels of kernels/megakernel serve on a device, and the constants that they are compiled with."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

from gpt2lab.checkpoints.config import Config
from gpt2lab.files import KERNELS
from gpt2lab.model.planner import Decoder
from gpt2lab.model.quantization import packing_of
from gpt2lab.ops.call import blocks_for
from gpt2lab.ops.gelu import gelu_defines
from gpt2lab.ops.variant import FLOAT16
from gpt2lab.runtime.compiler import Kernel
from gpt2lab.runtime.device import Device, Launch
from gpt2lab.runtime.launch import checked_launch

FILE, BATCH_FILE, KERNEL = "megakernel/decode.cu", "megakernel/batch/decode.cu", "decode"
BATCH_TOKENS = 16  # of one launch of the batch kernel
_BATCH_SOURCE = (KERNELS / BATCH_FILE).read_text(encoding="utf-8")
# These follow the kernels' own constants. They assert the sizes that are worked out from them.
_CONSUMER_WARPS = 8
_LEAST_SLOTS = 2


def has_tma(device: Device) -> bool:
    """Whether the kernels of kernels/megakernel copy with the TMA on this device."""
    return device.capability in (90, 100)


@dataclasses.dataclass(frozen=True)
class Sizing:
    """The kernel for one row, for one shape of model on one device."""

    decoder: Decoder
    config: Config
    device: Device
    bits: int | None = dataclasses.field(default=None, kw_only=True)  # of quantized weights

    threads: ClassVar[int] = 32 * (_CONSUMER_WARPS + 2)

    @property
    def settings(self) -> Mapping[str, int]:
        return self.decoder.settings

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
        return has_tma(self.device) and not self.settings["PORTABLE"]

    @property
    def blocks(self) -> int:
        """One an SM: a block takes all of its shared memory. The cooperative launch checks that they all fit."""
        return min(self.device.multiprocessors, self.config.width, self.settings["MOST_BLOCKS"])

    @property
    def slots(self) -> int:
        """As many as fit, but never a whole token's worth."""
        fitting = (self.device.shared_bytes - self._other_bytes) // self._slot_bytes
        of_a_token = 3 * self.config.layers + blocks_for(self.config.vocabulary, 8 * self.blocks)
        return min(fitting, of_a_token, self.settings["MOST_SLOTS"])

    @property
    def shared_bytes(self) -> int:
        return self._other_bytes + self.slots * self._slot_bytes

    @property
    def mailbox_words(self) -> int:
        config = self.config
        parts = blocks_for(config.context, self.settings["KEYS"]) * (config.width + 4 * config.heads)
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
        return self.device.compile(self.decoder.source or "", KERNEL, FILE, self._defines(layer_bytes))

    def _defines(self, layer_bytes: int) -> dict[str, Any]:
        config = self.config
        return {
            **{name: value for name, value in self.settings.items() if name != "PACE"},  # which is an argument
            "Real": FLOAT16.c_type,
            "LAYERS": config.layers,
            "HEADS": config.heads,
            "WIDTH": config.width,
            "HIDDEN": config.mlp_width,
            "CONTEXT": config.context,
            "VOCABULARY": config.vocabulary,
            "EPSILON": config.epsilon,
            **gelu_defines(config.exact_gelu),
            **({"BITS": self.bits} if self.bits else {}),
            "BLOCKS": self.blocks,
            "SLOTS": self.slots,
            "BULK": int(self.uses_tma),
            "LAYER_BYTES": layer_bytes,
            "SHARED_BYTES": self.shared_bytes,
            "MAILBOX_BYTES": 4 * self.mailbox_words,
        }

    def launch(self, kernel: Kernel, *arguments: Any) -> Launch:
        speed = self.device.peak_bytes_a_cycle / self.blocks * self.settings["PACE"] / 100
        arguments = *arguments, round(1024 / speed) if speed else 0
        launch = checked_launch(self.device, kernel, self.blocks, self.threads, arguments, self.shared_bytes)
        return dataclasses.replace(launch, cooperative=True)

    @property
    def _slot_bytes(self) -> int:
        """With its two barriers. The head's tiles are the largest."""
        config = self.config
        segment = packing_of(config, "head", self.bits).row_bytes if self.bits else 2 * config.width
        return max(256 * blocks_for(4 * segment, 128) + 128, 2 * self.settings["KEYS"] * config.head_size) + 16

    @property
    def _other_bytes(self) -> int:
        config = self.config
        inputs = 2 * (config.mlp_width // config.width) * (config.width + 32)
        scratch = 2 * _CONSUMER_WARPS * (4 * max(32, config.head_size + 4) + 16)
        rows = 4 * (blocks_for(config.width, self.blocks) + blocks_for(config.vocabulary, self.blocks))
        return inputs + scratch + rows + 256  # and room to align them


@dataclasses.dataclass(frozen=True)
class BatchSizing(Sizing):
    """The kernel for a few rows, each with `new_tokens` tokens in a step, the last of them `runners_up`."""

    rows: int
    new_tokens: int = 1
    runners_up: int = 0

    threads: ClassVar[int] = 32 * (_CONSUMER_WARPS + 4)

    @property
    def settings(self) -> Mapping[str, int]:
        """It shares the decoder's choice of form and its limits. The rest are tuned for this kernel."""
        shared = {name: self.decoder.settings[name] for name in ("PORTABLE", "MOST_SLOTS", "MOST_BLOCKS", "MOST_LAPS")}
        pauses = {"PAUSE": 700, "PAUSE_QUERY": 600, "PAUSE_MIXED": 800, "PAUSE_IDLE": 2400}
        pace = 120 if self.rows * self.new_tokens > 2 else 0
        kept = 2 if self.new_tokens == 1 else 0  # a model and its draft would drive each other's heads out of L2
        return {**shared, **pauses, "KEYS": 128, "IN_FLIGHT": 96, "HEAD_KEPT": kept, "PACE": pace}

    @property
    def fits(self) -> bool:
        """A block finishes at most 32 columns of the residual stream."""
        has_blocks = blocks_for(self.config.width, 32) <= self.blocks
        return self.config.head_size == 64 and self._octets <= 2 and has_blocks and not self.why_not()

    @property
    def blocks(self) -> int:
        return min(super().blocks, self.config.width // 4)

    @property
    def mailbox_words(self) -> int:
        return 8 * self._octets * (9 * self.config.width + self.config.mlp_width) // 2 + 4

    def compile(self, layer_bytes: int) -> Kernel:
        sizes = {"VOCABULARY": self.config.padded_vocabulary, "OCTETS": self._octets}
        sizes |= {"NEW_TOKENS": self.new_tokens, "RUNNERS_UP": self.runners_up}
        return self.device.compile(_BATCH_SOURCE, KERNEL, BATCH_FILE, self._defines(layer_bytes) | sizes)

    @property
    def _octets(self) -> int:
        return blocks_for(self.rows * self.new_tokens, 8)

    @property
    def _other_bytes(self) -> int:
        sums, moments, partials = 2 * 4 * 32 * 8 * self._octets, 8 * 8 * self._octets, 4 * (64 + 2)
        return _CONSUMER_WARPS * (sums + moments + partials) + 256
