import dataclasses
from types import SimpleNamespace

import pytest

import gpt2lab
from gpt2lab.cli import figures as figures_module
from gpt2lab.measure import WorkloadTime
from gpt2lab.measure.whole_model.workloads import WORKLOADS, Workload
from gpt2lab.ops.catalogue import op_named
from gpt2lab.runtime.detection import gpu, why_no_gpu
from gpt2lab.runtime.emulated import Emulator

NAIVE = gpt2lab.variant("gelu", "naive")


def test_list_shows_every_variant(cli):
    rows = [line.split()[:2] for line in cli("list").out.splitlines()[2:]]
    assert rows == [[variant.op, variant.name] for variant in gpt2lab.variants()]
    assert [row["idea"] for row in cli("list", "matmul", "--json").json] == [v.idea for v in gpt2lab.variants("matmul")]


def test_check_runs_every_precision(cli, kernel_device):
    outcome = cli("check", "gelu=naive", "--device", kernel_device, "--json")
    assert outcome.status == 0
    assert [(row["precision"], row["passed"]) for row in outcome.json] == [("float32", True), ("float16", True)]


def test_a_wrong_kernel_gives_status_1(cli, monkeypatch):
    broken = NAIVE.replace(name="broken", source="this is not CUDA")
    monkeypatch.setattr(op_named("gelu"), "variants", [broken, NAIVE])
    outcome = cli("check", "gelu", "--device", "emulator")
    assert outcome.status == 1
    assert outcome.out.startswith("FAIL  gelu/broken")
    assert "2 of 4 checks passed" in outcome.err
    assert cli("check", "gelu=broken", "--device", "emulator", "--json").json[0]["error"] is None


def test_a_variant_that_cannot_run_is_skipped_unless_it_is_named(cli, monkeypatch):
    monkeypatch.setattr(op_named("gelu"), "variants", [dataclasses.replace(NAIVE, min_arch=999)])
    assert "Skipped: gelu/naive needs" in cli("check", "gelu", "--device", "emulator").err
    assert cli("check", "gelu=naive", "--device", "emulator").status == 2


def test_bench_puts_each_workload_beside_its_peer(cli, monkeypatch, model_folder):
    times = {name: WorkloadTime(microseconds=us, spread=1, gpu="a card") for name, us in [("a", 2000), ("b", 100)]}
    monkeypatch.setattr(figures_module, "random_model", lambda config, device: gpt2lab.load(model_folder, device="cpu"))
    monkeypatch.setattr(figures_module, "WORKLOADS", {name: Workload(name, None, None) for name in times})
    monkeypatch.setattr(Workload, "time", lambda workload, model: times[workload.title])
    monkeypatch.setattr(
        figures_module,
        "time_peers",
        lambda: {
            "compile+graph/b": SimpleNamespace(microseconds=250),
            "compile+graph/a": SimpleNamespace(microseconds=1000),
        },
    )
    assert [(row["workload"], row["speedup"]) for row in cli("bench", "--peers", "--json").json] == [
        ("a", 0.5),
        ("b", 2.5),
    ]
    assert cli("bench", "--peers").out.splitlines()[2].split()[:6] == [
        "a",
        "2,000.0",
        "1.0",
        "1,000.0",
        "0.50",
        "live,",
    ]
    assert "speedup" not in cli("bench").out


def test_bench_gives_a_wrong_kernel_no_row(cli, monkeypatch):
    def benchmark(variant, shape):
        if variant.name == "broken":
            raise gpt2lab.KernelError("A wrong kernel gets no time.")
        named = {"op": "gelu", "variant": variant.name, "precision": "float16", "l2": "warm", "gpu": "a card"}
        figures = {"microseconds": 12, "spread": 1, "gigabytes_per_second": 3, "teraflops": 4}
        return gpt2lab.Benchmark(shape=op_named("gelu").shape(shape), **named, **figures)

    monkeypatch.setattr(op_named("gelu"), "variants", [NAIVE.replace(name="broken"), NAIVE])
    monkeypatch.setattr(figures_module, "gpu", Emulator)
    monkeypatch.setattr(figures_module, "benchmark", benchmark)
    outcome = cli("bench", "gelu")
    assert outcome.status == 1
    assert {line.split()[0] for line in outcome.out.splitlines()[2:]} == {"gelu=naive"}


@pytest.mark.skipif(why_no_gpu() is None, reason="this machine has a GPU")
def test_bench_says_why_there_is_no_gpu(cli):
    outcome = cli("bench")
    assert outcome.status == 2
    assert why_no_gpu() in outcome.err


@pytest.mark.skipif(why_no_gpu() is None, reason="this machine has a GPU")
def test_bench_with_no_gpu_gives_the_recorded_kernels_and_names_the_others(cli):
    outcome = cli("bench", "matmul=naive", "--json")
    assert [row["origin"] for row in outcome.json] == ["recorded"] * 4
    assert "No recording holds" in outcome.err


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", [(), ("gelu=naive",)])
def test_bench_on_the_gpu(cli, kernels):
    rows = cli("bench", *kernels, "--json").json
    workloads = [each for each in WORKLOADS.values() if not each.why_not_on(gpu())]
    assert len(rows) == len(op_named("gelu").real_shapes if kernels else workloads)
    assert all(row["microseconds"] > 0 and row["origin"] == "live" for row in rows)
