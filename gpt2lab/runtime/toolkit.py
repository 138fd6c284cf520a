"""Finds NVRTC and the CUDA headers that suit it."""

import os
import sys
from functools import cache
from importlib import metadata
from pathlib import Path
from types import ModuleType

from gpt2lab.errors import LabError
from gpt2lab.install import install_command, suitable_extra

# One header from each package that the kernels need: the runtime, the compiler's own, and CCCL.
_LANDMARKS = ("cuda_fp16.h", "crt/mma.h", "cuda/std/type_traits")
_CUTLASS = "nvidia-cutlass", "cutlass_library/source/include"


@cache
def why_no_compiler() -> str | None:
    """None if NVRTC and its headers are here. Otherwise what is missing, and how to get it."""
    try:
        include_folders()
    except LabError as error:
        return str(error)
    return None


@cache
def nvrtc() -> ModuleType:
    try:
        from cuda.bindings import nvrtc as module

        module.nvrtcVersion()  # the library itself is loaded by the first call
    except (ImportError, OSError, RuntimeError) as error:
        if sys.platform == "darwin":
            raise LabError(
                "NVIDIA makes no NVRTC for macOS. To edit kernels, run the lab on Linux or Windows: a container, a "
                "virtual machine or a remote machine will do, and needs no GPU."
            ) from error
        raise LabError(f"NVRTC is missing. {_mend()}") from error
    return module


@cache
def nvrtc_version() -> tuple[int, int]:
    _, major, minor = nvrtc().nvrtcVersion()
    return major, minor


def architecture_for(capability: int) -> str:
    """What to compile for. For a card that NVRTC does not list, the nearest earlier one, whose PTX the card can run."""
    if capability == 90:
        return "sm_90a"
    _, listed = nvrtc().nvrtcGetSupportedArchs()
    return f"sm_{max(each for each in listed if each <= capability)}"


@cache
def include_folders() -> tuple[Path, ...]:
    """For each landmark, the first folder that has it: a wheel of NVRTC's major version, else a system toolkit."""
    major = nvrtc_version()[0]
    if major >= 13:
        wheels = [(f"nvidia-cuda-{part}", f"nvidia/cu{major}/include") for part in ("runtime", "crt", "cccl")]
    else:
        wheels = [(f"nvidia-cuda-{part}-cu12", f"nvidia/cuda_{part}/include") for part in ("runtime", "nvcc", "cccl")]
    roots = [folder for wheel, inside in wheels if (folder := wheel_folder(wheel, inside))]
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    roots += [Path(home) / "include" for home in homes if home]
    candidates = [folder for root in roots for folder in (root, root / "cccl")]

    found = []
    for landmark in _LANDMARKS:
        folder = next((folder for folder in candidates if (folder / landmark).exists()), None)
        if folder is None:
            raise LabError(f"The CUDA header {landmark} is missing. {_mend()}")
        found.append(folder)
    return tuple(dict.fromkeys(found))


@cache
def library_folders() -> tuple[Path, ...]:
    """Those of cuRAND's headers and of CUTLASS's, where they are installed."""
    major = nvrtc_version()[0]
    curand = (
        ("nvidia-curand", f"nvidia/cu{major}/include")
        if major >= 13
        else ("nvidia-curand-cu12", "nvidia/curand/include")
    )
    return tuple(folder for each in (curand, _CUTLASS) if (folder := wheel_folder(*each)))


@cache
def cutlass_folder() -> Path:
    folder = wheel_folder(*_CUTLASS)
    if folder is None:
        first = "Allow long paths in Windows, then run" if os.name == "nt" else "Run"
        raise LabError(f"This kernel includes CUTLASS, which is missing. {first}: {install_command('cutlass')}")
    return folder


def wheel_folder(distribution: str, inside: str) -> Path | None:
    """A folder of an installed wheel, or None if the wheel is not installed."""
    try:
        return Path(str(metadata.distribution(distribution).locate_file(inside)))
    except metadata.PackageNotFoundError:
        return None


def _mend() -> str:
    return f"Run: {install_command(suitable_extra(gpu=False))}"
