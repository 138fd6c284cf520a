"""The model's tensors: their names and shapes here, and how to get them from what transformers saves."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import dropwhile
from typing import NamedTuple

import numpy as np

from gpt2lab.checkpoints.config import Config
from gpt2lab.errors import LabError

_SAVED_MODULES = {
    "final_norm": "ln_f",
    "norm1": "ln_1",
    "qkv": "attn.c_attn",
    "proj": "attn.c_proj",
    "norm2": "ln_2",
    "up": "mlp.c_fc",
    "down": "mlp.c_proj",
}
_SAVED_ROOTS = ("wte", "wpe", "h", "ln_f", "lm_head")
_WRAPPERS = ("_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
# The last part of a name in OpenAI's release, and in the first ports of it to PyTorch.
_OLD_KINDS = {"w": "weight", "g": "weight", "gamma": "weight", "b": "bias", "beta": "bias"}
_OLD_NAMES = {"wte": "wte.weight", "wpe": "wpe.weight", "lm_head.decoder.weight": "lm_head.weight"}
_CHECKING_THREADS = 4  # each holds a byte for every number of its tensor
_ADAPTER = re.compile(r"adapter|lora_|\.base_layer\.|prefix_(encoder|tuning)|prompt_(embed|encoder|tuning)|soft_prompt")
_MASK = re.compile(r"h\.\d+\.attn\.(bias|masked_bias)")


class Stored(NamedTuple):
    """What one file holds."""

    tensors: dict[str, np.ndarray]  # the floating-point ones, under transformers' names with any prefixes
    config: Config | None = None  # if the file describes its own shape


def bfloat16() -> np.dtype:
    """Also teaches NumPy that dtype's name. The import is slow, so it waits for a file that needs it."""
    import ml_dtypes

    return np.dtype(ml_dtypes.bfloat16)


def tensor_shapes(config: Config) -> Iterator[tuple[str, tuple[int, ...]]]:
    """The name and shape of each tensor that every model has. Matrices are (out, in)."""
    width, hidden = config.width, config.mlp_width
    matrices = {"qkv": (3 * width, width), "proj": (width, width), "up": (hidden, width), "down": (width, hidden)}
    yield "wte", (config.vocabulary, width)
    yield "wpe", (config.context, width)
    for layer in range(config.layers):
        for norm in ("norm1", "norm2"):
            yield f"{layer}.{norm}.gain", (width,)
            yield f"{layer}.{norm}.bias", (width,)
        for matrix, shape in matrices.items():
            yield f"{layer}.{matrix}.weight", shape
            yield f"{layer}.{matrix}.bias", shape[:1]
    yield "final_norm.gain", (width,)
    yield "final_norm.bias", (width,)


def parameter_count(config: Config) -> int:
    """Worked out from one layer, so that it is quick for any number of them."""
    sizes = {name: math.prod(shape) for name, shape in tensor_shapes(replace(config, layers=1))}
    return sum(size * (config.layers if name.startswith("0.") else 1) for name, size in sizes.items())


def check_finite(tensors: Mapping[str, np.ndarray]) -> None:
    with ThreadPoolExecutor(_CHECKING_THREADS) as pool:
        verdicts = list(pool.map(lambda tensor: np.isfinite(tensor).all(), tensors.values()))
    for name, is_finite in zip(tensors, verdicts, strict=True):
        if not is_finite:
            raise LabError(
                f"{'lm_head.weight' if name == 'head' else saved_name(name)} holds NaN or infinity: the file is "
                "damaged, or its training had diverged. Download it again, or take an earlier checkpoint."
            )


def tensors_from_transformers(
    stored: Sequence[tuple[str, np.ndarray]], config: Config, is_untied: bool = False
) -> dict[str, np.ndarray]:
    """The tensors of `tensor_shapes`, and "head" where the output matrix is not the token embedding."""
    saved = _without_prefixes(stored)
    if is_untied and (missing := {"wte.weight", "lm_head.weight"} - saved.keys()):
        raise LabError(
            f"The weights have no {max(missing)}, and with tie_word_embeddings off no other tensor stands for it. "
            "Save the whole GPT2LMHeadModel."
        )
    head = saved.pop("lm_head.weight", None)
    if head is not None:
        saved.setdefault("wte.weight", head)

    # transformers saves matrices (in, out) and nanoGPT (out, in). Only a matrix that is never square can tell.
    qkv = saved.get("h.0.attn.c_attn.weight")
    saved_in_out = qkv is not None and qkv.shape == (config.width, 3 * config.width)
    has_biases = any(name.endswith(".bias") for name in saved)

    tensors = {}
    for name, shape in tensor_shapes(config):
        theirs = saved_name(name)
        if name.endswith(".bias") and not has_biases:
            tensors[name] = np.zeros(shape, np.float32)
        elif name.endswith(".weight") and saved_in_out:
            tensors[name] = _checked(saved.pop(theirs, None), theirs, shape[::-1]).T
        else:
            tensors[name] = _checked(saved.pop(theirs, None), theirs, shape)
    if unused := [*saved, *_parts_of_another_model(stored, tensors["wte"], has_head=head is not None)]:
        raise LabError(
            f"The weights hold {min(unused)}, which a GPT-2 of {config.layers} layers does not use. "
            "Check that they are a plain GPT-2 with its own config.json, and merge any adapter into them."
        )
    if head is not None and not np.array_equal(head, tensors["wte"]):
        tensors["head"] = _checked(head, "lm_head.weight", tensors["wte"].shape)
    return tensors


def settings_from_shapes(stored: Iterable[tuple[str, np.ndarray]]) -> dict[str, int]:
    """The sizes of a config.json that the tensors tell. The number of heads is not among them."""
    saved = _without_prefixes(stored)
    if "lm_head.weight" in saved:
        saved.setdefault("wte.weight", saved["lm_head.weight"])
    names = "wte.weight", "wpe.weight", "h.0.mlp.c_fc.weight"
    if missing := [name for name in names if name not in saved or saved[name].ndim != 2]:
        raise LabError(f"The weights have no matrix {missing[0]}. Check that they are a whole, unquantized GPT-2.")
    (vocabulary, width), (context, _), up = (saved[name].shape for name in names)
    layers = len({name.split(".")[1] for name in saved if name.startswith("h.")})
    sizes = {"n_layer": layers, "n_embd": width, "n_positions": context, "vocab_size": vocabulary}
    hidden = up[1] if up[0] == width else up[0]
    return sizes if hidden == 4 * width else sizes | {"n_inner": hidden}


def _parts_of_another_model(stored: Sequence[tuple[str, np.ndarray]], wte: np.ndarray, has_head: bool) -> Iterator[str]:
    """Tensors that are no other task's head: one inside the transformer, or an output matrix under another name."""
    bodies = tuple(name.removesuffix("wpe.weight") for name, _ in stored if name.endswith("transformer.wpe.weight"))
    for name, tensor in stored:
        if not _bare_name(name):
            is_head = not has_head and tensor.shape == wte.shape and not np.array_equal(tensor, wte)
            if is_head or name.startswith(bodies):
                yield name


def _without_prefixes(stored: Iterable[tuple[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """GPT-2's own tensors by their bare names. Causal masks, and heads for other tasks, are left out."""
    saved: dict[str, np.ndarray] = {}
    for full_name, tensor in stored:
        name = _bare_name(full_name)
        if _ADAPTER.search(name or full_name):
            raise LabError(
                f"The weights hold {full_name}, which belongs to an adapter. Save the model with it merged in."
            )
        if not name or _MASK.fullmatch(name):
            continue
        if tensor.ndim == 3 and len(tensor) == 1:  # OpenAI's matrices are convolutions of width 1
            tensor = tensor[0]
        if name in saved and not np.array_equal(saved[name], tensor):
            raise LabError(f"The weights hold two tensors that are both {name}. Save only one model in a checkpoint.")
        saved[name] = tensor
    return saved


def _bare_name(full_name: str) -> str:
    """As transformers has it today, or "" for a tensor outside GPT-2. "model/h3/ln_1/g:0" is "h.3.ln_1.weight"."""
    dotted = re.sub(r"\bh(\d+)\.(?=ln_|attn|mlp)", r"h.\1.", full_name.removesuffix(":0").replace("/", "."))
    parts = dropwhile(lambda part: part not in _SAVED_ROOTS, dotted.split("."))
    module, dot, kind = ".".join(part for part in parts if part not in _WRAPPERS).rpartition(".")
    name = module + dot + _OLD_KINDS.get(kind, kind)
    return _OLD_NAMES.get(name, name)


def saved_name(name: str) -> str:
    """What transformers calls one of our tensors: "3.up.bias" is its "h.3.mlp.c_fc.bias"."""
    if name in ("wte", "wpe"):
        return f"{name}.weight"
    *layer, module, kind = name.split(".")
    prefix = f"h.{layer[0]}." if layer else ""
    return f"{prefix}{_SAVED_MODULES[module]}.{'bias' if kind == 'bias' else 'weight'}"


def _checked(tensor: np.ndarray | None, name: str, shape: tuple[int, ...]) -> np.ndarray:
    if tensor is None:
        raise LabError(
            f"The weights have no floating-point tensor {name}. "
            "Check that they are a whole, unquantized GPT-2, and that config.json belongs to them."
        )
    if tensor.shape != shape:
        raise LabError(
            f"{name} has shape {tensor.shape}, but the model's settings imply {shape}. "
            "Check that config.json belongs to these weights."
        )
    return tensor
