"""The entries that a recording should have: how each is measured, and what it launches."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from typing import Any

from gpt2lab.checkpoints.config import Config
from gpt2lab.errors import LabError
from gpt2lab.measure.estimate.probes import live_rates
from gpt2lab.measure.kernel.benchmark import live_ceilings, time_case
from gpt2lab.measure.kernel.case import Case, case_for, dry_run, target_for
from gpt2lab.measure.kernel.resources import footprint
from gpt2lab.measure.model_results import Perplexity, Timeline
from gpt2lab.measure.recorded import evidence
from gpt2lab.measure.recorded.entries import Address, Entry, Subject
from gpt2lab.measure.results import Footprint, Sweep
from gpt2lab.measure.sweeping import configurations, sweep_case
from gpt2lab.measure.whole_model.ablation import ablate, ablation_models
from gpt2lab.measure.whole_model.decode_study import handoff_programs, study, study_models, why_no_study
from gpt2lab.measure.whole_model.peers import PeerTime, time_peers
from gpt2lab.measure.whole_model.phases import PROMPT
from gpt2lab.measure.whole_model.timeline import model_named, timeline
from gpt2lab.measure.whole_model.workloads import REAL_MODEL, WORKLOADS
from gpt2lab.model.model import Model, load, random_model, shapes_only
from gpt2lab.ops.call import why_not_at, why_not_on
from gpt2lab.ops.catalogue import OPS, variant, variants
from gpt2lab.ops.stored.fingerprint import Listing, listing_device, still_hold, variant_program
from gpt2lab.runtime.device import Device
from gpt2lab.runtime.program import Program
from gpt2lab.runtime.shapes import ShapeDevice

DEFAULT_PARTS = ("workloads", "kernels", "counters", "sweeps", "ablation")
PARTS = (*DEFAULT_PARTS, "peer-kernels", "peer-model", "perplexity")

_PART_OF_KIND = {
    **dict.fromkeys(("ceilings", "rates", "benchmark", "footprint", "timeline", "decode_study"), "kernels"),
    "traffic": "counters",
    "sweep": "sweeps",
    "ablation": "ablation",
    "workload": "workloads",
    "perplexity": "perplexity",
}
_PART_OF_PEERS = {"ops": "peer-kernels", "compile": "peer-model"}
_LISTED_MODEL = Config(layers=2)  # every later layer launches what the second does
_ABLATED_TOKENS = 256


@dataclass(frozen=True)
class PeerTimes:
    """One run of the peers."""

    times: tuple[PeerTime, ...]


@dataclass(frozen=True)
class Job:
    kind: str
    key: str
    measure: Callable[[], Any] | None  # None for traffic, which is counted many at a time
    programs: Callable[[ShapeDevice], Iterable[Program]] | None = None  # None if it launches no kernel of the lab
    cases: tuple[Case, ...] = ()  # that it runs, all of one op at one shape; none if it is of a whole model

    @property
    def address(self) -> Address:
        return self.kind, self.key

    def why_not_on(self, device: Device) -> str | None:
        if self.kind == "decode_study":
            return why_no_study(device)
        if self.kind == "workload":
            return WORKLOADS[self.key].why_not_on(device)
        if self.key.startswith("mma.sync "):  # a timeline to set beside Hopper's. On other cards it is `fastest`
            return why_not_on(variant("matmul", "wgmma"), device)
        return why_not_on(self.cases[0].variant, device) if self.cases else None

    def listing(self, architecture: str) -> Listing:
        """What it would launch on a card of that architecture: nothing, if that card refuses it."""
        device = listing_device(architecture)
        try:
            return Listing.of(self.programs(device) if self.programs else [], device.architecture)
        except LabError:
            return Listing.of([], device.architecture)


def part_of(address: Address) -> str | None:
    kind, key = address
    return _PART_OF_PEERS.get(key) if kind == "peers" else _PART_OF_KIND.get(kind)


def case_address(kind: str, case: Case) -> Address:
    """Only a time depends on the state of L2."""
    return kind, f"{case}, {case.l2}" if kind == "benchmark" else str(case)


def stale_among(entries: Sequence[Entry]) -> set[Address]:
    """The entries for which the lab would now launch something else, or which it no longer measures."""
    stored = {entry.address: entry.fingerprint for entry in entries if entry.fingerprint}
    jobs = _jobs_by_address(tuple(variants())) if stored else {}
    pairs = {at: (each, jobs[at].listing(each.architecture)) for at, each in stored.items() if at in jobs}
    return stored.keys() - {at for at, holds in zip(pairs, still_hold(list(pairs.values())), strict=True) if holds}


def gpu_jobs(progress: bool = False) -> list[Job]:
    """All but perplexity, which needs a model and a text."""
    exhibits = evidence.exhibits()

    def shown(wanted: Callable[[evidence.Exhibit], object]) -> list[Case]:
        return [case for each in filter(wanted, exhibits) for row in (each.cases, *each.sums) for case in row]

    timed = [case for op in OPS.values() for case in evidence.ladder(op)] + shown(lambda each: True) + _float32_step()
    counted = [case for op in OPS.values() for case in evidence.rungs(op)] + shown(lambda each: each.counters)
    compiled = [case for case in shown(lambda each: each.code) if case.variant.source is not None]
    jobs = [Job("ceilings", "card", live_ceilings), Job("rates", "card", live_rates)]
    jobs += [_kernel_job(case_address("benchmark", case), partial(time_case, case), [case]) for case in timed]
    jobs += [_kernel_job(case_address("footprint", case), partial(footprint_here, case), [case]) for case in compiled]
    jobs += [_kernel_job(case_address("traffic", case), None, [case]) for case in counted]
    for case, parameters in evidence.sweeps():
        grid = configurations(case.variant, parameters)
        key = f"{case} over " + " ".join(f"{name}={','.join(map(str, each))}" for name, each in parameters.items())
        measure = partial(sweep_here, case, grid, progress=False)
        jobs.append(_kernel_job(("sweep", key), measure, [case.with_settings(settings) for settings in grid]))
    jobs += [*_model_jobs(progress), *(Job("peers", part, partial(_time_peers, part)) for part in _PART_OF_PEERS)]
    return list({job.address: job for job in jobs}.values())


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
    return [Job("perplexity", named.key(*mask), partial(measure, *mask)) for mask in evidence.MASKS]


@lru_cache(maxsize=1)
def _jobs_by_address(catalogue: object) -> dict[Address, Job]:
    """Made again when the catalogue holds other variants."""
    return {job.address: job for job in gpu_jobs()}


def _float32_step() -> list[Case]:
    """The kernels from which a float32 decode step is modelled. No time of other rows can be scaled to one row."""
    return [
        case_for(each, name, "float32")
        for op in (OPS["layernorm"], OPS["matvec"])
        for name in op.real_shapes
        for each in op.variants
        if op.shape(name)["M"] == 1 and "float32" in each.precisions and not why_not_at(each, op.shape(name))
    ]


def _kernel_job(address: Address, measure: Callable[[], Any] | None, cases: Sequence[Case]) -> Job:
    def programs(device: ShapeDevice) -> list[Program]:
        return [variant_program(case.variant, case.shape, case.precision, device) for case in cases]

    return Job(*address, measure, programs, tuple(cases))


def footprint_here(case: Case) -> Footprint:
    target = target_for(None)
    return footprint(dry_run(case, target), target.card)


def sweep_here(case: Case, grid: Sequence[dict[str, int]], *, progress: bool) -> Sweep:
    """Its predictions rest on the rates that the same run records."""
    return sweep_case(case, grid, live_rates(), progress=progress)


def _time_peers(part: str) -> PeerTimes:
    return PeerTimes(tuple(time_peers([part]).values()))


def _model_jobs(progress: bool) -> list[Job]:
    """The weights are random, but for work on text. The headline figures come first."""
    gpt2 = cache(lambda: random_model(Config(), device="cuda"))

    def job(address: Address, measure: Callable[[Model], Any], programs: Callable[[Model], Iterable[Program]]) -> Job:
        return Job(*address, lambda: measure(gpt2()), lambda device: programs(shapes_only(_LISTED_MODEL, device)))

    def workload_job(name: str) -> Job:
        workload = WORKLOADS[name]
        made = job(("workload", name), workload.time, workload.programs)
        return replace(made, measure=lambda: workload.time(load(REAL_MODEL, "cuda"))) if workload.reads_text else made

    def timeline_job(name: str, phase: str, batch: int, tokens: int) -> Job:
        def measure(model: Model) -> Timeline:
            return timeline(model_named(model, name), phase, batch=batch, tokens=tokens)

        def programs(model: Model) -> list[Program]:
            model = model_named(model, name)
            return [(model.prefill_program if phase == "prefill" else model.step_program)(batch, tokens)]

        return job(("timeline", f"{name} {phase} {batch}x{tokens}"), measure, programs)

    def ablation_programs(model: Model) -> Iterable[Program]:
        for each in ablation_models(model):
            yield from (each.prefill_program(1, _ABLATED_TOKENS), each.step_program(1, _ABLATED_TOKENS))

    def study_programs(model: Model) -> Iterable[Program]:
        yield from (each.step_program(1, PROMPT) for each in study_models(model))
        yield from handoff_programs(model.weights.device).values()

    return [
        *map(workload_job, WORKLOADS),
        *(timeline_job(*each) for each in evidence.TIMELINES),
        job(("decode_study", "gpt2"), lambda model: study(model, progress=progress), study_programs),
        job(("ablation", "gpt2"), lambda model: ablate(model, progress=progress), ablation_programs),
    ]
