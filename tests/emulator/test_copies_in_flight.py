"""A copy uses global memory until a wait covers it. And Hopper's instructions that order less than they seem to."""

import numpy as np
import pytest

import gpt2lab
from gpt2lab.emulator.faults import KernelFaultError

PRELUDE = r"""
#include "common/mbarrier.cuh"
#define PTX(text, ...) asm volatile(text :: __VA_ARGS__ : "memory")
__global__ void __cluster_dims__(2) f(int* x, int* flag) {
  __shared__ __align__(16) int tile[32];
  __shared__ MBarrier landed;
  int t = threadIdx.x, *own = x + 64 * blockIdx.x;
  unsigned to = shared_address(tile), barrier = shared_address(&landed);
  if (t == 0) landed.init(1);
  __syncthreads();
"""
COPY = 'if (t == 0) PTX("cp.async.ca.shared.global [%0], [%1], 8;", "r"(to), "l"(own));'
WAIT = 'PTX("cp.async.wait_all;");'
HAND_OVER = 'if (t == 0) PTX("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];", "r"(barrier));'
LOAD = """if (t == 0) { landed.arrive_and_expect(128);
  PTX("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], 128, [%2];",
      "r"(to), "l"(own), "r"(barrier)); }"""
STORE = """if (t < 32) tile[t] = t; PTX("fence.proxy.async;"); __syncthreads();
  if (t == 0) PTX("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 128; cp.async.bulk.commit_group;",
                  "l"(own), "r"(to));"""
STORED, READ = 'PTX("cp.async.bulk.wait_group 0;");', 'PTX("cp.async.bulk.wait_group.read 0;");'
OVERWRITE, SYNC, LANDED = "if (t == 0) own[1] = 7;", "__syncthreads();", "landed.wait(0);"
READ_BACK = "if (t == 1) own[40] = own[3];"
FAR_READ = """if (t == 0 && blockIdx.x == 0) { __threadfence(); atomicAdd(flag, 1); }
  if (t == 0 && blockIdx.x == 3) { while (!atomicAdd(flag, 0)); __threadfence(); own[40] = x[3]; }"""
MEET = 'PTX("barrier.cluster.arrive; barrier.cluster.wait;");'
RELAXED = MEET.replace("arrive", "arrive.relaxed")
FILL, FETCH = "if (t < 32) tile[t] = t;", "own[t] = *(int*)__cluster_map_shared_rank(tile, blockIdx.x % 2 ^ 1);"
SHRINK = 'if (t < {}) PTX("setmaxnreg.dec.sync.aligned.u32 24;");'


def run(statements, threads=64):
    arrays = [np.zeros(256, np.int32), np.zeros(1, np.int32)]
    gpt2lab.emulate(PRELUDE + "\n".join(statements) + "\n}", "f", 4, threads, arrays, gpu="H100")


# The words of the message, the wrong statements, and the right ones.
PAIRS = {
    "the source of a cp.async": ("cp.async may still be reading", [COPY, OVERWRITE, WAIT], [COPY, WAIT, OVERWRITE]),
    "the same, for another thread": (
        "Global-memory race",
        [COPY, SYNC, WAIT, "if (t == 1) own[1] = 7;", "if (t == 0) own[9] = tile[1];"],
        [COPY, WAIT, SYNC, "own[t] = 7;"],
    ),
    "of one that reports to an mbarrier": (
        "cp.async may still be reading",
        [COPY, HAND_OVER, OVERWRITE, LANDED],
        [COPY, HAND_OVER, LANDED, "own[t] = 7;"],
    ),
    "of a bulk copy": ("bulk copy may still be reading", [LOAD, OVERWRITE, LANDED], [LOAD, LANDED, "own[t] = 7;"]),
    "a bulk store's target": ("without .read", [STORE, READ, SYNC, READ_BACK], [STORE, STORED, SYNC, READ_BACK]),
    "the same, behind a flag": ("without .read", [STORE, READ, FAR_READ], [STORE, STORED, FAR_READ]),
    "a relaxed arrival": (
        "relaxed arrival",
        [FILL, RELAXED, FETCH, MEET],
        [FILL, "__threadfence();", RELAXED, FETCH, RELAXED],
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_memory_is_handed_on_only_by_the_wait_that_covers_it(name):
    words, wrong, right = PAIRS[name]
    with pytest.raises(KernelFaultError, match=words):
        run(wrong)
    run(right)


def test_setmaxnreg_needs_a_whole_warpgroup():
    run([SHRINK.format(128)], threads=256)
    with pytest.raises(KernelFaultError, match="setmaxnreg needs all 128 threads"):
        run([SHRINK.format(32)], threads=256)
