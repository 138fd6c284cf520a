"""The commands that mend an installation, for the messages that ask for one."""

import json
import shlex
import shutil
import subprocess
import sys
from importlib import metadata
from importlib.util import find_spec

from gpt2lab.files import KERNELS

# The checkout that this package runs from, or None if it was installed as a wheel.
CHECKOUT = KERNELS.parent if (KERNELS.parent / "pyproject.toml").exists() else None
CUPY_BUILDS = {12: "cupy-cuda12x", 13: "cupy-cuda13x"}  # by CUDA's major version


def install_command(extra: str = "") -> str:
    """gpt2lab is not on a package index, so the command names the checkout, or wherever this copy came from."""
    extras = f"[{extra}]" if extra else ""
    target = ["-e", f"{CHECKOUT}{extras}"] if CHECKOUT else [_requirement(extras)]
    return _pip("install", *target)


def uninstall_command(*packages: str) -> str:
    return _pip("uninstall", *packages)


def version_of(package: str) -> str | None:
    """None if it is not installed."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def cupy_builds() -> list[int]:
    """The CUDA versions whose CuPy is installed."""
    return [major for major, build in CUPY_BUILDS.items() if version_of(build)]


def suitable_extra(*, gpu: bool) -> str:
    """The extra that adds what is missing, and keeps to the CUDA version of what is there."""
    builds = cupy_builds()
    if builds == [13] or (not builds and (version_of("cuda-bindings") or "").startswith("13.")):
        return "cu13"
    return "cu12" if gpu else "nvrtc"


def _pip(action: str, *words: str) -> str:
    if find_spec("pip") is None and shutil.which("uv"):  # uv makes its environments without pip
        command = ["uv", "pip", action, "--python", sys.executable, *words]
    else:
        command = [sys.executable, "-m", "pip", action, *words]
    return subprocess.list2cmdline(command) if sys.platform == "win32" else shlex.join(command)


def _requirement(extras: str) -> str:
    try:
        origin = json.loads(metadata.distribution("gpt2lab").read_text("direct_url.json") or "{}")
    except metadata.PackageNotFoundError:
        origin = {}
    if "url" not in origin:
        return f"PATH/TO/gpt2lab{extras}"
    if "vcs_info" not in origin:
        return f"gpt2lab{extras} @ {origin['url']}"
    scheme, commit = origin["vcs_info"]["vcs"], origin["vcs_info"].get("commit_id")
    url = origin["url"].replace("file:///", "file://localhost/", 1)  # an older pip refuses git+file with no host
    return f"gpt2lab{extras} @ {scheme}+{url}" + (f"@{commit}" if commit else "")
