import json
import os
import shutil

import pytest

from gpt2lab import KernelError, LabError, benchmark, variant, variants
from gpt2lab.measure.instruments import ablation, ceilings_of, roofline, sweep
from gpt2lab.measure.kernel.case import dry_run
from gpt2lab.measure.kernel.nsight import NoCountersError
from gpt2lab.measure.recorded import jobs, store
from gpt2lab.measure.recorded import recorder as recorder_module
from gpt2lab.measure.recorded.jobs import PARTS, gpu_jobs
from gpt2lab.measure.recorded.recorder import record
from gpt2lab.measure.recorded.store import load_recording, recordings
from gpt2lab.measure.whole_model.workloads import WORKLOADS
from gpt2lab.runtime.detection import why_no_gpu
from gpt2lab.runtime.shapes import ShapeDevice
from tests.measure.fake_gpu import NAME, counted, made_up_peers

GELU = variant("gelu", "vector")


def record_gelu(path=None, **options):
    return record(path, op="gelu", progress=False, **options)


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def make_stale(content):
    for entry in content["entries"]:
        if entry["key"].startswith("gelu/vector"):
            entry["fingerprint"]["source"] = "older"


def test_a_whole_recording_answers_for_every_variant(recorder):
    report = record(parts=[part for part in PARTS if part != "perplexity"], progress=False)
    assert report.failures == {} and report.recorded == len(gpu_jobs())
    assert report.path.stat().st_size < 480_000
    assert len(report.path.read_text().splitlines()) == report.recorded + 2

    live = benchmark(GELU)
    recorder.plug(False)
    for each in variants():
        result = benchmark(each)
        assert (result.variant, result.origin, result.gpu, result.stale) == (each.name, "recorded", NAME, False)
    assert benchmark(GELU).microseconds == pytest.approx(live.microseconds, rel=1e-4)
    assert benchmark(variant("matmul", "padded").replace(PAD=4), precision="float32").settings["PAD"] == 4
    assert benchmark(variant("residual", "naive"), precision="float32", alignment=4).alignment == 4

    recording = load_recording()
    assert recording.traffic(GELU).origin == recording.ceilings.origin == ablation().origin == "recorded"
    assert recording.timelines["fastest prefill 4x1024"].spans[1].start > 0
    assert roofline(benchmark(GELU), ceilings_of(NAME)).origin == "recorded"


def test_pytorch_is_timed_only_when_named_and_each_part_is_saved_before_the_next(recorder, monkeypatch):
    def time_peers(parts):
        saved.append((list(load_recording().workloads), len(load_recording().peers)))
        return made_up_peers(parts)

    saved = []
    monkeypatch.setattr(jobs, "time_peers", time_peers)
    record_gelu()
    assert not saved
    record(parts=["peer-model", "peer-kernels", "workloads"], progress=False)
    assert saved == [(sorted(WORKLOADS), 0), (sorted(WORKLOADS), 3)]
    assert load_recording().peers["compile+graph/decode batch 1"].microseconds == 500
    assert record(parts=["peer-model", "workloads"], stale_only=True, progress=False).recorded == 0


def test_a_result_that_is_not_finite_is_a_failure(recorder):
    recorder.microseconds = lambda case: float("nan" if case.variant.name == "naive" else 1)
    assert all("gelu/naive" in key for key in record_gelu(parts=["kernels"]).failures)
    assert {each.variant for each in load_recording().benchmarks} == {"vector"}


def test_a_lesson_can_pass_over_the_users_own_recording(recorder):
    own = record_gelu().path
    shipped = shutil.copytree(own.parent, store.SHIPPED, dirs_exist_ok=True) / own.name
    assert (load_recording("H100").path, load_recording("H100", own=False).path) == (own, shipped)


def test_a_sweep_is_replayed_whole_or_in_part(recorder):
    record_gelu()
    recorder.plug(False)
    assert len(sweep(GELU).rows) == 12 and sweep(GELU).origin == "recorded"
    assert [row.settings["PACKS"] for row in sweep(GELU, parameters={"PACKS": [4, 1]}).rows] == [4, 1]
    assert sweep(GELU, parameters={"PACKS": [3]}).origin == "estimated"
    with pytest.raises(LabError, match="saved for the GPU"):
        sweep(GELU, save=True)


def test_only_what_was_recorded_has_a_time(recorder):
    record_gelu()
    recorder.plug(False)
    for edited in GELU.replace(source=GELU.source + "\n"), GELU.replace(name="mine"), GELU.replace(launch=print):
        with pytest.raises(LabError, match="your own variant"):
            benchmark(edited)
        with pytest.raises(LabError, match="your own variant"):
            load_recording().benchmark(edited)
    for options in {"shape": (64,)}, {"l2": "cold"}, {"alignment": 32}:
        with pytest.raises(LabError, match="No recording holds"):
            benchmark(GELU, **options)
    with pytest.raises(LabError, match="No recording holds"):
        benchmark(GELU.replace(THREADS=64))


def test_an_older_card_skips_a_variant_and_is_given_the_recorded_time(recorder, folders):
    options = {"op": "matmul", "parts": ["kernels"], "progress": False}
    record(folders.shipped / "newer.json", **options)
    recorder.device.capability = 75
    report = record(**options)
    assert any("pipelined needs a GPU of sm_80" in reason for reason in report.skipped) and not report.failures
    assert benchmark(variant("matmul", "pipelined")).origin == "recorded"
    assert benchmark(variant("matmul", "mma")).origin == "live"


def test_stale_entries_say_so_and_are_the_only_ones_redone(recorder):
    path = record_gelu().path
    assert record_gelu(stale_only=True).recorded == 0
    edit(path, make_stale)
    assert load_recording().benchmark(GELU).stale and load_recording().sweep(GELU).stale
    assert not load_recording().benchmark(variant("gelu", "naive")).stale

    recorder.timed.clear()
    record_gelu(stale_only=True)
    assert {trial.variant.name for trial in recorder.timed} == {"vector"}
    assert not load_recording().benchmark(GELU).stale


def test_redoing_an_op_keeps_the_rest_and_drops_what_it_no_longer_has(recorder):
    path = record(op="residual", progress=False).path
    extra = [{"kind": "benchmark", "key": "gelu/gone"}, {"kind": "later", "key": "gelu/vector"}]
    edit(path, lambda content: content["entries"].extend(each | {"data": {}} for each in extra))
    record_gelu()
    assert {each.op for each in load_recording().benchmarks} == {"residual", "gelu"}
    assert "gelu/gone" not in path.read_text() and '"later"' in path.read_text()


def test_a_run_keeps_what_another_saves_meanwhile(recorder):
    def first_run(trial):
        recorder.microseconds = lambda trial: 2.0
        record(op="residual", parts=["kernels"], progress=False)
        return 1.0

    recorder.microseconds = lambda trial: 9.0
    record(op="residual", parts=["kernels"], progress=False)
    recorder.microseconds = first_run
    record_gelu(parts=["kernels"])
    times = {(each.op, each.microseconds) for each in load_recording().benchmarks}
    assert times == {("gelu", 1), ("gelu", 2), ("residual", 2)}


def test_a_linked_private_recording_stays_so(recorder, tmp_path):
    real = record_gelu(tmp_path / "real.json").path
    real.chmod(0o600)
    (link := tmp_path / "link.json").symlink_to("real.json")
    record(link, op="residual", progress=False)
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o600
    assert {each.op for each in load_recording(real).benchmarks} == {"residual", "gelu"}


def changed_copy(change):
    return lambda path, good: edit(shutil.copy(good, path), change)


@pytest.mark.parametrize(
    "make",
    [
        lambda path, good: path.write_text('{"name": "settings"}'),
        lambda path, good: path.write_text("[]"),
        lambda path, good: path.write_bytes(good.read_bytes()[:999]),
        lambda path, good: path.write_bytes(bytes(range(256))),
        lambda path, good: path.mkdir(),
        lambda path, good: path.symlink_to("nowhere"),
        lambda path, good: os.mkfifo(path),
        changed_copy(lambda content: content.update(version=3)),
        changed_copy(lambda content: content.update(entries=[])),
        changed_copy(lambda content: content["entries"][0]["data"].update(microseconds=10**400)),
    ],
)
def test_a_stray_file_is_named_and_hides_nothing(recorder, make):
    good = record_gelu(parts=["kernels"]).path
    make(good.with_name("a stray.json"), good)
    recorder.plug(False)
    with pytest.warns(UserWarning, match=r"left out.*a stray\.json"):
        assert [each.path for each in recordings()] == [load_recording().path] == [good]
        assert benchmark(GELU).origin == "recorded"


def test_an_interrupted_run_keeps_what_it_had(recorder):
    def interrupt(trial):
        if len(recorder.timed) == 3:
            raise KeyboardInterrupt
        return 1.0

    recorder.microseconds = interrupt
    with pytest.raises(KeyboardInterrupt):
        record_gelu(parts=["kernels"])
    assert len(load_recording().benchmarks) == 2
    assert [file.name for file in load_recording().path.parent.iterdir() if file.suffix != ".lock"] == [
        "fake-h100.json"
    ]


def test_a_failing_entry_is_reported_and_keeps_its_earlier_result(recorder):
    first = record_gelu(parts=["kernels"])
    recorder.microseconds = lambda trial: 1 / (trial.variant.name == "naive")
    report = record_gelu(parts=["kernels"])
    assert report.recorded == len(report.failures) == first.recorded / 2
    assert all("gelu/vector" in key and "ZeroDivisionError" in why for key, why in report.failures.items())
    assert load_recording().benchmark(GELU).microseconds > 1
    assert load_recording().benchmark(variant("gelu", "naive")).microseconds == 1


def test_a_fault_names_the_entry(recorder):
    def fault():
        raise KernelError("faulted")

    recorder.device.synchronize = fault
    with pytest.raises(KernelError, match="faulted in the benchmark of gelu/"):
        record_gelu()


def test_one_case_that_the_profiler_fails_on_costs_no_other(recorder, monkeypatch):
    def traffic_many(cases):
        if any(case.variant.name == "restrict" for case in cases):
            raise KernelError("no good")
        return [counted(case) for case in cases]

    monkeypatch.setattr(recorder_module, "traffic_many", traffic_many)
    report = record(parts=["counters"], progress=False)
    assert len(report.failures) == 1
    assert report.recorded == sum(job.kind == "traffic" for job in gpu_jobs()) - 1


def test_refused_counters_are_one_failure(recorder, monkeypatch):
    def refuse(cases):
        raise NoCountersError("refused")

    monkeypatch.setattr(recorder_module, "traffic_many", refuse)
    assert record_gelu().failures == {"counters": "refused"}
    assert load_recording().benchmarks


def test_the_users_own_recording_comes_first(recorder, folders):
    own = record_gelu().path
    folders.shipped.mkdir()
    other = folders.shipped / "other.json"
    shutil.copy(own, other)
    edit(other, lambda content: content.update(gpu="Fake T4", date="2030-01-01"))
    recorder.plug(False)
    assert [each.gpu for each in recordings()] == [NAME, "Fake T4"]
    assert benchmark(GELU).gpu == NAME
    assert load_recording("t4").path == load_recording(other).path == load_recording(str(other)).path == other
    for source, words in ("A100", "Fake H100, Fake T4"), ("missing.json", "Cannot read"), (3, "not by 3"):
        with pytest.raises(LabError, match=words):
            load_recording(source)

    recorder.plug(True)
    with pytest.raises(LabError, match="recording of Fake T4"):
        record_gelu(other)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda content: content.update(version=3), "Upgrade"),
        (lambda content: content.update(format="other"), "not a gpt2lab recording"),
        (lambda content: content.pop("gpu"), "damaged"),
        (lambda content: content.update(entries={}), "damaged"),
        (lambda content: content["entries"].append(None), "damaged"),
        (lambda content: content["entries"][0]["data"].pop("microseconds"), "damaged"),
        (lambda content: content["entries"][0]["data"].update(microseconds="fast"), "damaged"),
        (lambda content: content["entries"][0]["data"].update(shape={}), "lacks N"),
    ],
)
def test_a_bad_file_is_refused(recorder, change, words):
    path = record_gelu().path
    edit(path, change)
    with pytest.raises(LabError, match=words):
        load_recording(path)


def test_a_file_that_is_not_a_recording_is_not_overwritten(recorder, tmp_path):
    (path := tmp_path / "notes.json").write_text('{"cut": ')
    with pytest.raises(LabError, match="not valid JSON"):
        record_gelu(path)
    with pytest.raises(LabError, match="Cannot write"):
        record_gelu(path / "inside.json")
    assert path.read_text() == '{"cut": ' and not recorder.timed


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"parts": "kernels"}, "list"),
        ({"parts": ["all"]}, "list"),
        ({"parts": ["perplexity"]}, "go together"),
        ({"op": "conv"}, "no op named"),
        ({"op": "gelu", "parts": ["ablation"]}, "whole model"),
        ({}, "needs a GPU"),
    ],
)
def test_bad_requests(fake_gpu, options, words):
    fake_gpu.plug(False)
    with pytest.raises(LabError, match=words):
        record(**options)


def test_with_no_recording(fake_gpu):
    fake_gpu.plug(False)
    assert recordings() == []
    for ask in load_recording, ablation, lambda: benchmark(GELU):
        with pytest.raises(LabError, match="GPU"):
            ask()


@pytest.mark.slow
@pytest.mark.skipif(not why_no_gpu(), reason="a GPU makes the recording itself")
def test_every_timed_or_counted_case_compiles_and_launches_on_an_h100():
    trials = {str(job.cases[0]): job.cases[0] for job in gpu_jobs() if job.cases}
    assert all(
        dry_run(trial, ShapeDevice("sm_90a", compiles=True)) for trial in trials.values() if trial.variant.source
    )


@pytest.mark.gpu
def test_a_real_recording():
    report = record(op="decode_attention", parts=["kernels"], progress=False)
    assert report.failures == {}
    recording = load_recording()
    assert recording.driver.startswith("CUDA 1") and len(recording.benchmarks) == report.recorded
    assert 0.5 < recording.benchmark(variant("decode_attention", "split")).microseconds < 1000


@pytest.mark.gpu
def test_a_real_benchmark_of_misaligned_arrays():
    result = benchmark(variant("residual", "naive"), shape=(1 << 20,), alignment=4)
    assert (result.alignment, result.origin) == (4, "live") and result.microseconds > 0.5


def test_a_path_that_ends_in_a_slash_is_a_folder(recorder, tmp_path):
    assert record_gelu(f"{tmp_path}/new/").path.parent == tmp_path / "new"
