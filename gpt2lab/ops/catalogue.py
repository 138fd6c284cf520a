"""Every op, and its variants by name."""

from gpt2lab.errors import LabError
from gpt2lab.ops.adamw import ADAMW
from gpt2lab.ops.attention import ATTENTION
from gpt2lab.ops.classifier import CLASSIFIER
from gpt2lab.ops.decode_attention import DECODE_ATTENTION
from gpt2lab.ops.embed import EMBED
from gpt2lab.ops.gelu import GELU
from gpt2lab.ops.layernorm import LAYERNORM
from gpt2lab.ops.matmul.variants import MATMUL
from gpt2lab.ops.matvec import MATVEC
from gpt2lab.ops.op import Op
from gpt2lab.ops.quantized_matvec import QUANTIZED_MATVEC
from gpt2lab.ops.residual import RESIDUAL
from gpt2lab.ops.sample import SAMPLE
from gpt2lab.ops.softmax import SOFTMAX
from gpt2lab.ops.store_kv import STORE_KV
from gpt2lab.ops.variant import Variant

_ALL = (
    EMBED,
    LAYERNORM,
    MATMUL,
    SOFTMAX,
    ATTENTION,
    GELU,
    RESIDUAL,
    STORE_KV,
    MATVEC,
    QUANTIZED_MATVEC,
    DECODE_ATTENTION,
    CLASSIFIER,
    SAMPLE,
    ADAMW,
)
OPS = {op.name: op for op in _ALL}


def op_named(name: str) -> Op:
    if not isinstance(name, str) or name not in OPS:
        raise LabError(f"There is no op named {name!r}. Choose from: {', '.join(OPS)}.")
    return OPS[name]


def op_of(variant: Variant) -> Op:
    if not isinstance(variant, Variant):
        raise LabError(f'Expected a Variant, such as gpt2lab.variant("matmul", "naive"), not {variant!r}.')
    return op_named(variant.op)


def variants(op: str | None = None) -> list[Variant]:
    """Every variant, or those of one op, in ladder order."""
    return [variant for each in (OPS.values() if op is None else [op_named(op)]) for variant in each.variants]


def variant(op: str, name: str) -> Variant:
    """One variant, such as `variant("matmul", "naive")`."""
    return op_named(op).variant(name)
