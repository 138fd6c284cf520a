"""matvec: a linear layer over the few rows of a decode step, where the time goes into reading the weights."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

from gpt2lab.ops.call import Call, blocks_for
from gpt2lab.ops.linear import LAYERNORM_FIRST, linear, real_shapes
from gpt2lab.ops.op import Op
from gpt2lab.ops.variant import Constraint, Fusion, Shape, Variant, multiple_of, with_room_to_overlap
from gpt2lab.runtime.device import Device

_WIDEST_NORM = 1024  # a wider row's weights, with the gain in them, would not fit in a warp's registers
_WARP_ROWS = 2  # up to here, the tensor cores of `batched` have nothing to add
_ONE_WAVE_WIDTH = 768  # up to this width of model, a layer's matrix fits in shared memory beside the one before it

# For the tiles of matvec/staged.
_BLOCK_BYTES = 96 * 1024  # of shared memory: two blocks and their sums fit on an H100's multiprocessor
_STREAMING_BYTES = 52 * 1024  # of weights, in a block that is one of many waves
_STATIC_BYTES = 8 * 1024  # set aside for barriers and the handover
_LONG_SUM = 2048
_STREAMING_WARPS = 8  # so that a multiprocessor holds two such blocks
_OTHER_REGISTERS = 32  # besides those of x and the weights


@dataclass(frozen=True)
class Tiling:
    """How matvec/staged cuts a product into blocks, and what each block keeps where."""

    row_tiles: int  # of 16
    column_tiles: int  # of 8
    split: int  # how many blocks share a sum
    K: int
    warps: int

    def grid(self, M: int, N: int) -> tuple[int, int, int]:
        return blocks_for(M, 16 * self.row_tiles) * blocks_for(N, 8 * self.column_tiles), 1, self.split

    @property
    def rounds(self) -> int:
        return blocks_for(self.K // self.split, 32 * self.warps)

    @property
    def in_registers(self) -> bool:
        return self.rounds * (4 * self.column_tiles + 8 * self.row_tiles) + _OTHER_REGISTERS <= self._most_registers

    @property
    def registers(self) -> int:
        """A thread's. At 12 warps, a block with its weights in registers and one without share a multiprocessor."""
        wanted = (
            self._most_registers if self.in_registers else 8 * self.row_tiles * self.rounds + 4 * self.column_tiles + 20
        )
        return min(max(8 * blocks_for(wanted, 8), 64), 512 // blocks_for(self.warps, 4) // 8 * 8, 248)

    @property
    def _most_registers(self) -> int:
        return 104 if self.warps > _STREAMING_WARPS else 128

    @property
    def weight_bytes(self) -> int:
        return 16 * self.column_tiles * (64 * blocks_for(self.K // self.split, 64) + 32)

    @cached_property
    def shared_bytes(self) -> int:
        sums = 512 * self.warps * self.row_tiles * self.column_tiles
        return max(self.weight_bytes, sums) if self.in_registers else self.weight_bytes + sums

    @cached_property
    def defines(self) -> dict[str, int]:
        tiles = {
            "ROW_TILES": self.row_tiles,
            "COLUMN_TILES": self.column_tiles,
            "SPLIT": self.split,
            "WARPS": self.warps,
        }
        return {**tiles, "DEPTH": self.K, "IN_REGISTERS": int(self.in_registers), "REGISTERS": self.registers}


def tiling(M: int, N: int, K: int, warps: int, device: Device) -> Tiling:
    """One block a multiprocessor, with as few rows as its weights leave room for. Failing that, waves of small ones."""
    split = 2 if K > _LONG_SUM and K % 16 == 0 and device.capability >= 90 else 1
    room = min(_BLOCK_BYTES, device.shared_bytes - _STATIC_BYTES)
    return _tiling(M, N, K, warps, split, room, device.multiprocessors)


@lru_cache(maxsize=1024)  # every layer asks the same
def _tiling(M: int, N: int, K: int, warps: int, split: int, room: int, multiprocessors: int) -> Tiling:
    most_rows = min(blocks_for(M, 16), 2)
    for row_tiles in range(1, most_rows + 1):
        across = max(multiprocessors // (blocks_for(M, 16 * row_tiles) * split), 1)
        least = blocks_for(N, 8 * across)
        whole = [each for each in (least, least + 1) if N % (8 * each) == 0]  # these leave no block half empty
        for column_tiles in [*whole, least]:
            if (fitted := Tiling(row_tiles, column_tiles, split, K, warps)).shared_bytes <= room:
                return fitted
    small = [Tiling(most_rows, column_tiles, split, K, min(warps, _STREAMING_WARPS)) for column_tiles in (4, 3, 2, 1)]
    return next(
        (each for each in small if each.weight_bytes <= _STREAMING_BYTES and each.shared_bytes <= room), small[-1]
    )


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
    """Only a call with the prologue "layernorm" has a `gain`, a `shift` and an `epsilon`."""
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


def one_block_per_multiprocessor(call: Call) -> None:
    tiles = tiling(call.M, call.N, call.K, call.WARPS, call.device)
    call.launch(
        "matvec",
        tiles.grid(call.M, call.N),
        (32, tiles.warps),
        *(call.y, call.x, call.w, call.bias, call.M, call.N),
        shared_bytes=tiles.shared_bytes,
        defines=tiles.defines,
    )


def _loads_ahead(shape: Shape, device: Device) -> bool:
    """Whether a kernel can load all its weights while the one before it still runs."""
    return with_room_to_overlap(shape, device) and min(shape["N"], shape["K"]) <= _ONE_WAVE_WIDTH


MATVEC = Op(
    name="matvec",
    summary="The same product as matmul, for the few rows of a decode step.",
    **linear(LAYERNORM_FIRST),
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
            suits=lambda shape, device: device.has_tensor_cores and shape["M"] > _WARP_ROWS,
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
            suits=lambda shape, device: _loads_ahead(shape, device) and shape["M"] != _WARP_ROWS,
            fuses=True,
            fusions=(Fusion("layernorm", lambda shape, device: shape["M"] == 1 and shape["K"] <= _WIDEST_NORM),),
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
            suits=lambda shape, device: _loads_ahead(shape, device) and device.has_tensor_cores and shape["M"] > 1,
            fuses=True,
            spares_l2=True,
            launch=one_block_per_multiprocessor,
        ),
    ],
    fastest=("staged", "batched", "normed", "warp"),
)
