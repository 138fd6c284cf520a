"""What the user has asked of a model. The plan fills in the rest."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gpt2lab._errors import LabError
from gpt2lab.model._megakernel import MEGAKERNEL
from gpt2lab.ops._catalogue import OPS
from gpt2lab.ops._op import choice, count
from gpt2lab.ops._variant import PRECISIONS, Variant

PRESETS = ("fastest", "baseline")
DECODERS = ("recompute", "cached", "graph", "megakernel")
MODEL_OPS = tuple(name for name in OPS if name != "adamw")

_OPTIONS = {
    "precision": choice(*PRECISIONS),
    "decoder": choice(*DECODERS),
    "fuse": choice(True, False),
    "overlap": choice(True, False),
    "window": count(None),
    "sinks": count(0),
    "alignment": choice(4, 8, 16, 32, 64, 128, 256),
}


@dataclass(frozen=True)
class Settings:
    """None means that the user has not said."""

    usual_precision: str  # the one to return to, when no preset or variant needs another
    preset: str = "fastest"
    chosen: Mapping[str, Variant] = field(default_factory=dict)
    precision: str | None = None
    decoder: str | None = None
    fuse: bool | None = None
    overlap: bool | None = None
    window: int | None = None
    sinks: int | None = None
    alignment: int | None = None
    megakernel: Variant = MEGAKERNEL  # the instruments try it with other parameters

    @property
    def is_baseline(self) -> bool:
        return self.preset == "baseline"

    def changed(self, preset: str | None, changes: Mapping[str, Any]) -> "Settings":
        """A preset drops the earlier choices of kernels, decoder, fusion and overlap. None drops one choice."""
        settings = self
        if preset is not None:
            if preset not in PRESETS:
                raise LabError(f"There is no preset named {preset!r}. Choose from: {', '.join(PRESETS)}.")
            unsaid: dict[str, Any] = dict.fromkeys(("precision", "decoder", "fuse", "overlap"))
            settings = dataclasses.replace(self, preset=preset, chosen={}, **unsaid)

        chosen = dict(settings.chosen)
        options = {}
        for name, value in changes.items():
            if name in _OPTIONS:
                if value is not None and not _OPTIONS[name].allows(value):
                    raise LabError(f"{name} must be {_OPTIONS[name].text}, not {value!r}.")
                options[name] = value
            elif name not in MODEL_OPS:
                raise LabError(f"A model has no setting {name!r}. It has: {', '.join([*MODEL_OPS, *_OPTIONS])}.")
            elif value is None:
                chosen.pop(name, None)
            else:
                chosen[name] = _variant(name, value)

        picked = [*chosen.values(), *([MEGAKERNEL] if options.get("decoder") == "megakernel" else [])]
        if precision := options.get("precision"):
            options["usual_precision"] = precision
        elif any(settings.precision not in variant.precisions for variant in picked):
            options["precision"] = None  # a precision from an earlier call yields to a variant that lacks it
        return dataclasses.replace(settings, chosen=chosen, **options)


def _variant(op: str, value: object) -> Variant:
    if isinstance(value, str):
        return OPS[op].variant(value)
    if not isinstance(value, Variant) or value.op != op:
        raise LabError(f"{op} must be a variant of {op} or the name of one, not {value!r}.")
    return value
