"""What the user has asked of a model. Settings that are left out are chosen to fit the variants that are named."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpt2lab.checkpoints.config import Config
from gpt2lab.errors import LabError
from gpt2lab.model.decoders import CACHED, GRAPH, RECOMPUTE
from gpt2lab.model.megakernel import MEGAKERNEL
from gpt2lab.model.planner import MODEL_OPS, Decoder, Planner, why_not_in_model
from gpt2lab.model.speculation.tuner import MOST_DRAFTED
from gpt2lab.model.workspace import Workspace
from gpt2lab.ops.catalogue import OPS
from gpt2lab.ops.op import Option, choice, count, is_whole
from gpt2lab.ops.quantized import BITS
from gpt2lab.ops.variant import FLOAT32, PRECISIONS, Precision, Variant
from gpt2lab.runtime.device import Device

DECODERS = {decoder.name: decoder for decoder in (RECOMPUTE, CACHED, GRAPH, MEGAKERNEL)}
_PRESET_DECODERS = {"fastest": (MEGAKERNEL, GRAPH, CACHED), "baseline": (RECOMPUTE, CACHED)}  # in order of preference
PRESETS = tuple(_PRESET_DECODERS)

_OPTIONS = {
    "precision": choice(*PRECISIONS),
    "weights": choice(*BITS),
    "decoder": choice(*DECODERS),
    "fuse": choice(True, False),
    "overlap": choice(True, False),
    "window": count(None),
    "sinks": count(0),
    "alignment": choice(4, 8, 16, 32, 64, 128, 256),
    "draft": Option(None, 'a model, such as gpt2lab.load("distilgpt2")', lambda value: isinstance(value, Workspace)),
    "draft_tokens": Option(
        None, f"a whole number from 1 to {MOST_DRAFTED}", lambda value: is_whole(value, 1) and value <= MOST_DRAFTED
    ),
}


@dataclass(frozen=True)
class Settings:
    """None means that the user has not said."""

    usual_precision: str  # the one to return to, when no preset or variant needs another
    preset: str = "fastest"
    chosen: Mapping[str, Variant] = field(default_factory=dict)
    precision: str | None = None
    weights: str | None = None
    decoder: Decoder | None = None
    fuse: bool | None = None
    overlap: bool | None = None
    window: int | None = None
    sinks: int | None = None
    alignment: int | None = None
    draft: Workspace | None = None
    draft_tokens: int | None = None

    @property
    def is_baseline(self) -> bool:
        return self.preset == "baseline"

    def changed(self, preset: str | None, changes: Mapping[str, Any]) -> "Settings":
        """A preset drops the earlier choices but for the mask and the alignment. None drops one choice."""
        settings = self
        if preset is not None:
            if preset not in PRESETS:
                raise LabError(f"There is no preset named {preset!r}. Choose from: {', '.join(PRESETS)}.")
            dropped: dict[str, Any] = dict.fromkeys(("precision", "weights", "decoder", "fuse", "overlap"))
            dropped |= {"draft": None, "draft_tokens": None}
            settings = dataclasses.replace(self, preset=preset, chosen={}, **dropped)

        chosen = dict(settings.chosen)
        options = {}
        for name, value in changes.items():
            if name in _OPTIONS:
                options[name] = _option(name, value)
            elif name not in MODEL_OPS:
                raise LabError(f"A model has no setting {name!r}. It has: {', '.join([*MODEL_OPS, *_OPTIONS])}.")
            elif value is None:
                chosen.pop(name, None)
            else:
                chosen[name] = _variant(name, value)

        named = [*chosen.values(), *filter(None, [options.get("decoder")])]
        if precision := options.get("precision"):
            options["usual_precision"] = precision
        elif any(settings.precision not in each.precisions for each in named):
            options["precision"] = None  # a precision from an earlier call gives way to a variant that lacks it
        return dataclasses.replace(settings, chosen=chosen, **options)

    def planner(self, config: Config, device: Device) -> Planner:
        """Decide what the user left out. Choices that conflict, or that the device cannot run, raise."""
        for variant in self.chosen.values():
            if reason := why_not_in_model(variant, config, device, self.alignment):
                raise LabError(reason)
        if self.overlap and device.why_no_overlap:
            raise LabError(f"overlap=True cannot be met. {device.why_no_overlap} Update it, or drop the setting.")
        chosen = self._with_outer_variants()
        precision = dataclasses.replace(self._precision(chosen), bits=self._bits())
        return Planner(
            config=config,
            device=device,
            is_baseline=self.is_baseline,
            chosen=chosen,
            precision=precision,
            fuse=self._fuse(),
            decoders=self._decoders(config, device, precision),
            wants_overlap=not self.is_baseline if self.overlap is None else bool(self.overlap),
            window=self.window,
            sinks=self.sinks or 0,
            alignment=self.alignment,
        )

    def _with_outer_variants(self) -> dict[str, Variant]:
        """An op such as softmax runs only inside a variant of another op, so choosing it chooses that variant too."""
        chosen = dict(self.chosen)
        for outer in (variant for op in MODEL_OPS for variant in OPS[op].variants):
            for inner in self.chosen.keys() & outer.uses:
                if inner not in chosen.setdefault(outer.op, outer).uses:
                    raise LabError(
                        f"{_named(chosen[inner])} conflicts with {_named(chosen[outer.op])}, which has its own {inner} "
                        f'inside. Choose {outer.op}="{outer.name}", or {inner}=None.'
                    )
        return chosen

    def _precision(self, chosen: Mapping[str, Variant]) -> Precision:
        usual = FLOAT32.name if self.is_baseline else self.usual_precision
        named: list[Variant | Decoder] = [*chosen.values(), *([self.decoder] if self.decoder else [])]
        for name in [self.precision] if self.precision else [usual, *PRECISIONS]:
            if all(name in each.precisions for each in named):
                return PRECISIONS[name]
        needs = [f"precision={self.precision!r}"] if self.precision else []
        needs += [f"{_named(each)} ({each.precisions[0]} only)" for each in named if len(each.precisions) == 1]
        raise LabError(f"A model runs in one precision, so these conflict: {', '.join(needs)}.")

    def _bits(self) -> int | None:
        """A kernel for quantized weights needs some, so choosing one chooses int8."""
        if "quantized_matvec" not in self.chosen:
            return BITS[self.weights] if self.weights else None
        if "matvec" in self.chosen:
            raise LabError(
                f"{_named(self.chosen['matvec'])} conflicts with {_named(self.chosen['quantized_matvec'])}, "
                "which does the same products. Choose matvec=None, or quantized_matvec=None."
            )
        return BITS[self.weights or "int8"]

    def _fuse(self) -> bool:
        separate = [self.chosen[op] for op in ("gelu", "residual") if op in self.chosen]
        if separate and self.fuse:
            raise LabError(
                f"{_named(separate[0])} conflicts with fuse=True, which leaves that kernel nothing to do. "
                "Choose fuse=False."
            )
        return not (separate or self.is_baseline) if self.fuse is None else bool(self.fuse)

    def _decoders(self, config: Config, device: Device, precision: Precision) -> list[Decoder]:
        """The one that was named, or else those of the preset that can run and would run every chosen variant."""
        if self.decoder is None:
            return [
                each
                for each in _PRESET_DECODERS[self.preset]
                if precision.name in each.precisions
                and self.chosen.keys().isdisjoint(each.replaces + each.excludes)
                and not each.why_not(config, device)
            ]
        if reason := self.decoder.why_not(config, device):
            raise LabError(reason)
        if idle := [self.chosen[op] for op in self.decoder.excludes if op in self.chosen]:
            raise LabError(
                f"{_named(idle[0])} conflicts with {_named(self.decoder)}, whose steps have no place for that kernel. "
                f'Choose decoder="{GRAPH.name}" or "{CACHED.name}".'
            )
        return [self.decoder]


def _option(name: str, value: Any) -> Any:
    if value is None or (name == "decoder" and isinstance(value, Decoder)):
        return value
    if not _OPTIONS[name].allows(value):
        raise LabError(f"{name} must be {_OPTIONS[name].text}, not {value!r}.")
    if name == "decoder":
        return DECODERS[value]
    return value.item() if isinstance(value, np.generic) else value  # a NumPy integer could overflow in a size


def _variant(op: str, value: object) -> Variant:
    if isinstance(value, str):
        return OPS[op].variant(value)
    if not isinstance(value, Variant) or value.op != op:
        raise LabError(f"{op} must be a variant of {op} or the name of one, not {value!r}.")
    return value


def _named(chosen: Variant | Decoder) -> str:
    return f"{chosen.op}={chosen.name!r}"
