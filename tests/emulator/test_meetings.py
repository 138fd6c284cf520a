"""Who meets whom: blocks at a counter, lanes at a __syncwarp, and a warp at an instruction that needs all of it."""

import numpy as np
import pytest

from gpt2lab.emulator.faults import KernelFaultError

TWO_MEETINGS = """
__device__ void meet(int* count, int goal) {
  __threadfence();
  atomicAdd(count, 1);
  while (atomicAdd(count, 0) < goal) {}
  __threadfence();
}
KERNEL(int* y, int* count, int first, int second) {
  y[blockIdx.x] = blockIdx.x;
  meet(count, first);
  y[4 + blockIdx.x] = y[3 - blockIdx.x];
  meet(count, second);
  y[8 + blockIdx.x] = y[7 - blockIdx.x];
}"""
TWO_BRANCHES = """
KERNEL(int* y) {
  __shared__ int values[32];
  int t = threadIdx.x;
  if (t % 2) {
    values[t] = t;
    __syncwarp(MASK);
    y[t] = values[t ^ 1];
  } else {
    values[t] = -t;
    __syncwarp(MASK);
    atomicAdd(y + t, values[t ^ 1]);
  }
}"""


def meet_twice(launch, first, second):
    y = np.zeros(12, np.int32)
    launch(TWO_MEETINGS, 4, 1, y, np.zeros(1, np.int32), np.int32(first), np.int32(second))
    return y[8:].tolist()


def test_blocks_meet_at_a_count_that_goes_on_rising(launch):
    assert meet_twice(launch, 4, 8) == [0, 1, 2, 3]


@pytest.mark.parametrize("goals", [(3, 8), (4, 4)], ids=["one too few", "a count that is never reset"])
def test_a_wait_that_ends_too_soon_is_a_race(launch, goals):
    with pytest.raises(KernelFaultError, match=r"Global-memory race.*it ends too soon"):
        meet_twice(launch, *goals)


@pytest.mark.parametrize(
    ("statements", "advice"),
    [
        ("if (!blockIdx.x && !threadIdx.x) *y = 0; __syncthreads(); atomicAdd(y, 1);", "earlier launch"),
        ("atomicAdd(y, 1); __syncthreads(); y[1 + blockIdx.x] = *y;", "total"),
        ("atomicAdd(y, 1); __threadfence(); if (!threadIdx.x && atomicAdd(y + 1, 1)) y[2] = *y;", "__syncthreads"),
    ],
)
def test_a_race_with_an_atomic_does_not_advise_an_atomic(launch, statements, advice):
    with pytest.raises(KernelFaultError, match=advice):
        launch(f"KERNEL(int* y) {{ {statements} }}", 2, 64, np.zeros(3, np.int32))


def test_lanes_meet_at_the_syncwarps_of_two_branches(launch):
    launch(TWO_BRANCHES.replace("MASK", "~0u"), 1, 32, y := np.zeros(32, np.int32))
    assert y[:4].tolist() == [1, 0, 3, -2]
    with pytest.raises(KernelFaultError, match="Shared-memory race"):
        launch(TWO_BRANCHES.replace("MASK", "0x55555555u << t % 2"), 1, 32, y)


def exchange(launch, odd, even):
    source = f"""KERNEL(int* y) {{
      __shared__ volatile int unset;
      int t = threadIdx.x;
      if (t % 2) y[t] = {odd}; else atomicAdd(y + t, {even});
    }}"""
    launch(source, 1, 64, y := np.zeros(64, np.int32))
    return y.tolist()


def test_lanes_meet_at_the_shuffles_and_votes_of_two_branches(launch):
    swapped = exchange(launch, "__shfl_xor_sync(~0u, t, 1)", "__shfl_xor_sync(~0u, -t, 3)")
    assert swapped == [-(t ^ 1) if t % 2 else t ^ 3 for t in range(64)]
    assert set(exchange(launch, "__ballot_sync(~0u, t % 32 < 4)", "__ballot_sync(~0u, t % 32 == 4)")) == {0b11010}


@pytest.mark.parametrize(
    ("odd", "even", "kind"),
    [
        ("__shfl_xor_sync(~0u, t, 1)", "__shfl_down_sync(~0u, t, 1)", "Divergent barrier"),
        ("__shfl_xor_sync(~0u, t, 1)", "__shfl_xor_sync(~0u, unset + 1, 3)", "Undefined value"),
    ],
)
def test_shuffles_of_two_branches_must_be_alike_and_defined(launch, odd, even, kind):
    with pytest.raises(KernelFaultError, match=kind):
        exchange(launch, odd, even)


def test_a_shuffle_that_some_lanes_skip_does_not_pair_with_the_next(launch):
    source = """KERNEL(int* y) {
      int v = threadIdx.x;
      if (v < 16) v += __shfl_xor_sync(~0u, v, 1);
      y[threadIdx.x] = __shfl_xor_sync(~0u, v, 2);
    }"""
    with pytest.raises(KernelFaultError, match="Divergent barrier"):
        launch(source, 1, 32, np.zeros(32, np.int32))


def test_a_tensor_instruction_needs_every_lane(launch):
    source = """KERNEL(unsigned* y) {
      asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(y[threadIdx.x]));
    }"""
    with pytest.raises(KernelFaultError, match="needs all 32 lanes"):
        launch(source, 1, 48, np.zeros(48, np.uint32))
