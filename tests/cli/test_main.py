import os
import subprocess
import sys

import pytest

from gpt2lab import LabError
from gpt2lab.cli import kernels


def raising(error):
    def run(arguments):
        raise error

    return run


def test_no_command_shows_the_commands(cli):
    outcome = cli()
    assert outcome.status == 0
    assert all(name in outcome.out for name in ("lab", "generate", "perplexity", "list", "check", "bench", "doctor"))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("fly", "invalid choice"),
        ("list conv", "no op named 'conv'"),
        ("check matmul=magic", "no variant named 'magic'"),
        ("check --device cpu", "emulator"),
        ("bench matmul --peers", "whole model"),
        ("generate --top-k many", "--top-k"),
        ("generate --temp 1", "unrecognized"),
        ("generate hello --file prompt.txt", "not allowed"),
        ("generate --model ./absent", "no model at './absent'"),
        ("generate --use quickest", "no preset named"),
        ("generate --use baseline --use fastest", "one preset"),
        ("generate --use self=1", "no setting 'self'"),
        ("generate --use decoder=cached --use decoder=graph", "twice"),
        ("perplexity absent.txt", "Cannot read absent.txt"),
    ],
)
def test_a_mistake_is_one_line_and_status_2(cli, words, cause):
    outcome = cli(*words.split())
    assert (outcome.status, outcome.out) == (2, "")
    (line,) = outcome.err.splitlines()
    assert cause in line


def test_a_long_error_becomes_one_line(cli, monkeypatch):
    monkeypatch.setattr(kernels, "_run_list", raising(LabError("first\n  second")))
    assert cli("list").err == "gpt2lab: error: first second\n"


def test_ctrl_c_is_quiet(cli, monkeypatch):
    monkeypatch.setattr(kernels, "_run_list", raising(KeyboardInterrupt()))
    assert cli("list") == (130, "", "\n")


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    finished = subprocess.run([sys.executable, "-m", "gpt2lab", "list"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (finished.returncode, finished.stderr) == (141, b"")


def test_an_ascii_locale_neither_raises_nor_garbles_the_prompt(model_folder):
    ascii_only = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0", "PYTHONIOENCODING": "ascii"}
    command = [sys.executable, "-m", "gpt2lab", "generate", "猫".encode(), "--model", model_folder, "--device", "cpu"]
    finished = subprocess.run(command, capture_output=True, env=os.environ | ascii_only)
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.startswith(rb"\u732b")


def test_the_command_starts_without_the_heavy_libraries():
    heavy = {"cupy", "huggingface_hub", "jupyterlab", "ml_dtypes", "plotly", "torch"}
    code = f"import sys, gpt2lab.cli; print(sorted({heavy} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
