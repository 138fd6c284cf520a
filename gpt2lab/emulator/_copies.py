"""The cp.async copies that have been started and not yet waited for."""

from dataclasses import replace

import numpy as np

from gpt2lab.emulator._history import Event
from gpt2lab.emulator._lanes import compact, uniform


class CopiesInFlight:
    def __init__(self) -> None:
        self._commits = uniform(0, np.int32)  # how many groups each thread has closed
        self._copies: list[tuple[Event, np.ndarray]] = []  # each with the number of its group

    def start(self, copy: Event) -> None:
        self._copies.append((copy, self._commits))

    def commit(self, mask: np.ndarray) -> None:
        self._commits = compact(self._commits + mask)

    def near(self, event: Event) -> list[Event]:
        return [copy for copy, _ in self._copies if copy.region is event.region and copy.overlaps(event)]

    def wait(self, mask: np.ndarray, groups_left: int) -> list[Event]:
        """These threads' copies land, but for those of their latest `groups_left` groups."""
        return self._take(mask, self._commits - groups_left)

    def hand_over(self, mask: np.ndarray) -> list[Event]:
        """All of these threads' copies are left to an mbarrier."""
        return self._take(mask, self._commits + 1)

    def _take(self, mask: np.ndarray, groups: np.ndarray) -> list[Event]:
        copies, self._copies = self._copies, []
        taken = []
        for copy, group in copies:
            ending = mask & (group < groups)
            taken += _among(copy, ending)
            self._copies += [(rest, group) for rest in _among(copy, ~ending)]
        return taken


def _among(copy: Event, mask: np.ndarray) -> list[Event]:
    """The copy, cut down to the threads in the mask, if any of them is part of it."""
    if mask.all():
        return [copy]
    kept = copy.mask & mask
    return [replace(copy, mask=compact(kept))] if kept.any() else []
