"""`gpt2lab.run`: a kernel on the caller's own arrays."""

import numpy as np
import pytest

import gpt2lab
from gpt2lab import LabError
from gpt2lab.measure.kernel.case import teaching_case
from gpt2lab.ops.catalogue import OPS

TILED, FLASH = gpt2lab.variant("matmul", "tiled"), gpt2lab.variant("attention", "flash")
RANDOM = np.random.default_rng(0)
X, W, BIAS = (RANDOM.standard_normal(shape, np.float32) for shape in [(2, 3, 8), (5, 8), (5,)])
NOT_IN_THE_ARRAYS = {"attention": "BH", "embed": "T", "sample": "V", "classifier": "V"}


@pytest.mark.parametrize("op", OPS.values(), ids=list(OPS))
def test_every_op_gives_its_references_result(op, kernel_device):
    case = teaching_case(op.variants[0])
    given = {name: array.copy() for name, array in case.arrays.items() if op.arrays_at(case.shape)[name].role != "out"}
    sizes = {size: case.shape[size] for size in NOT_IN_THE_ARRAYS.get(op.name, "")}
    options = {name: case.shape[name] for name in op.options}
    result = gpt2lab.run(case.variant, device=kernel_device, **given, **sizes, **options)
    for name, got in zip(case.outputs, result if len(case.outputs) > 1 else [result], strict=True):
        np.testing.assert_allclose(got, case.expected[name], rtol=1e-2, atol=1e-2)
        assert got is given.get(name, got)


def test_leading_axes_carry_over_and_a_view_may_be_transposed():
    y = gpt2lab.run(TILED, x=X, w=np.asfortranarray(W), bias=BIAS)
    np.testing.assert_allclose(y, X @ W.T + BIAS, atol=1e-5)


def test_options_and_fused_forms_are_keywords():
    qkv = RANDOM.standard_normal((2, 9, 3, 2, 16)).astype(np.float16)
    y = gpt2lab.run(FLASH, qkv=qkv, window=0)
    np.testing.assert_allclose(y, qkv[:, :, 2].reshape(2, 9, 32), atol=1e-3)  # each query sees itself alone
    stream = np.ones((6, 5), np.float32)
    gpt2lab.run(gpt2lab.variant("matvec", "warp"), y=stream, x=X, w=W, bias=BIAS, epilogue="residual")
    np.testing.assert_allclose(stream, (1 + X @ W.T + BIAS).reshape(6, 5), atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"w": W[:, :7]}, r"w must be \(N, K\), but its shape is \(5, 7\), and x has K=8"),
        ({"bias": BIAS[:4]}, "bias must be .*N=5"),
        ({"K": 4}, "the call has K=4"),
        ({"x": X[:0]}, "x must be"),
        ({"x": X.astype(np.float64)}, "x must be float32, not float64"),
        ({"x": X.tolist()}, "x must be an array"),
        ({"weights": W}, "takes no weights. It takes: y, x, w, bias"),
        ({"w": None}, "needs w"),
        ({"epilogue": "gelu"}, "no epilogue"),
    ],
)
def test_a_mismatch_is_refused_by_name(changes, words):
    given = {name: value for name, value in ({"x": X, "w": W, "bias": BIAS} | changes).items() if value is not None}
    with pytest.raises(LabError, match=words):
        gpt2lab.run(TILED, **given)


def test_sizes_that_the_arrays_do_not_tell_are_asked_for():
    with pytest.raises(LabError, match="do not tell H and D"):
        gpt2lab.run(FLASH, qkv=np.zeros((1, 4, 96), np.float16))


@pytest.mark.gpu
def test_cupy_arrays_are_not_copied():
    import cupy

    x, w, bias = map(cupy.asarray, (X, W, BIAS))
    y = cupy.empty((2, 3, 5), np.float32)
    assert gpt2lab.run(TILED, y=y, x=x, w=w, bias=bias) is y
    np.testing.assert_allclose(y.get(), X @ W.T + BIAS, atol=1e-5)
    with pytest.raises(LabError, match="one kind"):
        gpt2lab.run(TILED, x=x, w=W, bias=bias)


@pytest.mark.gpu
@pytest.mark.parametrize("own_stream", [False, True])
def test_pytorch_tensors_are_used_in_order_with_their_stream(own_stream):
    torch = pytest.importorskip("torch")
    x, w, bias = (torch.tensor(each, device="cuda", requires_grad=True) for each in (X, W, BIAS))
    gpt2lab.run(TILED, x=x, w=w, bias=bias)  # compiles
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        torch.cuda._sleep(200_000_000)
        y = gpt2lab.run(TILED, x=x * 2, w=w, bias=bias) + 1
        np.testing.assert_allclose(y.cpu().numpy(), 2 * X @ W.T + BIAS + 1, atol=1e-4)
    assert isinstance(gpt2lab.run(TILED, x=x.cpu(), w=w.cpu(), bias=bias.cpu()), torch.Tensor)


@pytest.mark.parametrize("writeable, flaw", [(True, "expanded"), (False, "read-only")])
def test_an_output_that_cannot_be_written_is_refused_before_any_other_is(writeable, flaw):
    case = teaching_case(gpt2lab.variant("adamw", "naive"))
    given = {name: array.copy() for name, array in case.arrays.items()}
    last = given[case.outputs[-1]]
    given[case.outputs[-1]] = np.lib.stride_tricks.as_strided(last, strides=(0,), writeable=writeable)
    with pytest.raises(LabError, match=flaw):
        gpt2lab.run(case.variant, **given)
    np.testing.assert_array_equal(given[case.outputs[0]], case.arrays[case.outputs[0]])
