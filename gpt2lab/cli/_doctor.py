"""gpt2lab doctor: say what works on this machine, and how to mend what does not."""

import argparse
import platform
import sys
import tempfile
from collections.abc import Callable

from gpt2lab._errors import LabError
from gpt2lab._files import cache_folder
from gpt2lab._install import CUPY_BUILDS, cupy_builds, install_command, uninstall_command, version_of
from gpt2lab.cli._arguments import Commands, add_command, add_json
from gpt2lab.cli._output import show, show_json
from gpt2lab.measure._check import check
from gpt2lab.model import _hub
from gpt2lab.ops._catalogue import variant
from gpt2lab.runtime import _cublas, _shipped
from gpt2lab.runtime._devices import gpu, why_no_gpu
from gpt2lab.runtime._toolkit import cutlass_folder, include_folders, nvrtc_version, why_no_compiler


def register(commands: Commands) -> None:
    add_json(add_command(commands, "doctor", run, "say what works on this machine, and how to mend what does not"))


def run(arguments: argparse.Namespace) -> int:
    findings = []
    for name, examine in _PARTS.items():
        try:
            ok, detail = True, examine()
        except LabError as error:
            ok, detail = False, str(error)
        except Exception as error:  # a broken installation can raise anything, and finding it is this command's job
            ok, detail = False, f"{type(error).__name__}: {error}"
        findings.append({"name": name, "ok": ok, "detail": detail})
        if not arguments.json:
            show(f"{'ok' if ok else 'missing':<9}{name:<11}{' '.join(detail.split())}")
    if arguments.json:
        show_json(findings)
    return 0


def _python() -> str:
    return f"{platform.python_version()}, {sys.executable}"


def _compiler() -> str:
    major, minor = nvrtc_version()
    return f"NVRTC {major}.{minor}, with headers from {', '.join(map(str, include_folders()))}"


def _cutlass() -> str:
    if why_no_compiler():
        raise LabError("Only the compiler reads its headers, and the same extra brings both.")
    return str(cutlass_folder())


def _emulator() -> str:
    _run_a_kernel("emulator")
    if why_no_compiler():
        version = _shipped.contents()["nvrtc"]
        return f"runs a kernel correctly, from the PTX that NVRTC {version} made for the lab. Edits need the compiler"
    return "runs a kernel correctly"


def _gpu() -> str:
    if len(cupy_builds()) > 1:
        mend = f"{uninstall_command(*CUPY_BUILDS.values())} && {install_command('cu12')}"
        raise LabError(f"Two builds of CuPy have overwritten each other. Run: {mend}")
    if reason := why_no_gpu():
        raise LabError(f"Text comes from the CPU and times from a recording, because {reason}")
    device = gpu()
    _run_a_kernel("cuda")
    found = f"{device.description} (sm_{device.capability}) runs a kernel correctly"
    if device.runs_ptx:
        found += f", from PTX for {device.architecture}, because NVRTC does not know this card"
    if not device.has_tensor_cores:
        found += ". It has no tensor cores, so `fastest` takes kernels that need none"
    return f"{found}. {device.why_no_overlap}" if device.why_no_overlap else found


def _library() -> str:
    if why_no_gpu():
        raise LabError("The yardstick matmul/cublas runs only on a GPU.")
    return _cublas.library_path()


def _cache() -> str:
    folder = cache_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise LabError(f"Cannot write to {folder}: {error.strerror}. Set GPT2LAB_CACHE to another folder.") from error
    return str(folder)


def _weights() -> str:
    if file := _hub.cached_weights(_hub.GPT2):
        return str(file.parent)
    raise LabError("GPT-2 (548 MB) is not downloaded yet. Run: gpt2lab fetch gpt2")


def _notebooks() -> str:
    return _installed("jupyterlab", "ipywidgets", "anywidget", "plotly")


def _peers() -> str:
    return _installed("torch", extra="peers")


def _run_a_kernel(device: str) -> None:
    verdict = check(variant("gelu", "naive"), device)
    if not verdict.passed:
        raise LabError(verdict.message)


def _installed(*packages: str, extra: str = "") -> str:
    versions = {package: version_of(package) for package in packages}
    if missing := [package for package, version in versions.items() if version is None]:
        raise LabError(f"Not installed: {', '.join(missing)}. Run: {install_command(extra)}")
    return ", ".join(f"{package} {version}" for package, version in versions.items())


# Each returns what it found, or raises a LabError that says how to mend it.
_PARTS: dict[str, Callable[[], str]] = {
    "python": _python,
    "compiler": _compiler,
    "cutlass": _cutlass,
    "emulator": _emulator,
    "gpu": _gpu,
    "cublas": _library,
    "cache": _cache,
    "weights": _weights,
    "notebooks": _notebooks,
    "peers": _peers,
}
