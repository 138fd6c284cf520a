"""Serves a single row with runs of plain steps, and with runs of rounds wherever the draft has room and pays."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from gpt2lab.model.continuation import Continuation
from gpt2lab.model.decoders import Decoding
from gpt2lab.model.inputs import Request
from gpt2lab.model.scheduler import Batch, Clock, Scheduler, Started, longest_run
from gpt2lab.model.slots import Slots
from gpt2lab.model.speculation.draft import DraftModel
from gpt2lab.model.speculation.laps import lap_is_one_launch
from gpt2lab.model.speculation.rounds import NO_PROPOSAL, Rounds, StartedRounds
from gpt2lab.model.speculation.runners_up import RUNNERS_UP
from gpt2lab.model.workspace import Workspace
from gpt2lab.runtime.kept import Kept

_TIMED_STEPS = 8  # a shorter run of a GPU's would mostly time its launch


class DraftedBatch(Batch):
    """One slot. The draft gets its own at the first round, from `draft_slots`."""

    def __init__(self, slots: Slots, draft_slots: Callable[[Kept], Slots]) -> None:
        super().__init__(slots)
        self._draft_slots = draft_slots
        self._rounds: Rounds | None = None

    @property
    def nbytes(self) -> int:
        return super().nbytes + (self._rounds.nbytes if self._rounds else 0)

    def rounds(self, draft: Workspace) -> Rounds:
        """They are laid out again if the draft's plan or one of its headers has changed."""
        if self._rounds is None or draft.is_outdated(draft.kept) or self._rounds.kept is not draft.kept:
            kept = draft.kept
            self._rounds = Rounds(self.decoding(1), Batch(self._draft_slots(kept)).decoding(1), kept)
        return self._rounds


class DraftingScheduler(Scheduler):
    """How many tokens a run of rounds makes is known only at its end, so no plain run overlaps one.

    More rounds can follow at once, as many as are needed even if every proposal under way is right.
    """

    _batch: DraftedBatch

    def __init__(
        self,
        workspace: Workspace,
        kept: Kept,
        batch: Batch,
        request: Request,
        rows: Sequence[Continuation],
        draft: DraftModel,
    ) -> None:
        super().__init__(workspace, kept, batch, request, rows)
        self._draft, (self._row,) = draft, rows
        self._last_position = min(batch.slots.capacity, draft.workspace.config.context) - 1
        self._caught_up: Rounds | None = None  # as long as the draft has read the whole row
        self._running: deque[StartedRounds] = deque()
        self._row.expect_proposals()
        is_wide = (
            lap_is_one_launch(workspace.planner, 2 + RUNNERS_UP) and draft.workspace.planner.decoder(1).keeps_cache
        )
        self._runners_up = RUNNERS_UP if is_wide and not draft.count else 0  # in a round with one proposal

    def _start_run(self, streaming: bool) -> bool:
        count, follows = self._count(), bool(self._running)
        if self._started and bool(count) != follows:  # a run of the other kind is under way
            return False
        if not count:
            self._caught_up = None
            return super()._start_run(streaming)
        self._follow_last_run()
        if self._caught_up is None:
            self._caught_up = self._batch.rounds(self._draft.workspace)
            self._caught_up.catch_up(self._row.ids, self._row.seed)
        rounds = self._rounds_in_run(count, streaming)
        self._running.append(self._caught_up.start(count, rounds, count == 1 and self._runners_up > 0, follows))
        self._started.append(Started(self._running[-1].run, self._rows.copy(), is_ahead=follows))
        is_settled = bool(self._draft.count or self._draft.tuner.is_sure)
        self._runs_ahead = rounds > 1 and is_settled and self._batch.decoding(1).outruns_device
        return True

    def _count(self) -> int:
        """The first token comes from a plain step, so that the draft does not delay it."""
        if not self._rows or min(self._row.remaining, self._unstarted[self._row]) - self._under_way < 2:
            return 0
        count = self._draft.count or self._draft.tuner.count()
        return count if self._room > count else 0

    @property
    def _under_way(self) -> int:
        """The most tokens that the started rounds can make."""
        return sum(each.run.steps for each in self._running)

    @property
    def _room(self) -> int:
        return self._last_position - self._runners_up - int(self._slots.host.positions[0]) - self._under_way

    def _rounds_in_run(self, count: int, streaming: bool) -> int:
        """They fit even if every proposal is right. About half are, so they make what a plain run does."""
        if not self._draft.workspace.planner.decoder(1).keeps_cache:
            return 1
        decoding = self._batch.decoding(1)
        plain = super()._run_length(decoding, streaming)
        tokens = min(2 * plain, decoding.run_length, self._room, self._row.remaining - self._under_way + count)
        most = math.inf if self._draft.count else self._draft.tuner.most_rounds(count)
        return int(max(1, min(tokens // (count + 1), most)))

    def _run_length(self, decoding: Decoding, streaming: bool) -> int:
        """Plain runs are short until the tuner knows what a step takes."""
        steps = super()._run_length(decoding, streaming)
        return steps if self._draft.count or self._draft.tuner.has_timed(0) else min(steps, _TIMED_STEPS)

    def _finish_run(self, started: Started, clock: Clock, streaming: bool) -> Iterator[None]:
        made, steps = int(started.run.reports()["count"][0]), started.run.steps
        if not self._running:
            is_telling = steps >= min(longest_run(self._batch.decoding(1), streaming), _TIMED_STEPS)
            self._draft.tuner.saw_steps(steps, started.run.device_seconds() if is_telling else None)
            yield from super()._finish_run(started, clock, streaming)
            return
        self._take_stock(self._running.popleft(), made)
        if made:
            yield from super()._finish_run(started._replace(run=started.run._replace(steps=made)), clock, streaming)

    def _take_stock(self, running: StartedRounds, made: int) -> None:
        """Bring the host's books up to the device's."""
        running.proposals.end.wait()
        first, tokens = int(self._slots.host.positions[0]) + 1, running.run.reports()["tokens"][0, :made]
        proposals = running.proposals.values[first : first + made]
        self._row.note_proposals([None if each == NO_PROPOSAL else each for each in proposals.tolist()])
        self._slots.host.positions[0] += made
        self._unstarted[self._row] = max(self._unstarted[self._row] - made, 0)
        self._steps += made

        accepted, proposed = int((proposals == tokens).sum()), int((proposals != NO_PROPOSAL).sum())
        if made - accepted < running.rounds:  # one was void. Plain steps find out whether the text itself overflows
            self._last_position = 0
        elif not self._draft.count:
            seconds, promoted = running.run.device_seconds(), int(running.proposals.values[-1])
            self._draft.tuner.saw_rounds(
                running.drafted, running.rounds, seconds, accepted - promoted, proposed, promoted
            )
