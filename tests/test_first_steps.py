"""What a student does first. The workflow runs this file on Windows and macOS too, so it needs no network or shell."""

import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import gpt2lab
from gpt2lab import measure, views
from gpt2lab.install import version_of

NAIVE = gpt2lab.variant("gelu", "naive")
PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]


def test_a_shipped_kernel_is_checked_and_drawn():
    assert gpt2lab.check(NAIVE, "emulator")
    assert "tanhf" in views.source(NAIVE)._repr_html_()


def test_a_recorded_time_is_read():
    assert measure.load_recording("H100", own=False).benchmark(NAIVE).microseconds > 0


def test_a_model_writes_the_same_with_and_without_its_cache():
    model = gpt2lab.random_model(gpt2lab.Config(layers=1, heads=1, width=64, context=16, vocabulary=128), device="cpu")
    options = {"max_new_tokens": 4, "temperature": 0, "ignore_eos": True}
    cached, again = (model.using(decoder=name).generate([1, 2], **options).tokens for name in ("cached", "recompute"))
    assert len(cached) == 4 and cached == again


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS has no NVRTC")
def test_the_command_finds_the_bug_in_an_edited_file(tmp_path):
    def command(*words):
        return subprocess.run([sys.executable, "-m", "gpt2lab", *words], capture_output=True, text=True)

    file = tmp_path / "my kernel.cu"
    file.write_text("// gpt2lab: gelu --like naive\n" + NAIVE.source.replace("index < N", "index <= N"), newline="\r\n")
    finished = command("check", str(file))
    assert finished.returncode == 1 and "fails at" in finished.stdout, finished.stdout + finished.stderr


def test_what_windows_installs_leaves_room_in_its_paths():
    """A path may have 260 characters there, and that of site-packages can take a hundred."""
    extras = PROJECT["optional-dependencies"]
    wanted = map(Requirement, PROJECT["dependencies"] + extras["nvrtc"] + extras["cu12"] + extras["cu13"])
    names = {each.name for each in wanted if not each.marker or each.marker.evaluate({"sys_platform": "win32"})}
    files = [str(file) for name in filter(version_of, names) for file in metadata.files(name) or []]
    assert files and [file for file in files if len(file) > 160] == []
