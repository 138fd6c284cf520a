"""Tells a launch that is slow from one that will never end."""

import time

from gpt2lab.emulator._scheduler import Scheduler

LAUNCH_PATIENCE = 30  # a whole launch may take this many times as long as one batch may
_IDLE_PATIENCE = 0.2  # and threads that do nothing but poll, this many times
_IDLE_ROUNDS = 300  # on any CPU, a wait that gives up after 256 laps gets to do so


class Watchdog:
    """Looks at the resident batches after each round, in which every thread has run until it had to wait."""

    def __init__(self, patience: float) -> None:
        self.patience = patience
        self.began = self.progressed = self.worked = self.looked = time.thread_time()
        self.fingerprints: list[int] = []
        self.whereabouts: list[int] = []
        self.changes = self.reads = self.idle_rounds = 0

    @property
    def deadline(self) -> float:
        """When a loop that is still running counts as endless."""
        return self.progressed + self.patience

    def note_progress(self) -> None:
        self.progressed = self.worked = time.thread_time()

    def is_deadlocked(self, resident: list[Scheduler]) -> bool:
        """True if the round changed nothing, or if for a while threads have only polled and counted their laps."""
        now = time.thread_time()
        changes = sum(scheduler.batch.memory.changes for scheduler in resident)
        reads = sum(scheduler.batch.reads for scheduler in resident)
        whereabouts = [scheduler.whereabouts() for scheduler in resident]
        wrote, moved = changes != self.changes, whereabouts != self.whereabouts
        is_idle = not wrote and not moved and reads == self.reads
        self.idle_rounds = self.idle_rounds + 1 if is_idle else 0
        if not is_idle:
            self.worked = now
        if now - self.began < LAUNCH_PATIENCE * self.patience:
            if wrote and moved:  # a persistent kernel ends no block, but its threads hand work to each other
                self.progressed = now
            elif is_idle:  # waiting ends as a deadlock, not as an endless loop
                self.progressed += now - max(self.looked, self.progressed)
        self.looked = now
        before = self.fingerprints
        self.fingerprints = [] if wrote or moved else [scheduler.fingerprint() for scheduler in resident]
        self.changes, self.reads, self.whereabouts = changes, reads, whereabouts
        has_idled = self.idle_rounds > _IDLE_ROUNDS and now - self.worked > _IDLE_PATIENCE * self.patience
        return has_idled or (bool(before) and before == self.fingerprints)
