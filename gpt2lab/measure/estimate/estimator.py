"""From a case to its estimate. Each is kept on disk, under a hash of all that it depends on."""

import hashlib
from collections import Counter
from contextlib import suppress
from functools import cache
from pathlib import Path

import msgspec
import numpy as np

from gpt2lab import emulator
from gpt2lab.emulator.ptx.syntax import Instruction
from gpt2lab.errors import KernelError, LabError
from gpt2lab.files import cache_folder, write_files
from gpt2lab.measure.estimate.bounds import bounds_of, first_missed
from gpt2lab.measure.estimate.counts import traffic_figures
from gpt2lab.measure.estimate.demands import Demands
from gpt2lab.measure.estimate.explanation import explanation, known_error, line_shares
from gpt2lab.measure.estimate.launches import CaseLaunches
from gpt2lab.measure.estimate.rates import Rates
from gpt2lab.measure.kernel.case import Case, changed_settings, first_allowed, shipped
from gpt2lab.measure.kernel.check import check
from gpt2lab.measure.kernel.resources import launch_resources
from gpt2lab.measure.results import Estimate, Traffic
from gpt2lab.ops.call import why_not_at, why_not_on
from gpt2lab.runtime.shapes import ShapeDevice


def why_no_estimate(case: Case, rates: Rates) -> str | None:
    device, variant = ShapeDevice(rates.card), case.variant
    if variant.source is None:
        return f"{variant.op}/{variant.name} is a library's kernel, with no source to estimate its time from."
    return why_not_on(variant, device) or why_not_at(variant, case.shape, device)


def checked_estimate(case: Case, rates: Rates) -> Estimate:
    """Any kernel but a shipped one, as it is shipped, must first pass its check at one small shape."""
    return estimate_case(case, rates, is_checked=bool(not shipped(case.variant) or changed_settings(case.variant)))


def estimate_case(case: Case, rates: Rates, *, is_checked: bool = False) -> Estimate:
    if reason := why_no_estimate(case, rates):
        raise LabError(reason)
    laid_out = CaseLaunches(case, ShapeDevice(rates.card))
    if laid_out.has_library_calls:
        raise LabError(f"{case} calls a library, which has no source to estimate its time from.")
    launches = [
        (each.kernel.ptx, each.kernel.sources, each.grid, each.block, each.shared_bytes, _described(each.arguments))
        for each in laid_out.launches
    ]
    key = repr((_own_code(), str(case), case.variant.settings, case.l2, is_checked, rates, launches))
    path = cache_folder() / "estimates" / f"{hashlib.sha256(key.encode()).hexdigest()}.json"
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(path.read_bytes(), type=Estimate)
    if is_checked:
        _check_quickly(case)
    result = _estimate(case, laid_out, rates)
    with suppress(OSError):  # the compiler has said that this folder cannot be written to
        write_files({path: msgspec.json.encode(result)})
    return result


def _check_quickly(case: Case) -> None:
    op = case.op
    small = first_allowed(case.variant, [op.teaching_shape, *op.awkward_shapes, *op.large_shapes, case.shape])
    if not (verdict := check(case.variant, "emulator", shape=small.shape, precision=case.precision)):
        raise KernelError(f"A wrong kernel gets no time. {verdict.message}")


def _estimate(case: Case, laid_out: CaseLaunches, rates: Rates) -> Estimate:
    resources = [launch_resources(each, rates.card) for each in laid_out.launches]
    if not resources:
        raise KernelError(f"{case} launches no kernel.")
    for used in resources:
        if not used.resident_blocks:
            raise KernelError(
                f"{used.kernel} cannot start on {rates.card.name}: a block needs too many {used.limited_by}."
            )
    launches = [Demands(*each, rates) for each in zip(laid_out.samples(), resources, strict=True)]
    missed = first_missed(launches, case.l2 == "cold")
    bounds = [bounds_of(each, missed) for each in launches]
    limits = {
        name: float(time) for name, time in sum((Counter(each.limits) for each in bounds), Counter[str]()).most_common()
    }
    bottleneck = next(iter(limits))
    main = max(range(len(bounds)), key=lambda at: bounds[at].limits.get(bottleneck, 0))
    common = {**case.identity, "alignment": case.alignment, "gpu": rates.gpu}
    traffic = Traffic(**common, origin="estimated", least_bytes=case.least_bytes, **traffic_figures(launches))
    return Estimate(
        **common,
        settings=case.variant.settings,
        l2=case.l2,
        microseconds=float(sum(each.microseconds for each in bounds)),
        limits=limits,
        explanation=explanation(bottleneck, launches[main], bounds[main].busiest_unit, traffic),
        lines=line_shares(bounds[main].causes.get(bottleneck, Counter[Instruction]()), laid_out.launches[main].kernel),
        traffic=traffic,
        error=known_error(rates),
    )


def _described(arguments: tuple[object, ...]) -> list[object]:
    """A scalar by its value, and an array or a tensor map by its place and its shape."""
    arrays = [getattr(each, "array", each) for each in arguments]
    return [
        each if isinstance(each, np.generic) else (array.address, array.shape, getattr(each, "box", None))  # type: ignore[attr-defined]
        for each, array in zip(arguments, arrays, strict=True)
    ]


@cache
def _own_code() -> str:
    files = sorted([*Path(__file__).parent.glob("*.py"), *Path(emulator.__file__).parent.rglob("*.py")])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
