"""The decoders that extend the rows in their slots with the forward pass, a run of steps at a time."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from gpt2lab.errors import KernelError
from gpt2lab.model.forward import Pass
from gpt2lab.model.guards import overflow_error
from gpt2lab.model.inputs import Sampling
from gpt2lab.model.planner import Decoder, Planner
from gpt2lab.model.sampling import has_own_sampler, sampling_program
from gpt2lab.model.slots import MOST_STEPS, REPORT, Slots
from gpt2lab.model.weights import Weights
from gpt2lab.runtime.device import Action, Download, Mark
from gpt2lab.runtime.kept import Kept
from gpt2lab.runtime.program import Program

_KEPT_SAMPLINGS = 4  # a graph holds its sampler's options, so each way of sampling has a graph of its own


class Run(NamedTuple):
    """Steps that have been started, with their tokens on the way to the host."""

    steps: int
    start: Mark
    download: Download

    def reports(self) -> np.ndarray:
        """Wait for them: a REPORT for each slot. A row that is full gets fewer tokens, as does one that overflows."""
        self.download.end.wait()
        reports = self.download.values.view(REPORT)[:, 0]
        if reports["timed_out"][0]:
            raise KernelError(
                "The megakernel gave up waiting for one of its blocks, so its tokens were thrown away. "
                'The model is still usable: try again, or choose decoder="graph".'
            )
        return reports

    def device_seconds(self) -> float:
        return self.download.end.seconds_since(self.start)


class Decoding(ABC):
    """A decoder at work on the first `rows` slots. It lays its step out once, and serves any rows that come to them."""

    run_length = 1  # how many steps are worth starting before the host looks at the tokens

    def __init__(self, decoder: Decoder, slots: Slots, rows: int) -> None:
        self.decoder, self.slots, self.rows, self.device = decoder, slots, rows, slots.device
        self.sampling = Sampling(slots.weights.checkpoint.config.vocabulary)  # each generation sets its own

    @property
    def nbytes(self) -> int:
        return 0

    @property
    def is_one_launch(self) -> bool:
        """Whether a whole run is."""
        return False

    @property
    def outruns_device(self) -> bool:
        """Whether the host starts a step in less time than the device takes for it, and so can get a run ahead."""
        return self.run_length > 1 and (self.decoder.replays_graph or self.decoder.persistent)

    def start(self, steps: int) -> Run:
        self.slots.send_table()
        return self.start_work(steps, self.stepper(steps))

    def start_work(self, steps: int, work: Action) -> Run:
        """Start work that appends at most so many tokens after the starts in the device's table."""
        collect, reports = self._collecting
        start = self.device.mark()
        work()
        collect.run()
        return Run(steps, start, self.device.start_download(reports))

    def advance(self, steps: int) -> list[list[int]]:
        """Start a run and wait for each row's tokens, as an instrument does."""
        room = self.slots.capacity - 1 - self.slots.host.positions[: self.rows]
        reports = self.start(steps).reports()
        if (reports["count"] < np.minimum(room, steps)).any():
            raise overflow_error(self.slots.planner.precision)
        return [report["tokens"][: report["count"]].tolist() for report in reports]

    def step_program(self) -> Program:
        """The launches of the next step."""
        program = sampling_program(self.slots, self.rows, self.sampling)
        program.steps[:0] = self._logits_program().steps
        return program

    @abstractmethod
    def stepper(self, steps: int) -> Action:
        """It starts that many steps, with the sampling and the seeds as they are now, and has the slots count them."""

    @abstractmethod
    def _logits_program(self) -> Program:
        """The part of a step that writes the logits of each row's last token."""

    @cached_property
    def _collecting(self) -> tuple[Program, Any]:
        return self.slots.collecting(self.rows)


class WholePasses(Decoding):
    """Each step is longer than the last, so none is laid out ahead. The causal mask hides what follows a short row."""

    def _logits_program(self) -> Program:
        slots, lengths = self.slots, (self.slots.host.positions[: self.rows] + 1).tolist()
        work, T = Pass(slots.weights, slots.planner), max(lengths)
        x = work.layers(slots.tokens[: self.rows], self.device.upload(np.zeros(self.rows, np.int32)), T)
        last = work.pick_rows(x, [b * T + length - 1 for b, length in enumerate(lengths)])
        work.head(work.norm("final_norm", last), slots.logits[: self.rows])
        return work.program

    def stepper(self, steps: int) -> Action:
        def run() -> None:
            for _ in range(steps):
                self.step_program().run()
                self.slots.count_steps(self.rows, 1)

        return run


class CachedSteps(Decoding):
    """A step reads the positions from the device, so the same launches serve every step."""

    def __init__(self, decoder: Decoder, slots: Slots, rows: int) -> None:
        super().__init__(decoder, slots, rows)
        self.run_length = MOST_STEPS // 2 if self.device.has_graphs else 1
        self._laid_out: Program | None = None
        self._replays: dict[tuple[Sampling, int], Action] = {}

    @property
    def nbytes(self) -> int:
        return self._laid_out.buffer_bytes if self._laid_out else 0

    def _logits_program(self) -> Program:
        self._laid_out = self._laid_out or self._lay_out()
        return self._laid_out

    def _lay_out(self) -> Program:
        slots, rows = self.slots, self.rows
        work = Pass(slots.weights, slots.planner, decoding=True)
        x = work.layers(slots.tokens[:rows], slots.table.positions[:rows], 1, slots.cache.first_rows(rows))
        work.head(work.norm("final_norm", x), slots.logits[:rows])
        return work.program

    def stepper(self, steps: int) -> Action:
        key = self.sampling, int(self.slots.host.seeds[0]) if has_own_sampler(self.slots.planner) else 0
        if key not in self._replays:
            if len(self._replays) == _KEPT_SAMPLINGS:
                del self._replays[next(iter(self._replays))]
            run = self.step_program().run
            self._replays[key] = self.device.capture(run) if self.decoder.replays_graph else run
        return partial(self._replay, self._replays[key], steps, steps)

    def _replay(self, replay: Action, times: int, steps: int) -> None:
        for _ in range(times):
            replay()
        self.slots.count_steps(self.rows, steps)


RECOMPUTE = Decoder(
    name="recompute",
    idea="Run the whole text through the model again for every token.",
    keeps_cache=False,
    excludes=("matvec", "quantized_matvec", "decode_attention", "store_kv"),
    start=WholePasses,
)
CACHED = Decoder(
    name="cached",
    idea="Keep every token's keys and values, so that a step works on one new token a row.",
    start=CachedSteps,
)
GRAPH = Decoder(
    name="graph",
    idea="Replay the cached step as one CUDA graph: one launch from Python in place of dozens.",
    replays_graph=True,
    suits=lambda planner, rows: planner.device.has_graphs,
    start=CachedSteps,
)


def decoding_for(slots: Slots, rows: int) -> Decoding:
    """With the decoder that the planner picks for so many rows."""
    decoder = slots.planner.decoder(rows)
    decoding: Decoding = decoder.start(decoder, slots, rows)
    return decoding


def start_decoder(
    weights: Weights, planner: Planner, prompts: Sequence[np.ndarray], capacity: int, seed: int = 0, **sampling: Any
) -> Decoding:
    """A decoder of an instrument's own, with the prompts read. A row may grow to `capacity` tokens."""
    rows = range(len(prompts))
    decoding = at_position(weights, planner, len(rows), capacity - 1, **sampling)
    ids = [np.asarray(prompt, np.int32) for prompt in prompts]
    decoding.slots.admit(Kept(weights.device), rows, ids, [seed + row for row in rows])
    return decoding


def at_position(weights: Weights, planner: Planner, rows: int, position: int, **sampling: Any) -> Decoding:
    """A decoder whose rows hold `position` zeros and have room for one token more. It is for listing launches."""
    decoding = decoding_for(Slots(weights, planner, rows, position + 1), rows)
    decoding.slots.host.positions[:] = position - 1
    decoding.sampling = Sampling(**{"V": decoding.sampling.V, **sampling})
    return decoding
