"""Which accesses of a block, or of a cluster, come before which, by the barriers that its threads have passed.

Accesses are numbered as they run, and that number is the time. A thread's clock says, for every actor of its cluster,
up to which time that actor's accesses are sure to be done. Threads that meet pool their clocks. An actor is a thread,
the copier that does one thread's cp.async and reports to an mbarrier, or one of the engines of engines.py.

A clock is kept in three parts, so that a kernel pays only for the kinds of barrier that it has.
"""

from collections.abc import Hashable

import numpy as np

from gpt2lab.emulator.analysis.clocks import Clocks
from gpt2lab.emulator.lanes import LANE, WARP, any_along, compact, spread, uniform
from gpt2lab.emulator.regions import select

_NOTHING = np.zeros((1, 1, 1, 1), np.int32)
_ACQUIRED = -1  # in a message, what its senders have acquired stands in place of one more actor
_CLUSTER_BARRIER = "cluster"


class Ordering:
    """The clocks of one batch of blocks, of which every `cluster` belong together."""

    def __init__(self, shape: tuple[int, int, int], cluster: int = 1, engines: int = 0) -> None:
        self.shape, self.cluster = shape, cluster
        self.threads = shape[1] * WARP
        self.ranks = np.arange(shape[0] if cluster > 1 else 1) % cluster  # of each block, or one for all
        self.by_block = uniform(0, np.int32)  # the time of the last __syncthreads
        self.by_warp = _NOTHING  # along a fourth axis, for each lane of the thread's own warp, from __syncwarp
        # For each thread, each copier and each engine, from all other barriers and waits.
        self.by_team = Clocks(shape, 2 * self.threads + engines + 1, cluster)
        self.acquired = uniform(0, np.int32)  # what it has learned from flags: a node of flags.py, later ones higher
        self._arrived: dict[Hashable, np.ndarray] = {}  # an mbarrier's address -> what its arrivals knew
        self._ended: dict[Hashable, np.ndarray] = {}  # the same, as its last phase ended

    @property
    def blocks_agree(self) -> bool:
        return self.by_team.blocks_agree and len(self.by_block) == len(self.by_warp) == len(self.acquired) == 1

    def done_until(
        self, blocks: np.ndarray, threads: np.ndarray, other_blocks: np.ndarray, others: np.ndarray, copiers: np.ndarray
    ) -> np.ndarray:
        """What each of these threads' clocks says of another thread, or of that one's copier."""
        at = blocks, threads // WARP, threads % WARP
        times = spread(self.by_block, self.shape)[at]
        if self.by_warp is not _NOTHING:
            of_lane = spread(self.by_warp, (*self.shape, WARP))[(*at, others % WARP)]
            times = np.maximum(times, of_lane * (others // WARP == at[1]))
        times = times * (~copiers & (other_blocks == blocks))
        if self.by_team.is_used:
            told = self.by_team.read(blocks, threads, others + self.threads * copiers, other_blocks % self.cluster)
            times = np.maximum(times, told * (other_blocks // self.cluster == blocks // self.cluster))
        return times

    def known_to(self, mask: np.ndarray, now: int) -> np.ndarray:
        """For each thread, the time up to which some thread of its block in the mask knows its accesses to be done."""
        times = self._known_without_teams(mask, now)
        if self.by_team.is_used:
            told = self._of_own_block(self.by_team.pooled(mask))[:, : self.threads]
            times = np.maximum(times, told.reshape(-1, *self.shape[1:]))
        return compact(times)

    def block_barrier(self, blocks: np.ndarray, now: int) -> None:
        """All that is left of these blocks meets."""
        self.by_block = compact(np.where(blocks, np.int32(now), self.by_block))
        if blocks.all():
            self.by_warp = _NOTHING
        if self.by_team.is_used:
            self.by_team.learn(blocks, self.by_team.pooled(blocks))
        self.pool_flags(blocks, (1, 2))

    def warp_barrier(self, mask: np.ndarray, members: np.ndarray, now: int) -> None:
        """Each thread meets the lanes that are named in its `members`."""
        for named in np.unique(select(mask, members)[0]):
            is_named = compact(named >> LANE.astype(np.uint32) & 1 != 0)
            team = any_along(mask & (members == named), (2,)) & is_named
            known = np.maximum(_pooled(self.by_warp, team, (2,)), is_named[:, :, None] * np.int32(now))
            self.by_warp = compact(np.maximum(self.by_warp, known * team[..., None]))
            if self.by_team.is_used:
                self.by_team.pool_warps(team)
            self.pool_flags(team, (2,))

    def pass_counted_barrier(self, barrier: Hashable, mask: np.ndarray) -> None:
        """Other warps may meet there next, and learn nothing of these."""
        self._learn(mask, self._arrived[barrier])
        self._arrived[barrier] = self._arrived[barrier] * ~any_along(mask, (1, 2))

    def arrive(
        self,
        barrier: Hashable,
        mask: np.ndarray,
        now: int,
        for_copies: bool = False,
        rank: int | None = None,
        engine: int | None = None,
    ) -> None:
        """The threads, or else their copiers, arrive at an mbarrier: in their own block, or in the one of that rank.

        With an `engine`, it is their bulk copies that have landed.
        """
        message = self._message(mask, now, for_copies)
        if engine is not None:
            homes = self.ranks if rank is None else rank
            message[np.arange(len(message)), engine, homes] = now * any_along(mask, (1, 2))[:, 0, 0]
        if rank is not None:
            message = self._of_clusters(message) * (self.ranks == rank)[:, None, None]
        self._arrived[barrier] = np.maximum(message, self._arrived.get(barrier, 0))

    def end_phase(self, barrier: Hashable, blocks: np.ndarray) -> None:
        self._ended[barrier] = np.where(blocks, self._arrived[barrier], self._ended.get(barrier, 0))

    def pass_wait(self, barrier: Hashable, mask: np.ndarray) -> None:
        if barrier in self._ended:
            self._learn(mask, self._ended[barrier])

    def arrive_in_cluster(self, mask: np.ndarray, now: int) -> None:
        message = self._of_clusters(self._message(mask, now))
        self._ended[_CLUSTER_BARRIER] = np.maximum(message, self._ended.get(_CLUSTER_BARRIER, 0))

    def pass_cluster_barrier(self, mask: np.ndarray) -> None:
        self.pass_wait(_CLUSTER_BARRIER, mask)

    def pool_flags(self, mask: np.ndarray, axes: tuple[int, ...]) -> None:
        """The threads tell each other of the flags that they have read: warp by warp, or block by block."""
        if any(self.acquired.shape[axis] > 1 for axis in axes):
            highest = _pooled(self.acquired[..., None], mask, axes)[..., 0]
            self.acquired = compact(np.maximum(self.acquired, highest * mask))

    def _known_without_teams(self, mask: np.ndarray, now: int) -> np.ndarray:
        times = np.maximum(self.by_block * any_along(mask, (1, 2)), mask * np.int32(now))
        return np.maximum(times, _pooled(self.by_warp, mask, (2,))[:, :, 0])

    def _message(self, mask: np.ndarray, now: int, from_copiers: bool = False) -> np.ndarray:
        """What these threads tell those that they meet, for each block."""
        of_threads = self._known_without_teams(mask, 0 if from_copiers else now)
        of_copiers = mask * np.int32(now * from_copiers)
        acquired = _pooled(self.acquired[..., None], mask, (1, 2))
        teams = self.by_team.pooled(mask)
        blocks = max(map(len, (of_threads, of_copiers, acquired, teams, self.ranks)))
        own = np.zeros((blocks, teams.shape[1]), np.int32)
        for first, times in (0, of_threads), (self.threads, of_copiers):
            own[:, first : first + self.threads] = spread(times, (blocks, *self.shape[1:])).reshape(blocks, -1)
        own[:, _ACQUIRED] = acquired[:, 0, 0, 0]
        return np.maximum(teams, own[..., None] * (self.ranks[:, None, None] == np.arange(self.cluster)))

    def _learn(self, mask: np.ndarray, message: np.ndarray) -> None:
        self.by_team.learn(mask, message)
        if (told := message[:, _ACQUIRED]).any():
            # Only within a block does a later node include the earlier ones, so the block's own goes first.
            own = self._of_own_block(message)[:, _ACQUIRED]
            acquired = np.where(own > 0, own, told.max(axis=1))[:, None, None]
            self.acquired = compact(np.maximum(self.acquired, acquired * mask))

    def _of_own_block(self, message: np.ndarray) -> np.ndarray:
        return message[np.arange(len(message)), :, self.ranks]

    def _of_clusters(self, message: np.ndarray) -> np.ndarray:
        """For each block, the messages of its whole cluster."""
        return message.reshape(-1, self.cluster, *message.shape[1:]).max(axis=1).repeat(self.cluster, axis=0)


def _pooled(clocks: np.ndarray, mask: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """The latest times that any thread in the mask has: of each warp for axes (2,), of each block for (1, 2)."""
    alike = tuple(axis for axis in axes if clocks.shape[axis] == 1)
    return np.asarray((clocks * any_along(mask, alike)[..., None]).max(axis=axes, keepdims=True))
