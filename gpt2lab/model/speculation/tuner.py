"""How many tokens to draft, from the acceptance and the times that have been seen. None, where drafting loses."""

import math

MOST_DRAFTED = 7  # with the token before them, they fill the 8 rows of one tile of the megakernel
COUNTS = (1, 2, 3, 4, 6)  # each has kernels of its own to compile, so there are few
_KEPT_TIMES, _LEAST_TIMES = 4, 2  # the least of the last few counts: the first warms up, and others may be disturbed
_MEMORY = 256  # proposals. Older ones fade
_TRIAL_ROUNDS, _TRIAL_MEMORY = 6, 8
_FIRST_PAUSE, _LONGEST_PAUSE = 256, 4096  # plain tokens between two trials
_UNTIMED_COST = 1.03  # so that a count is not compiled for a gain that may not be there


def tokens_a_round(acceptance: float, count: int) -> float:
    """The mean, if each proposal is right with that chance. A round always ends on a token of the model's own."""
    return sum(acceptance**right for right in range(count + 1))


def _hopeful_share(hits: float, tries: float) -> float:
    """A standard error above what was seen, so that a few misses do not end a way of drafting that pays."""
    return min(1.0, hits / tries + 0.5 / math.sqrt(tries))


class Tuner:
    """A model keeps it from call to call. A draft that has lost gets a short trial now and then, ever more rarely."""

    def __init__(self, draft_share: float) -> None:
        self._share = draft_share  # a first guess at a draft's step, as a part of the model's
        self._times: dict[int, tuple[float, ...]] = dict.fromkeys((0, *COUNTS), ())  # of a round; at 0, of a plain step
        self._accepted, self._proposed = 1.0, 2.0
        self._promoted, self._missed = 1, 2  # of the rounds with one proposal: the misses that a runner-up made good
        self._trial, self._pause, self._rested = _TRIAL_ROUNDS, _FIRST_PAUSE, 0

    @property
    def acceptance(self) -> float:
        return _hopeful_share(self._accepted, self._proposed)

    @property
    def is_sure(self) -> bool:
        """Whether it has seen so many proposals that one more run will hardly change its mind."""
        return not self._trial and self._proposed > _MEMORY / 4

    def count(self) -> int:
        """For the next round. 0 means plain steps."""
        if not self.has_timed(0) or self._share >= 1:
            return 0
        best = max(COUNTS[:2] if self._trial else COUNTS, key=self._gain)
        return best if self._trial or self._gain(best) > 1 else 0

    def most_rounds(self, count: int) -> float:
        """That may be started before it is asked again."""
        return 2 if self._trial or not self.has_timed(count) else math.inf

    def has_timed(self, count: int) -> bool:
        return len(self._times[count]) >= _LEAST_TIMES

    def saw_steps(self, steps: int, seconds: float | None) -> None:
        """`seconds` is None for a run too short to tell the time of a step."""
        if seconds is not None:
            self._note_time(0, seconds / steps)
        self._rested += steps
        if self._rested >= self._pause:
            self._trial, self._rested, self._pause = _TRIAL_ROUNDS, 0, min(2 * self._pause, _LONGEST_PAUSE)
            self._fade(_TRIAL_MEMORY)

    def saw_rounds(
        self, count: int, rounds: int, seconds: float, accepted: int, proposed: int, promoted: int = 0
    ) -> None:
        self._note_time(count, seconds / rounds)
        if count == 1:
            self._promoted, self._missed = self._promoted + promoted, self._missed + proposed - accepted
        self._accepted, self._proposed = self._accepted + accepted, self._proposed + proposed
        self._fade(_MEMORY)
        self._trial, self._rested = max(self._trial - rounds, 0), 0
        if self.has_timed(count) and self._seconds(count) > (count + 1) * min(self._times[0]):
            self._trial = 0  # it would lose even if every proposal were right
        if self.is_sure and self.count():
            self._pause = _FIRST_PAUSE

    def _gain(self, count: int) -> float:
        made_good = (1 - self.acceptance) * _hopeful_share(self._promoted, self._missed) if count == 1 else 0
        return tokens_a_round(self.acceptance + made_good, count) * min(self._times[0]) / self._seconds(count)

    def _seconds(self, count: int) -> float:
        """Of a round. A count that has not been timed is guessed from the nearest that has."""
        if self.has_timed(count):
            return min(self._times[count])
        step, timed = min(self._times[0]), filter(self.has_timed, COUNTS)
        nearest = min(timed, key=lambda each: abs(each - count), default=0)
        return _UNTIMED_COST * max(min(self._times[nearest]) + (count - nearest) * self._share * step, step)

    def _note_time(self, count: int, seconds: float) -> None:
        self._times[count] = (*self._times[count], max(seconds, 1e-9))[-_KEPT_TIMES:]

    def _fade(self, memory: int) -> None:
        kept = min(1.0, memory / self._proposed)
        self._accepted, self._proposed = kept * self._accepted, kept * self._proposed
