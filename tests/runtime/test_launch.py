import subprocess
import sys

import numpy as np
import pytest

import gpt2lab
from gpt2lab.files import KERNELS
from gpt2lab.runtime.compiler import compile_kernel
from gpt2lab.runtime.detection import open_device
from gpt2lab.runtime.launch import checked_launch

SOURCE = """
typedef float Number;
__global__ void scale(Number* out, const int* __restrict__ ids, Number factor, int count, const float4* wide) {
  if (threadIdx.x < count) out[threadIdx.x] = ids[threadIdx.x] * factor + wide->x;
}
"""


def arguments(**changes):
    usual = {
        "out": np.zeros(4, np.float32),
        "ids": np.arange(4, dtype=np.int32),
        "factor": 2,
        "count": np.int64(3),
        "wide": np.ones(4, np.float32),
    }
    return list((usual | changes).values())


def test_scalars_take_the_kernels_types(kernel_device):
    device = open_device(kernel_device)
    given = [device.upload(each) if isinstance(each, np.ndarray) else each for each in arguments(factor=0.5)]
    kernel = compile_kernel(SOURCE, "scale", device.architecture, "scale.cu", {})
    device.prepare(checked_launch(device, kernel, 1, 32, given))()
    assert device.download(given[0]).tolist() == [1, 1.5, 2, 0]


def test_emulate_changes_arrays_in_place_and_counts_traffic():
    given = arguments()
    traffic = gpt2lab.emulate(SOURCE, "scale", (1,), (32, 1), given)
    assert given[0].tolist() == [1, 3, 5, 0]
    assert (traffic.global_load_sectors, traffic.global_store_sectors) == (2, 1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ids": np.arange(4)}, "ids points to int32, but the array holds int64"),
        ({"out": np.zeros(4)}, "out points to float32, but the array holds float64"),
        ({"out": np.zeros(8, np.float32)[::2]}, "out must be contiguous"),
        ({"out": np.zeros((2, 2), np.float32).T}, "out must be contiguous"),
        ({"out": [0.0] * 4}, "out must be an array"),
        ({"wide": np.ones(8, np.float32)[1:]}, "wide must start at a multiple of 16 bytes"),
        ({"count": 2.5}, "count must be a whole number"),
        ({"count": 2**31}, "outside the range of int32"),
        ({"factor": np.ones(1, np.float32)}, "factor must be a number"),
        ({"another": 1}, "takes 5 arguments, not 6"),
    ],
)
def test_what_the_kernel_would_misread_is_refused(changes, message):
    with pytest.raises(gpt2lab.KernelError, match=message):
        gpt2lab.emulate(SOURCE, "scale", 1, 32, arguments(**changes))


def test_a_number_that_has_passed_does_not_let_an_equal_float_pass():
    gpt2lab.emulate(SOURCE, "scale", 1, 32, arguments(count=3))
    with pytest.raises(gpt2lab.KernelError, match="count must be a whole number"):
        gpt2lab.emulate(SOURCE, "scale", 1, 32, arguments(count=3.0))


@pytest.mark.parametrize(
    ("grid", "block", "shared_bytes", "message"),
    [
        (0, 32, 0, "grid"),
        ((1, 65536), 32, 0, "grid"),
        (1.0, 32, 0, "whole numbers"),
        (1, (64, 32), 0, "2048 threads"),
        (1, 32, 10**6, "1,000,000 bytes of shared memory"),
    ],
)
def test_an_impossible_launch_is_refused(grid, block, shared_bytes, message):
    with pytest.raises(gpt2lab.KernelError, match=message):
        gpt2lab.emulate(SOURCE, "scale", grid, block, arguments(), shared_bytes)


def test_importing_the_package_loads_nothing_heavy():
    code = (
        "import sys, gpt2lab; assert not {'cupy', 'plotly', 'ipywidgets', 'torch', 'gpt2lab.views'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=KERNELS.parent).returncode == 0
