import numpy as np
import pytest

import gpt2lab
from gpt2lab.ops.call import lay_out, why_not_on
from gpt2lab.ops.catalogue import op_of
from gpt2lab.runtime import device as device_module
from gpt2lab.runtime.device import Device
from gpt2lab.runtime.emulated import Emulator
from gpt2lab.runtime.shapes import ShapeDevice

H100 = ShapeDevice("sm_90a")
VIEWS = {
    "a row": lambda array: array[2],
    "the last rows": lambda array: array[-2:],
    "every other column": lambda array: array[..., 1::2],
    "a part of a row as floats": lambda array: array[1, 2, 4:12].view(np.float32).reshape(2, -1),
    "transposed": lambda array: array.T,
    "flat": lambda array: array[1:3].ravel(),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_its_arrays_are_viewed_as_numpy_views_them(view):
    def outline(device):
        array = view(device.empty((4, 3, 16), np.float16))
        return array.shape, array.dtype, array.strides, array.nbytes, array.flags.c_contiguous, device.address(array)

    assert outline(H100) == outline(Device())


def test_it_lists_every_variant_with_no_compiler_and_no_memory(monkeypatch):
    monkeypatch.setattr(device_module, "compile_kernel", None)
    for variant in gpt2lab.variants():
        op = op_of(variant)
        shape = op.shape(next(iter(op.real_shapes)))
        program = lay_out(op, variant, shape, variant.precisions[0], H100)
        assert (program.uses[0].op, program.uses[0].variant, program.uses[0].shape) == (op.name, variant, shape)
        assert [use.op for use in program.uses if use.within] == list(variant.uses)
    assert H100.empty((1 << 30, 1 << 20), np.float32).nbytes == 1 << 52


def test_it_holds_a_launch_to_the_limits_of_its_card():
    variant = gpt2lab.variant("matmul", "mma").replace(BLOCK_M=256, BLOCK_N=512)
    op = op_of(variant)
    assert lay_out(op, variant, op.shape("up"), "float16", H100).launches[0].shared_bytes == 96 * 1024
    with pytest.raises(gpt2lab.KernelError, match="a T4 has 65,536"):
        lay_out(op, variant, op.shape("up"), "float16", ShapeDevice("sm_75"))


@pytest.mark.parametrize("device", [Device(), Emulator(), ShapeDevice("sm_75")], ids=lambda each: each.description)
def test_a_stand_in_refuses_the_variants_that_its_device_refuses(device):
    twin = ShapeDevice.like(device)
    assert [bool(why_not_on(each, twin)) for each in gpt2lab.variants()] == [
        bool(why_not_on(each, device)) for each in gpt2lab.variants()
    ]
