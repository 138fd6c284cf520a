"""What users of the release 3756ea4 hold: its whole recording, a winner for each variant that has parameters, and each
file that its `gpt2lab new` wrote. The archive also has its basics.cuh. Never write the archive again.
"""

import json
import shutil
import tarfile
from pathlib import Path

import pytest

import gpt2lab
from gpt2lab import measure
from gpt2lab.course.kernel_files import read_draft
from gpt2lab.measure.kernel.case import dry_run, target_for, teaching_case
from gpt2lab.measure.recorded.entries import read_file, update_file
from gpt2lab.ops.catalogue import OPS
from gpt2lab.ops.stored.fingerprint import local_nvrtc
from gpt2lab.ops.stored.winners import save_winner, tuned

GPU = "NVIDIA H100 80GB HBM3"
EXACT_BRANCH = "#if EXACT_GELU\n    y[index] = Real(normcdff(value) * value);\n    return;\n#endif\n    float u"


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(Path(__file__).with_name("3756ea4.tar.xz")) as archive:
        for member in archive:
            (folder / member.name).write_bytes(archive.extractfile(member).read())
    return folder


@pytest.fixture
def winners(released, tmp_path, monkeypatch):
    monkeypatch.setenv("GPT2LAB_DATA", str(tmp_path))
    (tmp_path / "winners").mkdir()
    return Path(shutil.copy(released / "winners.json", tmp_path / "winners" / "nvidia-h100-80gb-hbm3.json"))


def test_every_entry_is_read_with_its_figures(released):
    entries = json.loads((released / "recording.json").read_text())["entries"]
    results = measure.load_recording(released / "recording.json").results
    assert len(entries) == 427 and set(results) == {(entry["kind"], entry["key"]) for entry in entries}
    for entry in entries:
        numbers = {name: value for name, value in entry["data"].items() if isinstance(value, int | float | str)}
        assert numbers.items() <= vars(results[entry["kind"], entry["key"]]).items()


def test_the_views_draw_the_whole_model_from_it(released):
    views, recording = pytest.importorskip("gpt2lab.views"), measure.load_recording(released / "recording.json")
    assert views.waterfall(recording=recording).data and views.timeline("graph", "decode", recording=recording).data


def test_written_back_it_is_of_version_2_and_has_lost_nothing(released, tmp_path):
    path = Path(shutil.copy(released / "recording.json", tmp_path))
    header, entries = read_file(path)
    update_file(path, header, lambda entries: None, on_gpu=False)
    assert json.loads(path.read_text())["version"] == 2 and read_file(path) == (header, entries)
    assert sum(bool(entry.fingerprint and entry.fingerprint.ptx) for entry in entries.values()) > 400


def test_no_winner_is_lost_when_another_is_saved(winners):
    before = json.loads(winners.read_text())["winners"]
    save_winner(gpt2lab.variant("residual", "vector"), GPU, "float32", {"N": 1024})
    after = json.loads(winners.read_text())["winners"]
    assert len(after) == len(before) + 1 > 30
    for key, winner in before.items():
        assert (after[key]["settings"], after[key]["shape"]) == (winner["settings"], winner["shape"])
        assert after[key]["fingerprint"]["ptx"]


@pytest.mark.parametrize(
    ("old", "new", "same"),
    [
        ("value", "activation", True),
        ("float u", EXACT_BRANCH, True),
        ('extern "C"', 'constexpr int UNUSED = 1;\nextern "C"', True),
        ("0.044715f", "0.04f", False),
    ],
)
def test_a_figure_and_a_winner_hold_while_the_kernel_runs_the_same(released, winners, monkeypatch, old, new, same):
    """The kernel is the release's own, edited, so the test does not depend on what has become of it."""
    if local_nvrtc() != "12.9":
        pytest.skip("the release's PTX is known from NVRTC 12.9")

    def launch(call):
        call.launch("gelu", -(-call.N // call.THREADS), call.THREADS, call.y, call.x, call.N)

    text = (released / "gelu-naive.cu").read_text().replace(old, new)
    source = text.replace('#include "common/basics.cuh"', (released / "basics.cuh").read_text())
    naive = gpt2lab.variant("gelu", "naive").replace(source=source, launch=launch, THREADS=256)
    monkeypatch.setattr(OPS["gelu"], "variants", [naive, *OPS["gelu"].variants[1:]])
    assert measure.load_recording(released / "recording.json").benchmark(naive).stale != same
    assert tuned(naive, GPU, "float16").settings == {"THREADS": 128 if same else 256}


def test_every_kernel_file_is_understood(released):
    files = sorted(released.glob("*.cu"))
    assert len(files) == 67
    for file in files:
        variant = read_draft(text := file.read_text()).variant
        assert variant.source == text and (file.stem.startswith("exercise") or file.stem.startswith(variant.op))


@pytest.mark.parametrize("name", ["gelu-vector", "layernorm-warp"])
def test_a_kernel_file_passes(released, name):
    assert gpt2lab.check(read_draft((released / f"{name}.cu").read_text()).variant, "emulator")


@pytest.mark.slow
def test_every_kernel_file_compiles_and_launches(released):
    for file in released.glob("*.cu"):
        assert dry_run(teaching_case(read_draft(file.read_text()).variant), target_for("sm_90a")), file.name
