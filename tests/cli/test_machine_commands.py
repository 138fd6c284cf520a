import json
from types import SimpleNamespace

import pytest

from gpt2lab import install
from gpt2lab.cli import setup
from gpt2lab.runtime.detection import why_no_gpu
from gpt2lab.runtime.toolkit import why_no_compiler


def test_doctor_finds_what_works(cli):
    ok = {finding["name"]: finding["ok"] for finding in cli("doctor", "--json").json}
    assert ok["emulator"]
    assert ok["compiler"] == (why_no_compiler() is None)
    assert ok["gpu"] == (why_no_gpu() is None)


def test_doctor_names_the_mend_and_goes_on_past_a_fault(cli, monkeypatch):
    monkeypatch.setattr(setup, "_PARTS", {"odd": lambda: 1 / 0, "peers": setup._peers, "gpu": setup._gpu})
    monkeypatch.setattr(setup, "version_of", lambda package: None)
    monkeypatch.setattr(setup, "cupy_builds", lambda: [12, 13])
    odd, peers, gpu = cli("doctor").out.splitlines()
    assert "ZeroDivisionError" in odd
    assert peers.startswith("missing") and peers.endswith(install.install_command("peers"))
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
    monkeypatch.setattr(install, "CHECKOUT", None)
    monkeypatch.setattr(install.metadata, "distribution", lambda name: distribution)
    assert install.install_command("cu12").endswith(f"pip install {target}")
