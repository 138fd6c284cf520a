"""Hopper's own mistakes, planted in a small matmul. On the card each gives a hang, or quietly wrong numbers."""

import numpy as np
import pytest

import gpt2lab
from gpt2lab.emulator.faults import KernelFaultError
from gpt2lab.errors import KernelError, NotEmulatedError
from gpt2lab.runtime.launch import TensorMap

# Two blocks, one above the other, each load half of w for both.
MATMUL = """
#include "common/cluster.cuh"
#include "common/wgmma.cuh"
#define MAP const __grid_constant__ TensorMap

__global__ void __cluster_dims__(2) matmul(MAP y, MAP x, MAP w, int steps) {
  __shared__ __align__(1024) half x_tile[2][64 * 64], w_tile[2][32 * 64], y_tile[64 * 64];
  __shared__ MBarrier full[2], empty[2];
  int lane = threadIdx.x % 32, warp = threadIdx.x / 32, rank = blockIdx.x % 2;
  if (threadIdx.x < 2) full[threadIdx.x].init(1), empty[threadIdx.x].init(8);
  sync_cluster();
  Turn<2> turn;
  if (threadIdx.x == 128) {
    for (int step = 0; step < steps; ++step, turn.advance()) {
      MBarrier& landed = full[turn.slot];
      empty[turn.slot].wait(turn.parity ^ 1);
      landed.arrive_and_expect(12288);
      start_tile_load(x_tile[turn.slot], x, landed, 64 * blockIdx.x, 64 * step);
      start_tile_multicast<2>(w_tile[turn.slot] + rank * 16 * 64, w, landed, 16 * rank, 64 * step);
    }
    for (int slot = 0; slot < 2; ++slot, turn.advance()) empty[turn.slot].wait(turn.parity ^ 1);
  }
  if (warp >= 4) return;
  float sums[4][4] = {};
  for (int step = 0; step < steps; ++step, turn.advance()) {
    full[turn.slot].wait(turn.parity);
    open_wgmma_group();
    for (int k = 0; k < 64; k += 16)
      start_wgmma(sums, describe(x_tile[turn.slot] + k), describe(w_tile[turn.slot] + k), true);
    close_wgmma_group();
    wait_for_wgmmas<0>();
    if (lane < 2) arrive_in_block(empty[turn.slot], lane);
  }
  pin(sums);
  for (int copy = 0; copy < 2; ++copy) {
    for (int i = 0; i < 16; ++i) {
      int row = 16 * warp + lane / 4 + i / 2 % 2 * 8, column = i / 4 * 8 + lane % 4 * 2 + i % 2;
      y_tile[row * 32 + column] = half(sums[i / 4][i % 4]);
    }
    publish_shared_writes();
    __syncwarp();  // whole
    if (lane == 0) start_tile_store(y, y_tile + 16 * warp * 32, 64 * blockIdx.x + 16 * warp, 32 * copy);
    close_store_group();
    wait_for_stores<0>();
    __syncwarp();  // free
  }
}
"""
WAIT_FOR_FULL, WAIT_FOR_SUMS = "full[turn.slot].wait(turn.parity);", "wait_for_wgmmas<0>();"
RELEASE, EXPECT = "if (lane < 2) arrive_in_block(empty[turn.slot], lane);", "arrive_and_expect(12288)"
LAST_WAITS = "for (int slot = 0; slot < 2; ++slot, turn.advance()) empty[turn.slot].wait(turn.parity ^ 1);"
PRODUCT, LOAD, MULTICAST, STORE = "start_wgmma(", "start_tile_load(", "start_tile_multicast<", "start_tile_store("
PACK = "y_tile[row * 32 + column]"


def multiply(edits=(), steps=5, rows=200):
    source = MATMUL
    for old, new in dict(edits).items():
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    x, w = (np.random.default_rng(0).integers(-2, 3, (count, 64 * steps)).astype(np.float16) for count in (rows, 32))
    y = np.zeros((rows, 64), np.float16)
    maps = TensorMap(y, (16, 32), swizzle=False), TensorMap(x, (64, 64)), TensorMap(w, (16, 64))
    counts = gpt2lab.emulate(source, "matmul", 4, 160, [*maps, steps], gpu="H100")
    np.testing.assert_array_equal(y, np.tile(x @ w.T, 2))
    return counts


def test_the_matmul_is_right_and_the_copy_engines_bytes_are_counted():
    counts = multiply()
    assert counts.bulk_load_bytes == 2 * 320 * (200 + 2 * 32)  # not the rows past the edge, and w once for a cluster
    assert (counts.bulk_store_bytes, counts.global_load_sectors) == (2 * 200 * 64, 0)


@pytest.mark.parametrize(
    "edits",
    [
        {"init(8)": "init(2)", "if (lane < 2) arrive": "if (threadIdx.x < 2) arrive"},
        {
            "publish_shared_writes();": "",
            "__syncwarp();  // whole": "__syncwarp(); if (!lane) publish_shared_writes();",
        },
        {"open_wgmma_group();": "", "float sums[4][4] = {};": "float sums[4][4] = {}; open_wgmma_group();"},
    ],
    ids=["one thread releases for its warpgroup", "the storing thread fences for all", "one fence for untouched sums"],
)
def test_another_right_form_passes(edits):
    multiply(edits)


# Each has its kind, the lines that the message must quote, the first of them as the place of the fault, and its edits.
FAULTS = {
    "sums read before the wait": (
        "missing wgmma wait",
        [PACK, PRODUCT],
        {WAIT_FOR_SUMS: f"if (step + 1 < steps) {WAIT_FOR_SUMS}"},
    ),
    "no fence at all": ("missing wgmma fence", [PRODUCT], {"open_wgmma_group();": ""}),
    "no fence after the sums are scaled": (
        "missing wgmma fence",
        [PRODUCT, "*= 1 + steps"],
        {"open_wgmma_group();": "if (turn.slot + turn.parity == 0) open_wgmma_group();\nsums[0][0] *= 1 + steps;"},
    ),
    "sums scaled after the fence": (
        "missing wgmma fence",
        [PRODUCT, "*= 1 + steps"],
        {"open_wgmma_group();": "open_wgmma_group();\nsums[0][0] *= 1 + steps;"},
    ),
    "a group that is never committed": ("tile still in use", [LOAD, PRODUCT], {"close_wgmma_group();": ""}),
    "a release before the wait": (
        "tile still in use",
        [LOAD, PRODUCT],
        {WAIT_FOR_SUMS: "", RELEASE: f"{RELEASE} {WAIT_FOR_SUMS}"},
    ),
    "a release to the own block alone": (
        "tile still in use",
        [MULTICAST, PRODUCT],
        {"init(8)": "init(4)", RELEASE: "if (lane == 0) empty[turn.slot].arrive();"},
    ),
    "no wait for the tile": ("missing bulk copy wait", [PRODUCT, LOAD], {WAIT_FOR_FULL: ""}),
    "one warp waits for the tile": (
        "missing bulk copy wait",
        [PRODUCT, LOAD],
        {WAIT_FOR_FULL: f"if (warp == 0) {WAIT_FOR_FULL}"},
    ),
    "a thread reads the tile too soon": (
        "missing bulk copy wait",
        ["sums[0][0] +=", LOAD],
        {WAIT_FOR_FULL: f"sums[0][0] += float(x_tile[turn.slot][lane]);\n{WAIT_FOR_FULL}"},
    ),
    "a wait for the wrong parity": ("wrong phase", ["wait(1)"], {WAIT_FOR_FULL: "full[turn.slot].wait(1);"}),
    "a parity that never flips": (
        "mbarrier misuse",
        [EXPECT],
        {"      empty[turn.slot].wait(turn.parity ^ 1);": "empty[turn.slot].wait(1);"},
    ),
    "too many bytes expected": (
        "wrong byte count",
        [WAIT_FOR_FULL, "expect(16384)"],
        {EXPECT: "arrive_and_expect(16384)"},
    ),
    "too few bytes expected": ("wrong byte count", [LOAD, "expect(6144)"], {EXPECT: "arrive_and_expect(6144)"}),
    "one copy's bytes left out": ("wrong byte count", [MULTICAST, "expect(8192)"], {EXPECT: "arrive_and_expect(8192)"}),
    "no proxy fence": ("missing proxy fence", [STORE, PACK], {"publish_shared_writes();": ""}),
    "no barrier before the store": ("shared-memory race", [STORE, PACK], {"__syncwarp();  // whole": ""}),
    "a tile packed while it is stored": ("tile still in use", [PACK, STORE], {"__syncwarp();  // free": ""}),
    "a block leaves before its store": (
        "block left too soon",
        [STORE],
        {"wait_for_stores<0>();": "if (copy == 0) wait_for_stores<0>();"},
    ),
    "a block leaves before its cluster": ("block left too soon", [RELEASE], {LAST_WAITS: ""}),
    "no meeting of the cluster": ("missing cluster barrier", [MULTICAST], {"sync_cluster();": "__syncthreads();"}),
    "three warps multiply": ("divergent barrier", ["open_wgmma_group"], {"warp >= 4": "warp >= 3"}),
    "a descriptor for each warp": (
        "descriptor misuse",
        [PRODUCT],
        {"describe(x_tile[turn.slot] + k)": "describe(x_tile[0] + warp * 1024 + k)"},
    ),
    "a tile past its array": ("out of bounds", [LOAD], {"load(x_tile[turn.slot],": "load(x_tile[1] + 64,"}),
    "a misaligned tile": ("misaligned access", [LOAD], {"load(x_tile[turn.slot],": "load(x_tile[0] + 8,"}),
    "row and column exchanged": (
        "misaligned access",
        [LOAD],
        {"64 * blockIdx.x, 64 * step)": "64 * step, blockIdx.x)"},
    ),
    "a map that is not a constant": ("tensor map misuse", [LOAD], {"MAP x": "const TensorMap x"}),
    "two blocks store one tile": ("global-memory race", [STORE], {"64 * blockIdx.x + 16 * warp": "16 * warp"}),
    "a tile that nobody filled": (
        "undefined value",
        [STORE],
        {"describe(w_tile[turn.slot] + k)": "describe(y_tile + 2048)"},
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_caught_at_its_line(name):
    kind, lines, edits = FAULTS[name]
    with pytest.raises(KernelFaultError) as caught:
        multiply(edits)
    quoted = [line for line in str(caught.value).split("\n") if line.startswith("  source.cu:")]
    assert caught.value.kind == kind, caught.value
    assert lines[0] in quoted[0], caught.value
    assert all(any(each in line for line in quoted) for each in lines), caught.value


FILLED_BY_THREADS = """
#include "common/copy.cuh"
#include "common/tma.cuh"
#include "common/wgmma.cuh"
__global__ void square(float* y, const half* x) {
  __shared__ __align__(1024) half tile[64 * 64];
  for (int i = threadIdx.x; i < 512; i += 128) start_copy(tile + swizzled<64>(i / 8, i % 8 * 8), x + 8 * i);
  close_copy_group();
  wait_for_copies<0>();
  publish_shared_writes();
  __syncthreads();
  float sums[8][4];
  open_wgmma_group();
  start_wgmma(sums, describe(tile), describe(tile), false);
  close_wgmma_group();
  wait_for_wgmmas<0>();
  pin(sums);
  y[128 * blockIdx.x + threadIdx.x] = sums[0][0];
}
"""


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("wait_for_copies<0>();", "Missing cp.async wait"),
        ("publish_shared_writes();", "Missing proxy fence"),
        ("__syncthreads();", "Shared-memory race"),
    ],
)
def test_a_tile_that_threads_fill_needs_a_wait_a_fence_and_a_barrier(line, words):
    arguments = [np.zeros(256, np.float32), np.ones((64, 64), np.float16)]
    gpt2lab.emulate(FILLED_BY_THREADS, "square", 2, 128, arguments, gpu="H100")
    assert (arguments[0] == 16).all()
    with pytest.raises(KernelFaultError, match=rf"^{words}(.|\n)*start_wgmma(.|\n)*start_copy"):
        gpt2lab.emulate(FILLED_BY_THREADS.replace(line, ""), "square", 2, 128, arguments, gpu="H100")


def test_a_tile_that_is_loaded_while_another_block_stores_it_is_a_race():
    source = """
    #include "common/tma.cuh"
    __global__ void shift(const __grid_constant__ TensorMap x) {
      __shared__ __align__(1024) float tile[8][32];
      __shared__ MBarrier landed;
      landed.init(1);
      landed.arrive_and_expect(sizeof(tile));
      start_tile_load(tile, x, landed, 8 * blockIdx.x + 8, 0);
      landed.wait(0);
      start_tile_store(x, tile, 8 * blockIdx.x, 0);
      close_store_group();
      wait_for_stores<0>();
    }"""
    with pytest.raises(KernelFaultError, match=r"^Global-memory race(.|\n)*tile_store(.|\n)*tile_load"):
        gpt2lab.emulate(source, "shift", 2, 1, [TensorMap(np.ones((24, 32), np.float32), (8, 32))], gpu="H100")


NEIGHBOURS = """
#include <cooperative_groups.h>
__global__ void __cluster_dims__(1, 2) pass_on(int* y) {
  __shared__ int own[32];
  auto cluster = cooperative_groups::this_cluster();
  cluster.sync();  // started
  own[threadIdx.x] = 10 * blockIdx.x + blockIdx.y;
  cluster.sync();  // written
  y[blockIdx.y * 96 + blockIdx.x * 32 + threadIdx.x] = cluster.map_shared_rank(own, blockIdx.y ^ 1)[threadIdx.x];
  cluster.sync();  // read
}
"""


def pass_on(source, grid=(3, 2), gpu="H100"):
    y = np.zeros((2, 3, 32), np.int32)
    gpt2lab.emulate(source, "pass_on", grid, 32, [y], gpu=gpu)
    return y[..., 0].tolist()


def test_a_block_reads_its_neighbours_shared_memory():
    assert pass_on(NEIGHBOURS) == [[1, 11, 21], [0, 10, 20]]


@pytest.mark.parametrize(
    ("barrier", "words"),
    [
        (
            "written",
            r"Shared-memory race at source.cu:9, block \(0, 0, 0\)(.|\n)*cluster's barrier(.|\n)*block \(0, 1, 0\)",
        ),
        ("read", r"Block left too soon at source.cu:9, .*another block of its cluster"),
    ],
)
def test_each_barrier_of_a_cluster_is_needed(barrier, words):
    with pytest.raises(KernelFaultError, match=words):
        pass_on(NEIGHBOURS.replace(f"cluster.sync();  // {barrier}", ""))


def test_bar_arrive_hands_data_on_without_waiting():
    source = """
    __global__ void relay(int* y) {
      __shared__ int box[32];
      for (int round = 0; round < 3; ++round) {
        if (threadIdx.x < 32) {
          box[threadIdx.x] = round + threadIdx.x;
          asm volatile("bar.arrive 1, 64; bar.sync 2, 64;" ::: "memory");
        } else {
          asm volatile("bar.sync 1, 64;" ::: "memory");
          y[32 * round + threadIdx.x - 32] = box[63 - threadIdx.x];
          asm volatile("bar.arrive 2, 64;" ::: "memory");
        }
      }
    }"""
    y = np.zeros((3, 32), np.int32)
    gpt2lab.emulate(source, "relay", 1, 64, [y])
    np.testing.assert_array_equal(y, np.arange(3)[:, None] + np.arange(32)[::-1])
    with pytest.raises(KernelFaultError, match="Shared-memory race"):
        early = source.replace("bar.sync 1, 64;", "bar.sync 1, 64; bar.arrive 2, 64;")
        gpt2lab.emulate(early.replace('"bar.arrive 2, 64;"', '""'), "relay", 1, 64, [y])


def test_a_grid_of_broken_clusters_is_refused():
    with pytest.raises(KernelError, match=r"does not hold whole clusters of \(1, 2, 1\)"):
        pass_on(NEIGHBOURS, (3, 1))


def test_a_bulk_copy_needs_a_fence_to_see_a_store_to_global_memory():
    source = """
    #include "common/mbarrier.cuh"
    __global__ void reload(float* x) {
      __shared__ __align__(16) float tile[4];
      __shared__ MBarrier landed;
      landed.init(1);
      x[0] = 1;
      asm volatile("fence.proxy.async.SPACE;" ::: "memory");
      landed.arrive_and_expect(16);
      asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], 16, [%2];"
                   ::"r"(shared_address(tile)), "l"(x), "r"(shared_address(&landed)) : "memory");
      landed.wait(0);
      x[4] = tile[0];
    }"""
    x = np.zeros(8, np.float32)
    gpt2lab.emulate(source.replace("SPACE", "global"), "reload", 1, 1, [x], gpu="H100")
    assert x[4] == 1
    with pytest.raises(KernelFaultError, match=r"Missing proxy fence(.|\n)*x\[0\] = 1"):
        gpt2lab.emulate(source.replace("SPACE", "shared::cta"), "reload", 1, 1, [x], gpu="H100")


@pytest.mark.parametrize("gpu", ["A100", "RTX 5090"])
def test_another_card_has_no_wgmma(gpu):
    source = '__global__ void fence() { asm volatile("wgmma.fence.sync.aligned;"); }'
    with pytest.raises(NotEmulatedError, match=r'source.cu:1\) needs a Hopper GPU.*gpu="H100"'):
        gpt2lab.emulate(source, "fence", 1, 128, [], gpu=gpu)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda x: TensorMap(x, (8, 24)), "rows of 32, 64 or 128 bytes"),
        (lambda x: TensorMap(x, (8, 3), swizzle=False), "a multiple of 16 bytes"),
        (lambda x: TensorMap(x, (8, 64), swizzle=128), "True or False"),
        (lambda x: TensorMap(x, 64), "tuple of whole numbers"),
        (lambda x: TensorMap(x[::-1], (8, 64)), "reversed"),
        (lambda x: x, "pass a TensorMap"),
    ],
)
def test_a_wrong_map_is_refused(make, words):
    mapped = make(np.zeros((64, 64), np.float16))
    with pytest.raises(KernelError, match=words):
        gpt2lab.emulate(MATMUL, "matmul", 2, 160, [mapped, mapped, mapped, 1], gpu="H100")
