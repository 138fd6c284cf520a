"""Estimates against what an H100 measured and counted."""

import json
import time
from types import SimpleNamespace

import pytest

from gpt2lab import estimate, measure, variant
from gpt2lab.measure.estimate.estimator import estimate_case
from gpt2lab.measure.estimate.explanation import MEDIAN_ERROR, USUAL_ERROR
from gpt2lab.measure.estimate.rates import PUBLISHED
from gpt2lab.measure.kernel.case import case_for
from gpt2lab.runtime.emulated import Emulator
from scripts import estimate_errors


@pytest.fixture(scope="module")
def h100():
    return measure.load_recording("H100", own=False)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("matmul/pipelined", "head"),
        ("matmul/rasterized", "head"),
        ("classifier/warp", "gradients"),
        ("classifier/block", "gradients"),
    ],
)
def test_dram_bytes_follow_the_order_of_blocks_and_a_second_read(h100, name, shape):
    kernel = variant(*name.split("/"))
    guess, counted = estimate(kernel, shape).traffic, h100.traffic(kernel, shape=shape)
    assert guess.dram_read_bytes == pytest.approx(counted.dram_read_bytes, rel=0.2)
    assert guess.dram_write_bytes == pytest.approx(counted.dram_write_bytes, rel=0.2)


@pytest.mark.parametrize("name", ["matmul/wgmma", "attention/flash_hopper"])
def test_hopper_s_kernels_are_near_their_recorded_times(h100, name):
    kernel = variant(*name.split("/"))
    assert 1 / 1.3 < estimate(kernel).microseconds / h100.benchmark(kernel).microseconds < 1.3


@pytest.mark.slow
def test_the_shipped_kernels_are_near_their_recorded_times():
    errors = estimate_errors.errors_of(estimate_errors.shipped_pairs())
    assert errors.median <= 1.12 and errors.nine_in_ten <= 1.4 and errors.in_order >= 0.97


@pytest.mark.slow
def test_every_learner_s_kernel_is_estimated_in_time_and_within_the_stated_error():
    for case in estimate_errors.learners_cases():
        began = time.process_time()
        assert 1 < estimate_case(case, PUBLISHED["H100"]).microseconds < 1e6, case
        assert time.process_time() - began < 20, case
    for gpu, pairs in estimate_errors.kept_pairs():
        errors = estimate_errors.errors_of(pairs)
        assert errors.median <= MEDIAN_ERROR and errors.nine_in_ten <= USUAL_ERROR and errors.in_order >= 0.9, gpu


def test_a_wrong_kernel_gets_no_time_and_the_other_learners_keep_theirs(monkeypatch, tmp_path, capsys):
    """The emulator stands in for the GPU."""
    right = variant("gelu", "naive")
    wrong = right.replace(name="wrong", source=right.source.replace("] =", "] +="))
    stand_ins = {
        "LEARNERS": tmp_path,
        "learners_cases": lambda: [case_for(each, {"N": 64}) for each in (wrong, right)],
        "shipped_cases": list,
        "gpu": Emulator,
        "gpu_is_lost": lambda: False,
        "time_unchecked": lambda case: SimpleNamespace(microseconds=3.0),
    }
    for name, value in stand_ins.items():
        monkeypatch.setattr(estimate_errors, name, value)
    assert estimate_errors.time_learners() == 1
    assert "gelu/wrong" in capsys.readouterr().err
    (kept,) = tmp_path.iterdir()
    assert json.loads(kept.read_bytes())["microseconds"] == {"gelu/naive in float16 at N=64": 3.0}
