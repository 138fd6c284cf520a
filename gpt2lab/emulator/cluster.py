"""Clusters: how their blocks are numbered, and how one block names another's shared memory.

A launch's blocks are numbered cluster by cluster, so that a batch holds whole clusters. A block's rank is its number
within its cluster.
"""

import numpy as np

from gpt2lab.emulator.regions import SHARED_LIMIT, SHARED_SLOT, Pointer
from gpt2lab.limits import Triple

LONE_BLOCKS = 1, 1, 1
MOST_BLOCKS = 8  # of a cluster
_WINDOW = 1 << 19  # in a shared array's slot, the copy of rank r lies r + 1 of these past the block's own


def coordinates(number: int, extents: Triple, cluster: Triple = LONE_BLOCKS) -> Triple:
    """Of a block in its grid, or of a thread in its block."""
    clusters = [extent // size for extent, size in zip(extents, cluster, strict=True)]
    digits = np.unravel_index(number, (*clusters[::-1], *cluster[::-1]))
    x, y, z = (int(digits[2 - axis] * cluster[axis] + digits[5 - axis]) for axis in range(3))
    return x, y, z


def block_number(block: Triple, grid: Triple, cluster: Triple) -> int:
    outer, inner = np.divmod(block[::-1], cluster[::-1])
    clusters = np.floor_divide(grid[::-1], cluster[::-1])
    return int(np.ravel_multi_index((*outer, *inner), (*clusters, *cluster[::-1])))


def in_block(addresses: np.ndarray, ranks: np.ndarray | int, cluster: int) -> np.ndarray:
    """The addresses of the same shared bytes in the block of that rank."""
    if cluster == 1:
        return addresses
    return (addresses.astype(np.int64) + (ranks + 1 - _window(addresses, cluster)) * _WINDOW).astype(addresses.dtype)


def resolved(addresses: np.ndarray, blocks: np.ndarray, cluster: int) -> tuple[np.ndarray, np.ndarray]:
    """For addresses that these blocks of a batch hold: their owners' own addresses, and the owners."""
    window = _window(addresses, cluster)
    owners = np.where(window > 0, blocks - blocks % cluster + window - 1, blocks)
    return addresses.astype(np.int64) - window * _WINDOW, owners


def pointer_in_cluster(base: np.ndarray, mask: np.ndarray, blocks: int, cluster: int) -> Pointer:
    if not (mask & (_window(base, cluster) > 0)).any():
        return Pointer(base, mask)
    addresses, owners = resolved(base, np.arange(blocks).reshape(-1, 1, 1), cluster)
    pointer = Pointer(addresses, mask, owners)
    pointer.memo["base"] = base  # a cache knows the pointer by this array's identity
    return pointer


def _window(addresses: np.ndarray, cluster: int) -> np.ndarray:
    """0 for any address but one that `in_block` has made. A base may lie a little before its array."""
    wide = addresses.astype(np.int64)
    window = (wide % SHARED_SLOT - SHARED_SLOT // 2 + _WINDOW // 4) // _WINDOW
    return window * ((window > 0) & (window <= cluster) & (wide > 0) & (wide < SHARED_LIMIT))
