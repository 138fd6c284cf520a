"""A vector clock for each thread of a batch. Threads of a warp that have always learned the same share one."""

import numpy as np

from gpt2lab.emulator.lanes import WARP, spread


class Clocks:
    """A clock has a time for each actor and rank. A message is a clock for each block, or one for them all."""

    def __init__(self, shape: tuple[int, int, int], actors: int, cluster: int) -> None:
        self._shape = shape
        self._group = np.arange(shape[1] * WARP) // WARP  # of each thread
        self._first = np.arange(shape[1]) * WARP  # the first thread of each group
        self._table = np.zeros((1, shape[1], actors, cluster), np.int32)  # by block, group, actor and rank
        self.is_used = False

    @property
    def blocks_agree(self) -> bool:
        return len(self._table) == 1

    def read(self, blocks: np.ndarray, threads: np.ndarray, actors: np.ndarray, ranks: np.ndarray) -> np.ndarray:
        return self._table[0 if self.blocks_agree else blocks, self._group[threads], actors, ranks]

    def pooled(self, mask: np.ndarray) -> np.ndarray:
        """The message of the latest times that any thread in the mask has."""
        groups, inside = self._groups_in(mask)
        return self._pooled(groups, inside)

    def learn(self, mask: np.ndarray, message: np.ndarray) -> None:
        self._learn(*self._groups_in(mask), message)

    def learn_of(self, actors: np.ndarray, ranks: np.ndarray, times: np.ndarray) -> None:
        """Each thread learns one time, of an actor of its own."""
        self._split(actors * (times > 0))
        times = self._split(times)
        actors = self._flat(actors)[:, self._first]
        self._separate(max(len(times), len(actors), len(ranks)))
        at = np.arange(len(self._table))[:, None], np.arange(len(self._first)), actors, ranks[:, None]
        self._table[at] = np.maximum(self._table[at], times)

    def pool_warps(self, mask: np.ndarray) -> None:
        """The threads in the mask tell the others of their warp what they know."""
        groups, inside = self._groups_in(mask)
        warps = self._first[groups] // WARP
        for warp in np.flatnonzero(np.bincount(warps) > 1):
            team = groups[warps == warp], inside[:, warps == warp]
            self._learn(*team, self._pooled(*team))

    def _pooled(self, groups: np.ndarray, inside: np.ndarray) -> np.ndarray:
        clocks = self._table[:, groups]
        return (clocks if inside.all() else clocks * inside).max(axis=1, initial=0)

    def _learn(self, groups: np.ndarray, inside: np.ndarray, message: np.ndarray) -> None:
        told = message[:, None] if inside.all() else message[:, None] * inside
        self._separate(len(told))
        self._table[:, groups] = np.maximum(self._table[:, groups], told)

    def _groups_in(self, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The groups that some block has in the mask, and for each block whether it has."""
        inside = self._split(mask)
        groups = np.flatnonzero(inside.any(axis=0))
        return groups, inside[:, groups, None, None]

    def _split(self, value: np.ndarray) -> np.ndarray:
        """Part the threads that differ in this value. Gives it by block and group."""
        value = self._flat(value)
        if (value != value[:, self._first[self._group]]).any():
            keys = np.vstack([self._group, value])
            _, self._first, group = np.unique(keys, axis=1, return_index=True, return_inverse=True)
            self._table, self._group = self._table[:, self._group[self._first]], group.reshape(-1)
        return value[:, self._first]

    def _flat(self, value: np.ndarray) -> np.ndarray:
        return spread(value, (len(value), *self._shape[1:])).reshape(len(value), -1)

    def _separate(self, blocks: int) -> None:
        self.is_used = True
        if blocks > len(self._table):
            self._table = self._table.repeat(blocks, axis=0)
