"""The checker is only worth something if it fails."""

import re

import numpy as np
import pytest

import gpt2lab
from gpt2lab.measure.kernel.guarded_program import WrongResultError, relative_error
from gpt2lab.ops.call import why_not_on
from gpt2lab.runtime.emulated import Emulator

GELU = gpt2lab.variant("gelu", "naive")
STORE = "y[index] = Real(0.5f * value * (1.0f + tanhf(u)));"


def edited(old, new, variant=GELU):
    assert old in variant.source
    return variant.replace(name="mine", source=variant.source.replace(old, new))


@pytest.mark.parametrize(
    ("new", "message"),
    [
        (STORE.replace("0.5f", "0.6f"), "should be"),
        (STORE.replace("0.5f", "0.503f"), "relative error"),
        (STORE + "if (index == 3000) y[index] = Real(float(y[index]) + 0.2f);", r"y\[3000\].* 1 of 3,072"),
        (STORE + "if (index == 5) y[index] = Real(sqrtf(-1.0f - value * value));", r"y\[5\] is nan"),
        ("if (index != 6) " + STORE, r"y\[6\] is nan .*never have been written"),
        (STORE + "if (index == N - 1) y[N] = Real(1.0f);", "past the end of y|Out of bounds.* array y"),
        (STORE + "if (index == 0) y[-1] = Real(1.0f);", "before the start of y|Out of bounds"),
        (STORE + "const_cast<Real*>(x)[index] = Real(1.0f);", "changed its input x"),
        ("not CUDA", "does not compile"),
    ],
    ids=["wrong", "slightly wrong", "one wrong", "nan", "skipped", "past the end", "before", "input", "syntax"],
)
def test_a_faulty_kernel_fails(new, message, kernel_device):
    result = gpt2lab.check(edited(STORE, new), kernel_device)
    assert not result.passed
    assert re.search(message, result.message), result.message


def test_a_softmax_whose_maximum_starts_at_zero_fails():
    result = gpt2lab.check(edited("MINUS_INFINITY", "0.0f", gpt2lab.variant("softmax", "naive")), "emulator")
    assert not result
    assert result.shape["data"] == "negative"


def barriers():
    for variant in gpt2lab.variants():
        if not why_not_on(variant, Emulator()):
            for found in re.finditer(r"__syncthreads\(\);", variant.source):
                line = variant.source.count("\n", 0, found.start()) + 1
                yield pytest.param(variant, found.span(), id=f"{variant.op}/{variant.name}:{line}")


@pytest.mark.parametrize(("variant", "span"), list(barriers()))
def test_deleting_a_barrier_from_a_shipped_kernel_fails_its_check(variant, span):
    result = gpt2lab.check(variant.replace(source=variant.source[: span[0]] + variant.source[span[1] :]), "emulator")
    assert not result.passed
    assert re.search(r"\.cuh?\b", result.message), result.message


def test_a_result_reports_its_shape_and_precision():
    result = gpt2lab.check(gpt2lab.variant("matmul", "naive"), shape=(3, 5, 7), precision="float32")
    assert result.passed
    assert [result.shape[size] for size in "MNK"] == [3, 5, 7]
    assert (result.precision, result.cases) == ("float32", 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": (8, 8, 7)}, "K to be a multiple of 8"),
        ({"shape": (8, 8)}, r"tuple \(M, N, K\)"),
        ({"shape": {"M": 0, "N": 8, "K": 8}}, "needs M"),
        ({"shape": "sideways"}, "no shape named"),
        ({"precision": "float32"}, "float16 only"),
        ({"precision": "bfloat16"}, "no precision"),
        ({"device": "cpu"}, "emulator"),
        ({"device": "tpu"}, "no device"),
    ],
)
def test_a_bad_request_is_an_error_and_not_a_result(options, message):
    with pytest.raises(gpt2lab.LabError, match=message):
        gpt2lab.check(gpt2lab.variant("matmul", "mma"), **options)


def test_replace_changes_a_copy():
    small = GELU.replace(name="small", THREADS=32)
    assert (small.settings, small.parent, GELU.settings) == ({"THREADS": 32}, "naive", {"THREADS": 256})
    assert gpt2lab.check(small)
    with pytest.raises(gpt2lab.LabError, match="no parameter 'TILE'"):
        GELU.replace(TILE=8)


@pytest.mark.gpu
def test_a_right_kernel_is_timed_and_a_wrong_one_is_not():
    timed = gpt2lab.benchmark(GELU, shape=(1 << 22,))
    assert timed.origin == "live"
    assert 0 <= timed.spread < timed.microseconds
    with pytest.raises(gpt2lab.KernelError, match="gets no time"):
        gpt2lab.benchmark(edited("0.5f", "0.6f"), shape=(1 << 22,))


def test_a_row_too_small_for_a_half_may_be_zero():
    expected = np.array([[1.0, 2.0], [-9e-9, 2e-8]])
    assert relative_error("y", expected.astype(np.float16), expected, 2e-3) == 0
    with pytest.raises(WrongResultError):
        relative_error("y", expected.astype(np.float16).astype(np.float32), expected, 1e-5)
