"""The shape of a GPT-2 model."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np

from gpt2lab.errors import LabError
from gpt2lab.files import read_json

_VOCABULARY_MULTIPLE = 128

# Layers, heads and width of the four published sizes.
_SIZES = {
    "gpt2": (12, 12, 768),
    "gpt2-medium": (24, 16, 1024),
    "gpt2-large": (36, 20, 1280),
    "gpt2-xl": (48, 25, 1600),
}


@dataclass(frozen=True)
class Config:
    """The shape of a model. The defaults are those of GPT-2 124M."""

    layers: int = 12
    heads: int = 12
    width: int = 768
    context: int = 1024
    vocabulary: int = 50257
    hidden: int | None = None  # the MLP's width; None means 4 * width
    epsilon: float = 1e-5  # added to LayerNorm's variance
    exact_gelu: bool = False  # x * Phi(x), as nanoGPT trains with, and not GPT-2's own tanh form

    def __post_init__(self) -> None:
        for name in ("layers", "heads", "width", "context", "vocabulary", "hidden"):
            value = getattr(self, name)
            if name == "hidden" and value is None:
                continue
            if isinstance(value, bool) or not isinstance(value, Integral) or value < 1:
                raise LabError(f"{name} must be a whole number of 1 or more, not {value!r}.")
            object.__setattr__(self, name, int(value))  # a NumPy integer could overflow in a product of sizes
        if self.width % self.heads:
            raise LabError(f"width ({self.width}) must be a multiple of heads ({self.heads}).")
        if isinstance(self.epsilon, bool) or not isinstance(self.epsilon, Real) or not 0 < self.epsilon < math.inf:
            raise LabError(f"epsilon must be a finite number above 0, not {self.epsilon!r}.")
        object.__setattr__(self, "epsilon", float(self.epsilon))
        if not isinstance(self.exact_gelu, bool | np.bool_):
            raise LabError(f"exact_gelu must be True or False, not {self.exact_gelu!r}.")
        object.__setattr__(self, "exact_gelu", bool(self.exact_gelu))

    @classmethod
    def named(cls, name: str) -> Config:
        """The shape of "gpt2", "gpt2-medium", "gpt2-large" or "gpt2-xl"."""
        if not isinstance(name, str) or name not in _SIZES:
            raise LabError(f"There is no GPT-2 size named {name!r}. Choose from: {', '.join(_SIZES)}.")
        layers, heads, width = _SIZES[name]
        return cls(layers=layers, heads=heads, width=width)

    @property
    def head_size(self) -> int:
        """The width of one attention head."""
        return self.width // self.heads

    @property
    def mlp_width(self) -> int:
        """The width between the MLP's two matrices."""
        return 4 * self.width if self.hidden is None else self.hidden

    @property
    def padded_vocabulary(self) -> int:
        """The vocabulary rounded up to a multiple of 128, so that whole tiles cover it."""
        return -(-self.vocabulary // _VOCABULARY_MULTIPLE) * _VOCABULARY_MULTIPLE


def published_heads(width: int) -> int | None:
    """The number of heads of the published size that has this width, if there is one."""
    return next((heads for _, heads, published in _SIZES.values() if published == width), None)


# Each field of Config, and the keys that hold it in a config.json, best first.
_TRANSFORMERS_KEYS = {
    "layers": ("n_layer", "num_hidden_layers"),
    "heads": ("num_attention_heads", "n_head"),  # as transformers ranks them; no tensor would show a wrong choice
    "width": ("n_embd", "hidden_size"),
    "context": ("n_positions", "max_position_embeddings", "n_ctx", "block_size"),
    "vocabulary": ("vocab_size",),
    "hidden": ("n_inner",),
    "epsilon": ("layer_norm_epsilon",),
}

# transformers' names for the two forms of GELU.
_TANH_GELU = ("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate")
_EXACT_GELU = ("gelu", "gelu_python")
# nanoGPT's settings name no activation, and it trains with the exact GELU. These two keys together are its mark.
_NANOGPT_KEYS = {"block_size", "bias"}

# Settings that change the arithmetic, and the values that the kernels obey.
_OBEYED: dict[str, tuple[object, ...]] = {
    "model_type": ("gpt2",),
    "activation_function": (*_TANH_GELU, *_EXACT_GELU),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "is_causal": (True, None),
    "add_cross_attention": (False,),
    "pruned_heads": ({}, None),
    "quantization_config": (None,),
}
# The entries of auto_map that replace the language model's own code.
_MODEL_CLASSES = ("AutoModelForCausalLM", "AutoModelWithLMHead", "AutoModel")


def settings_beside(weights: Path, config: Config) -> dict[str, Any] | None:
    """The config.json beside a file that tells its own shape, unless it describes another model."""
    if not (file := weights.with_name("config.json")).exists():
        return None
    settings = read_json(file)
    own = {"model_type": "gpt2", "n_layer": config.layers, "n_head": config.heads, "n_embd": config.width}
    return settings if all(settings.get(key, value) == value for key, value in own.items()) else None


def read_config(file: Path) -> Config:
    settings = read_json(file)
    try:
        return config_from_transformers(settings)
    except LabError as error:
        raise LabError(f"{file}: {error}") from error


def config_from_transformers(settings: Mapping[str, Any]) -> Config:
    """The shape that a config.json describes. A setting that the kernels would not obey is refused by name."""
    for key, obeyed in _OBEYED.items():
        if key in settings and settings[key] not in obeyed:
            computed = "GELU, exact or in its tanh form" if key == "activation_function" else f"{key}={obeyed[0]!r}"
            raise LabError(
                f"The model has {key}={settings[key]!r}, but gpt2lab computes only {computed}. "
                "Choose a model with GPT-2's own architecture."
            )
    custom = settings.get("auto_map")
    if isinstance(custom, Mapping) and (code := next(filter(None, map(custom.get, _MODEL_CLASSES)), None)):
        raise LabError(
            f"The model's auto_map names code of its own, {code}, which gpt2lab does not run. "
            "If that code computes a plain GPT-2, load a copy of the model with auto_map taken out."
        )
    fields = {}
    for field, keys in _TRANSFORMERS_KEYS.items():
        if present := [key for key in keys if key in settings]:
            fields[field] = settings[present[0]]
    activation = settings.get("activation_function", "gelu" if settings.keys() >= _NANOGPT_KEYS else "gelu_new")
    return Config(**fields, exact_gelu=activation in _EXACT_GELU)
