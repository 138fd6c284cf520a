"""Which accesses of a block come before which, by the barriers that its threads have passed.

Accesses are numbered as they run, and that number is the time. A thread's clock says, for every actor of its block,
up to which time that actor's accesses are sure to be done. Threads that meet pool their clocks. An actor is a thread,
or the copier that does one thread's cp.async and reports to an mbarrier.

A clock is kept in three parts, so that a kernel pays only for the kinds of barrier that it has.
"""

import numpy as np

from gpt2lab.emulator.lanes import LANE, WARP, any_along, compact, spread, uniform
from gpt2lab.emulator.regions import select

_NOTHING = np.zeros((1, 1, 1, 1), np.int32)


class Ordering:
    """The clocks of one batch of blocks. Where a value has a fourth axis, the actors lie along it."""

    def __init__(self, shape: tuple[int, int, int]) -> None:
        self.shape = shape
        self.threads = shape[1] * WARP
        self.by_block = uniform(0, np.int32)  # the time of the last __syncthreads
        self.by_warp = _NOTHING  # for each lane of the thread's own warp, from __syncwarp
        self.by_team = _NOTHING  # for each thread and then each copier, from mbarriers and barriers with a count
        self.acquired = uniform(0, np.int32)  # what it has learned from flags: a node of flags.py, later ones higher
        self._arrived: dict[int, np.ndarray] = {}  # an mbarrier's address -> what its arrivals knew
        self._ended: dict[int, np.ndarray] = {}  # the same, as its last phase ended

    @property
    def blocks_agree(self) -> bool:
        return len(self.by_block) == len(self.by_warp) == len(self.by_team) == len(self.acquired) == 1

    def done_until(
        self, blocks: np.ndarray, threads: np.ndarray, others: np.ndarray, copiers: np.ndarray
    ) -> np.ndarray:
        """What each of these threads' clocks says of another thread of its block, or of that one's copier."""
        at = blocks, threads // WARP, threads % WARP
        times = spread(self.by_block, self.shape)[at]
        if self.by_warp is not _NOTHING:
            of_lane = spread(self.by_warp, (*self.shape, WARP))[(*at, others % WARP)]
            times = np.maximum(times, of_lane * (others // WARP == at[1]))
        times = times * ~copiers
        if self.by_team is not _NOTHING:
            actors = others + self.threads * copiers
            times = np.maximum(times, spread(self.by_team, (*self.shape, 2 * self.threads))[(*at, actors)])
        return times

    def known_to(self, mask: np.ndarray, now: int) -> np.ndarray:
        """For each thread, the time up to which some thread of its block in the mask knows its accesses to be done."""
        times = np.maximum(self.by_block * any_along(mask, (1, 2)), mask * np.int32(now))
        times = np.maximum(times, _pooled(self.by_warp, mask, (2,))[:, :, 0])
        if self.by_team is not _NOTHING:
            of_threads = _pooled(self.by_team, mask, (1, 2))[..., : self.threads]
            times = np.maximum(times, of_threads.reshape(-1, self.shape[1], WARP))
        return compact(times)

    def block_barrier(self, blocks: np.ndarray, now: int) -> None:
        """All that is left of these blocks meets."""
        self.by_block = compact(np.where(blocks, np.int32(now), self.by_block))
        if blocks.all():
            self.by_warp = _NOTHING
        self._pool(blocks, (1, 2))

    def warp_barrier(self, mask: np.ndarray, members: np.ndarray, now: int) -> None:
        """Each thread meets the lanes that are named in its `members`."""
        for named in np.unique(select(mask, members)[0]):
            is_named = compact(named >> LANE.astype(np.uint32) & 1 != 0)
            team = any_along(mask & (members == named), (2,)) & is_named
            known = np.maximum(_pooled(self.by_warp, team, (2,)), is_named[:, :, None] * np.int32(now))
            self.by_warp = compact(np.maximum(self.by_warp, known * team[..., None]))
            self._pool(team, (2,))

    def counted_barrier(self, mask: np.ndarray, now: int) -> None:
        """These threads meet, block by block."""
        self._learn(mask, self._message(mask, now, from_copiers=False))

    def arrive(self, barrier: int, mask: np.ndarray, ending: np.ndarray, now: int, for_copies: bool) -> None:
        """The threads, or else their copiers, arrive at an mbarrier. In the blocks `ending`, that ends a phase."""
        known = np.maximum(self._message(mask, now, for_copies), self._arrived.get(barrier, _NOTHING))
        self._arrived[barrier] = known
        self._ended[barrier] = np.where(ending[..., None], known, self._ended.get(barrier, _NOTHING))

    def pass_wait(self, barrier: int, mask: np.ndarray) -> None:
        if barrier in self._ended:
            self._learn(mask, self._ended[barrier])

    def pool_flags(self, mask: np.ndarray, axes: tuple[int, ...]) -> None:
        """The threads tell each other of the flags that they have read: warp by warp, or block by block."""
        if any(self.acquired.shape[axis] > 1 for axis in axes):
            highest = _pooled(self.acquired[..., None], mask, axes)[..., 0]
            self.acquired = compact(np.maximum(self.acquired, highest * mask))

    def _message(self, mask: np.ndarray, now: int, from_copiers: bool) -> np.ndarray:
        """What these threads tell those that they meet, for each block: a clock, and last what they have acquired."""
        of_threads = self.known_to(mask, 0 if from_copiers else now)
        of_copiers = mask * np.int32(now * from_copiers)
        acquired = _pooled(self.acquired[..., None], mask, (1, 2))
        teams = _pooled(self.by_team, mask, (1, 2))
        blocks = max(map(len, (of_threads, of_copiers, acquired, teams)))
        times = [spread(each, (blocks, *self.shape[1:])).reshape(blocks, 1, 1, -1) for each in (of_threads, of_copiers)]
        clock = np.maximum(np.concatenate(times, axis=3), teams)
        return np.concatenate([clock, spread(acquired, (blocks, 1, 1, 1))], axis=3)

    def _learn(self, mask: np.ndarray, message: np.ndarray) -> None:
        told = message * compact(mask)[..., None]
        self.by_team = compact(np.maximum(self.by_team, told[..., :-1]))
        self.acquired = compact(np.maximum(self.acquired, told[..., -1]))

    def _pool(self, mask: np.ndarray, axes: tuple[int, ...]) -> None:
        """Threads that meet pass on what they have learned elsewhere."""
        if self.by_team is not _NOTHING:
            self.by_team = compact(np.maximum(self.by_team, _pooled(self.by_team, mask, axes) * mask[..., None]))
        self.pool_flags(mask, axes)


def _pooled(clocks: np.ndarray, mask: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """The latest times that any thread in the mask has: of each warp for axes (2,), of each block for (1, 2)."""
    alike = tuple(axis for axis in axes if clocks.shape[axis] == 1)
    return np.asarray((clocks * any_along(mask, alike)[..., None]).max(axis=axes, keepdims=True))
