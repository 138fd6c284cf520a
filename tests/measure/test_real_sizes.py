"""With no GPU, a kernel is still held to what a card would make of its launch."""

import numpy as np
import pytest

import gpt2lab
from gpt2lab.course.kernel_files import read_draft

RESIDUAL = """// gpt2lab: residual --precision float32
// gpt2lab: launch add<<<GRID, 256>>>
__global__ void add(float* x, const float* branch, size_t N) {
  for (size_t i = (blockIdx.x + blockIdx.y) * 256 + threadIdx.x; i < N; i += STRIDE) x[i] += branch[i];
}"""
HUNGRY = """__global__ void BOUNDS kernel(float* y, int laps) {
  float kept[80];
  _Pragma("unroll") for (int i = 0; i < 80; ++i) kept[i] = y[i * 1024 + threadIdx.x];
  _Pragma("unroll 1") while (laps--) _Pragma("unroll") for (int i = 0; i < 80; ++i) kept[i] *= kept[(i + 1) % 80];
  _Pragma("unroll") for (int i = 0; i < 80; ++i) y[i * 1024 + threadIdx.x] = kept[i];
}"""
EARLY = """// gpt2lab: residual --precision float32 --min-arch 90
// gpt2lab: launch add<<<ceil(N / 256), 256>>>
__global__ void add(float* x, const volatile float* branch, size_t N) {
  size_t i = blockIdx.x * 256 + threadIdx.x;
  FIRST
  SECOND
  if (i < N) x[i] += value;
}"""


def check_residual(grid, stride):
    return gpt2lab.check(read_draft(RESIDUAL.replace("GRID", grid).replace("STRIDE", stride)).variant, "emulator")


def test_a_grid_that_only_a_real_shape_makes_too_tall_fails():
    assert "65535" in check_residual("(1, ceil(N / 32))", "N").message


def test_a_capped_grid_is_checked_past_its_cap():
    assert check_residual("min(ceil(N / 256), 1200)", "gridDim.x * 256")
    assert "elements are wrong" in check_residual("min(ceil(N / 256), 1200)", "N").message


def test_a_block_that_needs_too_many_registers_is_refused_until_it_is_bounded():
    arguments = "kernel", 1, 1024, [np.zeros(80 * 1024, np.float32), 1]
    with pytest.raises(gpt2lab.KernelError, match=r"too many for a block of 1,024.*__launch_bounds__\(1024\)"):
        gpt2lab.emulate(HUNGRY.replace("BOUNDS", ""), *arguments)
    gpt2lab.emulate(HUNGRY.replace("BOUNDS", "__launch_bounds__(1024)"), *arguments)


def test_static_and_dynamic_shared_memory_count_together():
    source = "__global__ void kernel(int* y) { __shared__ int kept[10000]; kept[*y] = 1; *y = kept[0]; }"
    with pytest.raises(gpt2lab.KernelError, match="needs 180,000 bytes"):
        gpt2lab.emulate(source, "kernel", 1, 1, [np.zeros(1, np.int32)], shared_bytes=140_000)


def test_a_grid_that_meets_must_fit_on_the_card():
    source = "#include <cooperative_groups.h>\n__global__ void kernel() { cooperative_groups::this_grid().sync(); }"
    with pytest.raises(gpt2lab.KernelError, match="an A100 holds at most 864"):
        gpt2lab.emulate(source, "kernel", 865, 256, [])


def test_activations_are_read_only_after_the_wait_for_the_kernel_before():
    def check(first, second):
        return gpt2lab.check(
            read_draft(EARLY.replace("FIRST", first).replace("SECOND", second)).variant, shape=(300,), device="emulator"
        )

    wait, read = "cudaGridDependencySynchronize();", "float value = i < N ? branch[i] : 0;"
    assert check(wait, read)
    assert "Missing griddepcontrol wait" in check(read, wait).message
