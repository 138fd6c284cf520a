"""What `try_out` does on a GPU, with a stand-in for the card."""

import dataclasses
from pathlib import Path

import pytest

import gpt2lab
from gpt2lab.course import ranking
from gpt2lab.course.kernel_files import MARK, read_draft
from gpt2lab.ops.catalogue import op_of

SOURCE = f"{MARK} gelu --like naive\n" + gpt2lab.variant("gelu", "naive").source


@pytest.fixture
def sent_to_gpu(sent_to_gpu, monkeypatch):
    def benchmark(variant, shape, precision):
        time = {"naive": 30.0, "vector": 10.0, "mine": 20.0}[variant.name]
        figures = {"microseconds": time, "spread": 0.0, "gigabytes_per_second": 1.0, "teraflops": 1.0}
        shape = op_of(variant).shape((8,))
        return gpt2lab.Benchmark(
            op="gelu", variant=variant.name, shape=shape, precision=precision, l2="warm", gpu="Fake", **figures
        )

    monkeypatch.setattr(ranking, "benchmark", benchmark)
    monkeypatch.setattr(ranking, "why_no_gpu", lambda: None)
    ranking._rung.cache_clear()
    yield sent_to_gpu
    ranking._rung.cache_clear()


def test_it_is_ranked_by_time(sent_to_gpu):
    result = ranking.try_out(read_draft(SOURCE).variant)
    assert [each.device for each in result.checks] == ["emulator", "cuda"]
    assert [row["variant"] for row in result.rows()] == ["vector", "mine", "naive"]
    assert result.findings()[:2] == ["By time it is number 2 of 3.", "It is 1.50 times as fast as naive."]


def test_what_the_emulator_faults_never_reaches_the_gpu(sent_to_gpu):
    result = ranking.try_out(read_draft(SOURCE.replace("index < N", "true")).variant)
    assert (result.passed, result.rungs, sent_to_gpu) == (False, (), [])


def test_what_the_emulator_cannot_run_is_left_to_the_gpu(sent_to_gpu):
    source = SOURCE.replace("float value =", "float value = (clock64() < 0) +")
    result = ranking.try_out(read_draft(source).variant)
    assert [each.device for each in result.checks] == ["cuda"]
    assert result.rows()[1]["global sectors"] == "-"
    assert "races go unseen" in result.checks[0].message


def test_the_readme_s_kernel_is_ranked_as_it_shows(monkeypatch):
    readme = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8")
    monkeypatch.setattr(ranking, "why_no_gpu", lambda: "there is none.")
    result = ranking.try_out(read_draft(readme.split("```cuda\n")[1].split("```")[0]).variant, gpu="T4")
    shown = [line.split() for line in readme.split("bound by\n")[1].splitlines()[:3]]
    for rung, (_, time, limit) in zip(result.rungs, shown, strict=True):
        assert rung.estimate.microseconds == pytest.approx(float(time.replace(",", "")), rel=0.1)
        assert rung.estimate.bottleneck == limit and rung.benchmark is None
    assert result.rungs[-1].estimate.explanation in readme and "measured us" not in result.rows()[0]


def test_a_kernel_declared_for_hopper_is_emulated_as_an_h100(sent_to_gpu):
    mine = dataclasses.replace(read_draft(SOURCE).variant, min_arch=90, max_arch=90)
    result = ranking.try_out(mine)
    assert [each.device for each in result.checks] == ["emulator", "cuda"] and "H100" in result.checks[0].message
    assert all(rung.sectors for rung in result.rungs)
