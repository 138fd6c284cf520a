"""All that surrounds Nsight Compute, with a script in its place."""

import argparse
import pickle
import shlex
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

import gpt2lab
from gpt2lab import KernelError, LabError
from gpt2lab.cli import kernels as profile_command
from gpt2lab.measure import instruments, sources
from gpt2lab.measure.kernel import nsight, traffic
from gpt2lab.measure.kernel.case import teaching_case
from gpt2lab.measure.kernel.nsight import NoCountersError, figures_from, metrics_for, parse_csv
from gpt2lab.measure.kernel.nsight_sass import hot_loop, parse_code
from gpt2lab.measure.recorded.entries import entry_for
from gpt2lab.runtime.shapes import ShapeDevice

NAIVE = gpt2lab.variant("matmul", "naive")
TABLE = """==PROF== Connected to process 7 (/usr/bin/python3)
==WARNING== Note: Running with unmodified GPU clocks.
"ID","Kernel Name","Stream","Block Size","Metric Name","Metric Unit","Metric Value"
"0","first(float *, int)","13","(32, 8, 1)","a","sector","1,234,567"
"0","first(float *, int)","13","(32, 8, 1)","b","","n/a"
"1","second","13","(32, 8, 1)","a","sector","96 (32; 64)"
==PROF== Disconnected from process 7
"2","third","14","(32, 8, 1)","b","%","12.50"
"""
PREAMBLE = f"""#!{sys.executable}
import pickle, sys
from pathlib import Path
option = lambda name: sys.argv[sys.argv.index(name) + 1]
if "--import" in sys.argv:
    print(Path(option("--import")).read_text().split("@")[-(option("--page") == "raw")])
    sys.exit()
log, job = Path(option("--log-file")), Path(sys.argv[-1])
"""
COUNTING = """
rows, code, counts = ['"ID","Stream","Metric Name","Metric Value"'], [], ['@"ID","inst_executed"', '"","inst"']
for index, case in enumerate(pickle.loads(job.read_bytes())):
    tile = case.variant.settings["TILE"]
    rows += [f'"{index}","{13 + index}","{metric}","{tile}"' for metric in option("--metrics").split(",")]
    code += ['"Kernel Name","matmul",', '"Address","Source"', '"0x70","EXIT"']
    counts.append(f'"{index}","{tile} (0x70: {tile})"')
log.write_text("\\n".join(rows))
Path(option("--export")).write_text("\\n".join(code + counts))
"""
REFUSING = 'log.write_text("==ERROR== ERR_NVGPUCTRPERM - The user does not have permission"); sys.exit(1)'
EXPORTING = 'Path(option("--export")).write_text((Path(option("--source-folders")) / "matmul/naive.cu").read_text())'


@pytest.fixture
def ncu(tmp_path, monkeypatch):
    """Pretends that there is a GPU, and gives a function that sets what the profiler does."""
    script = tmp_path / "ncu"
    monkeypatch.setattr(nsight, "find_ncu", lambda: str(script))
    for module in nsight, sources:
        monkeypatch.setattr(module, "why_no_gpu", lambda: None)
    for module in instruments, nsight, sources, traffic:
        monkeypatch.setattr(module, "gpu", lambda: ShapeDevice("sm_90a", compiles=True))
    monkeypatch.setattr(instruments, "checking_device", lambda *_: ShapeDevice("sm_90a", compiles=True))

    def write(body):
        script.write_text(PREAMBLE + body)
        script.chmod(0o755)

    return write


def test_launches_are_grouped_by_stream():
    assert parse_csv(TABLE) == [[{"a": 1234567}, {"a": 96}], [{"b": 12.5}]]
    assert parse_csv("==WARNING== No kernels were profiled.") == []


@pytest.mark.parametrize("group", ["", ",", ".", " ", "\u00a0", "\u202f", "'", "\u2019", "\ufffd"])
@pytest.mark.parametrize("mark", [".", ","])
def test_numbers_mean_the_same_in_every_locale(group, mark):
    def read(*numbers):
        spelled = [number.translate({ord("_"): "" if group == mark else group, ord("."): mark}) for number in numbers]
        rows = [f'"0","7","{index}","{number}"' for index, number in enumerate(spelled)]
        [[counters]] = parse_csv("\n".join(['"ID","Stream","Metric Name","Metric Value"', *rows]))
        return list(counters.values())

    assert read("1_024", "12_34_567", "2_048 (1_024; 1_024)", "n/a", "nan") == [1024, 1234567, 2048]
    assert read("1_024", "12.50", "1_234_567.25", "0.125", "1.5e+06") == [1024, 12.5, 1234567.25, 0.125, 1.5e6]


def test_counts_add_over_launches_and_rates_are_weighted():
    short, long = dict.fromkeys(metrics_for(90), 10.0), dict.fromkeys(metrics_for(90), 30.0)
    long["memory_l1_wavefronts_shared"] = 35
    del short["dram__bytes_write.sum"]
    figures = figures_from([short, long], 90)
    assert (figures["global_load_sectors"], figures["shared_load_wavefronts"], figures["bank_conflicts"]) == (40, 80, 5)
    assert (figures["launches"], figures["l2_hit_rate"], figures["occupancy"]) == (2, 0.5, 0.25)
    assert (figures["l1_hit_rate"], figures["ipc"], figures["speed_of_light"]["dram"]) == (0.5, 25, 0.25)
    assert "dram_write_bytes" not in figures


def code_of(*kernels, launched=None):
    """From the two pages as Nsight Compute prints them for a report with no sections."""
    source, raw = [], ['"ID","Kernel Name","inst_executed","smsp__pcsamp_sample_count"', '"","","inst",""']
    for number, rows in enumerate(kernels):
        placed = [(f"{0x7F14A3250000 + (number << 20) + 16 * at:#x}", *row) for at, row in enumerate(rows)]
        source += ['"Kernel Name","f(int, float *)",', '"Address","Source"', *(f'"{r[0]}","{r[1]}"' for r in placed)]
        runs = "; ".join(f"{at}: {count}" for at, _, _, count in placed)
        samples = "; ".join(f"{int(at, 16)}: {count}" for at, _, count, _ in placed if count)
        raw.append(f'"{number}","f(int, float *)","0 ({runs})","0 ({samples})"')
    raw[2:] = [raw[2 + number] for number in launched or range(len(kernels))]
    return parse_code("\n".join(source), "\n".join(raw))


def test_the_hot_loop_is_the_one_that_runs_most_instructions():
    loop = [("      LDG.E R4, [R2.64]", 3, "1,000"), ("@P1   CALL 0x20", 0, 0), ("@P0   BRA 0x7f14a3250010", 90, 1000)]
    first, second = code_of([("MOV R1, 0x18", 500, 10), *loop, ("SPIN", 0, 1500), ("EXIT", 0, 10)], [("NOP", 0, 0)])
    assert hot_loop(first) == ((0x10, "LDG.E R4, [R2.64]", 1000, 3), (0x30, "@P0 BRA 0x10", 1000, 90))
    assert hot_loop(second) is None


def test_a_launch_finds_its_code_whatever_other_tables_there_are():
    codes = code_of([("FADD", 0, 1)], [("FMUL", 0, 2)], [("FFMA", 0, 3)], launched=[0, 2, 2, 0])
    assert [(line.text, line.executed) for [line] in codes] == [("FADD", 1), ("FFMA", 3), ("FFMA", 3), ("FADD", 1)]


def test_of_a_long_loop_the_stretch_that_waits_is_kept():
    [code] = code_of([("FFMA", 7 * (index in (150, 190)), 5) for index in range(9000)])
    assert (len(hot_loop(code)), sum(line.samples for line in hot_loop(code))) == (64, 14)


def test_each_case_gets_its_own_counters(ncu):
    ncu(COUNTING)
    results = traffic.traffic_many([teaching_case(NAIVE.replace(TILE=tile)) for tile in (8, 16)])
    assert [(each.origin, each.global_load_sectors) for each in results] == [("counted", 8), ("counted", 16)]
    assert [each.hot_loop[0].executed for each in results] == [8, 16]
    stored = entry_for(("traffic", "key"), None, results[0]).data | {"origin": "counted", "gpu": results[0].gpu}
    assert msgspec.convert(stored, gpt2lab.Traffic) == results[0]
    assert gpt2lab.traffic(NAIVE).shape["M"] == 4096


def test_counters_outlive_a_report_with_no_code(ncu):
    ncu(COUNTING + 'Path(option("--export")).write_text("==ERROR== No source")')
    with pytest.warns(UserWarning, match="0 of 1 launches.*No source"):
        [result] = traffic.traffic_many([teaching_case(NAIVE)])
    assert (result.hot_loop, result.global_load_sectors) == (None, 32)


def test_a_refusal_is_one_sentence_and_then_emulated(ncu):
    ncu(REFUSING)
    with pytest.warns(UserWarning, match=r"^[^.]*ERR_NVGPUCTRPERM\), so the traffic is emulated\.$") as caught:
        result = gpt2lab.traffic(NAIVE)
    assert (len(caught), result.origin, result.shape["M"]) == (1, "emulated", 128)
    ncu("sys.exit(1)")
    with pytest.warns(UserWarning, match="ERR_NVGPUCTRPERM"):  # it is not asked again
        gpt2lab.traffic(NAIVE, shape=(8, 8, 8))


def test_a_missing_profiler_is_named(monkeypatch):
    monkeypatch.setattr(nsight.shutil, "which", lambda *_, **__: None)
    with pytest.raises(NoCountersError, match="PATH"):
        nsight.find_ncu()


@pytest.mark.parametrize(
    ("body", "kind", "words"),
    [
        ('log.write_text("==ERROR== Failed to prepare kernel"); sys.exit(9)', LabError, "9: ==ERROR== Failed to prep"),
        ('log.write_text("==WARNING== No kernels were profiled.")', LabError, "0 of 1 cases.*No kernels"),
        ('job.with_suffix(".error").write_text("it does not compile"); sys.exit(1)', KernelError, "does not compile"),
    ],
)
def test_other_failures_are_errors_in_their_own_words(ncu, body, kind, words):
    ncu(body)
    with pytest.raises(kind, match=words):
        gpt2lab.traffic(NAIVE, "cuda")


def test_auto_goes_on_without_a_broken_profiler(ncu):
    ncu('log.write_text("==ERROR== Profiling is not supported."); sys.exit(1)')
    with pytest.warns(UserWarning, match="not supported, so the traffic is emulated"):
        assert gpt2lab.traffic(NAIVE, shape=(8, 8, 8)).origin == "emulated"


def edited_variant():
    def one_block(call):
        call.launch("matmul", 1, (call.TILE, call.TILE), call.y, call.x, call.w, call.bias, call.M, call.N, call.K)

    return NAIVE.replace(name="mine", source=NAIVE.source + "// edited\n", launch=one_block, TILE=8)


def test_an_edited_variant_reaches_another_process():
    pytest.importorskip("cloudpickle")
    case = teaching_case(edited_variant())
    script = (
        "import pickle, sys; from gpt2lab.measure.kernel.traffic import emulated_traffic as count; "
        "case = pickle.load(sys.stdin.buffer); pickle.dump((case.variant.source, count(case)), sys.stdout.buffer)"
    )
    root = Path(gpt2lab.__file__).parents[1]
    finished = subprocess.run(
        [sys.executable, "-c", script], input=pickle.dumps(case), capture_output=True, cwd=root, check=True
    )
    assert pickle.loads(finished.stdout) == (case.variant.source, traffic.emulated_traffic(case))


def test_a_report_is_given_the_edited_source(ncu, tmp_path):
    ncu(EXPORTING)
    edited = NAIVE.replace(source=NAIVE.source + "// edited\n")
    result = nsight.profile(edited, tmp_path / "50% of v1.2", shape=(8, 8, 8))
    assert Path(result.path) == tmp_path / "50% of v1.2.ncu-rep"
    assert Path(result.path).read_text() == edited.source
    assert shlex.split(result.command)[1:3] == ["--clock-control", "none"]


def test_a_report_is_saved_through_a_symlink(ncu, tmp_path):
    ncu(EXPORTING)
    (real := tmp_path / "real").touch(0o600)
    (link := tmp_path / "link.ncu-rep").symlink_to(real)
    nsight.profile(NAIVE, link, shape=(8, 8, 8))
    assert link.is_symlink() and real.read_text() == NAIVE.source and real.stat().st_mode & 0o777 == 0o600


def test_a_failed_profile_keeps_the_old_report(ncu, tmp_path):
    ncu(REFUSING)
    report = tmp_path / "old.ncu-rep"
    report.write_text("old")
    with pytest.raises(LabError, match="ERR_NVGPUCTRPERM"):
        nsight.profile(NAIVE, report, shape=(8, 8, 8))
    assert report.read_text() == "old"
    for path, words in (tmp_path, "is a folder"), (tmp_path / "no" / "file", "Cannot save"), (None, "must name"):
        with pytest.raises(LabError, match=words):
            nsight.profile(NAIVE, path)


def test_the_command_saves_a_report_and_prints_what_it_ran(ncu, tmp_path, monkeypatch, capsys):
    ncu(EXPORTING)
    monkeypatch.chdir(tmp_path)
    parser = argparse.ArgumentParser()
    profile_command.register(parser.add_subparsers())
    assert profile_command._run_profile(parser.parse_args(["profile", "matmul=naive", "--shape", "8,8,8"])) == 0
    assert "--import-source yes" in capsys.readouterr().out
    assert (tmp_path / "matmul-naive.ncu-rep").exists()
    with pytest.raises(LabError, match="OP=VARIANT"):
        profile_command._run_profile(parser.parse_args(["profile", "matmul"]))


@pytest.mark.gpu
def test_a_real_report_holds_the_source(tmp_path):
    try:
        result = nsight.profile(NAIVE.replace(source=NAIVE.source + "// edited\n"), tmp_path / "r", shape=(32, 32, 32))
    except NoCountersError as error:
        pytest.skip(str(error))
    command = [nsight.find_ncu(), "--import", result.path, "--page", "source", "--print-source", "cuda"]
    assert "// edited" in subprocess.run(command, capture_output=True, text=True, check=True).stdout
