"""The host's side of kernels/megakernel: which models it serves, how it is sized, and its launch."""

import dataclasses
from typing import Any

from gpt2lab._files import KERNELS
from gpt2lab.model._config import Config
from gpt2lab.ops._call import blocks_for
from gpt2lab.ops._gelu import gelu_defines
from gpt2lab.ops._variant import Variant
from gpt2lab.runtime._compiler import Kernel, compile_kernel
from gpt2lab.runtime._device import Device
from gpt2lab.runtime._launch import Launch, checked_launch

# These follow the kernel's own constants. It asserts the sizes that are worked out from them.
_WORKERS = 8
_LEAST_SLOTS = 2
MOMENTS = 3

STEP_ONLY_OPS = ("matvec", "decode_attention", "sample")  # choosing one of these conflicts with it
REPLACED_OPS = ("embed", "layernorm", *STEP_ONLY_OPS)  # the kernels of a decode step, whose work it does itself

MEGAKERNEL = Variant(
    op="decoder",
    name="megakernel",
    idea="Make a run of tokens in one launch: stream the weights through a ring, and pass activations by mail.",
    source=(KERNELS / "megakernel" / "decode.cu").read_text(encoding="utf-8"),
    parameters={
        "KEYS": (96, 64, 128),  # positions in a tile of the cache
        "IN_FLIGHT": (80, 1, 40, 256),  # kilobytes that a loader has asked for, and not yet got
        "PACE": (100, 0, 90, 110),  # the loaders' top speed in percent of DRAM's peak, or 0 for none
        "EARLY_CHUNKS": (9, 0),  # 16-byte packs of weights that a thread takes before its inputs come
        "HEAD_KEPT": (2, 0, 1, 3),  # eighths of the head that should stay in L2
        "PAUSE": (850, 0),  # cycles before the first look for mail
        "PAUSE_IDLE": (2900, 0),  # the same, for a block that has no part in the attention
        "MOST_SLOTS": (32, 2, 4, 8),
        "MOST_BLOCKS": (1024,),
        "PORTABLE": (0, 1),
        "STOPWATCH": (0, 1),
        "MOST_LAPS": (2**20,),
    },
    precisions=("float16",),
    min_arch=80,
    launch=lambda call: None,  # it is no op's variant: `launch` below starts it
)


@dataclasses.dataclass(frozen=True)
class Sizing:
    """The megakernel for one shape of model on one device."""

    config: Config
    device: Device
    variant: Variant = MEGAKERNEL

    def why_not(self) -> str | None:
        config, device = self.config, self.device
        if not device.runs_kernels:
            return 'The device "cpu" runs NumPy, not the megakernel. Use device="emulator" to run it with no GPU.'
        if device.capability < self.variant.min_arch:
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
    def uses_copy_engine(self) -> bool:
        """Otherwise it takes its portable form."""
        return self.device.capability in (90, 100) and not self.variant.settings["PORTABLE"]

    @property
    def blocks(self) -> int:
        """One an SM: a block takes all of its shared memory. The cooperative launch checks that they all fit."""
        return min(self.device.multiprocessors, self.config.width, self.variant.settings["MOST_BLOCKS"])

    @property
    def slots(self) -> int:
        """As many as fit, but never a whole token's worth."""
        fitting = (self.device.shared_bytes - self._other_bytes) // self._slot_bytes
        of_a_token = 3 * self.config.layers + blocks_for(self.config.vocabulary, 8 * self.blocks)
        return min(fitting, of_a_token, self.variant.settings["MOST_SLOTS"])

    @property
    def shared_bytes(self) -> int:
        return self._other_bytes + self.slots * self._slot_bytes

    @property
    def mail_words(self) -> int:
        config = self.config
        parts = blocks_for(config.context, self.variant.settings["KEYS"]) * (config.width + 4 * config.heads)
        boxes = config.width, 3 * config.width, config.mlp_width, parts, 2 * self.blocks, 2 * self.blocks * _WORKERS
        return sum(2 * 32 * blocks_for(words, 32) for words in boxes)

    @property
    def stages(self) -> list[str]:
        """Of one token, as the stopwatch counts them."""
        return ["embed", *["qkv", "attention", "proj", "up", "down"] * self.config.layers, "head", "sample"]

    def compile(self, layer_bytes: int) -> Kernel:
        config, settings = self.config, self.variant.settings
        defines: dict[str, Any] = {
            **{name: value for name, value in settings.items() if name != "PACE"},  # which is an argument
            "Real": "half",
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
            "BULK": int(self.uses_copy_engine),
            "LAYER_BYTES": layer_bytes,
            "SHARED_BYTES": self.shared_bytes,
            "MAIL_BYTES": 4 * self.mail_words,
        }
        source = self.variant.source or ""
        return compile_kernel(source, "decode", self.device.architecture, "megakernel/decode.cu", defines)

    def launch(self, kernel: Kernel, *arguments: Any) -> Launch:
        speed = self.device.peak_bytes_a_cycle / self.blocks * self.variant.settings["PACE"] / 100
        arguments = *arguments, round(1024 / speed) if speed else 0
        launch = checked_launch(self.device, kernel, self.blocks, 32 * (_WORKERS + 2), arguments, self.shared_bytes)
        return dataclasses.replace(launch, cooperative=True)

    @property
    def _slot_bytes(self) -> int:
        """With its two barriers."""
        return 2 * max(8 * self.config.width + 64, self.variant.settings["KEYS"] * self.config.head_size) + 16

    @property
    def _other_bytes(self) -> int:
        config = self.config
        inputs = 2 * (config.mlp_width // config.width) * (config.width + 32)
        boards = 2 * _WORKERS * (4 * max(32, config.head_size + 4) + 16)
        rows = 4 * (blocks_for(config.width, self.blocks) + blocks_for(config.vocabulary, self.blocks))
        return inputs + boards + rows + 256  # and room to align them
