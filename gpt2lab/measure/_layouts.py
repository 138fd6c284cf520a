"""The dimensions of each op's arrays."""

import math

from gpt2lab.ops._op import Op
from gpt2lab.ops._variant import Shape

_LINEAR = {
    "y": ("M, N", "Out is float for the logits and the residual stream, and else Real"),
    "x": ("M, K", ""),
    "w": ("N, K", "a row for each column of y"),
    "bias": ("N", ""),
}
_QKV = "B * T, 3 * H * D", "a row holds one token's H queries, then its H keys, then its H values"
_CACHE = "B, H, S, D", ""

# Each array's dimensions, and what they do not say.
LAYOUTS = {
    "embed": {
        "x": ("B * T, C", ""),
        "tokens": ("B, S", ""),
        "starts": ("B", "row b embeds the T tokens from position starts[b] on"),
        "wte": ("V, C", "a row a token"),
        "wpe": ("S, C", "a row a position"),
    },
    "layernorm": {"y": ("M, C", ""), "x": ("M, C", ""), "gain": ("C", ""), "bias": ("C", "")},
    "matmul": _LINEAR,
    "matvec": _LINEAR,
    "softmax": {
        "probabilities": ("H, T, T", "0 for a hidden key"),
        "scores": ("H, T, T", "a row a query; a hidden key's score may be NaN"),
    },
    "attention": {"y": ("B * T, H * D", ""), "qkv": _QKV},
    "gelu": {"y": ("N", ""), "x": ("N", "")},
    "residual": {"x": ("N", "read too"), "branch": ("N", "")},
    "store_kv": {"keys": _CACHE, "values": _CACHE, "qkv": _QKV},
    "decode_attention": {
        "y": ("B * T, H * D", ""),
        "keys": ("B, H, S, D", "read too"),
        "values": ("B, H, S, D", "read too"),
        "qkv": _QKV,
        "starts": ("B", "how many tokens each row has in the cache already"),
    },
    "classifier": {
        "losses": ("M", ""),
        "token_probabilities": ("M, P", "only if PROBABILITIES; 0 from V on"),
        "logit_gradients": ("M, P", "only if GRADIENTS; 0 from V on"),
        "logits": ("M, P", "the first V of a row are real; Logit is float or Real"),
        "targets": ("M", ""),
    },
    "sample": {
        "tokens": ("B, S", "read too"),
        "positions": ("B", "of each row's last token; read too"),
        "logits": ("B, P", "the first V of a row are real"),
    },
    "adamw": {
        "parameters": ("N", "read too"),
        "first_moments": ("N", "read too"),
        "second_moments": ("N", "read too"),
        "gradients": ("N", ""),
    },
}


def elements(op: Op, shape: Shape) -> int:
    """How many numbers the op's arrays hold, without making them. An output counts even if it is optional."""
    products = (dimensions.replace(", ", " * ").split(" * ") for dimensions, _ in LAYOUTS[op.name].values())
    return sum(math.prod(int(shape.get(factor, factor)) for factor in factors) for factors in products)
