"""What an estimate counts, what it makes of that, and what it refuses."""

import json
import time

import pytest

import gpt2lab
from gpt2lab import KernelError, LabError, estimate, measure, variant
from gpt2lab.cli import main
from gpt2lab.measure.estimate import estimator
from gpt2lab.measure.estimate.rates import PUBLISHED

COUNTS = "global_load_sectors", "global_store_sectors", "shared_load_wavefronts", "bank_conflicts", "atomics"
RESIDUAL = 'extern "C" __global__ void residual(float* x, const Real* branch, size_t N)'
INDEX = "size_t i = size_t(blockIdx.x) * blockDim.x + threadIdx.x;"


@pytest.fixture
def residual(tmp_path):
    def make(body, launch="ceil(N / 256), 256"):
        path = tmp_path / "mine.cu"
        lines = f"// gpt2lab: residual --precision float32\n// gpt2lab: launch residual<<<{launch}>>>\n"
        path.write_text(f"{lines}{RESIDUAL} {{\n{body}\n}}\n")
        return gpt2lab.load_variant(path)

    return make


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("matmul/tiled", (100, 200, 75)),  # edge blocks on two sides
        ("softmax/block", (3, 208)),  # every row has other work
        ("attention/flash_simt", (1, 150, 1, 32)),
        ("classifier/warp", (3, 50257, 50304)),  # laps are passed over
        ("gelu/naive", (5000 * 256 + 7,)),  # so are blocks
    ],
)
def test_a_sample_counts_what_the_whole_launch_does(name, shape):
    kernel = variant(*name.split("/"))
    sampled, whole = estimate(kernel, shape, gpu="A100").traffic, gpt2lab.traffic(kernel, "emulator", shape=shape)
    for count in COUNTS:
        assert getattr(sampled, count) == pytest.approx(getattr(whole, count), rel=0.08), count
    assert {each.line for each in sampled.lines} == {each.line for each in whole.lines}


def test_one_warp_for_the_whole_gpu_is_bound_by_latency_and_quick_to_estimate(residual):
    slow = residual("for (size_t i = threadIdx.x; i < N; i += 32)\n  x[i] += branch[i];", "1, 32")
    began = time.process_time()
    guess = estimate(slow, (1 << 27,))
    assert time.process_time() - began < 10
    assert guess.bottleneck == "latency" and "fills only 1 of 132" in guess.explanation
    assert guess.traffic.global_load_sectors == pytest.approx(2 * (1 << 27) / 8, rel=0.001)
    assert guess.lines[0].text == "x[i] += branch[i];"
    assert guess.microseconds > 100 * estimate(variant("residual", "naive"), (1 << 27,), "float32").microseconds


def test_doubles_cost_little_on_an_h100_and_much_on_a_t4(residual):
    body = "double d = branch[i];\nfor (int k = 0; k < 16; ++k) d = d * (1 + 1e-9 * d);\nx[i] += d;"
    doubles = residual(f"{INDEX}\nif (i >= N) return;\n{body}")
    assert estimate(doubles, gpu="T4").bottleneck == "float64"
    assert estimate(doubles, "beyond L2").bottleneck == "DRAM"


def test_blocks_of_one_thread_are_bound_by_their_starts(residual):
    assert estimate(residual("x[blockIdx.x] += branch[blockIdx.x];", "N, 1")).bottleneck == "block starts"


def test_atomics_on_one_address_take_turns(residual):
    body = f"{INDEX}\nif (i < N) {{ x[i] += branch[i]; atomicMax(&largest, int(branch[i])); }}"
    kernel = residual(body)
    guess = estimate(kernel.replace(source="__device__ int largest;\n" + kernel.source))
    assert guess.bottleneck == "atomics" and guess.traffic.atomics == guess.shape["N"]


def test_a_counter_that_deals_out_the_work_is_shared_with_the_blocks_that_were_not_sampled(residual):
    body = """__shared__ unsigned tile;
    while (true) {
      __syncthreads();
      if (threadIdx.x == 0) tile = atomicInc(&next, (N + 255) / 256 + gridDim.x - 1);
      __syncthreads();
      size_t i = size_t(tile) * 256 + threadIdx.x;
      if (size_t(tile) * 256 >= N) return;
      if (i < N) x[i] += branch[i];
    }"""
    kernel = residual(body, "264, 256")
    guess = estimate(kernel.replace(source="__device__ unsigned next;\n" + kernel.source))
    assert guess.traffic.global_store_sectors == pytest.approx(guess.shape["N"] / 8, rel=0.1)


def test_a_warm_l2_spares_dram_only_where_the_arrays_fit():
    kernel = variant("residual", "vector")
    warm, cold = (estimate(kernel, (1 << 20,), l2=l2).limits for l2 in ("warm", "cold"))
    assert "DRAM" not in warm and cold["DRAM"] > 3
    assert estimate(kernel, (1 << 20,), gpu="T4").bottleneck == "DRAM"


def test_an_array_that_is_read_in_wide_and_narrow_pieces_is_read_whole():
    guess = estimate(variant("quantized_matvec", "vector"), "head", gpu="T4").traffic
    assert guess.dram_read_bytes == pytest.approx(guess.least_bytes, rel=0.05)


def test_a_few_blocks_more_cost_a_whole_wave():
    pipelined = variant("matmul", "pipelined")
    full, over = (estimate(pipelined, (128 * rows, 128, 3072)) for rows in (132, 133))
    assert "last wave" not in full.limits and "last wave" in over.limits
    assert over.microseconds > 1.2 * full.microseconds


def test_the_same_arguments_give_the_same_estimate_without_a_second_sample(monkeypatch):
    first = estimate(variant("gelu", "vector"))
    monkeypatch.setattr(estimator, "_estimate", None)
    assert estimate(variant("gelu", "vector")) == first
    assert first.origin == first.traffic.origin == "estimated" and "estimated, H100" in str(first)


def test_an_edit_gets_its_own_estimate_and_a_wrong_kernel_none(residual):
    right = estimate(residual(f"{INDEX}\nif (i < N) x[i] += branch[i];"))
    assert estimate(residual(f"{INDEX}\nif (i < N) atomicAdd(x + i, branch[i]);")) != right
    with pytest.raises(KernelError, match="A wrong kernel gets no time"):
        estimate(residual(f"{INDEX}\nif (i < N) x[i] -= branch[i];"))


@pytest.mark.parametrize("gpu", PUBLISHED)
def test_every_card_gives_a_time_and_says_whether_it_was_checked(gpu):
    guess = estimate(variant("residual", "vector"), (1 << 27,), gpu=gpu.lower())
    assert (
        guess.gpu == gpu
        and guess.bottleneck == "DRAM"
        and ("unchecked" in guess.error) == (gpu not in ("H100", "H200"))
    )
    floor = guess.traffic.least_bytes / PUBLISHED[gpu].dram_gigabytes_per_second / 1e3
    assert floor <= guess.microseconds < 1.3 * floor


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: estimate(variant("matmul", "cublas")), "library's kernel"),
        (lambda: estimate(variant("matmul", "wgmma"), gpu="A100"), "needs a GPU of sm_90"),
        (lambda: estimate(variant("gelu", "naive"), gpu="Voodoo"), "no card named 'Voodoo'"),
        (lambda: estimate(variant("gelu", "naive"), gpu=100), "named by a str"),
        (lambda: estimate(variant("gelu", "naive"), (1 << 38,)), "run out of memory"),
        (lambda: estimate("naive"), "Expected a Variant"),
    ],
)
def test_a_mistake_names_its_cause(call, words):
    with pytest.raises(LabError, match=words):
        call()


def test_a_sweep_of_your_own_kernel_is_estimated_for_any_card():
    mine = variant("layernorm", "block").replace(name="mine")
    result = measure.sweep(mine, parameters={"THREADS": [96, 128, 1024]}, gpu="A40", progress=False)
    wrong, good, large = result.rows
    assert (result.origin, result.gpu, result.best) == ("estimated", "A40", good)
    assert wrong.failure and good.microseconds is None and large.predicted_microseconds > good.predicted_microseconds
    assert "estimated us" in str(result)
    with pytest.raises(LabError, match="this one is estimated"):
        measure.sweep(variant("gelu", "naive"), gpu="T4", save=True)


def test_the_command_gives_text_or_json(capsys):
    assert main(["estimate", "matmul=tiled", "--precision", "float32"]) == 0
    assert "of its wavefronts are bank conflicts" in capsys.readouterr().out
    assert main(["estimate", "gelu=vector", "--gpu", "T4", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["bottleneck"] == "DRAM"
