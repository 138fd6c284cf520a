"""The process that checks edited kernels. With no GPU it is tested on the emulator."""

import os

import pytest

import gpt2lab
from gpt2lab.measure.kernel import check, isolated
from gpt2lab.measure.kernel.case import case_for
from gpt2lab.measure.kernel.isolated import is_edited, run_isolated

GELU = gpt2lab.variant("gelu", "naive")
ENDLESS = "while (float(((volatile unsigned short*)x)[0]) < 1e9f) { y[index] = Real(float(y[index]) + 1.0f); }\n"


def edited(old, new):
    assert old in GELU.source
    return GELU.replace(name="mine", source=GELU.source.replace(old, new))


def cases(variant, *sizes):
    return [case_for(variant, (size,)) for size in sizes]


def test_only_source_and_launch_are_edits():
    assert not is_edited(GELU.replace(name="other", THREADS=64))
    assert is_edited(edited("0.5f", "0.50f"))
    assert is_edited(GELU.replace(launch=lambda call: None))


def test_it_stops_at_the_first_failure_and_remembers(monkeypatch):
    unguarded = edited("index < N", "true").replace(THREADS=32)
    right, wrong = run_isolated(cases(unguarded, 64, 7, 32), "emulator")
    assert right.failure is None
    assert 0 < right.error < 2e-3
    assert "Out of bounds at gelu/mine.cu:" in wrong.failure

    monkeypatch.setattr(isolated, "_run_worker", None)
    assert run_isolated(cases(unguarded, 64, 7, 32), "emulator")[1] is wrong
    assert run_isolated(cases(edited("index < N", "true").replace(THREADS=32), 64), "emulator") == [right]


def test_a_sweep_shares_a_process_up_to_each_failure(monkeypatch):
    unguarded, workers, run_worker = edited("index < N", "1"), [], isolated._run_worker
    monkeypatch.setattr(isolated, "_run_worker", lambda *job: workers.append(job) or run_worker(*job))
    swept = [case_for(unguarded.replace(THREADS=threads), (96,)) for threads in (32, 64, 96, 48)]
    isolated.run_ahead(swept, "emulator")
    assert [run_isolated([each], "emulator")[0].failure is None for each in swept] == [True, False, True, True]
    assert len(workers) == 2


def test_an_endless_kernel_is_stopped(monkeypatch):
    monkeypatch.setattr(isolated, "KERNEL_SECONDS", 0.5)
    (outcome,) = run_isolated(cases(edited("float value", ENDLESS + "float value"), 7), "emulator")
    assert "still running after 0.5 s" in outcome.failure


def test_a_worker_that_dies_is_an_error_and_no_verdict():
    pytest.importorskip("cloudpickle")
    with pytest.raises(gpt2lab.LabError, match="stopped with status 3"):
        run_isolated(cases(GELU.replace(launch=lambda call: os._exit(3)), 7), "emulator")


def test_check_sends_an_edited_kernel_away_on_a_gpu(monkeypatch, sent_to_gpu):
    monkeypatch.setattr(check, "run_isolated", lambda cases, device: run_isolated(cases, "emulator"))
    verdict = gpt2lab.check(edited("0.5f", "0.6f"), "cuda", shape=(64,))
    assert (verdict.passed, verdict.device, verdict.cases) == (False, "cuda", 1)
    assert verdict.error == pytest.approx(0.2, abs=0.01)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("old", "new", "words"),
    [("y[index] =", "y[index + (1ull << 40)] =", "faulted"), ("float value", ENDLESS + "float value", "still running")],
)
def test_the_gpu_survives(monkeypatch, old, new, words):
    monkeypatch.setattr(isolated, "KERNEL_SECONDS", 1.0)
    verdict = gpt2lab.check(edited(old, new), "cuda", shape=(64,))
    assert not verdict
    assert words in verdict.message
    assert gpt2lab.check(GELU, "cuda", shape=(64,))
