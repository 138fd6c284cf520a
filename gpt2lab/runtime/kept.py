"""What one call has prepared on a GPU and a later call can use again: programs, their graphs and their memory.

Laying out a pass takes Python far longer than the GPU needs to run it, so a model keeps its passes.
"""

import itertools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol, TypeVar

from gpt2lab.runtime.device import Device, Mark

_MOST_THINGS = 64  # of one model
_SHARE = 3  # all the models of a device together keep at most one part in so many of its memory


class _HasSize(Protocol):
    @property
    def nbytes(self) -> int: ...


_Thing = TypeVar("_Thing", bound=_HasSize)


class _Entry(NamedTuple):
    returned: int  # later ones are higher
    thing: Any
    nbytes: int
    last_work: Mark


_lock = threading.RLock()  # the garbage collector may close a stream, and so return a thing, at any time
_everyone: "weakref.WeakSet[Kept]" = weakref.WeakSet()
_clock = itertools.count()


class Kept:
    """One model's things, by key. A device with no graphs gains nothing by them, and keeps none."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._entries: dict[Hashable, _Entry] = {}  # the one used longest ago comes first
        with _lock:
            _everyone.add(self)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in list(self._entries.values()))

    @contextmanager
    def borrowed(self, key: Hashable, make: Callable[[], _Thing]) -> Iterator[_Thing]:
        """The thing is the caller's alone, so another thread or stream that asks meanwhile makes its own.

        Its work may still be running when it is returned. After an error it is dropped.
        """
        if entry := self._entries.pop(key, None):  # held to the end: freeing its mark now would delay the work
            entry.last_work.hold_back_later_work()
        thing = entry.thing if entry else make()
        try:
            yield thing
        except GeneratorExit:  # a stream was closed, which is no error
            self._keep(key, thing)
            raise
        self._keep(key, thing)

    def _keep(self, key: Hashable, thing: _HasSize) -> None:
        size, room = thing.nbytes, self.device.memory_bytes // _SHARE
        if self.device.has_graphs and size <= room:
            with _lock:
                self._entries.pop(key, None)
                self._entries[key] = _Entry(next(_clock), thing, size, self.device.mark())
                if len(self._entries) > _MOST_THINGS:
                    del self._entries[next(iter(self._entries))]
                release(self.device, room)


def release(device: Device, leave_bytes: int = 0) -> bool:
    """Drop what the device's models keep, the oldest first, down to so many bytes. Returns whether there was any."""
    with _lock:
        owners = [kept for kept in list(_everyone) if kept.device is device]
        excess = sum(kept.nbytes for kept in owners) - leave_bytes
        if excess <= 0:
            return False
        entries = [(entry, kept, key) for kept in owners for key, entry in list(kept._entries.items())]
        for entry, kept, key in sorted(entries, key=lambda each: each[0].returned):
            if excess > 0:
                entry.last_work.hold_back_later_work()  # which may be given its memory
                kept._entries.pop(key, None)
                excess -= entry.nbytes
        return True
