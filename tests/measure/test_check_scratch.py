"""What one launch leaves behind must not matter to the next."""

import numpy as np
import pytest

import gpt2lab
from gpt2lab.measure.kernel.case import case_for
from gpt2lab.measure.kernel.check import run_case
from gpt2lab.runtime.emulated import Emulator

RESIDUAL = gpt2lab.variant("residual", "naive")


def with_scratch(body, zeroed, declarations=""):
    """A residual add in which thread i has kept[i] to itself."""

    def launch(call):
        kept = call.scratch("kept", (call.N,), np.float32, zeroed=zeroed)
        call.launch("residual", 1, call.N, call.x, call.branch, kept)

    source = f"""{declarations}
    extern "C" __global__ void residual(float* x, const Real* branch, float* kept) {{
      int i = threadIdx.x;
      {body}
    }}"""
    return RESIDUAL.replace(name="mine", source=source, launch=launch)


def check(variant, device="emulator"):
    return gpt2lab.check(variant, device, shape=(64,), precision="float32")


def test_scratch_that_is_put_back_passes(kernel_device):
    assert check(with_scratch("x[i] += kept[i] + branch[i]; kept[i] = 0;", zeroed=True), kernel_device)


@pytest.mark.parametrize(
    "body",
    ["kept[i] += branch[i]; x[i] += kept[i];", "if (kept[i] == 0) kept[i] = branch[i]; x[i] += kept[i];"],
    ids=["a sum", "a copy, which other inputs show"],
)
def test_stale_scratch_fails_the_second_launch(body, kernel_device):
    result = check(with_scratch(body, zeroed=True), kernel_device)
    assert not result
    assert 'only its second launch fails. The scratch memory "residual kept"' in result.message


def test_zeroed_scratch_must_be_left_zero_even_if_two_launches_survive_it():
    result = check(with_scratch("if (kept[i]++ < 2) x[i] += branch[i];", zeroed=True))
    assert "leaves scratch memory dirty" in result.message


def test_a_device_variable_that_lasts_fails_the_second_launch():
    source = "__device__ int done[64];\n" + RESIDUAL.source.replace("x[index] +=", "if (!done[index]++) x[index] +=")
    assert "only its second launch fails" in check(RESIDUAL.replace(source=source)).message


@pytest.mark.parametrize(
    ("op", "name", "undefined"),
    [("residual", "naive", []), ("gelu", "naive", [np.float16]), ("sample", "spread", [np.float32] * 2)],
)
def test_blank_outputs_and_plain_scratch_are_undefined_before_each_launch(monkeypatch, op, name, undefined):
    device, seen = Emulator(), []
    monkeypatch.setattr(device, "undefine", lambda array: seen.append(array.dtype))
    shape = (1, 2, 8, 8) if op == "sample" else (8,)
    assert run_case(device, case_for(gpt2lab.variant(op, name), shape)).failure is None
    assert seen == undefined
