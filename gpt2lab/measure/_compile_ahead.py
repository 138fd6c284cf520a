"""Compile many kernels at once, before any is timed. NVRTC releases the GIL, so threads are enough."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

import numpy as np

from gpt2lab._errors import LabError
from gpt2lab.measure._case import Case
from gpt2lab.measure._dry_run import dry_run, target_for
from gpt2lab.measure._progress import with_progress
from gpt2lab.model._checkpoint import random_checkpoint
from gpt2lab.model._decoders import Cached, Recompute
from gpt2lab.model._megakernel import Sizing
from gpt2lab.model._model import Model
from gpt2lab.model._prefill import Prefill
from gpt2lab.model._weights import Weights
from gpt2lab.runtime._device import Action, Launch
from gpt2lab.runtime._shape_device import ShapeDevice

_Result = TypeVar("_Result")


class _Rehearsal(ShapeDevice):
    """Lets a model go through its steps, and does nothing at each."""

    def prepare(self, launch: Launch) -> Action:
        return lambda: None


def compile_ahead(cases: Sequence[Case], *, progress: bool = False) -> list[list[Launch] | LabError]:
    """The launches that each case would give this GPU, or why it would give none, as a library's kernel does."""
    target = target_for(None)
    return _in_threads([partial(dry_run, case, target) for case in cases], progress)


def compile_models_ahead(
    models: Sequence[Model], tokens: int, *, forms: Sequence[Sizing] = (), progress: bool = False
) -> None:
    """Compile a prefill of that many tokens and a decode step, for models that share their weights.

    One layer stands for all. An error is left for the real run to report. `forms` are further megakernels.
    """
    config, target = dataclasses.replace(models[0].config, layers=1), target_for(None)
    weights = Weights(random_checkpoint(config, 0), _Rehearsal(target.architecture, target.card))
    for precision in {model.precision for model in models}:
        weights.in_precision(precision)
    ids = np.zeros((1, tokens), np.int32)

    def rehearse(model: Model) -> None:
        planner = model._planner
        Prefill(weights, planner, ids.shape).program(ids)
        decoder = Recompute if planner.decoder == "recompute" else Cached  # which has the megakernel's prompt too
        decoder(weights, planner, list(ids), tokens + 1, {"V": config.vocabulary}).advance(1)

    def compile_megakernel(sizing: Sizing) -> None:
        sizing.compile(weights.in_precision("float16")["layers"].shape[1])

    megakernels = {*forms, *(each._planner.megakernel for each in models if each._planner.decoder == "megakernel")}
    jobs = [partial(compile_megakernel, sizing) for sizing in megakernels]  # first, because they take longest
    _in_threads(jobs + [partial(rehearse, model) for model in models], progress)


def _in_threads(jobs: Sequence[Callable[[], _Result]], progress: bool) -> list[_Result | LabError]:
    def attempt(job: Callable[[], _Result]) -> _Result | LabError:
        try:
            return job()
        except LabError as error:
            return error

    pool = ThreadPoolExecutor(os.cpu_count())
    try:
        futures = [pool.submit(attempt, job) for job in jobs]
        return [future.result() for future in with_progress(futures, "compiling", progress)]
    finally:
        pool.shutdown(cancel_futures=True)  # so that Ctrl-C does not wait for the whole queue
