"""What a kernel file can say of itself, and how its arguments are found."""

import numpy as np
import pytest

import gpt2lab
from gpt2lab import LabError
from gpt2lab.course.kernel_files import MARK, read_draft
from gpt2lab.course.templates import template
from gpt2lab.ops.catalogue import OPS

MATMUL = """__global__ void sgemm({}) {{
  int m = blockIdx.y * blockDim.y + threadIdx.y, n = blockIdx.x * blockDim.x + threadIdx.x;
  if (m >= M || n >= N) return;
  float sum = bias[n];
  for (int k = 0; k < K; ++k) sum += a[m * K + k] * b[n * K + k];
  c[m * N + n] = sum;
}}"""
ARRAYS = "float* c, const float* a, const float* b, const float* bias"
LIKE = 'matmul --like naive --grid "ceil(N / 8), ceil(M / 8)" --block "8, 8"'
LAUNCH = "launch sgemm<<<dim3(ceil(N / 8), ceil(M / 8)), dim3(8, 8)>>>"


def variant(*lines, source=""):
    return read_draft("".join(f"{MARK} {line}\n" for line in lines) + source).variant


def verdict(*lines, parameters):
    return gpt2lab.check(variant(*lines, source=MATMUL.format(parameters)), "emulator", shape=(3, 5, 7))


@pytest.mark.parametrize("op", OPS)
def test_a_blank_kernel_compiles_and_fails_only_for_want_of_a_body(op):
    text = template(op)
    assert OPS[op].formula.splitlines()[0] in text and max(map(len, text.splitlines())) <= 120
    result = gpt2lab.check(variant(op, source=text), "emulator", shape=OPS[op].teaching_shape)
    assert "should be" in result.message


def test_a_copy_may_rename_its_kernel_and_reorder_its_scalars():
    assert verdict(LIKE, parameters=f"int K, {ARRAYS}, int N, int M")


def test_a_launch_line_gives_the_arguments_in_any_order():
    line = f"{LAUNCH}(M, N, K + 0, 1, y, x, w, bias);"
    assert verdict("matmul", line, parameters=f"int M, int N, int K, float alpha, {ARRAYS}")


def test_a_wrong_list_is_answered_with_the_expected_one():
    result = verdict(LIKE, parameters=f"{ARRAYS}, int M, int N, int K, int stride")
    assert "takes 8 arguments, not 7" in result.message and "const float* bias, int M, int N, int K)" in result.message


def test_needs_limits_the_shapes_and_set_declares_a_sweep():
    lines = (
        "matmul --fast-math",
        "set TILE = 8, 4",
        "needs K % TILE == 0 && not logits",
        f"{LAUNCH}(y, x, w, bias, M, N, K)",
    )
    own = variant(*lines, source=MATMUL.format(f"{ARRAYS}, int M, int N, int K"))
    assert (own.parameters, own.fast_math, own.precisions) == ({"TILE": (8, 4)}, True, ("float32",))
    assert gpt2lab.check(own.replace(TILE=4), "emulator", shape=(2, 2, 4))
    with pytest.raises(LabError, match="needs K % TILE == 0"):
        gpt2lab.check(own, "emulator", shape=(2, 2, 4))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("set TILE = 8", "Say how your matmul is launched"),
        ("lanch sgemm<<<1, 1>>>", "'lanch' starts no line"),
        ("launch other<<<1, 1>>>", "kernels are: sgemm"),
        ("launch sgemm<<<1, 1>>>", "sgemm takes c, .* one of: y, x, w, bias, M, N, K"),
        ("launch sgemm<<<N, M, 8, 8>>>()", "in brackets"),
        ("launch sgemm<<<ROWS, 1>>>()", "uses ROWS"),
        ("launch sgemm<<<__import__('os'), 1>>>()", "Cannot read the formula"),
        ("scratch double sums[M]", "The types are"),
        ("set K = 4", "K is a size"),
    ],
)
def test_a_mistake_in_a_line_is_named(line, words):
    with pytest.raises(LabError, match=words):
        variant("matmul", line, source=MATMUL.format(ARRAYS))


def test_replace_adds_a_parameter_that_the_source_uses():
    naive = gpt2lab.variant("residual", "naive")
    own = naive.replace(name="own", source=f"static_assert(ROWS > 1);\n{naive.source}", ROWS=(2, 4))
    assert own.parameters["ROWS"] == (2, 4) and gpt2lab.check(own, "emulator", shape=(5,))
    with pytest.raises(LabError, match="no parameter 'ROWS'"):
        naive.replace(ROWS=2)


def test_a_file_with_another_name_than_python_allows_keeps_a_name_of_its_own(tmp_path):
    naive, names = gpt2lab.variant("residual", "naive"), []
    for name in "try-2.cu", "naive.cu":
        (tmp_path / name).write_text(
            f"{MARK} residual --like naive\n{naive.source}", encoding="utf-8-sig", newline="\r\n"
        )
        names.append((own := gpt2lab.load_variant(tmp_path / name)).name)
    assert names == ["try_2", "my_naive"]
    assert gpt2lab.run(own, x=np.ones(3, np.float32), branch=np.ones(3, np.float16)).tolist() == [2, 2, 2]


@pytest.mark.parametrize("mark", ["//gpt2lab:", "  // gpt2lab:", "///\tGPT2Lab:\t"])
def test_a_marked_line_counts_however_it_is_spaced(mark):
    lines = [f"{mark} matmul --like naive  // it's mine", mark, f"{mark} set ROWS = 2, 4 // rows"]
    assert read_draft("\n".join(lines)).variant.parameters["ROWS"] == (2, 4)


def test_two_slashes_divide_in_a_formula_and_start_a_comment_after_it():
    lines = "matmul", "define DEPTH = 2 * K // 2  // the same as K", "launch sgemm<<<(N + 7) // 8, (8, 8)>>> // main"
    source = MATMUL.format("float* y, const float* x, const float* w, const float* bias, int M, int N")
    source = source.replace("K", "DEPTH").replace("a[", "x[").replace("b[", "w[").replace("c[", "y[")
    assert gpt2lab.check(variant(*lines, source=source), "emulator", shape=(3, 5, 7))
