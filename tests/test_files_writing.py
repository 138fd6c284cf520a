"""Every file that the lab writes for a user goes through these functions."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

import gpt2lab
from gpt2lab.cli import main
from gpt2lab.files import create_file, locked, write_files
from gpt2lab.ops.stored.winners import save_winner


def names(folder):
    return sorted(file.name for file in folder.iterdir())


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o777])
def test_a_file_keeps_its_mode_and_its_symlinks(tmp_path, mode):
    (real := tmp_path / "real").write_text("old")
    real.chmod(mode)
    (tmp_path / "near").symlink_to("real")
    (far := tmp_path / "far").symlink_to("near")
    write_files({far: b"new"})
    assert (real.read_text(), real.stat().st_mode & 0o777) == ("new", mode)
    assert far.is_symlink() and names(tmp_path) == ["far", "near", "real"]


def test_a_new_file_has_the_usual_mode_also_behind_a_symlink(tmp_path):
    (usual := tmp_path / "usual").touch()
    (tmp_path / "link").symlink_to("new")
    write_files({tmp_path / "link": b"new"})
    assert (tmp_path / "new").stat().st_mode == usual.stat().st_mode


@pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="only root can give a file away")
def test_a_file_keeps_its_owner(tmp_path):
    (file := tmp_path / "file").touch()
    os.chown(file, 1234, 5678)
    write_files({file: b"new"})
    assert (file.stat().st_uid, file.stat().st_gid) == (1234, 5678)


def test_what_must_not_be_replaced_stops_all_the_files(tmp_path, monkeypatch):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "protected").touch()
    monkeypatch.setattr(os, "access", lambda path, mode: path.name != "protected")  # root may write to any file
    for name, words in ("pipe", "regular"), ("loop", "symbolic links"), ("protected", "read-only"):
        with pytest.raises(OSError, match=words):
            write_files({tmp_path / "first": b"new", tmp_path / name: b"new"})
    assert names(tmp_path) == ["loop", "pipe", "protected"]


def test_creating_replaces_nothing(tmp_path):
    create_file(tmp_path / "file", b"first")
    (tmp_path / "link").symlink_to("nowhere")
    for name in "file", "link":
        with pytest.raises(FileExistsError):
            create_file(tmp_path / name, b"second")
    assert (tmp_path / "file").read_text() == "first" and names(tmp_path) == ["file", "link"]


def test_writers_take_turns_by_any_name(tmp_path):
    (count := tmp_path / "count").write_text("0")
    (link := tmp_path / "link").symlink_to(count)

    def add(path):
        for _ in range(10):
            with locked(path):
                write_files({path: b"%d" % (int(path.read_text()) + 1)})

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(add, [count, link] * 3))
    assert count.read_text() == "60"


def test_winners_and_reports_are_written_through_a_symlink(tmp_path, monkeypatch):
    pytest.importorskip("plotly")
    monkeypatch.setenv("GPT2LAB_DATA", str(tmp_path))
    winners = save_winner(gpt2lab.variant("gelu", "vector"), "card", "float16", {})
    (report := tmp_path / "report.html").touch()
    for file in winners, report:
        file.chmod(0o600)
        file.symlink_to(file.rename(file.with_suffix(".real")))

    save_winner(gpt2lab.variant("residual", "vector"), "card", "float16", {})
    recording = Path(__file__).parent / "release" / "recording.json"
    with mock.patch("gpt2lab.report.writer.draw", return_value={}):  # the stills take seconds
        assert main(["report", str(report), "--force", "--recording", str(recording)]) == 0
    for file in winners, report:
        assert file.is_symlink() and file.stat().st_mode & 0o777 == 0o600 and b"residual" in file.read_bytes()


def test_a_kernel_file_that_does_not_fit_is_not_left_cut_off(tmp_path):
    code = (
        "import resource, sys; from gpt2lab.cli import main; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)); "
        "sys.exit(main(['new', 'gelu', '--like', 'naive', '--output', sys.argv[1]]))"
    )
    finished = subprocess.run([sys.executable, "-B", "-c", code, tmp_path / "mine.cu"], capture_output=True, text=True)
    assert finished.returncode == 2 and "Cannot write" in finished.stderr and names(tmp_path) == []
