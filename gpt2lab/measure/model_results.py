"""What the instruments return for a whole model. These are plain data, and are the same live and recorded."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpt2lab.checkpoints.config import Config
from gpt2lab.measure.results import Printed

STAGE_SUFFIX = ": decoder/megakernel"  # ends the label of a span that is a stage of the megakernel
TICK_NANOSECONDS = 10  # finer than the GPU's clock
NO_NOTE = -1


@dataclass(frozen=True)
class PhaseTime:
    """A whole model's time for a prefill or for a decode step, or the reason why it has none."""

    microseconds: float | None
    origin: str  # "live", "recorded", "modelled" from a recording's kernel times, or "estimated"
    gpu: str
    stale: bool = False
    why_none: str | None = None


@dataclass(frozen=True, kw_only=True)
class ModelTime:
    """A whole model's prefill of `batch` x `tokens`, and one step of its decode at batch 1."""

    prefill: PhaseTime
    decode: PhaseTime
    batch: int
    tokens: int
    precision: str

    @property
    def prefill_microseconds(self) -> float | None:
        return self.prefill.microseconds

    @property
    def decode_microseconds(self) -> float | None:
        return self.decode.microseconds

    @property
    def origin(self) -> str:
        """The prefill's. The decode step's may be another."""
        return self.prefill.origin


@dataclass(frozen=True, kw_only=True)
class Span:
    """One launch, or one stage of the megakernel, from the end of the one before it to its own end."""

    label: str  # such as "qkv: matmul/pipelined"
    start: float  # microseconds since the first launch began
    microseconds: float


@dataclass(frozen=True, kw_only=True)
class Timeline(Printed):
    """The launches of one prefill, or of one step of decode, in order."""

    model: str
    phase: str
    batch: int
    tokens: int
    precision: str
    spans: tuple[Span, ...]
    microseconds: float  # of the same launches with no events between them
    overhead: float  # the microseconds that timing it added to a span, on average. They have not been taken off
    gpu: str
    origin: str = "live"
    stale: bool = False

    @property
    def parts(self) -> str:
        """What its spans are: "launches", or the megakernel's "stages". For a batch it is one launch among others."""
        return "stages" if {span.label.endswith(STAGE_SUFFIX) for span in self.spans} == {True} else "launches"

    def by_label(self) -> dict[str, float]:
        """The microseconds of each label over all layers, the longest first."""
        totals: defaultdict[str, float] = defaultdict(float)
        for span in self.spans:
            totals[span.label] += span.microseconds
        return dict(sorted(totals.items(), key=lambda item: -item[1]))

    def __str__(self) -> str:
        title = (
            f"{self.phase} of {self.batch} x {self.tokens} tokens: {self.microseconds:,.0f} us in {len(self.spans)} "
            f"{self.parts}, each timed about {max(self.overhead, 0):.1f} us too long below; "
            f"{self.origin}{', stale' if self.stale else ''}, {self.gpu}"
        )
        return "\n".join([title, *(f"{time:12,.1f} us  {label}" for label, time in self.by_label().items())])


@dataclass(frozen=True, kw_only=True)
class Effect:
    """A preset with one change. A speedup is what the optimization is worth there: the time without it over with."""

    changes: dict[str, Any]  # keywords of Model.using
    precision: str | None = None  # a change may move these two as well
    decoder: str | None = None
    prefill_microseconds: float | None = None
    decode_microseconds: float | None = None  # a token
    prefill_speedup: float | None = None
    decode_speedup: float | None = None
    # Set if the change also cost `fastest` its megakernel: `decode_speedup` is then over `fastest` with this decoder.
    decode_against: str | None = None
    failure: str | None = None  # why it has no times


@dataclass(frozen=True, kw_only=True)
class Interaction:
    """A synergy is the speedup of both over the product of each one's: above 1 they help each other."""

    first: dict[str, Any]
    second: dict[str, Any]
    base: dict[str, Any]  # what all four timed models have besides `baseline`
    prefill_speedup: float | None = None  # of both together
    decode_speedup: float | None = None
    prefill_synergy: float | None = None
    decode_synergy: float | None = None
    failure: str | None = None


@dataclass(frozen=True, kw_only=True)
class Ablation:
    """Prefill is one row of `tokens` tokens. Decode is a few steps at batch 1, after a prompt of as many."""

    config: Config
    tokens: int
    baseline: Effect
    fastest: Effect  # its speedups are over `baseline`
    alone: tuple[Effect, ...]  # each optimization added to `baseline`
    removed: tuple[Effect, ...]  # each taken from `fastest`
    pairs: tuple[Interaction, ...]
    gpu: str
    origin: str = "live"
    stale: bool = False


@dataclass(frozen=True, kw_only=True)
class Stopwatch:
    """When each block had its weights, had its inputs, and had sent its outputs, in each stage of one token."""

    tokens: int  # that the step follows
    stages: tuple[str, ...]
    # For each block, the tens of nanoseconds from each note to the next. -1 stands for a note that it did not make.
    ticks: tuple[tuple[int, ...], ...] = dataclasses.field(repr=False)

    def microseconds(self) -> np.ndarray:
        """(blocks, stages, 3), since the first block began the token. NaN where a block had nothing to wait for."""
        ticks = np.array(self.ticks)
        times = np.cumsum(ticks.clip(0), axis=1) * TICK_NANOSECONDS / 1e3
        return np.where(ticks == NO_NOTE, np.nan, times).reshape(len(ticks), len(self.stages), -1)

    def stage_microseconds(self) -> list[float]:
        """Each stage lasts from the end of the one before it until the last block has sent its outputs."""
        ends = np.fmax.accumulate(np.fmax.reduce(self.microseconds()[:, :, -1], axis=0))
        return np.diff(ends, prepend=0.0).tolist()


@dataclass(frozen=True, kw_only=True)
class Form:
    """The megakernel with one thing changed."""

    name: str
    settings: dict[str, int]  # the parameters that differ
    microseconds: float | None = None
    failure: str | None = None  # why it has no time


@dataclass(frozen=True, kw_only=True)
class DecodeStudy(Printed):
    """Times are the microseconds of a token at batch 1, through `generate`: `new_tokens` after a `prompt`."""

    config: Config
    prompt: int
    new_tokens: int
    decoders: dict[str, float]  # "cached", "graph, no overlap", "graph" and "megakernel"
    launches: int  # of a step of the first three
    least_bytes: int  # that a step reads, on average: the matrices and the KV cache
    floor_microseconds: float  # to read those at the card's measured bandwidth
    handoffs: dict[str, float]  # the microseconds of passing a vector among the blocks of an idle GPU, by its means
    forms: tuple[Form, ...]
    sampling: dict[str, float]  # the megakernel's time with each way to choose the token
    stopwatch: Stopwatch
    gpu: str
    origin: str = "live"
    stale: bool = False

    def __str__(self) -> str:
        groups: dict[str, Mapping[str, float | None]] = {
            f"A token, by decoder (the floor is {self.floor_microseconds:,.1f} us)": self.decoders,
            "The megakernel, with": {form.name: form.microseconds for form in self.forms},
            "The megakernel, by sampling": self.sampling,
            "One hand-off": self.handoffs,
        }
        lines = [f"Decode at batch 1; {self.origin}{', stale' if self.stale else ''}, {self.gpu}"]
        for heading, times in groups.items():
            cells = {name: "failed" if time is None else f"{time:,.2f} us" for name, time in times.items()}
            lines += [heading, *(f"{cell:>14}  {name}" for name, cell in cells.items())]
        return "\n".join(lines)


@dataclass(frozen=True, kw_only=True)
class Perplexity:
    """Of the first `tokens` tokens of a text, with one attention mask."""

    model: str
    text: str  # the file's name. Another text of that name is "test.txt (2)", and so is another model
    tokens: int
    window: int | None
    sinks: int
    perplexity: float
    device: str  # that it was computed on
    precision: str
    model_hash: str | None = None  # of the weights and their sizes
    text_hash: str | None = None  # of the tokens that were scored
    origin: str = "recorded"
