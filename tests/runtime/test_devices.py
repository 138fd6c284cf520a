"""What is said of each kind of machine that cannot use its GPU, or cannot compile."""

import sys
import tomllib
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement

import gpt2lab
from gpt2lab import LabError, install
from gpt2lab.cli import common
from gpt2lab.files import KERNELS
from gpt2lab.measure.kernel import check
from gpt2lab.model import model
from gpt2lab.runtime import detection, toolkit
from gpt2lab.runtime.shapes import ShapeDevice


@pytest.fixture
def reason(monkeypatch):
    """`why_no_gpu` on a machine with that driver and those packages."""

    def reason(*, status=0, gpus=1, driver=13000, cupy=(12,), nvrtc=12, compiler=None, cards=(90, 90), current=None):
        def giving(value):
            return lambda reference: setattr(reference._obj, "value", value) or 0

        calls = {"cuDeviceGetCount": giving(gpus), "cuDriverGetVersion": giving(driver)}
        calls |= {
            "cuCtxGetDevice": (lambda _: 201) if current is None else giving(current),
            "cuDeviceGet": lambda reference, index: giving(index)(reference),
            "cuDeviceGetAttribute": lambda into, key, card: giving(divmod(cards[card.value], 10)[key - 75])(into),
            "cuDeviceGetName": lambda name, size, card: setattr(name, "value", b"Old Card"),
        }
        versions = {"cuda-bindings": f"{nvrtc}.0"} | {f"cupy-cuda{major}x": "14" for major in cupy}
        monkeypatch.setattr(detection.ctypes, "CDLL", lambda name: SimpleNamespace(cuInit=lambda _: status, **calls))
        monkeypatch.setattr(detection, "find_spec", lambda name: name != "cupy" or cupy)
        monkeypatch.setattr(detection, "why_no_compiler", lambda: compiler)
        monkeypatch.setattr(detection, "nvrtc_version", lambda: (nvrtc, 0))
        monkeypatch.setattr(install, "version_of", versions.get)
        return detection.why_no_gpu.__wrapped__()

    return reason


@pytest.mark.parametrize("machine", [{}, {"driver": 12020}, {"cupy": (13,), "nvrtc": 13}])
def test_a_driver_serves_its_own_major_version_and_earlier_ones(reason, machine):
    assert reason(**machine) is None


@pytest.mark.parametrize(
    ("machine", "words"),
    [
        ({"gpus": 0}, ["finds no GPU"]),
        ({"status": 803}, ["Restart"]),
        ({"cards": [70]}, ["Old Card is sm_70", "sm_75"]),
        ({"cards": [61], "cupy": (), "driver": 11080}, ["sm_61"]),  # no installation would mend it
        ({"cards": [61, 90], "gpus": 2}, ["sm_61", "CUDA_VISIBLE_DEVICES"]),
        ({"cards": [90, 70], "gpus": 2, "current": 1}, ["sm_70"]),
        ({"driver": 11080}, ["CUDA 11.8", "525"]),
        ({"cupy": ()}, ["CuPy", "[cu12]"]),
        ({"cupy": (), "nvrtc": 13}, ["CuPy", "[cu13]"]),
        ({"cupy": (), "nvrtc": 13, "driver": 12040}, ["CuPy", "[cu12]"]),
        ({"cupy": (13,), "nvrtc": 13, "driver": 12040}, ["CUDA 12.4", "uninstall", "cupy-cuda13x &&", "[cu12]"]),
        ({"compiler": "A header is missing."}, ["A header is missing."]),
    ],
)
def test_a_gpu_that_cannot_be_used_says_why(reason, machine, words):
    said = reason(**machine)
    assert [word for word in words if word not in said] == []


def test_an_old_card_leaves_text_to_the_cpu_and_checks_to_the_emulator(reason, monkeypatch, capsys):
    assert reason(cards=[75]) is None
    said = reason(cards=[70])
    monkeypatch.undo()
    for module in detection, model, check:
        monkeypatch.setattr(module, "why_no_gpu", lambda: said)
    assert gpt2lab.random_model(gpt2lab.Config(layers=1, heads=1, width=8, context=4, vocabulary=8)).device == "cpu"
    assert said in capsys.readouterr().err
    assert check.checking_device("auto").name == "emulator"
    with pytest.raises(LabError, match="sm_70"):
        detection.gpu.__wrapped__()


@pytest.mark.parametrize(("platform", "words"), [("darwin", "no NVRTC for macOS"), ("linux", r"install .*\[nvrtc\]")])
def test_missing_nvrtc_is_mended_where_it_can_be(monkeypatch, platform, words):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    monkeypatch.setattr(install, "version_of", lambda package: None)
    monkeypatch.setattr(toolkit, "sys", SimpleNamespace(platform=platform))
    with pytest.raises(LabError, match=words):
        toolkit.nvrtc.__wrapped__()


def test_a_missing_header_is_named_with_the_extra_that_suits_cupy(monkeypatch):
    monkeypatch.setattr(toolkit, "_LANDMARKS", ("absent.h",))
    monkeypatch.setattr(install, "version_of", {"cupy-cuda13x": "14"}.get)
    with pytest.raises(LabError, match=r"absent\.h is missing.*\[cu13\]"):
        toolkit.include_folders.__wrapped__()


@pytest.mark.parametrize("extra", ["nvrtc", "cu12", "cu13"])
def test_nvidias_packages_are_asked_for_everywhere_but_on_macos(extra):
    project = tomllib.loads((KERNELS.parent / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    for requirement in map(Requirement, project["optional-dependencies"][extra]):
        wanted = [requirement.marker.evaluate({"sys_platform": each}) for each in ("linux", "win32", "darwin")]
        assert wanted == [True, "cutlass" not in requirement.name, False]  # its paths are too long for Windows


def test_an_environment_made_by_uv_is_mended_by_uv(monkeypatch):
    monkeypatch.setattr(install, "find_spec", lambda name: None)
    monkeypatch.setattr(install.shutil, "which", lambda name: name)
    assert install.install_command("nvrtc").startswith("uv pip install --python ")


def test_without_cublas_its_rung_is_skipped_unless_it_is_named(monkeypatch, capsys):
    def missing():
        raise LabError("cuBLAS is missing.")

    gpu = ShapeDevice("sm_90a", compiles=True)
    gpu.name = "cuda"
    monkeypatch.setattr(common, "library_path", missing)
    names = [each.name for each in common.chosen_variants(["matmul"], lambda _: gpu)]
    assert "tiled" in names and "cublas" not in names
    assert "Skipped: matmul/cublas" in capsys.readouterr().err
    with pytest.raises(LabError, match="cuBLAS is missing"):
        common.chosen_variants(["matmul=cublas"], lambda _: gpu)
