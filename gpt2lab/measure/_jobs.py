"""The entries that a recording should have, and how each is measured."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from gpt2lab.measure import _evidence
from gpt2lab.measure._ablation import OPS_TIMED, ablate
from gpt2lab.measure._benchmark import time_trial
from gpt2lab.measure._ceilings import live_ceilings
from gpt2lab.measure._decode_study import study, why_no_study
from gpt2lab.measure._dry_run import dry_run, target_for
from gpt2lab.measure._handoffs import HANDOFFS
from gpt2lab.measure._perplexity_entries import Subject
from gpt2lab.measure._prediction import Footprint, footprint
from gpt2lab.measure._recording import Perplexity, benchmark_key
from gpt2lab.measure._recording_file import Address, Entry, hashes
from gpt2lab.measure._sweep import configurations, sweep_trial
from gpt2lab.measure._timeline import Timeline, model_named, timeline
from gpt2lab.measure._trial import Trial
from gpt2lab.model._config import Config
from gpt2lab.model._load import random_model
from gpt2lab.model._megakernel import MEGAKERNEL, REPLACED_OPS
from gpt2lab.model._model import Model
from gpt2lab.ops._call import why_not_on
from gpt2lab.ops._catalogue import OPS, variant
from gpt2lab.runtime._device import Device

PARTS = ("kernels", "counters", "sweeps", "ablation", "perplexity")
PART_OF_KIND = {
    **dict.fromkeys(("ceilings", "benchmark", "footprint", "timeline", "decode_study"), "kernels"),
    "traffic": "counters",
    "sweep": "sweeps",
    "ablation": "ablation",
    "perplexity": "perplexity",
}


@dataclass(frozen=True)
class Job:
    kind: str
    key: str
    kernels: dict[str, str]
    measure: Callable[[], Any] | None  # None for traffic, which is counted many at a time
    trials: tuple[Trial, ...] = ()  # that it runs, all of one op at one shape; none if it is of a whole model

    @property
    def address(self) -> Address:
        return self.kind, self.key

    def why_not_on(self, device: Device) -> str | None:
        if self.kind == "decode_study":
            return why_no_study(device)
        if self.key.startswith("mma.sync "):  # a timeline to set beside Hopper's. On other cards it is `fastest`
            return why_not_on(variant("matmul", "wgmma"), device)
        return why_not_on(self.trials[0].variant, device) if self.trials else None


def gpu_jobs(progress: bool = False) -> list[Job]:
    """All but perplexity, which needs a model and a text."""
    exhibits = _evidence.exhibits()

    def shown(wanted: Callable[[_evidence.Exhibit], object]) -> list[Trial]:
        return [trial for each in filter(wanted, exhibits) for row in (each.trials, *each.sums) for trial in row]

    timed = [trial for op in OPS.values() for trial in _evidence.ladder(op)] + shown(lambda each: True)
    counted = [trial for op in OPS.values() for trial in _evidence.rungs(op)] + shown(lambda each: each.counters)
    jobs = [Job("ceilings", "card", {}, live_ceilings)]
    jobs += [_job("benchmark", benchmark_key(trial), partial(time_trial, trial), [trial]) for trial in timed]
    compiled = [trial for trial in shown(lambda each: each.code) if trial.variant.source is not None]
    jobs += [_job("footprint", str(trial), partial(_footprint, trial), [trial]) for trial in compiled]
    jobs += [_job("traffic", str(trial), None, [trial]) for trial in counted]
    for trial, parameters in _evidence.sweeps():
        grid = configurations(trial.variant, parameters)
        key = f"{trial} over " + " ".join(f"{name}={','.join(map(str, each))}" for name, each in parameters.items())
        measure = partial(sweep_trial, trial, grid, progress=False)
        jobs.append(_job("sweep", key, measure, [trial.with_settings(settings) for settings in grid]))
    return list({job.address: job for job in [*jobs, *_model_jobs(progress)]}.values())


def perplexity_jobs(model: Model, subject: Subject, ids: list[int], entries: Mapping[Address, Entry]) -> list[Job]:
    """Perplexity belongs to the weights and the mask, so no change of a kernel makes it stale."""

    def measure(window: int | None, sinks: int) -> Perplexity:
        return Perplexity(
            **vars(subject),
            tokens=len(ids),
            window=window,
            sinks=sinks,
            perplexity=model.using(window=window, sinks=sinks).perplexity(ids),
            device=model.device,
            precision=model.precision,
        )

    named = subject.named_among(entries)
    return [Job("perplexity", named.key(*mask), {}, partial(measure, *mask)) for mask in _evidence.MASKS]


def _job(kind: str, key: str, measure: Callable[[], Any] | None, trials: Iterable[Trial]) -> Job:
    first, *_ = trials = tuple(trials)
    used = [variant(first.variant.op, first.variant.name)]
    if used[0] is variant("attention", "naive"):
        used.append(OPS["softmax"].variants[0])
    return Job(kind, key, hashes(used), measure, trials)


def _footprint(trial: Trial) -> Footprint:
    target = target_for(None)
    return footprint(dry_run(trial, target), target.card)


def _model_jobs(progress: bool) -> list[Job]:
    """A time does not depend on the weights' values, so they are random."""
    gpt2 = cache(lambda: random_model(Config(), device="cuda"))
    ops = [OPS[name] for name in OPS_TIMED]
    fastest = [op.variant(name) for op in ops for name in op.fastest]

    def timeline_job(name: str, phase: str, batch: int, tokens: int) -> Job:
        def measure() -> Timeline:
            return timeline(model_named(gpt2(), name), phase, batch=batch, tokens=tokens)

        used = [op.variants[0] for op in ops] if name == "baseline" else fastest
        decoder = [MEGAKERNEL] if (name, phase) == ("fastest", "decode") else []
        return Job("timeline", f"{name} {phase} {batch}x{tokens}", hashes(used + decoder), measure)

    everything = hashes([*(each for op in ops for each in op.variants), MEGAKERNEL])
    decoding = hashes([*(each for each in fastest if each.op in REPLACED_OPS), MEGAKERNEL, HANDOFFS])
    return [
        Job("ablation", "gpt2", everything, lambda: ablate(gpt2(), progress=progress)),
        Job("decode_study", "gpt2", decoding, lambda: study(gpt2(), progress=progress)),
        *(timeline_job(*each) for each in _evidence.TIMELINES),
    ]
