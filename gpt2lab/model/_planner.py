"""From the user's settings to a kernel for every op. A chosen variant always runs; whatever is unsaid yields to it."""

import warnings

from gpt2lab._errors import KernelError, LabError, LaunchRefusedError
from gpt2lab.model import _resolving
from gpt2lab.model._config import Config
from gpt2lab.model._megakernel import REPLACED_OPS, Sizing
from gpt2lab.model._plan import Plan
from gpt2lab.model._settings import MODEL_OPS, Settings
from gpt2lab.ops._call import why_not_at, why_not_on
from gpt2lab.ops._catalogue import OPS
from gpt2lab.ops._matmul_fusions import has_fusions
from gpt2lab.ops._matvec import can_normalize
from gpt2lab.ops._variant import Shape, Variant
from gpt2lab.ops._winners import tuned
from gpt2lab.runtime._device import Device

_MATVEC_ROWS = 64  # up to here, reading the weights is the cost, and a matvec beats a matmul
_WGMMA_ROWS = 40  # but a prompt of more rows is faster on wgmma, which has small tiles and fewer launches
_WARP_ROWS = 2  # up to here, tensor cores have nothing to add
_ROOMY_BYTES = 200_000  # of shared memory: room for several kernels at once, as an H100 has
_ONE_WAVE_WIDTH = 768  # up to here, a layer's matrix fits on such a chip beside the one before it
_USE_TENSOR_CORES = {("matmul", "mma"), ("attention", "flash"), ("matvec", "batched"), ("matvec", "staged")}  # on sm_75
_MEGAKERNEL_ENTRY = "decode"  # the only other cooperative kernel is wgmma with LayerNorm in its epilogue


class Planner:
    def __init__(self, settings: Settings, config: Config, device: Device) -> None:
        self._config, self._device, self._baseline = config, device, settings.is_baseline
        self.window, self.sinks, self.alignment = settings.window, settings.sinks or 0, settings.alignment
        for variant in settings.chosen.values():
            if reason := self._why_not(variant):
                raise LabError(reason)
        self.chosen = _resolving.chosen_variants(settings)
        self.precision = _resolving.precision(settings, self.chosen)
        self.fuse, self.overlap = _resolving.fuse(settings), _resolving.overlap(settings)
        self._notes: dict[str, str] = {}  # by what was given up: "overlap", "megakernel" or "layernorm"
        if self.overlap and device.why_no_overlap:
            if settings.overlap:
                raise LabError(f"overlap=True cannot be met. {device.why_no_overlap} Update it, or drop the setting.")
            self.overlap = False
            self._note("overlap", f"{device.why_no_overlap} Kernels run one after another, as with overlap=False.")
        self.megakernel = Sizing(config, device, settings.megakernel)
        self.batch_decoder = _resolving.batch_decoder(settings, self.megakernel)
        wins = _resolving.megakernel_wins(settings, self.precision, self.megakernel)
        self.decoder = "megakernel" if wins else self.batch_decoder
        self._candidates = {op: self._candidates_for(op) for op in MODEL_OPS}

    @property
    def variants(self) -> list[Variant]:
        """All that may serve an op."""
        return [variant for candidates in self._candidates.values() for variant in candidates]

    def give_up(self, refusal: LaunchRefusedError, refused_before: set[str]) -> None:
        """Take the next best plan, so that the caller can try again. Raise where there is none.

        `refused_before` belongs to one call of the model. Another thread may have changed the plan already.
        """
        refused = "megakernel" if refusal.kernel == _MEGAKERNEL_ENTRY else "layernorm"
        if refused in refused_before:
            raise refusal
        refused_before.add(refused)
        if refused == "layernorm":
            self._note(refused, f"{refusal} LayerNorm runs as a kernel of its own, not in the matmul's epilogue.")
        elif self.batch_decoder == "megakernel":  # which only the user chooses
            raise KernelError(f'decoder="megakernel" cannot run here. {refusal} Choose decoder="graph".') from None
        else:
            self.decoder = self.batch_decoder
            self._note(refused, f'{refusal} The decoder is now "{self.decoder}", not the megakernel.')

    def kernel(self, op: str, shape: Shape) -> Variant | None:
        """None on `cpu`, which runs the op's reference."""
        candidates = self._candidates[op]
        if op in ("sample", "decode_attention") and "S" in shape:  # a plan asks with no whole shape
            candidates = [variant for variant in candidates if not why_not_at(variant, shape)] or candidates
        if op == "matvec" and shape["M"] <= _WARP_ROWS:
            suited = ("normed", "warp") if shape["M"] == 1 else ("staged", "warp")
            candidates = [variant for variant in candidates if variant.name in suited] or candidates
        return candidates[0] if candidates else None

    def linear_op(self, rows: int, decoding: bool) -> str:
        """Which op multiplies this many rows. A short prompt is as few rows as a decode step, and is treated alike."""
        if decoding and "matvec" in self.chosen:
            return "matvec"
        has_matvec = self._candidates["matvec"] or not (self._device.runs_kernels or self._baseline)
        most = _WGMMA_ROWS if not decoding and self._name("matmul", rows) == "wgmma" else _MATVEC_ROWS
        if not has_matvec or rows > most or (not decoding and "matmul" in self.chosen):
            return "matmul"
        return "matvec"

    def fuses(self, variant: Variant | None) -> bool:
        return self.fuse and (variant is None or variant.fuses)

    def absorbing(self, op: str | None, rows: int, decoding: bool) -> Variant | None:
        """The matmul for so many rows, if it has wgmma's further epilogues, and one of them may stand for `op`."""
        if not self.fuse or op in self.chosen or op in self._notes or self.linear_op(rows, decoding) != "matmul":
            return None
        variant = self.kernel("matmul", {"M": rows})
        return variant if variant and has_fusions(variant) else None

    def folds_norm(self, rows: int, decoding: bool) -> bool:
        """Whether a LayerNorm of so many rows is left to the matvec that follows it."""
        if not (decoding and self.fuse) or "layernorm" in self.chosen or self.linear_op(rows, decoding) != "matvec":
            return False
        variant = self.kernel("matvec", {"M": rows})
        return variant is not None and rows == 1 and can_normalize(variant, self._config.width)

    def plan(self) -> Plan:
        prefill = self._phase("attention", self._config.context + _MATVEC_ROWS, decoding=False)
        cached = self.decoder != "recompute"
        decodes = [self._phase("decode_attention", rows, decoding=True) if cached else prefill for rows in (1, 32)]
        samplers = " or ".join(variant.name for variant in self._candidates["sample"]) or "numpy"
        others = {op: self._name(op, 1) for op in ("store_kv", "classifier") if cached or op != "store_kv"}
        for phase, decoder in enumerate((self.decoder, self.batch_decoder)):
            decodes[phase] = decodes[phase] | {"sample": samplers}
            if decoder == "megakernel":
                decodes[phase] = dict.fromkeys(REPLACED_OPS, decoder)
        return Plan(
            device=self._device.name,
            precision=self.precision,
            decoder=self.decoder,
            batch_decoder=self.batch_decoder,
            fuse=self.fuse,
            overlap=self.overlap,
            window=self.window,
            sinks=self.sinks,
            alignment=self.alignment,
            prefill=prefill | others,
            decode=decodes[0],
            batch_decode=decodes[1],
            notes=tuple(self._notes.values()),
        )

    def _note(self, given_up: str, text: str) -> None:
        if given_up not in self._notes:
            self._notes[given_up] = text
            warnings.warn(text, stacklevel=1)

    def _phase(self, attention: str, rows: int, decoding: bool) -> dict[str, str]:
        linear = self.linear_op(rows, decoding)
        ops = ["embed", "layernorm", linear, attention]
        if attention == "attention" and _resolving.uses_softmax(self.kernel(attention, {})):
            ops.append("softmax")
        if not self.fuses(self.kernel(linear, {"M": rows})):
            ops += ["gelu", "residual"]
        return {op: self._name(op, rows) for op in ops}

    def _name(self, op: str, rows: int) -> str:
        variant = self.kernel(op, {"M": rows})
        return variant.name if variant else "numpy"

    def _candidates_for(self, name: str) -> list[Variant]:
        """The variants that may serve an op, best first."""
        op = OPS[name]
        if name in self.chosen:
            return [self.chosen[name]]
        if not self._device.runs_kernels or (self._baseline and name == "matvec"):
            return []
        if self._baseline and name != "sample":
            return [op.variants[0]]
        names = [each for each in op.fastest if self._suits(name, each)]
        preferred = [tuned(op.variant(each), self._device.description, self.precision) for each in names]
        return [each for each in preferred if self.precision in each.precisions and not self._why_not(each)]

    def _suits(self, op: str, name: str) -> bool:
        """Some variants win only with tensor cores, and some only with room to load while another kernel runs."""
        if (op, name) in _USE_TENSOR_CORES and not self._device.has_tensor_cores:
            return False
        if name not in ("normed", "staged"):
            return True
        return self._device.shared_bytes > _ROOMY_BYTES and (op != "matvec" or self._config.width <= _ONE_WAVE_WIDTH)

    def _why_not(self, variant: Variant) -> str | None:
        """Why the variant cannot serve this model on this device, or None if it can."""
        if reason := why_not_on(variant, self._device):
            return reason
        if self.alignment is not None and self.alignment < variant.alignment:
            return (
                f"{variant.op}/{variant.name} needs arrays aligned to {variant.alignment} bytes, "
                f"which conflicts with alignment={self.alignment}."
            )
        return next(filter(None, (why_not_at(variant, shape) for shape in self._shapes(variant.op))), None)

    def _shapes(self, op: str) -> list[Shape]:
        """The op's shapes for a single token. A variant that serves a model must take any number of tokens."""
        config = self._config
        C, P, hidden = config.width, config.padded_vocabulary, config.mlp_width
        if op in ("matmul", "matvec"):
            return [{"M": 1, "N": N, "K": K} for N, K in ((3 * C, C), (C, C), (hidden, C), (C, hidden), (P, C))]
        sizes = {"C": C, "H": config.heads, "D": config.head_size, "V": config.vocabulary, "P": P}
        sizes["N"] = hidden if op == "gelu" else C
        return [OPS[op].shape({size: sizes.get(size, 1) for size in OPS[op].sizes})]
