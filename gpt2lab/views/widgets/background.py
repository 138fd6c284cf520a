"""Work that a button starts. It has a thread, because the kernel hears no other click until a callback returns."""

import signal
import threading
from collections.abc import Callable
from typing import Any

from IPython.core.getipython import get_ipython


class Job:
    """One piece of work at a time. It ends soon after `stopped` is set, as an interrupt or any cell does."""

    def __init__(self) -> None:
        self.stopped = ""  # why, in words
        self._busy = threading.Lock()

    def run(self, work: Callable[[], None]) -> bool:
        """Work on this thread. False if there is work under way already."""
        if not self._busy.acquire(blocking=False):
            return False
        self.stopped = ""
        try:
            work()
        finally:
            self._busy.release()
        return True

    def start(self, work: Callable[[], None]) -> None:
        """Work on another thread, unless there is work under way already."""
        if not self._busy.acquire(blocking=False):
            return
        self.stopped = ""
        _in_background.add(self)
        if shell := get_ipython():
            _listen(shell)

        def work_and_leave() -> None:
            try:
                work()
            finally:
                _in_background.discard(self)
                self._busy.release()

        threading.Thread(target=work_and_leave, daemon=True).start()

    def stop(self, why: str = "Stopped.") -> None:
        self.stopped = why

    def wait(self) -> None:
        with self._busy:
            pass


_in_background: set[Job] = set()


def _listen(shell: Any) -> None:
    shell.events.register("pre_run_cell", _before_a_cell)  # which IPython keeps once
    if loop := getattr(getattr(shell, "kernel", None), "io_loop", None):
        # An idle kernel ignores interrupts, and undoes any handler that is set while it answers a message.
        loop.add_callback(signal.signal, signal.SIGINT, _on_interrupt)


def _before_a_cell(_info: object) -> None:
    """A cell may use the same model, or replace the widget, and either way it would falsify the times."""
    for job in list(_in_background):
        job.stop("Stopped, because a cell was run.")
        job.wait()


def _on_interrupt(_signal: int, _frame: object) -> None:
    for job in list(_in_background):
        job.stop()
