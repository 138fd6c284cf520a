"""Warps and blocks that hand data to each other: mbarriers, barriers with a count, and bounded waits."""

from pathlib import Path

import numpy as np
import pytest

from gpt2lab.emulator.faults import KernelFaultError

HEADER = (Path(__file__).parents[2] / "kernels/common/mbarrier.cuh").read_text()
PRELUDE = """
__device__ unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }
#define COPY(to, from) asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" \\
    :: "r"(shared_address(&to)), "l"(&from) : "memory")
#define SPIN(until) for (int lap = 1; !(until); ++lap) { \\
    if (lap > 1 << 20) *fault = 1; \\
    if (lap % 256 == 0 && *fault) break; \\
    __nanosleep(20); }
""" + HEADER.partition('.cuh"')[2]

# One warp fills a ring of three slots. Eight warps add up each slot, and pass the sum on to the next block.
RING = """KERNEL(int* out, const int* x, volatile int* mail, volatile int* fault, int turns) {
  __shared__ __align__(16) int ring[3][256];
  __shared__ int sums[8];
  __shared__ MBarrier full[3], empty[3];
  int t = threadIdx.x, lane = t % 32, warp = t / 32;
  if (t < 3) full[t].init(32), empty[t].init(8);
  __syncthreads();  // initialised
  if (warp == 8) {
    for (int turn = 0; turn < turns; ++turn) {
      int slot = turn % 3;
      SPIN(empty[slot].has_ended(turn / 3 % 2 ^ 1));
      for (int i = 4 * lane; i < 256; i += 128) COPY(ring[slot][i], x[(turn * gridDim.x + blockIdx.x) * 256 + i]);
      full[slot].arrive_after_copies();
    }
    return;
  }
  int carried = 0;
  for (int turn = 0; turn < turns; ++turn) {
    int slot = turn % 3;
    SPIN(full[slot].has_ended(turn / 3 % 2));
    int sum = __reduce_add_sync(~0u, ring[slot][255 - t]);
    __syncwarp();
    if (lane == 0) empty[slot].arrive();
    if (lane == 0) sums[warp] = sum;
    sync_some<1, 256>();  // written
    if (t == 40 * blockIdx.x) {
      for (int i = 0; i < 8; ++i) carried += sums[i];
      mail[turn * gridDim.x + (blockIdx.x + 1) % gridDim.x] = carried;
    }
    sync_some<1, 256>();  // read
    SPIN(carried = mail[turn * gridDim.x + blockIdx.x]);
  }
  out[blockIdx.x * 256 + t] = carried;
}"""


def run_ring(launch, source=PRELUDE + RING, blocks=3, turns=8, **options):
    x = np.random.default_rng(0).integers(1, 9, (turns, blocks, 256), np.int32)
    out, mail, fault = np.zeros((blocks, 256), np.int32), np.zeros((turns, blocks), np.int32), np.zeros(1, np.int32)
    launch(source, blocks, 288, out, x, mail, fault, np.int32(turns), **options)
    carried = np.zeros(blocks, int)
    for sums in x.sum(axis=2):
        carried = np.roll(carried + sums, 1)
    assert not fault[0]
    np.testing.assert_array_equal(out, carried[:, None].repeat(256, axis=1))


@pytest.mark.parametrize("races", [True, False])
def test_a_sound_ring_passes(launch, races):
    run_ring(launch, races=races)


WAIT_FOR_FULL = "SPIN(full[slot].has_ended(turn / 3 % 2));"
WAIT_FOR_EMPTY = "SPIN(empty[slot].has_ended(turn / 3 % 2 ^ 1));"
READ = "int sum = __reduce_add_sync(~0u, ring[slot][255 - t]);"
RELEASE = "if (lane == 0) empty[slot].arrive();"
ARRIVE = "full[slot].arrive_after_copies();"
OTHER_SOUND_RINGS = {
    "one lane waits for its warp": {WAIT_FOR_FULL: f"if (lane == 0) {WAIT_FOR_FULL} __syncwarp();"},
    "every lane arrives": {"init(8)": "init(256)", "__syncwarp();": "", RELEASE: "empty[slot].arrive();"},
    "the producer waits for its group": {
        ARRIVE: 'asm volatile("cp.async.commit_group; cp.async.wait_group 0;" ::: "memory"); full[slot].arrive();'
    },
    "warps come from two lines": {
        "sync_some<1, 256>();  // written": 'if (warp < 3) sync_some<1, 256>(); else asm("barrier.sync 1, 256;");'
    },
    "all lanes store the same": {"if (lane == 0) sums": "sums"},
    "waits with no bound": {WAIT_FOR_FULL: "full[slot].wait(turn / 3 % 2);", "__nanosleep(20);": ""},
}


def edited(edits):
    source = PRELUDE + RING
    for old, new in edits.items():
        assert source.count(old) == 1
        source = source.replace(old, new)
    return source


@pytest.mark.parametrize("name", OTHER_SOUND_RINGS)
def test_other_sound_rings_pass(launch, name):
    run_ring(launch, edited(OTHER_SOUND_RINGS[name]))


RACE, UNAWAITED, MISUSE = "shared-memory race", "missing cp.async wait", "mbarrier misuse"
BROKEN_RINGS = {
    "a read before the wait": (UNAWAITED, "array ring", {READ: "", WAIT_FOR_FULL: f"{READ} {WAIT_FOR_FULL}"}),
    "a wait for the wrong phase": ("wrong phase", r"\[slot", {"(turn / 3 % 2))": "(turn / 3 % 2 ^ 1))"}),
    "an arrival that is not the copies'": (UNAWAITED, "array ring", {ARRIVE: "full[slot].arrive();"}),
    "one lane waits for itself": (UNAWAITED, "array ring", {WAIT_FOR_FULL: f"if (lane == 0) {WAIT_FOR_FULL}"}),
    "no wait for an empty slot": (UNAWAITED, "array ring", {WAIT_FOR_EMPTY: ""}),
    "a release before the read": (RACE, "array ring", {RELEASE: "", READ: f"{RELEASE} {READ}"}),
    "no __syncwarp": (RACE, "array ring", {"__syncwarp();": ""}),
    "no barrier before the sum": (RACE, "array sums", {"sync_some<1, 256>();  // written": ""}),
    "no barrier after the sum": (RACE, "array sums", {"sync_some<1, 256>();  // read": ""}),
    "barriers for each half": (
        RACE,
        "array sums",
        {"sync_some<1, 256>();  // written": 'asm volatile("bar.sync %0, 128;" :: "r"(2 + warp / 4) : "memory");'},
    ),
    "two writers": (RACE, "array sums", {"if (lane == 0) sums[warp] = sum;": "sums[warp] = sum + lane;"}),
    "no barrier after init": (RACE, "array (full|empty)", {"__syncthreads();  // initialised": ""}),
    "no init": (MISUSE, "no mbarrier.init", {"if (t < 3)": "if (t < 2)"}),
    "a count of zero": (MISUSE, "from 1 to", {"init(8)": "init(turns - 8)"}),
    "too many arrivals": (MISUSE, "too many arrivals: more than its count of 8", {RELEASE: "empty[slot].arrive();"}),
    "two arrivals each": (MISUSE, "too many arrivals", {ARRIVE: ARRIVE + ARRIVE}),
    "too few arrivals": ("deadlock", "Others wait at test.cu:", {"init(8)": "init(9)"}),
    "mail that nobody sends": ("deadlock", "no running thread", {"t == 40 * blockIdx.x": "t == 200 * blockIdx.x"}),
    "too small a count": ("divergent barrier", "256 threads come to a barrier for 224", {"256>();  // w": "224>();//"}),
    "half a warp's count": ("divergent barrier", "multiple of 32", {"256>();  // w": "240>();//"}),
}


@pytest.mark.parametrize("name", BROKEN_RINGS)
def test_a_broken_ring_is_caught(launch, name):
    kind, words, edits = BROKEN_RINGS[name]
    with pytest.raises(KernelFaultError, match=words) as caught:
        run_ring(launch, edited(edits), patience=1)
    assert caught.value.kind == kind


def test_a_barrier_for_more_threads_than_come(launch):
    with pytest.raises(KernelFaultError, match="more threads than will ever come"):
        launch(PRELUDE + "KERNEL() { if (threadIdx.x < 32) sync_some<1, 64>(); }", 1, 64)


def test_a_wait_with_a_low_bound_gets_to_give_up(launch):
    fault = np.zeros(1, np.int32)
    source = (PRELUDE + "KERNEL(volatile int* fault) { SPIN(*fault == 2); }").replace("1 << 20", "255")
    launch(source, 2, 64, fault, patience=0.05)
    assert fault[0] == 1


def test_a_kernel_that_keeps_handing_work_on_outlives_the_patience(launch):
    run_ring(launch, turns=100, races=False, count=False, patience=0.25)
