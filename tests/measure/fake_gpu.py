"""A GPU whose times are made up, so that everything around the timing can be tested with none."""

import types
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from gpt2lab import Benchmark, Config, random_model
from gpt2lab.measure import instruments, sources
from gpt2lab.measure import sweeping as sweep
from gpt2lab.measure.estimate.rates import PUBLISHED
from gpt2lab.measure.kernel import benchmark
from gpt2lab.measure.kernel.nsight import _STALLS
from gpt2lab.measure.kernel.resources import Footprint
from gpt2lab.measure.modelled import weightless_model
from gpt2lab.measure.recorded import jobs, own_jobs, store
from gpt2lab.measure.recorded import recorder as recorder_module
from gpt2lab.measure.recorded.entries import Header
from gpt2lab.measure.results import Ceilings, Traffic
from gpt2lab.measure.whole_model import ablation, workloads
from gpt2lab.measure.whole_model.decode_study import DecodeStudy, Form
from gpt2lab.measure.whole_model.peers import PEER, PeerTime
from gpt2lab.measure.whole_model.timeline import Timeline, from_timestamps, spans_from
from gpt2lab.measure.whole_model.workloads import WORKLOADS, Workload, WorkloadTime
from gpt2lab.model.megakernel import MEGAKERNEL
from gpt2lab.model.megakernel_sizing import Sizing
from gpt2lab.ops.catalogue import op_of
from gpt2lab.ops.stored.fingerprint import Fingerprint
from gpt2lab.runtime.shapes import ShapeDevice

NAME = "Fake H100"
TINY = Config(layers=1, heads=1, width=64, context=64, vocabulary=128)
CEILINGS = Ceilings(
    gpu=NAME,
    gigabytes_per_second=3000.0,
    teraflops={"float32": 50.0, "float16": 700.0},
    theoretical_gigabytes_per_second=3300.0,
    theoretical_teraflops={"float32": 60.0, "float16": 1000.0},
)
FOOTPRINT = Footprint(
    registers=32,
    spill_bytes=0,
    shared_bytes=8192,
    instructions=500,
    occupancy=0.625,
    waves=2.345678,
    loads={"global": 2},
)


class FakeGpu:
    """`microseconds` can be replaced; `timed` lists the trials so far."""

    def __init__(self, patch):
        self._patch = patch
        self.timed = []
        self.device = ShapeDevice("sm_90a", compiles=True)
        self.device.name, self.device.description = "cuda", NAME
        self.microseconds = lambda trial: 2 + trial.least_bytes / 2e6 + op_of(trial.variant).flops(trial.shape) / 3e8
        self.plug(True)
        for module in benchmark, instruments, sources, sweep, recorder_module, ablation, own_jobs:
            patch.setattr(module, "gpu", lambda: self.device)
        for module in instruments, sources, sweep, jobs, own_jobs:
            patch.setattr(module, "time_case", self._time)
        for module in instruments, sources, jobs:
            patch.setattr(module, "live_ceilings", lambda: CEILINGS)
        for module in sources, jobs:
            patch.setattr(module, "live_rates", lambda: replace(PUBLISHED["H100"], gpu=NAME, origin="live"))

    def plug(self, present):
        for module in sources, recorder_module:
            self._patch.setattr(module, "why_no_gpu", lambda: None if present else "this machine has no NVIDIA driver.")

    def compile_nothing(self):
        """For whole recordings, whose hundreds of kernels would take minutes."""
        patch = self._patch
        header = Header(gpu=NAME, architecture="sm_90a", driver="CUDA 13.0", nvrtc="13.0", date="2026-01-01")
        patch.setattr(sweep, "compile_ahead", lambda cases, progress: [[] for _ in cases])
        patch.setattr(recorder_module, "_compile_ahead", lambda kernels: None)
        patch.setattr(recorder_module, "fingerprints", fingerprints_of_source)
        patch.setattr(Workload, "time", lambda workload, model: WorkloadTime(microseconds=200, spread=1, gpu=NAME))
        patch.setattr(workloads, "cached_weights", lambda repository: "a file")
        patch.setattr(jobs, "load", lambda *_: None)
        patch.setattr(jobs, "time_peers", made_up_peers)
        patch.setattr(recorder_module, "_this_machine", lambda: header)
        patch.setattr(recorder_module, "_prepare", lambda group: None)
        patch.setattr(recorder_module, "traffic_many", lambda cases: [counted(case) for case in cases])
        patch.setattr(sweep, "footprint", lambda launches, card: FOOTPRINT)
        patch.setattr(
            sweep,
            "estimate_case",
            lambda trial, _: SimpleNamespace(microseconds=sum(trial.variant.settings.values()) / 7),
        )
        for module in jobs, own_jobs:
            patch.setattr(module, "footprint_here", lambda trial: FOOTPRINT)
        patch.setattr(own_jobs, "traffic_many", lambda cases: [counted(case) for case in cases])
        patch.setattr(jobs, "timeline", made_up_timeline)
        patch.setattr(jobs, "study", made_up_study)
        patch.setattr(jobs, "random_model", lambda *_, **__: random_model(TINY, device="emulator"))
        patch.setattr(ablation, "compile_models", lambda *_, **__: None)
        patch.setattr(own_jobs, "random_model", lambda config, **_: outline(config))
        for module in ablation, own_jobs:
            patch.setattr(module, "time_prefill", model_microseconds)
            patch.setattr(module, "time_decode", model_microseconds)

    def _time(self, trial):
        self.timed.append(trial)
        microseconds = self.microseconds(trial)
        return Benchmark(
            **trial.identity,
            settings=trial.variant.settings,
            l2=trial.l2,
            alignment=trial.alignment,
            microseconds=microseconds,
            spread=microseconds / 77,
            gigabytes_per_second=trial.least_bytes / microseconds / 1e3,
            teraflops=op_of(trial.variant).flops(trial.shape) / microseconds / 1e6,
            gpu=NAME,
        )


def outline(config):
    """A model with no weights, as an H100 would plan it."""
    return weightless_model(config, "sm_90a")


def model_microseconds(model, *_):
    """Naive matmul costs 900 and naive attention 90; any other kernel for either, 5."""
    kernels = model.plan.prefill
    return (900 if kernels["matmul"] == "naive" else 5) + (90 if kernels["attention"] == "naive" else 5)


def fingerprints_of_source(listings):
    return [Fingerprint(listing.architecture, listing.source_hash) for listing in listings]


def made_up_peers(parts):
    kernels = ["sdpa/FLASH_ATTENTION", "sdpa/CUDNN_ATTENTION", "torch/cross_entropy"]
    names = kernels if parts == ["ops"] else [f"{PEER}/{name}" for name in WORKLOADS]
    return {name: PeerTime(name=name, microseconds=500, rates={}, gpu=NAME, pytorch="2.11.0+cu130") for name in names}


def counted(case):
    sums = ["global_load_sectors", "global_store_sectors", "shared_load_wavefronts", "shared_store_wavefronts"]
    return Traffic(
        **case.identity,
        **dict.fromkeys([*sums, "bank_conflicts", "dram_read_bytes", "dram_write_bytes"], case.least_bytes),
        alignment=case.alignment,
        origin="counted",
        gpu=NAME,
        least_bytes=case.least_bytes,
        launches=1,
        l2_hit_rate=2 / 3,
        occupancy=1 / 3,
        stalls=dict.fromkeys(_STALLS, 1 / 13),
    )


def made_up_timeline(model, phase, batch, tokens):
    labels = ["norm1: layernorm/naive"] * (172 if model.plan.decoder == "recompute" else 88)
    if (phase, model.plan.decoder) == ("decode", "megakernel"):
        labels = [
            f"{stage}: decoder/megakernel" for stage in Sizing(MEGAKERNEL, model.config, model.weights.device).stages
        ]
    spans = spans_from(labels, [[100 / 7] * len(labels)])
    sizes = {"phase": phase, "batch": batch, "tokens": tokens}
    return Timeline(
        model="random", **sizes, precision=model.precision, spans=spans, microseconds=1, overhead=1, gpu=NAME
    )


def made_up_notes(blocks, stages):
    """Stage s lasts a microsecond, and block b is 10 b ns late. Only the first two blocks have keys."""
    block, stage, moment = np.indices((blocks, len(stages), 3))
    notes = (2**60 + 1000 * stage + 200 * moment + 10 * block).astype(np.uint64)
    notes[:, [0, -1], 0] = 0
    notes[2:, np.array(stages) == "attention", :2] = 0
    return notes


def made_up_study(model, progress):
    stages = Sizing(MEGAKERNEL, model.config, model.weights.device).stages
    return DecodeStudy(
        config=model.config,
        prompt=128,
        new_tokens=256,
        decoders={"cached": 800.0, "graph, no overlap": 400.0, "graph": 300.0, "megakernel": 200.0},
        launches=88,
        least_bytes=300_000_000,
        floor_microseconds=100.0,
        handoffs={"a kernel in a graph": 2.0, "mail": 1.0},
        forms=(
            Form(name="a ring of 2 slots", settings={"MOST_SLOTS": 2}, microseconds=300.0),
            Form(name="half the SMs", settings={"MOST_BLOCKS": 2}, failure="It gave up."),
        ),
        sampling={"greedy": 200.0, "with top-k 50": 220.0},
        stopwatch=from_timestamps(made_up_notes(4, stages), stages, 256),
        gpu=NAME,
    )


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    """Empty ones, in place of the user's own and of the shipped recordings."""
    monkeypatch.setenv("GPT2LAB_DATA", str(tmp_path / "own"))
    monkeypatch.setattr(store, "SHIPPED", tmp_path / "shipped")
    return types.SimpleNamespace(own=tmp_path / "own", shipped=tmp_path / "shipped")


@pytest.fixture
def fake_gpu(monkeypatch):
    return FakeGpu(monkeypatch)


@pytest.fixture
def recorder(fake_gpu):
    fake_gpu.compile_nothing()
    return fake_gpu
