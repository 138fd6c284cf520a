import errno
import json
import os
import signal
import subprocess
import sys

import pytest

from gpt2lab import install
from gpt2lab.cli import setup


@pytest.fixture
def started(tmp_path, monkeypatch):
    """The commands that `lab` starts, when it runs in tmp_path and ships two notebooks."""
    shipped = tmp_path / "shipped"
    (shipped / ".ipynb_checkpoints").mkdir(parents=True)
    for name in ("a.ipynb", "b.ipynb", ".ipynb_checkpoints/a.ipynb"):
        (shipped / name).write_text("as shipped")
    commands = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(setup, "NOTEBOOKS", shipped)
    monkeypatch.setattr(setup, "find_spec", lambda name: object())
    monkeypatch.setattr(setup.os, "execv", lambda program, command: commands.append(command))
    return commands


@pytest.mark.parametrize(("user", "flags"), [(0, ["--allow-root"]), (1000, [])])
def test_a_checkout_opens_its_own_notebooks_with_jupyters_defaults(cli, started, tmp_path, monkeypatch, user, flags):
    monkeypatch.setattr(setup, "CHECKOUT", tmp_path)
    monkeypatch.setattr(setup.os, "geteuid", lambda: user)
    cli("lab")
    assert started[0][1:] == ["-m", "jupyterlab", f"--ServerApp.root_dir={tmp_path.resolve() / 'shipped'}", *flags]


def test_an_installed_lab_copies_the_notebooks_and_keeps_edits(cli, started, tmp_path, monkeypatch):
    monkeypatch.setattr(setup, "CHECKOUT", None)
    folder = tmp_path / "gpt2lab-notebooks"
    cli("lab")
    (folder / "a.ipynb").write_text("edited")
    (folder / "b.ipynb").unlink()
    cli("lab", folder)
    assert {file.name: file.read_text() for file in folder.iterdir()} == {"a.ipynb": "edited", "b.ipynb": "as shipped"}


def test_jupyters_state_leaves_a_home_that_cannot_be_written(cli, started, tmp_path, monkeypatch):
    (tmp_path / "home").write_text("a file, where a folder should be")
    monkeypatch.setattr(setup.os, "environ", {"HOME": str(tmp_path / "home")})
    monkeypatch.setattr(setup.tempfile, "tempdir", str(tmp_path))
    assert "Jupyter keeps" in cli("lab", tmp_path / "mine").err
    assert setup.os.environ["JUPYTER_DATA_DIR"].startswith(str(tmp_path / "gpt2lab-jupyter-"))
    assert "JUPYTER_CONFIG_DIR" not in setup.os.environ


def test_lab_refuses_a_file_for_its_folder(cli, started):
    assert (cli("lab", "shipped/a.ipynb").status, started) == (2, [])


def test_lab_without_jupyter_says_how_to_install_it(cli, monkeypatch):
    monkeypatch.setattr(setup, "find_spec", lambda name: None)
    assert install.install_command() in cli("lab").err


def test_a_failed_copy_leaves_no_part_of_a_notebook(cli, started, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        failed = cli("lab", "mine")
    assert failed.status == 2 and "No space" in failed.err and not list((tmp_path / "mine").iterdir())
    cli("lab", "mine")
    assert [file.read_text() for file in (tmp_path / "mine").iterdir()] == ["as shipped"] * 2


def test_a_notebook_that_cannot_be_read_is_named_and_kept(cli, started, tmp_path):
    (tmp_path / "mine").mkdir()
    (cut := tmp_path / "mine" / "a.ipynb").write_text('{"cells": [')
    (tmp_path / "mine" / "b.ipynb").write_text('{"cells": []}')
    said = cli("lab", "mine").err
    assert "a.ipynb cannot be read" in said and "b.ipynb" not in said and cut.read_text() == '{"cells": ['


JUPYTER = """
import json, sys, time
try:
    print(json.dumps(sys.argv[1:]), flush=True)
    time.sleep(60)
except KeyboardInterrupt:
    time.sleep(0.5)  # longer than `subprocess` waits for a child after Ctrl-C
    sys.exit(7)
"""
LAB = """
import signal, sys, types
from gpt2lab.cli import setup
from gpt2lab.cli import main
signal.signal(signal.SIGINT, signal.default_int_handler)
setup.sys = types.SimpleNamespace(platform=sys.argv[1], executable=sys.executable)
if sys.argv[1] == "win32":
    del setup.os.execv
sys.exit(main(["lab", "my notebooks"]))
"""


@pytest.mark.parametrize("platform", ["linux", "win32"])
def test_jupyter_gets_a_path_with_spaces_and_ctrl_c_and_gives_the_status(tmp_path, platform):
    pytest.importorskip("jupyter_core")
    (tmp_path / "jupyterlab.py").write_text(JUPYTER)
    command = [sys.executable, "-c", LAB, platform]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, start_new_session=True) as lab:
        words = json.loads(lab.stdout.readline())
        os.killpg(lab.pid, signal.SIGINT)  # as a terminal does
        assert lab.wait(30) == 7
    assert words[0] == f"--ServerApp.root_dir={tmp_path.resolve() / 'my notebooks'}"
