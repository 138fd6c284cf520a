"""Continuous batching: a finished row leaves its slot, and a waiting prompt takes it.

The host starts a run of steps, and starts the next before it looks at the tokens of the first. So the GPU does not
wait for Python. The price is that a row which has ended is carried along for a few more steps.
"""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpt2lab.model.batches import bucket
from gpt2lab.model.continuation import Continuation
from gpt2lab.model.decoders import Decoding, Run, decoding_for
from gpt2lab.model.guards import overflow_error
from gpt2lab.model.inputs import Request
from gpt2lab.model.sampling import has_own_sampler
from gpt2lab.model.slots import Slots
from gpt2lab.model.workspace import Workspace
from gpt2lab.runtime.kept import Kept

_STREAM_STEPS = 16  # the most in a run of a stream, whose reader gets them together
_FEW_ROWS = 16  # for so many, a second run of many launches would delay the first tokens by more than it saves
_RUN_TOKENS = 512  # of all rows: a run of so many takes the GPU longer than it takes the host to look at them


class Batch:
    """Slots, and the decoders that have been laid out on them. A model keeps it from one generation to the next."""

    def __init__(self, slots: Slots) -> None:
        self.slots = slots
        self._decodings: dict[int, Decoding] = {}

    @property
    def nbytes(self) -> int:
        return self.slots.nbytes + sum(decoding.nbytes for decoding in self._decodings.values())

    def decoding(self, rows: int) -> Decoding:
        if rows not in self._decodings:
            self._decodings[rows] = decoding_for(self.slots, rows)
        return self._decodings[rows]


class Clock:
    """The seconds of a call. A stream's clock stands still while its reader has the turn."""

    def __init__(self) -> None:
        self.seconds, self._last = 0.0, time.perf_counter()

    def lap(self) -> float:
        before, self._last = self._last, time.perf_counter()
        self.seconds += self._last - before
        return self._last - before

    def resume(self) -> None:
        self._last = time.perf_counter()


class Started(NamedTuple):
    run: Run
    rows: dict[int, Continuation]  # by slot
    is_ahead: bool  # of the host, so that the host's wait is less than its time


def longest_run(decoding: Decoding, streaming: bool) -> int:
    """Where the host cannot get ahead, a stream's reader gets each token as it is made."""
    if not streaming:
        return decoding.run_length
    return min(decoding.run_length, _STREAM_STEPS) if decoding.outruns_device else 1


class Scheduler:
    """Serves the rows of one request with the slots of one batch."""

    def __init__(
        self, workspace: Workspace, kept: Kept, batch: Batch, request: Request, rows: Sequence[Continuation]
    ) -> None:
        self._workspace, self._kept, self._batch, self._slots = workspace, kept, batch, batch.slots
        self._request, self._waiting = request, deque(rows)
        self._rows: dict[int, Continuation] = {}  # by slot
        self._unstarted: dict[Continuation, int] = {}  # the most steps that each may still need
        self._started: deque[Started] = deque()
        self._steps = 0  # started so far
        self._keeps_order = has_own_sampler(workspace.planner)
        self._runs_ahead = self._starts_quickly = False

    def serve(self, clock: Clock, streaming: bool) -> Iterator[None]:
        """Extend the rows. For a stream it yields after each token. It ends early if a header has been edited."""
        self._start_run(streaming)
        if self._workspace.is_outdated(self._kept):
            return
        if self._runs_ahead and not streaming and self._starts_quickly:
            self._start_run(streaming)
        while self._started:
            yield from self._finish_run(self._started.popleft(), clock, streaming)
            while len(self._started) <= self._runs_ahead and self._start_run(streaming):
                pass
            running = (row for started in self._started for row in started.rows.values())
            if not self._waiting and not any(row.remaining for row in running):
                return  # whatever is still running is not needed

    def _start_run(self, streaming: bool) -> bool:
        self._rows = {slot: row for slot, row in self._rows.items() if row.remaining and self._unstarted[row]}
        self._admit()
        if not self._rows:
            return False
        decoding = self._batch.decoding(self._close_ranks())
        decoding.sampling = self._request.sampling
        steps = min(self._run_length(decoding, streaming), max(map(self._unstarted.__getitem__, self._rows.values())))
        self._follow_last_run()
        self._runs_ahead = decoding.outruns_device
        self._starts_quickly = decoding.is_one_launch or decoding.rows > _FEW_ROWS
        is_ahead = self._runs_ahead and self._steps > 0
        self._started.append(Started(decoding.start(steps), self._rows.copy(), is_ahead))
        for row in self._rows.values():
            self._unstarted[row] = max(self._unstarted[row] - steps, 0)
        self._steps += steps
        return True

    def _follow_last_run(self) -> None:
        """A stream's reader may have changed CUDA streams since it started."""
        if self._started:
            self._started[-1].run.download.end.hold_back_later_work()

    def _admit(self) -> None:
        """Give the free slots to the prompts that have waited longest."""
        if not self._waiting or (self._keeps_order and self._rows):
            return
        new: dict[int, Continuation] = {}
        for slot in range(self._slots.count):
            if not self._waiting or (self._keeps_order and new and self._waiting[0].seed != new[0].seed + slot):
                break
            if slot not in self._rows:
                new[slot] = row = self._waiting.popleft()
                self._unstarted[row] = row.remaining
        self._slots.admit(self._kept, list(new), [row.ids for row in new.values()], [row.seed for row in new.values()])
        self._rows |= new

    def _close_ranks(self) -> int:
        """The number of slots that the next step works on. Rows beyond them move to the gaps among them."""
        slots = self._slots
        needed = max(self._rows) + 1 if self._keeps_order else len(self._rows)
        count = min(bucket(needed, slots.device), slots.count) if slots.keeps_cache else needed
        gaps = [slot for slot in range(count) if slot not in self._rows]
        if beyond := [slot for slot in self._rows if slot >= count]:
            slots.move(beyond, gaps[: len(beyond)])
            self._rows |= {gap: self._rows.pop(slot) for slot, gap in zip(beyond, gaps, strict=False)}
        slots.host.positions[gaps[len(beyond) :]] = 0
        return count

    def _run_length(self, decoding: Decoding, streaming: bool) -> int:
        """The first token comes alone. Steps past the end of a row are wasted, so runs start short if one may end."""
        if not self._steps:
            return 1
        most = longest_run(decoding, streaming)
        if self._request.stop or self._request.end_tokens:
            return min(most, max(8, self._steps // 3), max(2, _RUN_TOKENS // decoding.rows))
        return most

    def _finish_run(self, started: Started, clock: Clock, streaming: bool) -> Iterator[None]:
        reports, steps = started.run.reports(), started.run.steps
        seconds_each = clock.lap() / steps
        if streaming and started.is_ahead:
            seconds_each = started.run.device_seconds() / steps
        counts, tokens = reports["count"].tolist(), reports["tokens"][:, :steps].tolist()
        logprobs = reports["logprobs"][:, : steps * self._request.sampling.logprobs].tolist()
        for slot, row in started.rows.items():
            count = counts[slot]
            if streaming:
                for step in range(count):
                    row.extend([tokens[slot][step]], logprobs[slot][step : step + 1], seconds_each, clock.seconds)
                    yield
                clock.resume()
            elif row.remaining and count:
                row.extend(tokens[slot][:count], logprobs[slot], seconds_each, clock.seconds)
            if count < steps and row.remaining:  # the tokens before an overflow may have ended the row
                raise overflow_error(self._slots.planner.precision)
