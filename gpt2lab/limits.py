"""Hard limits: this machine's memory, and the shapes of a launch that CUDA allows."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np

from gpt2lab.errors import OutOfMemoryError

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@cache
def host_bytes() -> int:
    """The machine's memory, or its container's limit where that is lower."""
    limits = [2**48]  # Windows has neither figure, and refuses an allocation by itself
    with suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for file in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(file).read_bytes()))
    return min(limits)


def owner_of(array: np.ndarray) -> np.ndarray:
    """The allocation that a view lies in."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def check_room(what: str, needed: int, fix: str, available: int | None = None, place: str = "this machine") -> None:
    """Refuse what cannot fit in the `available` bytes, by default the host's, even if nothing else is there."""
    available = host_bytes() if available is None else available
    if needed > available:
        raise OutOfMemoryError(
            f"{what} would run out of memory: {needed // 10**6:,} MB are needed, and {place} has "
            f"{available // 10**6:,} MB. {fix}"
        )


Triple = tuple[int, int, int]

LARGEST_GRID = (2**31 - 1, 65535, 65535)
LARGEST_BLOCK = (1024, 1024, 64)
MOST_THREADS = 1024
