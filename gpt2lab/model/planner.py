"""The planner picks a kernel for each op of a pass, and a decoder for each batch, from what those declare."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from gpt2lab.checkpoints.config import Config
from gpt2lab.errors import KernelError, LabError, LaunchRefusedError
from gpt2lab.ops.call import emulated_card, first_suited, fused_shape, why_not_at, why_not_on
from gpt2lab.ops.catalogue import OPS
from gpt2lab.ops.stored.winners import tuned
from gpt2lab.ops.variant import MATVEC_ROWS, PRECISIONS, Precision, Shape, Variant
from gpt2lab.runtime.device import Device
from gpt2lab.runtime.emulated import Emulator
from gpt2lab.runtime.shapes import ShapeDevice

# The ops that the forward pass can use.
MODEL_OPS = (
    *("embed", "layernorm", "matmul", "softmax", "attention", "gelu", "residual"),
    *("store_kv", "matvec", "quantized_matvec", "decode_attention", "classifier", "sample"),
)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Decoder:
    """One way to make the next token of every row, declared once. Other code reads its properties, not its name."""

    op: ClassVar[str] = "decoder"  # the setting that chooses it

    name: str
    idea: str
    start: Callable[..., Any]  # from the decoder, the Slots and a number of rows, the Decoding that runs its steps
    keeps_cache: bool = True
    replays_graph: bool = False
    replaces: tuple[str, ...] = ()  # its step does these ops' work itself, so `fastest` avoids it if one is chosen
    excludes: tuple[str, ...] = ()  # a variant that is chosen for one of these ops conflicts with it
    precisions: tuple[str, ...] = tuple(PRECISIONS)
    needs: Callable[[Decoder, Config, Device], str | None] = lambda decoder, config, device: None  # what is lacking
    suits: Callable[[Planner, int], bool] = lambda planner, rows: True  # whether `fastest` takes it for so many rows
    # A decoder that is one persistent kernel has that kernel's name, source and compile-time constants.
    kernel: str | None = None
    files: tuple[str, ...] = ()  # in kernels/: that of its source, and of any other kernel that it launches
    source: str | None = None
    settings: Mapping[str, int] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"<Decoder {self.name}>"

    @property
    def persistent(self) -> bool:
        """Whether one launch makes whole tokens. Its step is then made of stages, and not of launches."""
        return self.kernel is not None

    def why_not(self, config: Config, device: Device) -> str | None:
        """Why it cannot serve such a model on the device, or None if it can."""
        return self.needs(self, config, device)

    def replace(self, *, source: str | None = None, **settings: int) -> Decoder:
        """A copy with another source, or other values of its constants."""
        if unknown := sorted(settings.keys() - self.settings.keys()):
            raise LabError(f"The decoder {self.name} has no parameter {unknown[0]!r}.")
        return dataclasses.replace(self, source=source or self.source, settings={**self.settings, **settings})


@dataclass(kw_only=True, eq=False)
class Planner:
    """`Settings.planner` makes one, with every setting decided. A variant in `chosen` always runs."""

    config: Config
    device: Device
    is_baseline: bool
    chosen: Mapping[str, Variant]  # by op
    decoders: Sequence[Decoder]  # best first
    precision: Precision
    fuse: bool
    wants_overlap: bool
    window: int | None
    sinks: int
    alignment: int | None
    notes: dict[str, str] = field(default_factory=dict)  # by what was given up: "overlap", an op's fusion or a decoder

    def __post_init__(self) -> None:
        if self.wants_overlap and (reason := self.device.why_no_overlap):
            self._note("overlap", f"{reason} Kernels run one after another, as with overlap=False.")
        self.kernel_device = kernel_device(self.device, *self.chosen.values())
        self.overlap = self.wants_overlap and "overlap" not in self.notes
        self._candidates = {op: self._candidates_for(op) for op in MODEL_OPS}

    @property
    def variants(self) -> list[Variant]:
        """All that may serve an op."""
        return [variant for candidates in self._candidates.values() for variant in candidates]

    def decoder(self, rows: int) -> Decoder:
        """The first that suits so many rows. The last serves whether it suits or not."""
        *preferred, last = self.decoders
        return next((each for each in preferred if each.name not in self.notes and each.suits(self, rows)), last)

    def kernel(self, op: str, shape: Shape | None = None) -> Variant | None:
        """The variant for a whole shape, by default a single token's. None on `cpu`, which runs the op's reference."""
        return first_suited(self._candidates[op], shape or _token_shapes(op, self.config)[0], self.kernel_device)

    def linear_op(self, shape: Shape, decoding: bool) -> str:
        """Which op does a product. A short prompt has as few rows as a decode step, so it takes a matvec too.

        Quantized weights that meet any other op than quantized_matvec are converted first.
        """
        matvec = "quantized_matvec" if self._candidates["quantized_matvec"] else "matvec"
        if decoding and matvec in self.chosen:
            return matvec
        has_matvec = self._candidates[matvec] or not (self.device.runs_kernels or self.is_baseline)
        if not has_matvec or (not decoding and "matmul" in self.chosen):
            return "matmul"
        matmul = None if decoding else self.kernel("matmul", shape)
        return "matmul" if shape["M"] >= (matmul.beats_matvec_from if matmul else MATVEC_ROWS + 1) else matvec

    def fused(self, op: str, variant: Variant | None, shape: Shape) -> Shape | None:
        """The shape to launch a product with, or None if its prologue or epilogue must be a kernel of its own."""
        names = [shape[key] for key in ("prologue", "epilogue") if key in shape]
        if not self.fuse or not all(name in OPS[op].fused_forms for name in names):
            return None
        for form in (OPS[op].fused_forms[name] for name in names):
            if form.replaces in self.chosen or (form.key == "epilogue" and form.replaces in self.notes):
                return None  # the user's kernel must run, or the driver has refused this epilogue
        return fused_shape(OPS[op], variant, shape, self.precision.name, self.kernel_device)

    def give_up(self, refusal: LaunchRefusedError, refused_before: set[str]) -> None:
        """The driver refused a cooperative launch. Take the next best plan, or raise if there is none.

        Such a launch is a persistent decoder, or else a matmul with LayerNorm in its epilogue. `refused_before` belongs
        to one call of the model, because another thread may have changed the plan already.
        """
        decoder = next((each for each in self.decoders if each.kernel == refusal.kernel), None)
        refused = decoder.name if decoder else "layernorm"
        if refused in refused_before:
            raise refusal
        refused_before.add(refused)
        if decoder is None:
            self._note(refused, f"{refusal} LayerNorm runs as a kernel of its own, not in the matmul's epilogue.")
        elif decoder is self.decoders[-1]:
            raise KernelError(f'decoder="{refused}" cannot run here. {refusal} Choose decoder="graph".') from None
        else:
            following = self.decoders[self.decoders.index(decoder) + 1]
            self._note(refused, f'{refusal} The decoder is now "{following.name}", not the {refused}.')

    def _note(self, given_up: str, text: str) -> None:
        if given_up not in self.notes:
            self.notes[given_up] = text
            warnings.warn(text, stacklevel=1)

    def _candidates_for(self, name: str) -> list[Variant]:
        """The variants that may serve an op, best first."""
        op, precision = OPS[name], self.precision.name
        if name in self.chosen:
            return [self.chosen[name]]
        if not self.device.runs_kernels or (self.is_baseline and name in ("matvec", "quantized_matvec")):
            return []
        if name == "quantized_matvec" and (not self.precision.bits or "matvec" in self.chosen):
            return []
        if self.is_baseline and name != "sample":
            return [op.variants[0]]
        fastest = [tuned(op.variant(each), self.device.description, precision) for each in op.fastest]
        usable = [each for each in fastest if precision in each.precisions]
        return [each for each in usable if not why_not_in_model(each, self.config, self.device, self.alignment)]


def kernel_device(device: Device, *variants: Variant) -> Device:
    """Where chosen variants run. `cpu` leaves them to the emulator of a card that they claim, on the same arrays."""
    if device.runs_kernels:
        return device
    emulator = Emulator(emulated_card(*variants))
    return emulator if device.has_values else ShapeDevice.like(emulator)


def why_not_in_model(variant: Variant, config: Config, device: Device, alignment: int | None) -> str | None:
    """Why the variant cannot serve such a model on the device, or None if it can."""
    if reason := why_not_on(variant, kernel_device(device, variant)):
        return reason
    if alignment is not None and alignment < variant.alignment:
        return (
            f"{variant.op}/{variant.name} needs arrays aligned to {variant.alignment} bytes, "
            f"which conflicts with alignment={alignment}."
        )
    return next(filter(None, (why_not_at(variant, shape) for shape in _token_shapes(variant.op, config))), None)


def _token_shapes(op: str, config: Config) -> list[Shape]:
    """The op's shapes for a single token. A variant that serves a model must take any number of tokens."""
    C, P, hidden = config.width, config.padded_vocabulary, config.mlp_width
    if op in ("matmul", "matvec", "quantized_matvec"):
        return [OPS[op].shape((1, N, K)) for N, K in ((3 * C, C), (C, C), (hidden, C), (C, hidden), (P, C))]
    sizes = {"C": C, "H": config.heads, "D": config.head_size, "V": config.vocabulary, "P": P}
    sizes["N"] = hidden if op == "gelu" else C
    return [OPS[op].shape({size: sizes.get(size, 1) for size in OPS[op].sizes})]
