"""Create .venv if there is none, and install into it what this machine needs. Does nothing when that is done.

Usage: python3 scripts/set_up.py [nvrtc | cu12 | cu13]
"""

import ctypes
import hashlib
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
STAMP = VENV / "gpt2lab-installed"
CUPY_BUILDS = {"cu12": "cupy_cuda12x", "cu13": "cupy_cuda13x"}


def has_nvidia_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def choose_extra(asked: str) -> str:
    """The two CuPy builds overwrite each other, so one that is already installed is kept."""
    if asked not in ("", "nvrtc", *CUPY_BUILDS):
        sys.exit(f"EXTRA is nvrtc, cu12 or cu13, not {asked}.")
    for extra, build in CUPY_BUILDS.items():
        if any(VENV.glob(f"lib/*/site-packages/{build}-*.dist-info")):
            if asked not in ("", extra):
                sys.exit(f".venv has {build}, which {asked} would break. Run: {PYTHON} -m pip uninstall {build}")
            return extra
    return asked or ("cu12" if has_nvidia_driver() else "nvrtc")


def run(*command: object) -> None:
    words = [str(word) for word in command]
    print("$", *words, file=sys.stderr)
    if subprocess.run(words, cwd=ROOT, stdout=sys.stderr, check=False).returncode != 0:
        sys.exit("Set-up stopped at the command above. Mend what it reports, then run make again.")


def recent_python() -> str:
    """This Python, or else a newer one on PATH: macOS and some Linux systems keep an old one as python3."""
    if sys.version_info >= (3, 11):  # noqa: UP036  (this script runs on whichever Python the machine has)
        return sys.executable
    for minor in (13, 12, 11, 14):
        found = shutil.which(f"python3.{minor}")
        if found and subprocess.run([found, "-c", ""], capture_output=True, check=False).returncode == 0:
            return found
    sys.exit("gpt2lab needs Python 3.11 or newer. Install one, and name it, as in: make lab PYTHON=/path/to/python3.12")


def main(asked: str = "") -> None:
    extra = choose_extra(asked)
    wanted = f"{extra} {hashlib.sha256((ROOT / 'pyproject.toml').read_bytes() + bytes(ROOT)).hexdigest()}\n"
    if PYTHON.exists() and STAMP.exists() and STAMP.read_text() == wanted:
        return

    if not PYTHON.exists():
        run(recent_python(), "-m", "venv", VENV)
    if not (VENV / "bin" / "pip3").exists():
        run(PYTHON, "-m", "ensurepip")
    print(f"Installing gpt2lab[{extra},dev] into .venv. The first time, this takes a few minutes.", file=sys.stderr)
    run(PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "-e", f".[{extra},dev]")
    STAMP.write_text(wanted)


if __name__ == "__main__":
    main(*sys.argv[1:])
