"""Which accesses come before which by way of flags: a thread writes one, and another sees that write.

The writer of a flag publishes what it knows of its block's accesses, and how far fences have carried them. Writes and
reads of flags are nodes of a graph, each pointing to what its thread had seen. The graph is walked only when two
accesses conflict, so a kernel that hands nothing over pays little.

Two things are coarser than on a GPU, and can only hide a race. A publication includes its block's earlier ones, and
a thread that has read a flag also knows those that its block read earlier.
"""

from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from gpt2lab.emulator.analysis.ordering import Ordering
from gpt2lab.emulator.lanes import WARP, any_along, compact, spread, uniform

_WALKS_KEPT = 1024


class Reach(IntEnum):
    """How far a flag vouches for an access of its writer's block. Each step includes those before it."""

    NONE = 0
    SENT_LATER = 1  # the block wrote the flag after the access ran
    KNOWN = 2  # and the writer knew of the access: it was its own, or came before a barrier
    FENCED_FOR_BLOCK = 3
    FENCED = 4


class _Publication(NamedTuple):
    """For each thread of a batch, the time up to which its accesses are KNOWN, FENCED_FOR_BLOCK and FENCED."""

    time: int
    first_block: int
    shape: tuple[int, int, int]
    until: tuple[np.ndarray, ...]


class _Node(NamedTuple):
    seen: tuple[int, ...]  # earlier nodes. Node 0 stands for nothing
    block: int = 0
    publication: int = -1  # a read publishes nothing


class FlagGraph:
    """The flags of one launch."""

    def __init__(self) -> None:
        self.nodes = [_Node(())]
        self.publications: list[_Publication] = []
        self._walks: dict[int, dict[int, int]] = {}

    def add(self, node: _Node) -> int:
        self.nodes.append(node)
        return len(self.nodes) - 1

    def reach(self, acquired: np.ndarray, blocks: np.ndarray, threads: np.ndarray, times: np.ndarray) -> np.ndarray:
        """How far each of the nodes `acquired` vouches for the access that a thread of a block made at a time."""
        numbers = np.full(len(acquired), -1)
        for node, chosen in _groups(acquired):
            latest = self._latest_publications(node)
            distinct, which = np.unique(blocks[chosen], return_inverse=True)
            numbers[chosen] = np.array([latest.get(block, -1) for block in distinct.tolist()])[which]
        reach = np.zeros(len(acquired), np.int8)
        for number, chosen in _groups(numbers):
            if number >= 0:
                time, first_block, shape, until = self.publications[number]
                at = blocks[chosen] - first_block, threads[chosen] // WARP, threads[chosen] % WARP
                limits = [time, *(spread(each, shape)[at] for each in until)]
                reach[chosen] = sum(limit >= times[chosen] for limit in limits)
        return reach

    def _latest_publications(self, start: int) -> dict[int, int]:
        """Of each block that the node has heard from, directly or not."""
        if start not in self._walks:
            latest: dict[int, int] = {}
            visited, waiting = {start}, [start]
            while waiting:
                number = waiting.pop()
                seen, block, publication = self.nodes[number]
                for each, published in self._walks.get(number, {block: publication}).items():
                    if published > latest.get(each, -1):
                        latest[each] = published
                if number not in self._walks:
                    waiting += set(seen) - visited
                    visited.update(seen)
            if len(self._walks) == _WALKS_KEPT:
                del self._walks[next(iter(self._walks))]
            self._walks[start] = latest
        return self._walks[start]


class Flags:
    """How one batch uses the graph. `marks` has, for each word of an array, the node of its last write as a flag."""

    def __init__(self, graph: FlagGraph, ordering: Ordering, first_block: int) -> None:
        self._graph, self._ordering, self._first_block = graph, ordering, first_block
        self._fenced_for_block = self._fenced = uniform(0, np.int32)
        self._published: tuple[np.ndarray, ...] = (uniform(0, np.int32),) * 3
        self._last_read = np.zeros((ordering.shape[0], 1, 1), np.int32)  # of each block

    def fence(self, mask: np.ndarray, now: int, whole_gpu: bool) -> None:
        """A fence carries all that its thread knows of, also through a flag within the block."""
        has_read_flags = any_along(mask & (self._ordering.acquired > 0), (1, 2))
        known = np.maximum(self._ordering.known_to(mask, now), self._published[1] * has_read_flags)
        self._fenced_for_block = compact(np.maximum(self._fenced_for_block, known))
        if whole_gpu:
            self._fenced = compact(np.maximum(self._fenced, known))

    def write(
        self, marks: np.ndarray, words: np.ndarray, blocks: np.ndarray, mask: np.ndarray, now: int, updates: bool
    ) -> np.ndarray:
        """Threads of `blocks` write `words`. One that `updates` a word passes on what it held. Gives their nodes."""
        graph, ordering = self._graph, self._ordering
        known = ordering.known_to(mask, now)
        until = known, np.minimum(known, self._fenced_for_block), np.minimum(known, self._fenced)
        self._published = tuple(compact(np.maximum(*pair)) for pair in zip(self._published, until, strict=True))
        graph.publications.append(_Publication(now, self._first_block, ordering.shape, self._published))
        acquired = spread((ordering.acquired * mask).max(axis=(1, 2)), ordering.shape[:1])
        nodes = np.empty(len(words), np.int32)
        for block, chosen in _groups(blocks):  # in the order of the blocks, as the atomics take their turns
            node = graph.add(_Node((int(acquired[block]),), self._first_block + block, len(graph.publications) - 1))
            nodes[chosen] = node
            if updates:
                earlier, which = np.unique(marks[words[chosen]], return_inverse=True)
                nodes[chosen] = np.array([graph.add(_Node((node, each))) for each in earlier.tolist()])[which]
            marks[words[chosen]] = nodes[chosen]
        return nodes

    def read(self, nodes: np.ndarray, blocks: np.ndarray, mask: np.ndarray) -> None:
        """Threads of `blocks` see the writes `nodes`."""
        if not nodes.any():
            return
        for block, chosen in _groups(blocks):
            before, seen = self._last_read.item(block), set(nodes[chosen].tolist())
            if not seen.issubset(self._graph.nodes[before].seen):  # most laps of a wait see nothing new
                self._last_read[block] = self._graph.add(_Node((before, *seen)))
        self._ordering.acquired = compact(np.where(mask, self._last_read, self._ordering.acquired))


def _groups(keys: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each key, from the lowest, with the positions that hold it."""
    order = np.argsort(keys, kind="stable")
    for positions in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1):
        yield int(keys[positions[0]]), positions
