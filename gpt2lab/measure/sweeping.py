"""Checks a kernel at each combination of its parameters' values, and times it on the GPU or estimates its time."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from gpt2lab.errors import KernelError, LabError
from gpt2lab.measure.estimate.estimator import checked_estimate, estimate_case
from gpt2lab.measure.estimate.rates import Rates
from gpt2lab.measure.kernel.benchmark import time_case
from gpt2lab.measure.kernel.case import Case, compile_ahead, dry_run
from gpt2lab.measure.kernel.check import check
from gpt2lab.measure.kernel.isolated import is_edited, run_ahead
from gpt2lab.measure.kernel.resources import footprint
from gpt2lab.measure.progress import with_progress
from gpt2lab.measure.results import Grid, Sweep, SweepRow
from gpt2lab.ops.stored import winners
from gpt2lab.ops.variant import Variant
from gpt2lab.runtime.cards import Card
from gpt2lab.runtime.detection import gpu
from gpt2lab.runtime.device import Launch
from gpt2lab.runtime.shapes import ShapeDevice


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


def sweep_case(case: Case, grid: Sequence[dict[str, int]], rates: Rates, *, progress: bool) -> Sweep:
    """Sweep on the GPU. A fault ends the sweep, because the GPU is then lost until Python restarts."""
    device, variant = gpu(), case.variant
    cases = [case.with_settings(settings) for settings in grid]
    compiled = compile_ahead(cases, progress=progress)
    if is_edited(variant):
        with suppress(LabError):  # it comes again in the row that has it
            run_ahead([each for each, got in zip(cases, compiled, strict=True) if isinstance(got, list)], "cuda")
    rows: list[SweepRow] = []
    lost = False
    for each, launches in with_progress(list(zip(cases, compiled, strict=True)), "timing", progress):
        if lost:
            rows.append(SweepRow(settings=each.variant.settings, failure="Not run: an earlier one faulted the GPU."))
        else:
            rows.append(_row(each, launches, rates))
            lost = rows[-1].failure is not None and gpu_is_lost()
    return Sweep(
        op=variant.op,
        variant=variant.name,
        shape=case.shape,
        precision=case.precision,
        rows=tuple(rows),
        gpu=device.description,
    )


def estimated_sweep(case: Case, grid: Sequence[dict[str, int]], rates: Rates, *, progress: bool) -> Sweep:
    rows = []
    for settings in with_progress(grid, "estimating", progress):
        each = case.with_settings(settings)
        try:
            time, launches = (
                checked_estimate(each, rates).microseconds,
                dry_run(each, ShapeDevice(rates.card, compiles=True)),
            )
            rows.append(SweepRow(settings=settings, predicted_microseconds=time, **_compiled(launches, rates.card)))
        except LabError as error:
            rows.append(SweepRow(settings=settings, failure=_brief(error)))
    return Sweep(**case.identity, rows=tuple(rows), gpu=rates.gpu, origin="estimated")


def gpu_is_lost() -> bool:
    try:
        gpu().synchronize()
    except KernelError:
        return True
    return False


def _row(case: Case, launches: list[Launch] | LabError, rates: Rates) -> SweepRow:
    settings = case.variant.settings
    if isinstance(launches, LabError):
        return SweepRow(settings=settings, failure=_brief(launches))
    known = _compiled(launches, gpu().card)
    with suppress(LabError):  # the GPU may run what the emulator cannot, and then there is no prediction
        known["predicted_microseconds"] = estimate_case(case, rates).microseconds
    try:
        timed = time_case(case)
    except LabError as error:
        return SweepRow(settings=settings, failure=_brief(error), **known)
    return SweepRow(settings=settings, microseconds=timed.microseconds, spread=timed.spread, **known)


def _compiled(launches: Sequence[Launch], card: Card) -> dict[str, Any]:
    return {name: value for name, value in asdict(footprint(launches, card)).items() if name != "loads"}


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
