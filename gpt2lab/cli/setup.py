"""Getting started: `lab` opens the notebooks, `doctor` says what works here, and `fetch` downloads a model."""

import argparse
import os
import platform
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from gpt2lab.checkpoints import hub
from gpt2lab.checkpoints.checkpoint import read_checkpoint
from gpt2lab.checkpoints.hub import Snapshot
from gpt2lab.cli.common import Commands, add_command, add_json, note, show, show_json
from gpt2lab.errors import LabError
from gpt2lab.files import NOTEBOOKS, cache_folder, create_file, read_json, real_path
from gpt2lab.install import CHECKOUT, CUPY_BUILDS, cupy_builds, install_command, uninstall_command, version_of
from gpt2lab.measure.kernel.check import check
from gpt2lab.ops.catalogue import variant
from gpt2lab.runtime import cublas, shipped
from gpt2lab.runtime.detection import gpu, why_no_gpu
from gpt2lab.runtime.toolkit import cutlass_folder, include_folders, nvrtc_version, why_no_compiler

_DEFAULT_FOLDER = "gpt2lab-notebooks"


def _register_setup(commands: Commands) -> None:
    parser = add_command(commands, "lab", _lab, "open the notebooks in JupyterLab")
    parser.add_argument(
        "folder",
        metavar="FOLDER",
        nargs="?",
        type=Path,
        help=f"copy the notebooks here, keeping any already there (default: a checkout's own, or ./{_DEFAULT_FOLDER})",
    )
    add_json(add_command(commands, "doctor", _doctor, "say what works on this machine, and how to mend what does not"))


def _lab(arguments: argparse.Namespace) -> int:
    if find_spec("jupyterlab") is None:
        raise LabError(f"JupyterLab is not installed. Run: {install_command()}")
    folder = real_path(arguments.folder or (NOTEBOOKS if CHECKOUT else Path(_DEFAULT_FOLDER)))
    copied = _copy_missing_notebooks(folder)
    note(f"Opening {folder}" + (f", with {copied} new files." if copied else "."))

    _move_jupyters_state_if_unwritable()
    command = [sys.executable, "-m", "jupyterlab", f"--ServerApp.root_dir={folder}"]
    if os.name == "posix" and os.geteuid() == 0:
        command.append("--allow-root")
    if sys.platform == "win32":  # whose exec splits an argument at its spaces, and does not wait for the program
        return _run_to_its_end(command)
    os.execv(sys.executable, command)  # Jupyter takes this process's place, so every signal reaches it alone


def _run_to_its_end(command: list[str]) -> int:
    """The console sends Ctrl-C to both processes. Jupyter decides what it means, and this one goes on waiting."""
    usual = signal.signal(signal.SIGINT, lambda *_: None)  # not SIG_IGN, which Jupyter would inherit
    try:
        return subprocess.call(command)
    finally:
        signal.signal(signal.SIGINT, usual)


def _move_jupyters_state_if_unwritable() -> None:
    """Jupyter does not start under a read-only home. Its configuration, which may hold a password, stays in force."""
    from jupyter_core.paths import jupyter_data_dir

    usual = Path(jupyter_data_dir())
    try:
        _check_writable(usual)
    except OSError as error:
        spare = Path(tempfile.mkdtemp(prefix="gpt2lab-jupyter-"))
        note(f"Cannot write to {usual} ({error.strerror}), so Jupyter keeps this session's state in {spare}.")
        os.environ["JUPYTER_PATH"] = os.pathsep.join(filter(None, [os.environ.get("JUPYTER_PATH"), str(usual)]))
        os.environ["JUPYTER_DATA_DIR"] = str(spare)
        for name in ("JUPYTERLAB_WORKSPACES_DIR", "JUPYTERLAB_SETTINGS_DIR", "IPYTHONDIR"):
            os.environ.setdefault(name, str(spare / name.lower()))


def _copy_missing_notebooks(folder: Path) -> int:
    """A file that is already there may hold the user's edits, so it is never replaced."""
    names = [file.relative_to(NOTEBOOKS) for file in NOTEBOOKS.rglob("*") if file.is_file()]
    names = [name for name in names if not any(part.startswith((".", "__")) for part in name.parts)]
    copied = 0
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            try:
                create_file(folder / name, (NOTEBOOKS / name).read_bytes())
                copied += 1
            except FileExistsError:
                _note_if_damaged(folder / name)
    except OSError as error:
        raise LabError(f"Cannot copy the notebooks to {folder}: {error.strerror}. Name another folder.") from error
    return copied


def _note_if_damaged(file: Path) -> None:
    if file.suffix == ".ipynb":
        try:
            read_json(file)
        except LabError:
            note(f"{file} cannot be read as a notebook, and is left as it is. Delete it to get a fresh copy.")


def _check_writable(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()


def _doctor(arguments: argparse.Namespace) -> int:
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
        raise LabError("Only the compiler reads its headers, so install that first.")
    return str(cutlass_folder())


def _emulator() -> str:
    _run_a_kernel("emulator")
    if why_no_compiler():
        version = shipped.contents()["nvrtc"]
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
    return cublas.library_path()


def _cache() -> str:
    folder = cache_folder()
    try:
        _check_writable(folder)
    except OSError as error:
        raise LabError(f"Cannot write to {folder}: {error.strerror}. Set GPT2LAB_CACHE to another folder.") from error
    return str(folder)


def _weights() -> str:
    if file := hub.cached_weights(hub.GPT2):
        return str(file.parent)
    raise LabError("GPT-2 (548 MB) is not downloaded yet. Run: gpt2lab fetch gpt2")


def _notebooks() -> str:
    return _installed("jupyterlab", "ipywidgets", "plotly")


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


def _register_fetch(commands: Commands) -> None:
    parser = add_command(commands, "fetch", _run_fetch, "download a model's latest weights, for use with no network")
    parser.add_argument("model", metavar="MODEL", nargs="?", default="gpt2", help="a hub name (default: gpt2)")
    add_json(parser)


def _run_fetch(arguments: argparse.Namespace) -> int:
    """It reads the model as `load` does, so whatever `load` will need is here and is whole."""
    repository = hub.hub_repository(arguments.model)
    read_checkpoint(arguments.model, refresh=True)
    snapshot = Snapshot.current(repository, None) if repository else None
    path = str(snapshot.folder if snapshot else hub.local_path(arguments.model))
    note(f"{arguments.model} now loads with no network.")
    if arguments.json:
        show_json({"model": arguments.model, "path": path})
    else:
        show(path)
    return 0


def register(commands: Commands) -> None:
    _register_setup(commands)
    _register_fetch(commands)
