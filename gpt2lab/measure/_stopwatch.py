"""A token as the megakernel's blocks see it. Events can time only a whole launch, so the kernel times itself."""

import dataclasses
import statistics
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpt2lab.measure._workloads import random_ids
from gpt2lab.model._decoders import Megakernel
from gpt2lab.model._inputs import check_fits
from gpt2lab.model._megakernel import MOMENTS
from gpt2lab.model._model import Model
from gpt2lab.runtime._devices import gpu

_TICK_NANOSECONDS = 10  # finer than the GPU's clock
_NO_NOTE = -1
_RUN = 32  # the timed token is the last of a run, so that the loader is ahead as it usually is
_REPEATS = 5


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
        times = np.cumsum(ticks.clip(0), axis=1) * _TICK_NANOSECONDS / 1e3
        return np.where(ticks == _NO_NOTE, np.nan, times).reshape(len(ticks), len(self.stages), MOMENTS)

    def stage_microseconds(self) -> list[float]:
        """Each stage lasts from the end of the one before it until the last block has sent its outputs."""
        ends = np.fmax.accumulate(np.fmax.reduce(self.microseconds()[:, :, -1], axis=0))
        return np.diff(ends, prepend=0.0).tolist()


def with_parameters(model: Model, **settings: Any) -> Model:
    """The model with the megakernel as its decoder, and other values of the megakernel's parameters."""
    usual = model.using(decoder="megakernel")._settings
    return Model(model._weights, dataclasses.replace(usual, megakernel=usual.megakernel.replace(**settings)))


def read_stopwatch(model: Model, tokens: int) -> Stopwatch:
    """Of the step after that many tokens. Of a few readings, it is the one whose length is the median."""
    watched = with_parameters(model, STOPWATCH=1)
    readings = []
    for _ in range(_REPEATS):
        decoder, steps = _before_last_run(watched, tokens)
        gpu().fill_bytes(decoder.nanoseconds, 0)
        decoder.advance(steps)
        readings.append(from_notes(gpu().download(decoder.nanoseconds), watched._planner.megakernel.stages, tokens))
    return sorted(readings, key=lambda reading: sum(reading.stage_microseconds()))[_REPEATS // 2]


def time_token(model: Model, tokens: int) -> float:
    """The GPU's microseconds for a token of the same run, with the stopwatch off."""
    times = []
    for _ in range(_REPEATS):
        decoder, steps = _before_last_run(model, tokens)
        times.append(gpu().microseconds(decoder._program_for(steps).run) / steps)
    return statistics.median(times)


def from_notes(nanoseconds: np.ndarray, stages: list[str], tokens: int) -> Stopwatch:
    """`nanoseconds` is the kernel's array, which was cleared before the launch."""
    notes = nanoseconds.astype(np.int64)
    began = notes[:, :1, 1:2]  # the embedding has no weights to wait for
    made = notes >= began  # any other note is 0, or is left over from an earlier token
    made[:, :, -1] &= made[:, :, 1]  # a block with no work in a stage only passes through it
    times = np.where(made, (notes - began.min()) // _TICK_NANOSECONDS, 0).reshape(len(notes), -1)
    ticks = np.diff(np.maximum.accumulate(times, axis=1), prepend=0)
    ticks[~made.reshape(ticks.shape)] = _NO_NOTE
    return Stopwatch(tokens=int(tokens), stages=tuple(stages), ticks=tuple(map(tuple, ticks.tolist())))


def _before_last_run(model: Model, tokens: int) -> tuple[Megakernel, int]:
    """A decoder that has read its prompt, and the number of steps whose last follows `tokens` tokens."""
    (ids,) = random_ids(model, 1, tokens)
    check_fits(tokens + 1, model.config.context)
    prompt = ids[: max(1, tokens - _RUN)]
    decoder = Megakernel(model._weights, model._planner, [prompt], tokens + 1, {"V": model.config.vocabulary})
    decoder.advance(1)
    return decoder, max(1, tokens - len(prompt))
