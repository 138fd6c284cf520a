"""The model's two kinds of work, prefill and decode: as programs to look into, and timed at any size."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from gpt2lab.errors import LabError
from gpt2lab.measure.progress import with_progress
from gpt2lab.model.decoders import start_decoder
from gpt2lab.model.inputs import check_fits
from gpt2lab.model.model import Model
from gpt2lab.model.prefill import forward_program
from gpt2lab.ops.op import is_whole
from gpt2lab.runtime.detection import gpu
from gpt2lab.runtime.program import Program
from gpt2lab.runtime.threads import in_threads

PROMPT, NEW_TOKENS = 128, 256
_BUDGET_SECONDS = 0.3


def time_prefill(model: Model, batch: int = 4, tokens: int = 1024) -> float:
    """The median microseconds of `forward`."""
    need_gpu(model)
    forward = partial(model.forward, random_ids(model, batch, tokens))
    return statistics.median(repeated(partial(gpu().microseconds, forward)))


def time_decode(model: Model, batch: int = 1, position: int = 256, steps: int = 16, **sampling: Any) -> float:
    """A step's microseconds, over `steps` steps of `generate` after a prompt of `position` tokens. By default greedy.

    Steps in runs give their mean. Those that are timed one by one give their median, as they are few, and one pause
    of Python would move their mean.
    """
    need_gpu(model)
    prompts = random_ids(model, batch, position)
    check_fits(position + steps + 1, model.config.context)
    options: dict[str, Any] = {"temperature": 0, "seed": 0, **sampling}
    results = model.generate(prompts, max_new_tokens=steps + 1, ignore_eos=True, **options)
    if results[0].token_seconds != results[-1].token_seconds:  # rows that ran together share their times
        raise LabError(f"A batch of {batch} was split to fit this GPU, so its step has no time. Use a smaller one.")
    if not model.decoder(batch).keeps_cache and results[0].proposals is None:
        return 1e6 * statistics.median(results[0].token_seconds[1:])
    return 1e6 / results[0].tokens_per_second


def prefill_program(model: Model, batch: int = 4, tokens: int = 1024) -> Program:
    """The launches of `forward`, on random ids."""
    return forward_program(model.weights, model.planner, random_ids(model, batch, tokens))


def decode_program(model: Model, batch: int = 1, position: int = 256) -> Program:
    """The launches of the step at `position`, with its prompt read. The row is then full, so each run repeats it."""
    prompts = list(random_ids(model, batch, position))
    check_fits(position + 1, model.config.context)
    decoder = start_decoder(model.weights, model.planner, prompts, position + 1)
    decoder.advance(1)
    return decoder.step_program()


def compile_models(models: Sequence[Model], tokens: int, *, progress: bool = False) -> None:
    """Compile a prompt of that many tokens and a decode step for each model, in threads, before any is timed.

    An error is left for the real run to report.
    """
    twins = [model.without_weights(compiles=True) for model in models]
    twins.sort(key=lambda twin: not twin.decoder().persistent)  # those kernels take longest
    methods = Model.step_program, Model.prompt_program, Model.prefill_program
    jobs = [partial(method, twin, 1, tokens) for method in methods for twin in twins]
    in_threads(jobs, lambda started: with_progress(started, "compiling", progress))


def random_ids(model: Model, batch: int, tokens: int) -> np.ndarray:
    if not (is_whole(batch, 1) and is_whole(tokens, 1)):
        raise LabError(f"The batch and the length must be whole numbers of 1 or more, not {batch!r} and {tokens!r}.")
    check_fits(tokens, model.config.context)
    return np.random.default_rng(0).integers(model.config.vocabulary, size=(batch, tokens), dtype=np.int32)


def repeated(timed_run: Callable[[], float]) -> list[float]:
    """The times of up to 15 runs, after one that warms up. Slow work is repeated less."""
    timed_run()
    times: list[float] = []
    deadline = time.perf_counter() + _BUDGET_SECONDS
    while len(times) < 3 or (len(times) < 15 and time.perf_counter() < deadline):
        times.append(timed_run())
    return times


def need_gpu(model: Model) -> None:
    if not isinstance(model, Model) or model.device != "cuda":
        raise LabError(f'Timing needs a model on "cuda", not {model!r}.')
