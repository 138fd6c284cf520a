"""Rounds of speculation, which follow one another on the device with no help from the host.

In a round the draft proposes some tokens, and the model draws its own at each of their positions, and at one more.
Both draw with the noise of the seed and the position. So the model's token is the one that it would have drawn alone,
as long as the proposals before it were right.
"""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from gpt2lab.errors import LaunchRefusedError
from gpt2lab.model.decoders import Decoding, Run
from gpt2lab.model.routines import add_routine
from gpt2lab.model.speculation.laps import Laps
from gpt2lab.model.speculation.runners_up import WideLap
from gpt2lab.runtime.device import Action, Download
from gpt2lab.runtime.kept import Kept
from gpt2lab.runtime.program import Program

NO_PROPOSAL = -1  # as in kernels/slots/accept.cu


class DraftRefusedError(LaunchRefusedError):
    """The launch was one of the draft's, so it is the draft that needs another plan."""


class StartedRounds(NamedTuple):
    run: Run  # its `steps` are the most tokens that it can make
    proposals: Download  # by position, and then how many of them were runners-up
    drafted: int  # in each round
    rounds: int


class Rounds:
    """For the first slot of a model, and that of its draft. `kept` has the draft's passes over prompts."""

    def __init__(self, model: Decoding, draft: Decoding, kept: Kept) -> None:
        self._model, self._draft, self.kept, self._device = model, draft, kept, model.device
        self._before = self._device.upload(np.zeros(1, np.int32))  # the position before the row's last token
        self._proposals = self._device.upload(np.full(model.slots.capacity + 1, NO_PROPOSAL, np.int32))
        self._checks = Laps(model.slots, model.slots.table.positions[:1])
        self._openings = Laps(draft.slots, self._before)
        self._books: dict[int, tuple[Program, Program]] = {}
        self._later_steps: dict[int, Action] = {}  # by count. They may hold the seed
        self._wide: WideLap | None = None

    @property
    def nbytes(self) -> int:
        parts = self._draft.slots, self._draft, self._checks, self._openings, self._wide
        return sum(part.nbytes for part in parts if part)

    def catch_up(self, ids: np.ndarray, seed: int) -> None:
        """Let the draft read the row. It must, before the first round and after any plain step."""
        self._draft.sampling = dataclasses.replace(self._model.sampling, logprobs=False)
        self._later_steps.clear()
        with _of_the_draft():
            self._draft.slots.admit(self.kept, [0], [ids], [seed])

    def start(self, count: int, rounds: int, has_runners_up: bool, follows: bool) -> StartedRounds:
        """Both rows need room for `count` + 1 tokens a round. Only with a KV cache in both can there be several.

        Runners-up go with a `count` of 1, and need room too. Rounds that `follow` others go on from wherever those
        end, which only the device knows.
        """
        model, draft, position = self._model, self._draft, int(self._model.slots.host.positions[0])
        # If the last round's proposals were all right, the draft has not yet read the last of them. So its first step
        # always takes two tokens, which costs little more than one, and no launch depends on what was accepted.
        with _of_the_draft():
            opening = self._openings.prepared(position - 1, 2, 1, draft.sampling)
            if count not in self._later_steps:
                self._later_steps[count] = draft.stepper(count - 1) if count > 1 else lambda: None
        if count not in self._books:
            self._books[count] = self._bookkeeping(count)
        propose, accept = self._books[count]
        checking: list[Action]
        if has_runners_up:
            checking = [self._wide_lap().program(model.sampling).run]
        else:
            checking = [propose.run, self._checks.prepared(position, count + 1, count + 1, model.sampling)]

        def run() -> None:
            for _ in range(rounds):
                with _of_the_draft():
                    opening()
                    draft.slots.count_steps(1, 1)
                    self._later_steps[count]()
                for action in *checking, accept.run:
                    action()

        if follows:
            self._device.copy(model.slots.table.starts, model.slots.table.positions)
        else:
            draft.slots.host.positions[0] = position
            draft.slots.send_table()
            model.slots.send_table()
            self._device.write(self._before, np.array([position - 1], np.int32))
        self._device.fill_bytes(self._proposals[-1:], 0)
        started = model.start_work(rounds * (count + 1), run)
        return StartedRounds(started, self._device.start_download(self._proposals), count, rounds)

    def _wide_lap(self) -> WideLap:
        if self._wide is None:
            _, logits = self._openings.cached_pass(2)
            self._wide = WideLap(self._model.slots, self._draft.slots, logits[1], self._before, self._proposals[-1:])
        return self._wide

    def _bookkeeping(self, count: int) -> tuple[Program, Program]:
        model, draft, before = self._model.slots, self._draft.slots, self._before
        propose, accept = Program(self._device), Program(self._device)

        def propose_on_host(tokens: np.ndarray, draft_tokens: np.ndarray, before: np.ndarray) -> None:
            proposed = slice(before[0] + 2, before[0] + 2 + count)
            tokens[proposed] = draft_tokens[proposed]

        add_routine(propose, "slots/propose", propose_on_host, 1, (count, 1), model.tokens[0], draft.tokens[0], before)
        own = model.table.positions, model.table.scored, model.table.limits, model.table.timed_out
        others = draft.tokens[0], draft.table.positions, model.tokens[0], draft.table.timed_out
        add_routine(
            accept, "slots/accept", _accept, 1, 1, self._proposals, before, *own, *others, count, model.capacity
        )
        return propose, accept


def _accept(proposals: np.ndarray, before: np.ndarray, *others: np.ndarray) -> None:
    position, scored, limit, _, draft_tokens, draft_position, tokens, _, count, S = others
    last = before[0] + 1
    end = last + count + 1
    while position[0] == end <= limit[0]:
        last += 1
        proposals[last], draft_tokens[last] = draft_tokens[last] if last < end else NO_PROPOSAL, tokens[last]
        if proposals[last] != tokens[last]:
            break
    position[0] = scored[0] = draft_position[0] = last
    before[0], limit[0] = last - 1, S


@contextmanager
def _of_the_draft() -> Iterator[None]:
    try:
        yield
    except LaunchRefusedError as refusal:
        raise DraftRefusedError(str(refusal), refusal.kernel) from None
