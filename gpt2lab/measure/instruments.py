"""The public instruments. Each measures on this machine's GPU where it can, and else answers from a recording."""

import warnings
from typing import Any

from gpt2lab.checkpoints.config import Config
from gpt2lab.errors import LabError
from gpt2lab.measure.estimate.estimator import checked_estimate
from gpt2lab.measure.estimate.rates import Rates
from gpt2lab.measure.kernel.benchmark import live_ceilings, time_case
from gpt2lab.measure.kernel.case import ShapeLike, case_for, shipped, teaching_case
from gpt2lab.measure.kernel.check import checking_device
from gpt2lab.measure.kernel.nsight import NoCountersError, NsightError
from gpt2lab.measure.kernel.traffic import emulated_traffic, least_traffic, traffic_many, why_not_emulated
from gpt2lab.measure.model_results import Ablation, DecodeStudy
from gpt2lab.measure.recorded.recording import NotRecordedError, Recording
from gpt2lab.measure.results import Benchmark, Ceilings, Estimate, Grid, Roofline, Sweep, Traffic
from gpt2lab.measure.sources import first_recorded, rates_for, recorded, why_not_live
from gpt2lab.measure.sweeping import configurations, estimated_sweep, save_winner, sweep_case
from gpt2lab.measure.whole_model.ablation import ablate
from gpt2lab.measure.whole_model.decode_study import study, why_no_study
from gpt2lab.model.model import Model, random_model
from gpt2lab.ops.call import why_not_on
from gpt2lab.ops.catalogue import op_of, variants
from gpt2lab.ops.variant import Variant
from gpt2lab.runtime.detection import gpu


def benchmark(
    variant: Variant,
    *,
    shape: ShapeLike | None = None,
    precision: str | None = None,
    l2: str | None = None,
    alignment: int | None = None,
) -> Benchmark:
    """Time a kernel on random data, after checking it on the same data, and an edited one in the emulator too.

    By default the shape is the op's first real one, and L2 is as the model finds it: cold in decode, else warm.
    With an `alignment`, every array starts at an odd multiple of that many bytes.
    With no GPU that runs the variant, the result is the recorded time. An edited variant has none.
    """
    case = case_for(variant, shape, precision, alignment, l2=l2)
    if reason := why_not_live(variant):
        options: dict[str, Any] = {"shape": shape, "precision": precision, "l2": l2, "alignment": alignment}
        what = f"the time of {case} with a {case.l2} L2"
        return recorded(lambda recording: recording.benchmark(variant, **options), what, reason, variant)
    return time_case(case)


def estimate(
    variant: Variant,
    shape: ShapeLike | None = None,
    precision: str | None = None,
    gpu: str = "H100",
    *,
    l2: str | None = None,
    alignment: int | None = None,
) -> Estimate:
    """The time that a kernel would take on a card, with its bottleneck. It needs no GPU, and takes any shape.

    `gpu` is "T4", "A100", "A40", "RTX 4090", "H100", "H200", "RTX 5090", or part of the name of a card that you have
    recorded. The other arguments are those of `benchmark`. A kernel of your own is first checked at one small shape.
    """
    return checked_estimate(case_for(variant, shape, precision, alignment, l2=l2), rates_for(gpu))


def traffic(
    variant: Variant,
    device: str = "auto",
    *,
    shape: ShapeLike | None = None,
    precision: str | None = None,
    alignment: int | None = None,
) -> Traffic:
    """Count a kernel's sectors, wavefronts and bank conflicts, and on a GPU its DRAM bytes, cache hits and stalls.

    On a GPU, Nsight Compute counts, by default at the op's first real shape. With no GPU or no counters the emulator
    does, by default at the teaching shape. A shape that is too large for it comes from a recording, or else is
    estimated for an H100.
    `origin` says which it was. `alignment` starts every array at an odd multiple of that many bytes.
    """
    op_of(variant)  # refuses what is no variant
    named = None if device == "auto" else checking_device(device, variant)
    if named and (reason := why_not_on(variant, named)):
        raise LabError(reason)
    if named and named.name == "emulator":
        return emulated_traffic(teaching_case(variant, shape, precision, alignment), named.card)

    obstacles = []
    if not why_not_live():
        case = case_for(variant, shape, precision, alignment)
        try:
            if not (reason := why_not_live(variant)):
                return traffic_many([case])[0]
        except NsightError as error:
            if device == "cuda" and not isinstance(error, NoCountersError):
                raise
            reason = str(error)
        obstacles.append(reason.rstrip("."))

    case = teaching_case(variant, shape, precision, alignment)
    if reason := why_not_emulated(case):
        options: dict[str, Any] = {"shape": shape, "precision": precision, "alignment": alignment}
        found = first_recorded(lambda recording: recording.traffic(variant, **options))
        if variant.source is None:
            obstacles.append(reason)
        result = found or (least_traffic(case) if variant.source is None else estimate(variant, **options).traffic)
    else:
        result = emulated_traffic(case)
    if obstacles:
        warnings.warn(f"{', and '.join(obstacles)}, so the traffic is {result.origin}.", stacklevel=2)
    return result


def sweep(
    variant: Variant,
    *,
    shape: ShapeLike | None = None,
    precision: str | None = None,
    parameters: Grid | None = None,
    gpu: str | None = None,
    save: bool = False,
    progress: bool = True,
) -> Sweep:
    """Check and time a variant at every combination of its parameters' declared values.

    `parameters` gives the values to try in place of those; a parameter that it leaves out keeps its value.
    With `save`, the preset `fastest` uses the winner on this GPU from then on.
    With no GPU that runs the variant, the result is the recorded sweep, or else one that is estimated for an H100.
    With `gpu`, it is estimated for that card.
    """
    case = case_for(variant, shape, precision)
    grid = configurations(variant, parameters)
    if save and shipped(variant) is None:
        raise LabError(f"`fastest` never uses an edited {variant.op}/{variant.name}, so its winner cannot be saved.")
    if reason := why_not_live(variant) if gpu is None else "this one is estimated. Leave out `gpu`.":
        if save:
            raise LabError(f"A winner is saved for the GPU that ran the sweep, and {reason}")
        options: dict[str, Any] = {"shape": shape, "precision": precision, "parameters": parameters}
        found = first_recorded(lambda recording: recording.sweep(variant, **options)) if gpu is None else None
        return found or estimated_sweep(case, grid, rates_for("H100" if gpu is None else gpu), progress=progress)
    result = sweep_case(case, grid, _own_rates(), progress=progress)
    if save:
        save_winner(case, result)
    return result


def _own_rates() -> Rates:
    return rates_for(gpu().description)


def ceilings() -> Ceilings:
    """This GPU's bandwidth and matmul rates, measured once in a process. With no GPU, the recorded ones."""
    return ceilings_of()


def ceilings_of(gpu_name: str | None = None) -> Ceilings:
    """Live if the GPU is this machine's, and else recorded. By default of this machine's, or else of any."""
    reason = why_not_live()
    if not reason and gpu_name in (None, gpu().description):
        return live_ceilings()

    def look_up(recording: Recording) -> Ceilings:
        if gpu_name not in (None, recording.gpu):
            raise NotRecordedError
        return recording.ceilings

    return recorded(look_up, f"the ceilings of {gpu_name or 'a card'}", reason or "this machine's is another")


def roofline(benchmark: Benchmark, ceilings: Ceilings | None = None) -> Roofline:
    """Place a benchmark under the ceilings of its GPU: live if that is this machine's, and else recorded."""
    if not isinstance(benchmark, Benchmark) or not isinstance(ceilings, Ceilings | None):
        raise LabError("roofline takes the result of gpt2lab.benchmark, and optionally that of ceilings().")
    ceilings = ceilings or ceilings_of(benchmark.gpu)
    if ceilings.gpu != benchmark.gpu:
        raise LabError(f"The benchmark is of {benchmark.gpu} and the ceilings of {ceilings.gpu}. Use one GPU for both.")

    tf32 = any(each.tf32 and each.name == benchmark.variant for each in variants(benchmark.op))
    peak = ceilings.teraflops["float16"] / 2 if tf32 else ceilings.teraflops[benchmark.precision]
    intensity = 1e3 * benchmark.teraflops / benchmark.gigabytes_per_second
    shares = {
        "memory": benchmark.gigabytes_per_second / ceilings.gigabytes_per_second,
        "compute": benchmark.teraflops / peak,
    }
    bound = max(shares, key=shares.__getitem__)
    return Roofline(
        op=benchmark.op,
        variant=benchmark.variant,
        shape=benchmark.shape,
        precision=benchmark.precision,
        intensity=intensity,
        teraflops=benchmark.teraflops,
        attainable_teraflops=min(peak, intensity * ceilings.gigabytes_per_second / 1e3),
        share=shares[bound],
        bound=bound,
        gpu=benchmark.gpu,
        origin=benchmark.origin,
        stale=benchmark.stale,
    )


def ablation(model: Model | None = None, *, progress: bool = True) -> Ablation:
    """Time each optimization alone on `baseline`, each removed from `fastest`, and pairs of them.

    Only the model's weights are used, not its settings; the default is GPT-2 124M with random weights.
    With no GPU the result is the recorded one.
    """
    if model is not None and not isinstance(model, Model):
        raise LabError(f"ablation takes a model from gpt2lab.load or gpt2lab.random_model, not {model!r}.")
    if reason := why_not_live():
        result = recorded(lambda recording: recording.ablation, "an ablation", reason)
        if model is not None and model.config != result.config:
            raise LabError(f"The recorded ablation is of {result.config}. One of this model needs a GPU, and {reason}")
        return result
    if model is not None and model.device != "cuda":
        raise LabError(f'An ablation needs a model on "cuda", not on "{model.device}".')
    return ablate(model or random_model(Config(), device="cuda"), progress=progress)


def decode_study(*, progress: bool = True) -> DecodeStudy:
    """Time GPT-2 124M's decoders, the hand-offs between blocks, and the megakernel with one thing changed at a time.

    The weights are random. With no GPU, or on one that cannot run the megakernel, the result is the recorded one.
    """
    if reason := why_not_live() or why_no_study(gpu()):
        return recorded(lambda recording: recording.decode_study, "a study of decode", reason)
    return study(random_model(Config(), device="cuda"), progress=progress)
