"""Which accesses of a block come before which, where only some of its threads meet.

Accesses are numbered as they run, and that number is the time. Each thread has a vector clock: for every actor of its
block, the time up to which that actor's accesses are sure to be done. Threads that meet pool their clocks. An actor is
a thread, or the copier that does one thread's cp.async, whose writes not even that thread may count on unawaited.
"""

import numpy as np

from gpt2lab.emulator._lanes import WARP, any_along, compact, spread, uniform

_NOTHING = np.zeros((1, 1, 1, 1), np.int32)
_GROUPS_KEPT = 64


class Ordering:
    """A clock lies along the fourth axis of a value: first the threads, then their copiers."""

    def __init__(self, shape: tuple[int, int, int]) -> None:
        self.shape = shape
        self.threads = shape[1] * WARP
        self.now = 0
        self.clocks = np.zeros((1, 1, 1, 2 * self.threads), np.int32)
        self.landed = uniform(0, np.int32)  # each thread's time for its own copier, kept apart so that lanes agree
        self.commits = np.zeros((*shape, _GROUPS_KEPT), np.int32)  # when it closed its cp.async groups, latest first
        self.arrived: dict[int, np.ndarray] = {}  # an mbarrier's address -> the pooled clocks of its arrivals
        self.ended: dict[int, np.ndarray] = {}  # the same, as its last phase ended
        warp_of_actor = np.arange(2 * self.threads) % self.threads // WARP
        self.own_warp = warp_of_actor == np.arange(shape[1]).reshape(1, -1, 1, 1)

    def unordered(self, threads: np.ndarray, actors: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Whether each thread, numbered through the batch, may overtake what an actor of its block did at a time."""
        known = np.broadcast_to(self.clocks, (*self.shape, 2 * self.threads))
        at = np.unravel_index(threads, self.shape)
        late = known[(*at, actors)] < times
        if late.any():
            own = threads % self.threads
            late &= (actors != own) & ((actors != own + self.threads) | (spread(self.landed, self.shape)[at] < times))
        return late

    def barrier(self, mask: np.ndarray) -> None:
        """These threads meet, block by block."""
        self._learn(mask, np.maximum(self._pooled(mask, (1, 2)), self._own(mask, self.now, self.landed)))

    def warp_barrier(self, mask: np.ndarray) -> None:
        self._learn(mask, np.maximum(self._pooled(mask, (2,)), self._own(mask, self.now, self.landed) * self.own_warp))

    def arrive(self, barrier: int, mask: np.ndarray, ending: np.ndarray, for_copies: bool) -> None:
        """The threads, or else their copiers, arrive at an mbarrier. In the blocks `ending`, that ends a phase."""
        own = self._own(mask, 0, self.now) if for_copies else self._own(mask, self.now, self.landed)
        pooled = np.maximum(np.maximum(self._pooled(mask, (1, 2)), own), self.arrived.get(barrier, _NOTHING))
        self.arrived[barrier] = pooled
        self.ended[barrier] = np.where(ending[..., None], pooled, self.ended.get(barrier, _NOTHING))

    def pass_wait(self, barrier: int, mask: np.ndarray) -> None:
        self._learn(mask, self.ended.get(barrier, _NOTHING))

    def commit_copies(self, mask: np.ndarray) -> None:
        mask = spread(mask, self.shape)
        self.commits[mask] = np.insert(self.commits[mask][:, :-1], 0, self.now, axis=1)

    def wait_for_copies(self, mask: np.ndarray, groups_left: int) -> None:
        """These threads' copies land, but for those of their latest `groups_left` groups."""
        self.landed = compact(np.maximum(self.landed, mask * self.commits[..., min(groups_left, _GROUPS_KEPT - 1)]))

    def _pooled(self, mask: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
        alike = tuple(axis for axis in axes if self.clocks.shape[axis] == 1)
        return np.asarray((self.clocks * any_along(mask, alike)[..., None]).max(axis=axes, keepdims=True))

    def _own(self, mask: np.ndarray, time: int, copier_time: np.ndarray | int) -> np.ndarray:
        """For each block, a clock that holds only the times of these threads and their copiers."""
        parts = [spread(mask * each, self.shape).reshape(-1, 1, 1, self.threads) for each in (time, copier_time)]
        return np.concatenate(parts, axis=3, dtype=np.int32)

    def _learn(self, mask: np.ndarray, clocks: np.ndarray) -> None:
        self.clocks = compact(np.maximum(self.clocks, clocks * compact(mask)[..., None]))
