"""matvec: a linear layer over the few rows of a decode step, where the time goes into reading the weights."""

from gpt2lab.ops._call import Call, blocks_for
from gpt2lab.ops._linear import LINEAR, real_shapes
from gpt2lab.ops._matvec_tiling import tiling
from gpt2lab.ops._op import Op
from gpt2lab.ops._variant import Constraint, Variant, multiple_of

_WIDEST_NORM = 1024  # a wider row's weights, with the gain in them, would not fit in a warp's registers


def one_warp_per_output(call: Call) -> None:
    grid = blocks_for(call.N, call.WARPS), call.M
    arrays = call.y, call.x, call.w, call.bias
    call.launch("matvec", grid, (32, call.WARPS), *arrays, call.N, defines={"DEPTH": call.K})


def warps_split_the_sum(call: Call) -> None:
    column_blocks = blocks_for(call.N, 8 * call.COLUMN_TILES)
    # A block that takes more rows reads W fewer times, but a narrow W needs every block it can get to fill the GPU.
    row_tiles = min(blocks_for(call.M, 16), 4) if column_blocks >= call.multiprocessors else 1
    call.launch(
        "matvec",
        (column_blocks, blocks_for(call.M, 16 * row_tiles)),
        (32, call.WARPS),
        *(call.y, call.x, call.w, call.bias, call.M, call.N),
        defines={"DEPTH": call.K, "ROW_TILES": row_tiles},
    )


def warps_normalize_too(call: Call) -> None:
    """A model may add a LayerNorm of x to the call, as its `gain`, `shift` and `epsilon`. x is then float32."""
    normalizes = hasattr(call, "gain")
    norm = (call.gain, call.shift) if normalizes else (call.bias, call.bias)
    columns = call.NORM_OUTPUTS if normalizes else 1  # which share the work of the LayerNorm
    call.launch(
        "matvec",
        (blocks_for(call.N, call.WARPS * columns), call.M),
        (32, call.WARPS),
        *(call.y, call.x, call.w, call.bias, *norm, call.N, getattr(call, "epsilon", 0.0)),
        defines={"DEPTH": call.K, "OUTPUTS": columns, "NORMALIZES": int(normalizes)},
    )


def can_normalize(variant: Variant, width: int) -> bool:
    """`normed` can, and so can an edited copy that still has that part."""
    return variant.launch is warps_normalize_too and "NORMALIZES" in (variant.source or "") and width <= _WIDEST_NORM


def one_block_per_multiprocessor(call: Call) -> None:
    tiles = tiling(call.M, call.N, call.K, call.WARPS, call._program.device)
    call.launch(
        "matvec",
        tiles.grid(call.M, call.N),
        (32, tiles.warps),
        *(call.y, call.x, call.w, call.bias, call.M, call.N),
        shared_bytes=tiles.shared_bytes,
        defines=tiles.defines,
    )


MATVEC = Op(
    name="matvec",
    summary="The same product as matmul, for the few rows of a decode step.",
    **LINEAR,
    teaching_shape={"M": 1, "N": 64, "K": 256},
    awkward_shapes=[
        {"M": 1, "N": 65, "K": 8},
        {"M": 33, "N": 65, "K": 104, "epilogue": "gelu", "data": "outliers"},
        {"M": 3, "N": 7, "K": 768, "epilogue": "residual"},
        {"M": 18, "N": 21, "K": 2064, "epilogue": "residual"},
        {"M": 17, "N": 2201, "K": 40, "logits": True},
    ],
    large_shapes=[
        {"M": 1, "N": 8, "K": 1600},
        {"M": 2, "N": 8, "K": 6400, "epilogue": "residual"},
        {"M": 1, "N": 50304, "K": 8, "logits": True},
        {"M": 64, "N": 8, "K": 8},
    ],
    real_shapes=real_shapes(1) | real_shapes(32, ", batch 32"),
    cold=True,
    variants=[
        Variant(
            name="warp",
            idea="A warp reads one row of W, all its loads in flight at once, and sums with shuffles.",
            parameters={"WARPS": (4, 2, 8)},
            constraints=(multiple_of("K", 8),),
            alignment=16,
            fuses=True,
            launch=one_warp_per_output,
        ),
        Variant(
            name="batched",
            idea="Read W once for up to 64 rows, straight into the tensor cores' registers.",
            parent="warp",
            parameters={"WARPS": (8, 4, 12), "COLUMN_TILES": (2, 1, 4)},
            precisions=("float16",),
            constraints=(multiple_of("K", 8),),
            alignment=16,
            fuses=True,
            launch=warps_split_the_sum,
        ),
        Variant(
            name="normed",
            idea="In a model, each warp also does the LayerNorm before it, with the gain folded into its weights.",
            parent="warp",
            parameters={"WARPS": (8, 4, 6), "NORM_OUTPUTS": (3, 2, 4)},
            constraints=(multiple_of("K", 8),),
            alignment=16,
            fuses=True,
            launch=warps_normalize_too,
        ),
        Variant(
            name="staged",
            idea="One block a multiprocessor has its weights on the chip before the kernel that makes x has ended.",
            parent="batched",
            parameters={"WARPS": (12, 8)},
            precisions=("float16",),
            constraints=(multiple_of("K", 8), Constraint("K to be at most 8192", lambda shape: shape["K"] <= 8192)),
            alignment=16,
            fuses=True,
            launch=one_block_per_multiprocessor,
        ),
    ],
    fastest=("staged", "batched", "normed", "warp"),
)
