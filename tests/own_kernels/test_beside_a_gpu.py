"""On a machine with a GPU, the emulator judges an edited kernel too."""

import pytest

import gpt2lab
from gpt2lab.course import ranking
from gpt2lab.course.inherited import Inherited
from gpt2lab.course.kernel_files import MARK, read_draft
from gpt2lab.measure.kernel import benchmark, check
from gpt2lab.measure.kernel.case import case_for

GELU = gpt2lab.variant("gelu", "naive")
MINE = GELU.replace(name="mine", source=GELU.source + "\n")
BLOCK = gpt2lab.variant("layernorm", "block")
RACY = BLOCK.replace(name="racy", source=BLOCK.source.replace("__syncthreads();", ""))


@pytest.mark.parametrize("device", ["auto", "cuda"])
@pytest.mark.parametrize("shape", [None, (2, 768), "beyond L2"])
def test_a_race_that_the_gpu_hides_fails(sent_to_gpu, device, shape):
    verdict = gpt2lab.check(RACY, device, shape=shape)
    assert (verdict.passed, verdict.device) == (False, "emulator")
    assert "layernorm/racy.cu" in verdict.message


def test_a_race_gets_no_time(sent_to_gpu):
    with pytest.raises(gpt2lab.KernelError, match=r"gets no time.* on the emulator of an H100 fails"):
        benchmark.time_case(case_for(RACY, "beyond L2"))


def test_a_right_kernel_passes_on_both(sent_to_gpu):
    verdict = gpt2lab.check(MINE, shape=(64,))
    assert (verdict.passed, verdict.device, sent_to_gpu) == (True, "cuda", [MINE])
    assert "passes in the emulator too" in verdict.message


@pytest.mark.parametrize(
    "changes",
    [
        {"source": GELU.source + '\n#if __CUDA_ARCH__ < 900\n#error "Hopper only"\n#endif\n'},
        {"launch": Inherited(GELU.launch, shared_bytes="200000")},
    ],
    ids=["a newer architecture", "more shared memory"],
)
def test_the_emulator_stands_for_the_card_at_hand(sent_to_gpu, changes):
    verdict = gpt2lab.check(GELU.replace(name="mine", **changes), shape=(64,))
    assert (verdict.passed, verdict.device) == (True, "cuda")
    assert "passes in the emulator too" in verdict.message


@pytest.mark.parametrize("condition", [">= 900", "< 900"])
def test_a_race_in_the_code_for_one_card_fails(sent_to_gpu, condition):
    source = f"#if __CUDA_ARCH__ {condition}\n#define __syncthreads()\n#endif\n{BLOCK.source}"
    verdict = gpt2lab.check(BLOCK.replace(name="racy", source=source), shape=(2, 768))
    assert (verdict.passed, verdict.device) == (False, "emulator")
    assert ("of an H100" in verdict.message) == (condition == ">= 900")


def test_the_gpu_alone_judges_what_the_emulator_cannot_start(sent_to_gpu):
    verdict = gpt2lab.check(GELU.replace(name="mine", source=GELU.source.replace("0.5f", "clock()")), shape=(64,))
    assert (verdict.passed, verdict.device) == (True, "cuda")
    assert "the GPU alone decides" in verdict.message


def test_a_shape_that_the_emulator_cannot_start_does_not_excuse_the_others(sent_to_gpu):
    greedy_at_one_row = Inherited(BLOCK.launch, shared_bytes="300000 // M")
    verdict = gpt2lab.check(RACY.replace(launch=greedy_at_one_row))
    assert (verdict.passed, verdict.device) == (False, "emulator")
    assert verdict.shape["M"] > 1


@pytest.fixture
def header(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "factor.cuh"


WITH_HEADER = '#include "factor.cuh"\n' + GELU.source.replace("0.5f", "FACTOR")


def test_a_verdict_is_remembered_until_a_header_is_edited(sent_to_gpu, monkeypatch, header):
    mine = GELU.replace(source=WITH_HEADER)
    header.write_text("#define FACTOR 0.5f\n")
    assert gpt2lab.check(mine, shape=(64,))
    with monkeypatch.context() as patch:
        patch.setattr(check, "run_case", None)
        assert gpt2lab.check(mine, shape=(64,))
    header.write_text("#define FACTOR 0.6f\n")
    assert "should be" in gpt2lab.check(mine, shape=(64,)).message


def test_counts_are_not_remembered_across_an_edit_of_a_header(sent_to_gpu, monkeypatch, header):
    monkeypatch.setattr(ranking, "benchmark", lambda *_, **__: None)
    mine, sectors = read_draft(f"{MARK} gelu --like naive\n{WITH_HEADER}").variant, []
    for factor in "0.5f", "(0.5f + 0.0f * float(x[N - 1 - index]))":
        header.write_text(f"#define FACTOR {factor}\n")
        sectors += [rung.sectors for rung in ranking.try_out(mine).rungs if rung.variant == "mine"]
    assert sectors[0] < sectors[1]
