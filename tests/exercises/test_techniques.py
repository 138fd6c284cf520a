"""A right result is not enough: an answer must use what the lesson taught. The grade tells what is missing."""

import re

import pytest

import gpt2lab
from gpt2lab.course.counts import Execution
from gpt2lab.course.declarations import declarations
from gpt2lab.course.exercises import edited
from gpt2lab.course.kernel_files import MARK, read_draft
from gpt2lab.measure.kernel.case import case_for
from tests.exercises.answers import FOLDER, answer, builds_are_slow, solved

# These ask for no technique: their answer is the op's plainest kernel.
PLAIN = {"01_baseline", "01_baseline/build", "15_kv_cache"}
PLAIN_HALVES = """
// gpt2lab: launch matmul<<<(N, M), 32>>>
#include "common/reduce.cuh"
#include "common/tensor_core.cuh"
__global__ void matmul(Out* y, const half* x, const half* w, const float* bias, int N, int K) {
  float sum = 0.0f, unused[4] = {};
  for (int k = threadIdx.x; k < K; k += 32) {
    sum += float(x[blockIdx.y * K + k]) * float(w[blockIdx.x * K + k]);
  }
  SHOW
  sum = warp_sum(sum + unused[0]);
  if (threadIdx.x == 0) y[blockIdx.y * N + blockIdx.x] = Out(sum + bias[blockIdx.x]);
}"""
ROW_OF_SCORES = """
// gpt2lab: launch attention<<<(ceil(T / 32), H, B), 32>>>
__global__ void attention(float* y, const float* qkv, int T, int H, int D) {
  int t = blockIdx.x * 32 + threadIdx.x, C = H * D;
  if (t >= T) return;
  qkv += blockIdx.z * T * 3 * C + blockIdx.y * D;
  float scores[512], top = -1e30f, sum = 0.0f;
  for (int j = 0; j <= t; ++j) {
    float score = 0.0f;
    for (int d = 0; d < D; ++d) score += qkv[t * 3 * C + d] * qkv[j * 3 * C + C + d];
    top = fmaxf(top, scores[j] = score * rsqrtf(D));
  }
  for (int j = 0; j <= t; ++j) sum += scores[j] = expf(scores[j] - top);
  for (int d = 0; d < D; ++d) {
    float out = 0.0f;
    for (int j = 0; j <= t; ++j) out += scores[j] * qkv[j * 3 * C + 2 * C + d];
    y[(blockIdx.z * T + t) * C + blockIdx.y * D + d] = out / sum;
  }
}"""


def built(name, file, *edits):
    source = edited((FOLDER / "builds" / file).read_text(encoding="utf-8"), edits)
    return gpt2lab.exercise(name).grade(answer(name, source))


def verdicts(grade):
    return [step.passed for step in grade.steps]


@pytest.mark.parametrize("name", builds_are_slow(name for name in declarations() if name not in PLAIN))
def test_no_naive_kernel_passes_an_exercise_on_a_later_technique(name):
    exercise = gpt2lab.exercise(name)
    plainest = gpt2lab.variants(exercise.variant.op)[0]
    for grade in exercise.grade_by_steps(plainest):
        if failed := [step for step in grade.steps if step.message and not step.passed]:
            break
    assert not grade
    assert re.search("OVER|SHORT|settings|cannot apply", failed[0].message), "it is right, and lacks the technique"
    assert failed[0].goal in grade.message


@pytest.mark.parametrize(
    ("show", "words"),
    [
        ("", "multiply-adds on tensor cores: 0, SHORT"),
        ("unsigned zeros[4] = {}; mma(unused, zeros, 0, 0);", "outside tensor cores: 34,816, OVER"),
    ],
    ids=["none", "for show"],
)
def test_tensor_cores_must_do_the_products(show, words):
    grade = gpt2lab.exercise("07_tensor_cores").grade(answer("07_tensor_cores", PLAIN_HALVES.replace("SHOW", show)))
    assert not grade
    assert "tensor cores do the products" in grade.message and words in grade.message


def test_tensor_cores_must_do_more_than_the_first_tile():
    rest = "for (int k = 16; k < K; ++k) sums[i] += float(x[y_row * K + k]) * float(w[y_column * K + k]); Out& element"
    right = solved("07_tensor_cores")
    sliver = right.replace(source=edited(right.source, [["first < K", "first < 16"], ["Out& element", rest]]))
    assert "on tensor cores: 2,048, SHORT" in gpt2lab.exercise("07_tensor_cores").grade(sliver).message


def test_copies_that_nobody_reads_do_not_make_up_for_plain_loads():
    unread = (
        "__shared__ uint4 unread[3][128]; for (int i = 0; i < 16; ++i) start_copy((half*)(unread[step % 3] + at), x);"
    )
    grade = built(
        "08_pipelines/build",
        "ring.cu",
        ["start_copy(tiles[step % 3][0]", "copy_now(tiles[step % 3][0]"],
        ["start_copy(tiles[step % 3][1]", "copy_now(tiles[step % 3][1]"],
        ["close_copy_group();", f"int at = 32 * threadIdx.y + lane; {unread} close_copy_group();"],
    )
    assert verdicts(grade) == [True] * 2 + [False] * 3
    assert re.search(r"without cp.async: [\d,]+, OVER", grade.message)


@pytest.mark.parametrize("memory", [f"{MARK} scratch float scores[N][N]", "__device__ float scores[64][64];"])
def test_scratch_memory_is_counted_however_it_is_declared(memory):
    is_line = memory.startswith(MARK)
    kernel = f"__global__ void add(float* x{', float* scores' * is_line}) {{ *(float*)scores = *x; }}"
    variant = read_draft(f"{MARK} residual\n{MARK} launch add<<<1, 1>>>\n{memory}\n{kernel}").variant
    assert 16384 <= Execution(case_for(variant, {"N": 64}, None)).count("scratch_bytes") < 17000


def test_a_pipeline_that_is_emptied_in_each_round_earns_part_of_the_points():
    grade = built("08_pipelines/build", "ring.cu", ["wait_for_copies<1>", "wait_for_copies<0>"])
    assert (verdicts(grade), grade.points, grade.out_of) == ([True] * 4 + [False], 4, 5)
    assert "before its last copy: 14, OVER" in grade.message


def test_copies_that_are_waited_for_at_once_overlap_nothing():
    grade = built("08_pipelines/build", "ring.cu", ["refill(step + 2);", "refill(step + 2); wait_for_copies<0>();"])
    assert verdicts(grade) == [True] * 3 + [False] * 2
    assert "copies in flight: 0, SHORT" in grade.message


def test_a_token_copy_in_flight_is_no_pipeline():
    token = "__shared__ uint4 unread[128]; start_copy((half*)(unread + 32 * threadIdx.y + lane), x, false);"
    wait = f"__syncthreads(); refill(step); {token} close_copy_group(); wait_for_copies<1>();"
    edits = ["refill(0);", ""], ["refill(1);", ""], ["refill(step + 2);", ""], ["wait_for_copies<1>();", wait]
    assert verdicts(built("08_pipelines/build", "ring.cu", *edits)) == [True] * 3 + [False] * 2


def test_dividing_by_a_reciprocal_is_a_product_outside_tensor_cores():
    source = PLAIN_HALVES.replace("SHOW", "").replace(
        "* float(w[blockIdx.x * K + k])", "/ (1 / float(w[blockIdx.x * K + k]))"
    )
    grade = gpt2lab.exercise("07_tensor_cores").grade(answer("07_tensor_cores", source))
    assert "outside tensor cores: 34,816, OVER" in grade.message


def test_waiting_for_everything_mends_the_race_and_not_the_pipeline():
    right = solved("08_pipelines")
    drained = right.replace(source=edited(right.source, [["<STAGES - 2>", "<0>"]]))
    grade = gpt2lab.exercise("08_pipelines").grade(drained)
    assert verdicts(grade) == [True, False]
    assert "NOT YET: The copies stay ahead of the tensor cores" in grade.message


@pytest.mark.parametrize(
    ("options", "extra", "words"),
    [("--set THREADS=1", "", "busiest thread: 15,360, OVER"), ("", "__syncthreads();", "block passes: 20, OVER")],
)
def test_the_race_is_mended_by_one_barrier(options, extra, words):
    source = solved("02_reductions").source.replace("return total;", f"{extra} return total;")
    assert words in gpt2lab.exercise("02_reductions").grade(answer("02_reductions", source, options)).message


def test_giving_up_the_order_of_the_patches_is_no_cure():
    grade = gpt2lab.exercise("09_scheduling").grade(solved("09_scheduling").replace(GROUP=1))
    assert re.search(r"4 consecutive blocks share theirs: [\d,]+, OVER", grade.message)


@pytest.mark.slow
def test_scores_in_local_memory_are_a_stored_matrix_too():
    grade = gpt2lab.exercise("13_flash_attention/build").grade(answer("13_flash_attention/build", ROW_OF_SCORES))
    assert verdicts(grade)[:4] == [True, True, True, False]
    assert "local memory a thread: 2,048, OVER" in grade.message


def test_a_fault_at_the_edges_costs_only_its_own_step():
    grade = built("06_bank_conflicts/build", "xor_tiles.cu", ["m < M && n < N", "true"])
    assert (verdicts(grade), grade.points) == ([True, False, True, True, True], 4)


def test_one_block_for_the_whole_gpu_is_not_within_reach():
    loop = "for (size_t at = 4 * threadIdx.x; at < N; at += 1024) {"
    edits = ["ceil(N / 1024), 256", "1, 256"], ["size_t at = 4 * thread_in_grid();", loop], ["at, v);", "at, v); }"]
    grade = built("03_bandwidth/build", "adamw.cu", *edits)
    assert verdicts(grade) == [True, True, True, False]
    assert re.search("estimated time: .* OVER the budget of 2 times adamw/vector's", grade.message)


def test_every_setting_must_be_right():
    grade = built("12_sweeps/build", "gelu.cu", ["blockIdx.x) * ITEMS", "blockIdx.x) * 4"])
    assert "ITEMS=1: " in grade.steps[1].message and not grade.steps[1].passed


@pytest.mark.parametrize(
    ("options", "line", "edit", "words"),
    [
        ("--tf32", "", ["Out(sum", "Out(1.0005f * sum"], "fails at M=8"),
        ("--min-arch 90", "", [], "must run on sm_80"),
        ("", "needs K == 16", [], "needs K == 16"),
        ("", "needs K < 1000", [], "needs K < 1000"),
    ],
)
def test_an_answer_cannot_loosen_its_check(options, line, edit, words):
    source = edited(solved("01_baseline").source, [edit] if edit else [])
    loose = answer("01_baseline", f"{MARK} {line}\n{source}" if line else source, options)
    grade = gpt2lab.exercise("01_baseline").grade(loose)
    assert not grade and words in grade.message


def disguised(source):
    code = re.sub(r"//.*", "", source)
    for number, name in enumerate(["x_tile", "w_tile", "sum", "row", "column", "first_k", "matmul", "bias", "k"]):
        code = re.sub(rf"\b{name}\b(?!/)", f"mine{number}", code)
    return "__device__ int unused(int a) { return 2 * a; }\n" + code.replace("  ", "\t").replace("; ", ";\n")


def restyled(source):
    code = re.sub(r"\+\+(\w+)", r"\1++", source).replace("size_t ", "long long ").replace("__restrict__", "")
    code = re.sub(r"\b(float|Out)\(([^()]*)\)", r"static_cast<\1>(\2)", code).replace("m < M", "M > m")
    return disguised(re.sub(r"([\w.]+) \* (\w+) ", r"\2 * \1 ", code))


@pytest.mark.parametrize("disguise", [disguised, restyled])
@pytest.mark.parametrize("name", ["tiled", "padded", "swizzled", "register"])
def test_a_shipped_kernel_is_known_under_other_names(name, disguise):
    copy = gpt2lab.variant("matmul", name)
    copy = copy.replace(name="own_work", source=disguise(copy.source))
    grade = next(gpt2lab.exercise("06_bank_conflicts/build").grade_by_steps(copy))
    assert grade.shipped == f"matmul/{name}" and f"the lab's own matmul/{name}" in grade.message


def test_a_shipped_kernel_is_known_when_it_is_included():
    copy = answer("08_pipelines", '#include "matmul/pipelined.cu"')
    assert next(gpt2lab.exercise("08_pipelines").grade_by_steps(copy)).shipped == "matmul/pipelined"


def test_a_library_may_not_do_the_work():
    grade = gpt2lab.exercise("07_tensor_cores/build").grade(gpt2lab.variant("matmul", "cutlass"))
    assert not grade and "without CUB, Thrust and CUTLASS" in grade.message
