"""Recordings with made-up times, and a made-up GPU, for the views that show times."""

import shutil
import types

import pytest

from gpt2lab.measure import sources
from gpt2lab.measure.model_results import PhaseTime
from gpt2lab.measure.recorded import jobs
from gpt2lab.measure.recorded.recorder import record
from gpt2lab.ops.catalogue import op_named
from gpt2lab.views import alike
from tests.measure.fake_gpu import FakeGpu, counted, model_microseconds, outline


def slower_down_the_ladder(trial):
    """1 us for each MFLOP or MB on the top rung, 2 on the one below, and so on."""
    op = op_named(trial.variant.op)
    rungs_above = [each.name for each in reversed(op.variants)].index(trial.variant.name)
    return (1 + rungs_above) * (1 + (trial.least_bytes + op.flops(trial.shape) / 100) / 1e6)


@pytest.fixture(scope="session")
def recording_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("recording") / "fake.json"
    with pytest.MonkeyPatch.context() as patch:
        fake = FakeGpu(patch)
        fake.compile_nothing()
        fake.microseconds = slower_down_the_ladder
        patch.setattr(jobs, "random_model", lambda config, **_: outline(config))
        record(path, parts=["kernels", "counters", "ablation"], progress=False)
    return path


@pytest.fixture
def recorded(recording_file, folders, monkeypatch):
    """A machine with no GPU and one recording, whose file this is."""
    monkeypatch.setattr(sources, "why_no_gpu", lambda: "this machine has no NVIDIA driver.")
    folders.shipped.mkdir()
    return shutil.copyfile(recording_file, folders.shipped / "fake.json")


@pytest.fixture
def quick_models(monkeypatch):
    """A whole model's estimate is a made-up one. It lists the models that got one."""
    asked = []

    def estimate(model, workload, rates):
        asked.append(model)
        return PhaseTime(model_microseconds(model) * workload.batch, "estimated", rates.gpu)

    monkeypatch.setattr(alike, "estimated_phase", estimate)
    return asked


@pytest.fixture
def live(recorded, monkeypatch):
    """The same machine with a T4, which cannot run every kernel. `profiled` lists each run of the profiler."""
    fake = FakeGpu(monkeypatch)
    fake.microseconds = slower_down_the_ladder
    fake.device.capability = 75
    profiled = []
    replacements = {
        "time_prefill": model_microseconds,
        "time_decode": model_microseconds,
        "_random_model": outline,
        "traffic_many": lambda cases: profiled.append(cases) or list(map(counted, cases)),
    }
    for name, replacement in replacements.items():
        monkeypatch.setattr(sources, name, replacement)
    return types.SimpleNamespace(timed=fake.timed, profiled=profiled)
