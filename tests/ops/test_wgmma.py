"""matmul/wgmma: its tiles for each shape, what the compiler makes of it, and its results."""

import itertools

import numpy as np
import pytest

import gpt2lab
from gpt2lab.measure.kernel.case import Case, dry_run
from gpt2lab.measure.kernel.check import check_case
from gpt2lab.ops.call import why_not_on
from gpt2lab.ops.matmul.variants import MATMUL
from gpt2lab.ops.matmul.wgmma import tiling
from gpt2lab.runtime.detection import gpu
from gpt2lab.runtime.launch import TensorMap
from gpt2lab.runtime.shapes import ShapeDevice

WGMMA = gpt2lab.variant("matmul", "wgmma")
H100 = ShapeDevice("sm_90a", compiles=True)


def tiles_for(M, N, out_bytes=2, **settings):
    return tiling(WGMMA.replace(**settings).settings, M, N, out_bytes, H100.multiprocessors)


@pytest.mark.parametrize(("N", "pingpong"), [(768, False), (2304, True), (3072, True), (50304, True)])
def test_a_long_prompt_gets_large_tiles_and_turns_wherever_a_block_has_several(N, pingpong):
    tiles = tiles_for(4096, N)
    assert (tiles.rows, tiles.columns, tiles.pingpong) == (128, 192, pingpong)
    assert 128 <= tiles.blocks <= 132


def test_few_rows_get_small_tiles_so_that_many_multiprocessors_work():
    assert tiles_for(128, 768).blocks >= 24
    assert tiles_for(1, 2304).rows == 64


def test_small_tiles_get_a_longer_ring_and_room_for_its_barriers():
    assert [tiles_for(M, 768, 4).stages for M in (256, 512, 1024, 4096)] == [16, 13, 8, 4]
    for stages in range(1, 17):
        tiles = tiles_for(256, 768, 4, STAGES=stages)
        arrays = stages * tiles.stage_bytes + tiles.epilogue_tiles * tiles.epilogue_bytes
        assert arrays + 8 * (2 * stages + tiles.consumers) <= tiles.shared_bytes <= H100.shared_bytes


def test_every_tiling_has_whole_clusters_whole_parcels_and_room_for_its_ring():
    for M, N, out_bytes in itertools.product((1, 17, 129, 1000, 2200, 40000), (8, 768, 1600, 50257), (2, 4)):
        tiles = tiles_for(M, N, out_bytes)
        assert tiles.blocks % tiles.cluster == 0 and 1 <= tiles.blocks <= 132
        assert tiles.columns * out_bytes % 128 == 0
        assert tiles.stages >= 4 and tiles.shared_bytes <= H100.shared_bytes


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"BLOCK_M": 256, "BLOCK_N": 256}, "smaller BLOCK_M"),
        ({"CONSUMERS": 3}, "1 or 2"),
        ({"CLUSTER": 3}, "1 or 2"),
        ({"STAGES": 17}, "up to 16 STAGES"),
        ({"BLOCK_M": 100}, "BLOCK_M.*64, 128, 256"),
        ({"BLOCK_N": 96}, "BLOCK_N.*64, 128, 192, 256"),
    ],
)
def test_impossible_parameters_are_refused(settings, message):
    with pytest.raises(gpt2lab.LabError, match=message):
        tiles_for(4096, 768, **settings)


@pytest.mark.parametrize("epilogue", ["gelu", "residual"])
def test_the_sums_stay_in_registers_and_the_wgmmas_stay_asynchronous(epilogue):
    shape = MATMUL.shape({**MATMUL.real_shapes["up"], "epilogue": epilogue})
    (launch,) = dry_run(Case(WGMMA, shape, "float16"), H100)
    assert " 0 bytes stack frame" in launch.kernel.log
    assert "(C75" not in launch.kernel.log  # ptxas's notes of wgmmas that it had to serialize
    assert ("cp.reduce.async.bulk" in launch.kernel.ptx) == (epilogue == "residual")


@pytest.mark.parametrize(
    ("array", "box", "message"),
    [
        (np.zeros((4, 64), np.complex64), (4, 16), "one of float16, float32"),
        (np.zeros((4, 64), np.float16), (1, 4, 64), "each with a side"),
        (np.zeros((4, 64), np.float16), (4, 48), "rows of 32, 64 or 128 bytes"),
        (np.zeros((4, 64), np.float16), (512, 64), "sides up to 256"),
        (np.zeros((64, 64), np.float16).T, (4, 64), "last axis is contiguous"),
        (np.zeros((4, 68), np.float16), (4, 64), "multiple of 16 bytes"),
        (np.zeros((4, 72), np.float16)[:, 4:], (4, 64), "multiple of 16 bytes"),
    ],
)
def test_a_tensor_map_refuses_what_the_copy_engine_cannot_move(array, box, message):
    with pytest.raises(ValueError, match=message):
        TensorMap(array, box).check(H100)


STEPS = [
    {"BLOCK_N": 128, "STAGES": 1, "CONSUMERS": 1, "PERSISTENT": 0, "PINGPONG": 0, "CLUSTER": 1},
    {"BLOCK_N": 128, "CONSUMERS": 1, "PERSISTENT": 0, "PINGPONG": 0, "CLUSTER": 1},
    {"PERSISTENT": 0, "PINGPONG": 0, "CLUSTER": 1},
    {"PINGPONG": 0, "CLUSTER": 1},
    {"CLUSTER": 1},
]


@pytest.mark.parametrize("settings", STEPS, ids=["one stage", "a ring", "two consumers", "persistent", "ping-pong"])
def test_each_step_of_the_lesson_passes_in_the_emulator(settings):
    """The last step is the variant itself, which test_variants.py checks, with each fused form."""
    step = WGMMA.replace(**settings)
    cases = [Case(step, MATMUL.shape(each), "float16") for each in MATMUL.awkward_shapes if each["K"] % 8 == 0]
    for case in *cases, Case(step, MATMUL.shape((250, 520, 200)), "float16", multiprocessors=2):
        result = check_case(case, "emulator")
        assert result.passed, result.message


def test_it_runs_on_the_callers_arrays_and_its_traffic_is_the_copy_engines():
    x, w = np.random.default_rng(0).integers(-3, 4, (2, 64, 128)).astype(np.float16)
    y = gpt2lab.run(WGMMA, device="emulator", x=x, w=w, bias=np.ones(64, np.float32))
    np.testing.assert_array_equal(y, x @ w.T + 1)
    counts = gpt2lab.traffic(WGMMA, "emulator", shape=(64, 64, 128))
    assert (counts.bulk_load_bytes, counts.bulk_store_bytes) == (x.nbytes + w.nbytes, y.nbytes)
    assert (counts.global_store_sectors, counts.bank_conflicts) == (0, 0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"STAGES": 1},
        {"PINGPONG": 0, "CLUSTER": 1},
        {"PERSISTENT": 0},
        {"CONSUMERS": 1, "BLOCK_M": 64, "BLOCK_N": 64},
        {"BLOCK_M": 256, "BLOCK_N": 128},
    ],
    ids=str,
)
@pytest.mark.parametrize("epilogue", ["gelu", "residual"])
def test_blocks_with_several_ragged_tiles_are_right(settings, epilogue):
    if reason := why_not_on(WGMMA, gpu()):
        pytest.skip(reason)
    shape = {"M": 4200, "N": 1608, "K": 200, "epilogue": epilogue}  # 33 tiles down: a short group, and half a cluster
    result = gpt2lab.check(WGMMA.replace(**settings), "cuda", shape=shape)
    assert result.passed, result.message
