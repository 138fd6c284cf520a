"""gpt2lab lab: open the notebooks in JupyterLab."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from gpt2lab._errors import LabError
from gpt2lab._files import NOTEBOOKS, create_file, read_json, real_path
from gpt2lab._install import CHECKOUT, install_command
from gpt2lab.cli._arguments import Commands, add_command
from gpt2lab.cli._output import note

_DEFAULT_FOLDER = "gpt2lab-notebooks"


def register(commands: Commands) -> None:
    parser = add_command(commands, "lab", run, "open the notebooks in JupyterLab")
    parser.add_argument(
        "folder",
        metavar="FOLDER",
        nargs="?",
        type=Path,
        help=f"copy the notebooks here, keeping any already there (default: a checkout's own, or ./{_DEFAULT_FOLDER})",
    )


def run(arguments: argparse.Namespace) -> int:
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
        usual.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=usual).close()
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
