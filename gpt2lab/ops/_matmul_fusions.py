"""To be deleted: use fused_shape."""

# mypy: ignore-errors
from gpt2lab.ops import _matmul_wgmma as wgmma
from gpt2lab.ops._call import add_op
from gpt2lab.ops._choice import fused_shape
from gpt2lab.ops._matmul import MATMUL
from gpt2lab.runtime._shape_device import ShapeDevice

qkv_and_cache, centred_logits, losses, residual_and_norm = "kv_cache", "centred_logits", "loss", "residual_layernorm"
Fusion = str


def has_fusions(variant):
    return "loss" in variant.all_fusions


def add_fusion(program, variant, fusion, label, arrays, **sizes):
    (M, K), N = arrays["x"].shape, len(arrays["w"])
    if "keys" in arrays:
        sizes |= dict(zip("SD", arrays["keys"].shape[2:], strict=True))
    shape = fused_shape(
        MATMUL, variant, {"M": M, "N": N, "K": K, "epilogue": fusion, **sizes}, "float16", program.device
    )
    add_op(program, MATMUL, variant, "float16", arrays, shape, label)


def logit_tile_columns(variant, M, V, multiprocessors):
    return wgmma.tiling(variant.settings, M, V, 2, multiprocessors).columns


def can_normalize(variant, M, N, multiprocessors):
    return wgmma._all_tiles_run_at_once({**variant.settings, "M": M, "N": N}, ShapeDevice("sm_90a"))
