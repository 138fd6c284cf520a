import json
from types import SimpleNamespace

import pytest

from gpt2lab import _install
from gpt2lab.cli import _doctor, _lab
from gpt2lab.runtime._devices import why_no_gpu
from gpt2lab.runtime._toolkit import why_no_compiler


@pytest.fixture
def started(tmp_path, monkeypatch):
    """The commands that `lab` starts, when it runs in tmp_path and ships two notebooks."""
    shipped = tmp_path / "shipped"
    (shipped / ".ipynb_checkpoints").mkdir(parents=True)
    for name in ("a.ipynb", "b.ipynb", ".ipynb_checkpoints/a.ipynb"):
        (shipped / name).write_text("as shipped")
    commands = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_lab, "NOTEBOOKS", shipped)
    monkeypatch.setattr(_lab, "find_spec", lambda name: object())
    monkeypatch.setattr(_lab.os, "execv", lambda program, command: commands.append(command))
    return commands


@pytest.mark.parametrize(("user", "flags"), [(0, ["--allow-root"]), (1000, [])])
def test_a_checkout_opens_its_own_notebooks_with_jupyters_defaults(cli, started, tmp_path, monkeypatch, user, flags):
    monkeypatch.setattr(_lab, "CHECKOUT", tmp_path)
    monkeypatch.setattr(_lab.os, "geteuid", lambda: user)
    cli("lab")
    assert started[0][1:] == ["-m", "jupyterlab", f"--ServerApp.root_dir={tmp_path.resolve() / 'shipped'}", *flags]


def test_an_installed_lab_copies_the_notebooks_and_keeps_edits(cli, started, tmp_path, monkeypatch):
    monkeypatch.setattr(_lab, "CHECKOUT", None)
    folder = tmp_path / "gpt2lab-notebooks"
    cli("lab")
    (folder / "a.ipynb").write_text("edited")
    (folder / "b.ipynb").unlink()
    cli("lab", folder)
    assert {file.name: file.read_text() for file in folder.iterdir()} == {"a.ipynb": "edited", "b.ipynb": "as shipped"}


def test_jupyters_state_leaves_a_home_that_cannot_be_written(cli, started, tmp_path, monkeypatch):
    (tmp_path / "home").write_text("a file, where a folder should be")
    monkeypatch.setattr(_lab.os, "environ", {"HOME": str(tmp_path / "home")})
    monkeypatch.setattr(_lab.tempfile, "tempdir", str(tmp_path))
    assert "Jupyter keeps" in cli("lab", tmp_path / "mine").err
    assert _lab.os.environ["JUPYTER_DATA_DIR"].startswith(str(tmp_path / "gpt2lab-jupyter-"))
    assert "JUPYTER_CONFIG_DIR" not in _lab.os.environ


def test_lab_refuses_a_file_for_its_folder(cli, started):
    assert (cli("lab", "shipped/a.ipynb").status, started) == (2, [])


def test_lab_without_jupyter_says_how_to_install_it(cli, monkeypatch):
    monkeypatch.setattr(_lab, "find_spec", lambda name: None)
    assert _install.install_command() in cli("lab").err


def test_doctor_finds_what_works(cli):
    ok = {finding["name"]: finding["ok"] for finding in cli("doctor", "--json").json}
    assert ok["emulator"]
    assert ok["compiler"] == (why_no_compiler() is None)
    assert ok["gpu"] == (why_no_gpu() is None)


def test_doctor_names_the_mend_and_goes_on_past_a_fault(cli, monkeypatch):
    monkeypatch.setattr(_doctor, "_PARTS", {"odd": lambda: 1 / 0, "peers": _doctor._peers, "gpu": _doctor._gpu})
    monkeypatch.setattr(_doctor, "version_of", lambda package: None)
    monkeypatch.setattr(_doctor, "cupy_builds", lambda: [12, 13])
    odd, peers, gpu = cli("doctor").out.splitlines()
    assert "ZeroDivisionError" in odd
    assert peers.startswith("missing") and peers.endswith(_install.install_command("peers"))
    assert "pip uninstall cupy-cuda12x cupy-cuda13x" in gpu


@pytest.mark.parametrize(
    ("origin", "target"),
    [
        ({"url": "file:///src/lab"}, "'gpt2lab[cu12] @ file:///src/lab'"),
        ({"url": "file:///src/lab", "vcs_info": {"vcs": "git"}}, "'gpt2lab[cu12] @ git+file://localhost/src/lab'"),
        (
            {"url": "ssh://host/lab", "vcs_info": {"vcs": "git", "commit_id": "a1"}},
            "'gpt2lab[cu12] @ git+ssh://host/lab@a1'",
        ),
        ({}, "'PATH/TO/gpt2lab[cu12]'"),
    ],
)
def test_an_installed_copy_is_mended_from_where_it_came(monkeypatch, origin, target):
    distribution = SimpleNamespace(read_text=lambda name: json.dumps(origin))
    monkeypatch.setattr(_install, "CHECKOUT", None)
    monkeypatch.setattr(_install.metadata, "distribution", lambda name: distribution)
    assert _install.install_command("cu12").endswith(f"pip install {target}")
