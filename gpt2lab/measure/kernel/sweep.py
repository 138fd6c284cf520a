"""Checks and times a kernel on the GPU at each combination of its parameters' values."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from gpt2lab.errors import KernelError, LabError
from gpt2lab.measure.kernel.benchmark import live_ceilings, time_case
from gpt2lab.measure.kernel.case import Case, compile_ahead
from gpt2lab.measure.kernel.check import check
from gpt2lab.measure.kernel.resources import footprint, predicted_microseconds
from gpt2lab.measure.progress import with_progress
from gpt2lab.measure.results import Ceilings, Grid, Sweep, SweepRow
from gpt2lab.ops.stored import winners
from gpt2lab.ops.variant import Variant
from gpt2lab.runtime.detection import gpu
from gpt2lab.runtime.device import Launch


def configurations(variant: Variant, parameters: Grid | None) -> list[dict[str, int]]:
    """Every combination, each with a value for all the variant's parameters."""
    if not variant.parameters:
        raise LabError(f"{variant.op}/{variant.name} has no parameters to sweep. Choose a variant that has.")
    parameters = variant.parameters if parameters is None else parameters
    if not isinstance(parameters, Mapping):
        raise LabError(f'parameters must be a dict such as {{"TILE": [16, 32]}}, not {parameters!r}.')
    grid = {name: list(values) if isinstance(values, Iterable) else [] for name, values in parameters.items()}
    for name, values in grid.items():
        if name not in variant.parameters:
            known = ", ".join(variant.parameters)
            raise LabError(f"{variant.op}/{variant.name} has no parameter {name!r}. Its parameters are: {known}.")
        if not values:
            raise LabError(f"{name} needs a list of one or more values to try, not {parameters[name]!r}.")
    choices: list[dict[str, Any]] = [dict(zip(grid, each, strict=True)) for each in itertools.product(*grid.values())]
    settings = [variant.replace(**choice).settings for choice in choices]
    return list({tuple(each.values()): each for each in settings}.values())


def sweep_case(case: Case, grid: Sequence[dict[str, int]], *, progress: bool) -> Sweep:
    """Sweep on the GPU. A fault ends the sweep, because the GPU is then lost until Python restarts."""
    device, variant, peaks = gpu(), case.variant, live_ceilings()
    cases = [case.with_settings(settings) for settings in grid]
    compiled = compile_ahead(cases, progress=progress)
    rows: list[SweepRow] = []
    lost = False
    for each, launches in with_progress(list(zip(cases, compiled, strict=True)), "timing", progress):
        if lost:
            rows.append(SweepRow(settings=each.variant.settings, failure="Not run: an earlier one faulted the GPU."))
        else:
            rows.append(_row(each, launches, peaks))
            lost = rows[-1].failure is not None and gpu_is_lost()
    return Sweep(
        op=variant.op,
        variant=variant.name,
        shape=case.shape,
        precision=case.precision,
        rows=tuple(rows),
        gpu=device.description,
    )


def gpu_is_lost() -> bool:
    try:
        gpu().synchronize()
    except KernelError:
        return True
    return False


def _row(case: Case, launches: list[Launch] | LabError, peaks: Ceilings) -> SweepRow:
    settings = case.variant.settings
    if isinstance(launches, LabError):
        return SweepRow(settings=settings, failure=_brief(launches))
    card = gpu().card
    known = {name: value for name, value in asdict(footprint(launches, card)).items() if name != "loads"}
    known["predicted_microseconds"] = predicted_microseconds(case, launches, card, peaks)
    try:
        timed = time_case(case)
    except LabError as error:
        return SweepRow(settings=settings, failure=_brief(error), **known)
    return SweepRow(settings=settings, microseconds=timed.microseconds, spread=timed.spread, **known)


def _brief(error: LabError) -> str:
    """Of a compiler's log, the first error."""
    first, *rest = str(error).splitlines()
    return " ".join([first, *[line.strip() for line in rest if "error" in line][:1]])


def save_winner(case: Case, result: Sweep) -> None:
    """`fastest` will use the winner at every shape, so it must pass at them all."""
    if result.best is None:
        raise LabError(
            f"Every configuration failed, so there is no winner to save. The first: {result.rows[0].failure}"
        )
    winner = case.with_settings(result.best.settings).variant
    if not (verdict := check(winner, "cuda", precision=case.precision)):
        raise KernelError(f"The winner, {winner}, is not saved: {verdict.message}")
    winners.save_winner(winner, result.gpu, case.precision, case.shape)
