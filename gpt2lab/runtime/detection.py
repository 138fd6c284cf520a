"""Devices by name."""

import ctypes
import sys
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING

from gpt2lab.errors import LabError
from gpt2lab.install import CUPY_BUILDS, cupy_builds, install_command, suitable_extra, uninstall_command
from gpt2lab.runtime.cards import card_named
from gpt2lab.runtime.device import Device
from gpt2lab.runtime.emulated import Emulator
from gpt2lab.runtime.toolkit import nvrtc_version, why_no_compiler

if TYPE_CHECKING:
    from gpt2lab.runtime.cuda import Cuda

DEVICES = ("auto", "cuda", "cpu", "emulator")

_DRIVER_MISMATCH = 803, 804  # what cuInit returns when the driver's library and its kernel module differ
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # of the driver's device attributes
_OLDEST_CAPABILITY = 75


def open_device(name: str) -> Device:
    """`auto` is `cuda` where that works, else `cpu`. "emulator:H100" is the emulator, standing for that card."""
    if isinstance(name, str) and name.startswith("emulator:"):
        return Emulator(card_named(name.partition(":")[2]))
    if name not in DEVICES:
        raise LabError(f"There is no device named {name!r}. Choose from: {', '.join(DEVICES)}.")
    if name == "emulator":
        return Emulator()
    if name == "cpu" or (name == "auto" and why_no_gpu()):
        return Device()
    return gpu()


@cache
def gpu() -> "Cuda":
    if reason := why_no_gpu():
        raise LabError(f'The device "cuda" is not available, so use "cpu" or "emulator": {reason}')
    from gpt2lab.runtime.cuda import Cuda

    return Cuda()


@cache
def why_no_gpu() -> str | None:
    """None if `cuda` can be used. The driver is asked directly, because CuPy's errors mislead where there is none."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return "this machine has no NVIDIA driver."
    count, version, status = ctypes.c_int(0), ctypes.c_int(0), driver.cuInit(0)
    if status in _DRIVER_MISMATCH:
        return "the NVIDIA driver's parts are of different versions, as they are after an update. Restart the machine."
    if status != 0 or driver.cuDeviceGetCount(ctypes.byref(count)) != 0 or count.value == 0:
        return "the NVIDIA driver finds no GPU."
    driver.cuDriverGetVersion(ctypes.byref(version))
    return _why_not_with_card(driver, count.value) or _why_not_with_driver(
        version.value // 1000, version.value % 1000 // 10
    )


def _why_not_with_card(driver: ctypes.CDLL, count: int) -> str | None:
    """Of the GPU that the lab would take: this thread's current one, or else the first."""
    card, major, minor, name = ctypes.c_int(0), ctypes.c_int(0), ctypes.c_int(0), ctypes.create_string_buffer(256)
    if driver.cuCtxGetDevice(ctypes.byref(card)) != 0:
        driver.cuDeviceGet(ctypes.byref(card), 0)
    driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, card)
    driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, card)
    if (capability := 10 * major.value + minor.value) >= _OLDEST_CAPABILITY:
        return None
    driver.cuDeviceGetName(name, len(name), card)
    others = f" This machine has {count} GPUs: CUDA_VISIBLE_DEVICES chooses another." if count > 1 else ""
    return (
        f"the {name.value.decode(errors='replace')} is sm_{capability}, and the lab's kernels need "
        f"sm_{_OLDEST_CAPABILITY} (a T4 or an RTX 20xx) or later.{others}"
    )


def _why_not_with_driver(major: int, minor: int) -> str | None:
    """A driver runs what any CUDA of its own major version, or of an earlier one, has built."""
    serves = f"the NVIDIA driver serves CUDA {major}.{minor}"
    if major < 12:
        return f"{serves}, and the lab needs 12.0 or later. Update the driver to version 525 or later."
    if not (find_spec("cupy") and find_spec("cuda") and find_spec("cuda.bindings")):
        extra = suitable_extra(gpu=True) if major > 12 else "cu12"
        return f"there is a GPU, but CuPy or cuda-bindings is not installed. Run: {install_command(extra)}"
    if reason := why_no_compiler():
        return f"there is a GPU, but its kernels cannot be compiled. {reason}"
    builds = cupy_builds()
    if (needed := max(nvrtc_version()[0], min(builds, default=0))) > major:
        uninstall = f"{uninstall_command(CUPY_BUILDS[needed])} && " if needed in builds else ""
        return (
            f"{serves}, and the installed packages are for CUDA {needed}. "
            f"Update the driver, or run: {uninstall}{install_command(f'cu{major}')}"
        )
    return None
