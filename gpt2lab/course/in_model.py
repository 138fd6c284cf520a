"""Tries a user's kernel in a whole model. With no GPU, that kernel runs in the emulator and the rest in NumPy."""

import numpy as np

from gpt2lab.checkpoints.config import Config
from gpt2lab.course.kernel_files import Draft
from gpt2lab.measure.comparison import Comparison, compare, divergence
from gpt2lab.measure.whole_model.phases import random_ids
from gpt2lab.model.decoders import start_decoder
from gpt2lab.model.model import Model, load, random_model
from gpt2lab.ops.variant import FLOAT32
from gpt2lab.runtime.detection import why_no_gpu

IN_PREFILL = ("embed", "layernorm", "matmul", "softmax", "attention", "gelu", "residual")
IN_DECODE = ("store_kv", "matvec", "quantized_matvec", "decode_attention", "sample")

_TINY = Config(layers=1, heads=2, width=128, context=64, vocabulary=256)
_PROMPTS, _STEPS = (19, 3), 4


def models_for(draft: Draft, weights: str | None) -> tuple[Model, Model]:
    """The one to compare with, which has the parent or with no GPU only NumPy, and the one with the user's kernel."""
    op, (precision,), device = draft.variant.op, draft.variant.precisions, "cpu" if why_no_gpu() else "cuda"
    if weights is None:
        model = random_model(_TINY if device == "cpu" else Config(), device=device, precision=precision)
    else:
        model = load(weights, device, precision)
    if op == "quantized_matvec":  # choosing its kernel chooses these weights
        model = model.using(weights="int8")
    return model.using(None, **{op: None if device == "cpu" else draft.parent}), model.using(
        None, **{op: draft.variant}
    )


def prefill_comparison(draft: Draft, model: Model, own: Model) -> Comparison | None:
    """On a GPU it has the times of decode too."""
    return compare(model, own) if draft.variant.op in IN_PREFILL or model.device == "cuda" else None


def decode_divergence(model: Model, own: Model) -> tuple[float, float]:
    """The mean KL and the top-1 agreement of a few greedy steps on ragged rows, against a whole pass of `model`."""
    prompts = [ids[:length] for ids, length in zip(random_ids(model, 2, max(_PROMPTS)), _PROMPTS, strict=True)]
    decoder = start_decoder(own.weights, own.planner, prompts, max(_PROMPTS) + _STEPS)
    steps = [(decoder.advance(1), decoder.slots.download_logits()) for _ in range(_STEPS)]
    tokens, logits = (np.stack([np.asarray(step[part]) for step in steps], axis=1) for part in (0, 1))
    whole = model if model.device == "cuda" else model.using(precision=FLOAT32.name)
    expected = [whole.logits([*prompt, *new[:-1, 0]])[-_STEPS:] for prompt, new in zip(prompts, tokens, strict=True)]
    mean_kl, agreement = divergence(np.concatenate(expected), np.concatenate(logits))
    return mean_kl, min(agreement, float(np.mean(logits.argmax(axis=2) == tokens[..., 0])))
