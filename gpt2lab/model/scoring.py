"""How likely a model finds given texts. Only the scored tokens go through the head, and no logits leave the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from gpt2lab.model.ahead import compile_ahead
from gpt2lab.model.forward import Pass
from gpt2lab.model.guards import overflow_error
from gpt2lab.model.inputs import Passage
from gpt2lab.model.packing import Layout, in_passes
from gpt2lab.model.planner import Planner
from gpt2lab.model.texts import Texts
from gpt2lab.model.weights import Weights
from gpt2lab.model.workspace import Workspace
from gpt2lab.runtime.device import Array
from gpt2lab.runtime.kept import Kept
from gpt2lab.runtime.program import Program

_LEAST_HEAD_ROWS = 64  # reading the head's matrix takes longer than multiplying so many


@dataclass(frozen=True)
class Score:
    """What a model makes of one text."""

    logprobs: list[float]  # natural, of each scored token given all before it
    total: float  # their sum
    greedy: bool  # whether no other token was likelier, at any of them


class _Head:
    """Scores up to so many rows of the residual stream x."""

    def __init__(self, weights: Weights, planner: Planner, x: Array, count: int, with_gaps: bool) -> None:
        self._device, self._with_gaps, work = weights.device, with_gaps, Pass(weights, planner)
        self._rows, self._targets = (self._device.upload(np.zeros(count, np.int32)) for _ in range(2))
        normed = work.norm("final_norm", work.gather_rows(x, self._rows))
        self._losses, self._gaps = work.scores(normed, self._targets, with_gaps)
        self.program, self._replay = work.program, self._device.capture(work.program.run)

    def run(self, rows: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The losses and the gaps. Spare rows repeat the given ones, as a row of padding may hold anything."""
        device, count = self._device, len(rows)
        device.write(self._rows, np.resize(rows, len(self._rows)))
        device.write(self._targets, np.resize(targets, len(self._rows)))
        self._replay()
        losses = device.download(self._losses)[:count]
        return losses, device.download(self._gaps)[:count] if self._with_gaps else np.zeros(count)


class _ScoringPass:
    """The layers for one layout, and a head for each number of scored rows that has come up."""

    def __init__(self, weights: Weights, planner: Planner, layout: Layout) -> None:
        self._weights, self._planner, self._texts = weights, planner, Texts(planner, layout)
        work = Pass(weights, planner)
        self._x = work.whole_texts(self._texts)
        self.program, self._replay = work.program, weights.device.capture(work.program.run)
        self._heads: dict[tuple[int, bool], _Head] = {}

    @property
    def nbytes(self) -> int:
        return self.program.buffer_bytes + sum(head.program.buffer_bytes for head in self._heads.values())

    def head(self, count: int, with_gaps: bool) -> _Head:
        if self._planner.device.has_graphs:
            count = min(1 << (max(count, _LEAST_HEAD_ROWS) - 1).bit_length(), len(self._x))
        if (count, with_gaps) not in self._heads:
            self._heads[count, with_gaps] = _Head(self._weights, self._planner, self._x, count, with_gaps)
        return self._heads[count, with_gaps]

    def run(self, passages: Sequence[Passage], with_gaps: bool) -> list[Score]:
        starts = self._texts.write([each.ids[:-1] for each in passages])  # a last token predicts nothing
        self._replay()
        targets = [each.ids[each.first_scored :] for each in passages]
        counts = np.array([len(each) for each in targets])
        firsts = counts.cumsum() - counts
        first_rows = starts + [each.first_scored - 1 for each in passages]
        rows = np.arange(counts.sum(), dtype=np.int32) + (first_rows - firsts).astype(np.int32).repeat(counts)
        losses, gaps = self.head(len(rows), with_gaps).run(rows, np.concatenate(targets))
        if not np.isfinite(losses).all():
            raise overflow_error(self._planner.precision)

        logprobs = -losses.astype(np.float64)
        values, totals = logprobs.tolist(), np.add.reduceat(logprobs, firsts).tolist()
        greedy = (np.maximum.reduceat(gaps, firsts) <= 0).tolist()
        places = zip(firsts.tolist(), counts.tolist(), totals, greedy, strict=True)
        return [Score(values[first : first + count], total, best) for first, count, total, best in places]


def score(workspace: Workspace, passages: Sequence[Passage], with_gaps: bool = True) -> list[Score]:
    """Without gaps, `greedy` means nothing, and a card that writes the logits saves reading them again."""
    weights, planner = workspace.weights, workspace.planner
    scored = [index for index, each in enumerate(passages) if len(each.ids) > each.first_scored]
    results: dict[int, Score] = {}

    def make(layout: Layout, indices: list[int]) -> _ScoringPass:
        if workspace.device.has_graphs:
            rows = sum(len(passages[each].ids) - passages[each].first_scored for each in indices)
            compile_ahead(weights, planner, [partial(score_program, layout=layout, rows=rows)])
        return _ScoringPass(weights, planner, layout)

    def run(kept: Kept, layout: Layout, taken: list[int]) -> None:
        indices = [scored[each] for each in taken]
        with kept.borrowed(("score", layout), partial(make, layout, indices)) as prepared:
            results.update(zip(indices, prepared.run([passages[each] for each in indices], with_gaps), strict=True))

    lengths = [len(passages[index].ids) - 1 for index in scored]
    workspace.run(lambda kept: in_passes(planner, lengths, partial(run, kept)))
    return [results.get(index) or Score([], 0.0, True) for index in range(len(passages))]


def score_program(weights: Weights, planner: Planner, layout: Layout, rows: int) -> Program:
    """The launches that score so many rows of a pass, yet to run."""
    prepared = _ScoringPass(weights, planner, layout)
    prepared.program.steps += prepared.head(rows, with_gaps=True).program.steps
    return prepared.program
