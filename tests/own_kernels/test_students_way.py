"""From kernel files to a report, as a student goes. The GPU in between has made-up times."""

import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import gpt2lab
from gpt2lab import LabError, measure, views
from gpt2lab.cli import main
from gpt2lab.report.chromium import chromium_on_path
from tests.measure.fake_gpu import NAME, fake_gpu, folders, recorder

__all__ = ["fake_gpu", "folders", "recorder"]

FILES = ["my_flash.cu", "my_kv_cache.cu", "my_split_k.cu"]


@pytest.fixture
def mine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(Path(__file__).with_name("student"), tmp_path / "mine")


@pytest.fixture
def recorded(mine, recorder):
    """The laptop, after the cluster."""
    assert main(["record", "--kernels", "mine"]) == 0
    recorder.plug(False)
    return mine


def report(*words):
    with mock.patch("gpt2lab.report.writer.draw", return_value={}):  # the stills take seconds
        assert main(["report", "report.html", "--force", *words]) == 0
    return Path("report.html").read_text(encoding="utf-8").partition("<body>")[2]


@pytest.mark.parametrize("name", FILES)
def test_try_checks_it_alone_and_in_the_model(mine, name, capsys):
    assert main(["try", str(mine / name), "--gpu", "T4", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert len(result["launches"]) == (2 if "split" in name else 1) and result["launches"][0]["registers"] > 8
    assert (result["decode_kl"] if "cache" in name else result["comparison"]["mean_kl"]) < 1e-5


def test_a_model_on_cpu_runs_all_three_in_the_emulator(mine):
    config = gpt2lab.Config(layers=1, heads=2, width=32, context=32, vocabulary=64)
    model = gpt2lab.random_model(config, device="cpu").using(window=3)
    own = model.using(**{each.op: each for each in (gpt2lab.load_variant(mine / name) for name in FILES)})
    assert (own.plan.prefill["attention"], own.plan.decode["layernorm"]) == ("my_flash", "numpy")
    got, wanted = (each.generate([list(range(9)), [5, 6]], 3, seed=0, logprobs=True) for each in (own, model))
    np.testing.assert_allclose([each.logprobs for each in got], [each.logprobs for each in wanted], atol=1e-2)


def test_the_laptop_has_its_figures_until_the_source_or_a_header_changes(recorded):
    flash, cache = (gpt2lab.load_variant(recorded / name) for name in FILES[:2])
    assert (gpt2lab.benchmark(flash).origin, gpt2lab.benchmark(flash).gpu) == ("recorded", NAME)
    assert len(measure.sweep(flash).rows) == 6
    rows = views.compare("attention", ["naive", flash]).rows
    assert [row.benchmark.gpu for row in rows] == [NAME, NAME]
    assert gpt2lab.benchmark(flash.replace(name="other", source=flash.source + "// a remark")).variant == "other"
    assert gpt2lab.benchmark(cache)

    (recorded / "warp.cuh").write_text((recorded / "warp.cuh").read_text().replace("/= 2", ">>= 1"))
    for changed in cache, flash.replace(KEYS=16), flash.replace(fast_math=True):
        with pytest.raises(LabError, match="record --kernels"):
            gpt2lab.benchmark(changed)


@pytest.mark.slow
def test_a_recording_has_the_sources_and_no_folder_and_opens_with_no_compiler(recorded, monkeypatch):
    monkeypatch.setattr("gpt2lab.runtime.compiler.compiled_outputs", lambda request: pytest.fail("it compiled"))
    recording = measure.load_recording(NAME)
    assert list(recording.own_kernels["decode_attention/my_kv_cache"].sources) == ["my_kv_cache.cu", "warp.cuh"]
    assert [len(row.kernels) for row in recording.own_models[0].rows] == [0, 1, 1, 1, 2, 2, 2, 3]
    assert recording.results and str(recorded.parent) not in recording.path.read_text()


@pytest.mark.slow
def test_the_report_is_of_these_kernels_alone_and_drops_what_has_changed(recorded):
    page = report("--kernels", "mine")
    assert all(words in page for words in ("attention/my_flash", "naive (baseline)", "QUERIES=32", "help or hinder"))
    assert "adamw" not in page and "Write here" not in page and str(recorded) not in page
    file = recorded / "my_flash.cu"
    file.write_text(file.read_text().replace("-FLT_MAX", "-1e30f"))
    page = report("--kernels", "mine")
    assert "has changed since it was recorded" in page and "<code>attention/my_flash" not in page


def test_with_no_recording_the_report_says_what_it_lacks(mine):
    page = report("--kernels", "mine/my_kv_cache.cu")
    assert "its times are estimated" in page and "Estimated us" in page and "global load sectors" in page


@pytest.mark.skipif(not chromium_on_path(), reason="needs Chromium")
@pytest.mark.slow
def test_markdown_leaves_room_for_the_author_and_a_pdf_is_made(recorded):
    for name in "report.md", "report.pdf":
        assert main(["report", name, "--kernels", "mine/my_kv_cache.cu"]) == 0
    assert Path("report.md").read_text().count("### Analysis") == 2
    assert Path("report.pdf").read_bytes().startswith(b"%PDF")


def test_a_wrong_kernel_is_recorded_with_no_time_and_is_not_used(mine, recorder, capsys):
    file = mine / "my_kv_cache.cu"
    file.write_text(file.read_text().replace("__syncthreads();  // the new", "//"))
    assert main(["record", "--kernels", str(file)]) == 1
    assert not measure.load_recording(NAME).own_kernels["decode_attention/my_kv_cache"].figures
    assert main(["generate", "--use", str(file), "--model", "never read"]) != 0
    assert "race" in capsys.readouterr().err
