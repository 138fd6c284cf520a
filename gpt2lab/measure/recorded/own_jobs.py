"""Measures a user's own kernels for a recording: each by itself, and then in the whole model."""

import dataclasses
import itertools
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from gpt2lab.checkpoints.config import Config
from gpt2lab.errors import KernelError, LabError
from gpt2lab.measure.kernel.benchmark import time_case
from gpt2lab.measure.kernel.case import Case, case_for, precision_for
from gpt2lab.measure.kernel.check import check_on_each_device
from gpt2lab.measure.kernel.traffic import traffic_many
from gpt2lab.measure.recorded.jobs import Job, footprint_here, sweep_here
from gpt2lab.measure.recorded.own import (
    Figures,
    ModelRow,
    OwnKernel,
    OwnModels,
    code_hash,
    companions,
    key_of,
    main_case,
    own_sources,
)
from gpt2lab.measure.results import Traffic
from gpt2lab.measure.sweeping import configurations
from gpt2lab.measure.whole_model.phases import time_decode, time_prefill
from gpt2lab.model.decoders import GRAPH
from gpt2lab.model.model import Model, random_model
from gpt2lab.ops.call import why_not_at
from gpt2lab.ops.catalogue import op_of
from gpt2lab.ops.variant import Variant
from gpt2lab.runtime.detection import gpu

_MOST_FLOPS = 10**11  # which leaves out the head's matmul, whose reference alone takes long
_TOKENS, _POSITION, _STEPS = 1024, 256, 32

_Result = TypeVar("_Result")


def own_jobs(kernels: Sequence[Variant], progress: bool) -> list[Job]:
    """A model runs in one precision, so the kernels of each have a job of their own, after theirs."""
    measured: dict[Variant, OwnKernel] = {}

    def kernel(variant: Variant) -> OwnKernel:
        if progress:
            print(f"Checking, counting and timing {key_of(variant)}.", file=sys.stderr, flush=True)
        measured[variant] = _measure_kernel(variant, progress)
        return measured[variant]

    def models(precision: str) -> OwnModels:
        right = {each: found for each, found in measured.items() if found.figures and found.precision == precision}
        return _measure_models(right, precision)

    precisions = dict.fromkeys(precision_for(each, None) for each in kernels)
    jobs = [Job("own_kernel", key_of(each), partial(kernel, each)) for each in kernels]
    return jobs + [Job("own_models", precision, partial(models, precision)) for precision in precisions]


def _measure_kernel(variant: Variant, progress: bool) -> OwnKernel:
    main, op = main_case(variant), op_of(variant)
    checks = [
        dataclasses.replace(each, message=_without_folders(each.message, variant))
        for each in check_on_each_device(variant)
    ]
    kernel = OwnKernel(
        op=variant.op,
        variant=variant.name,
        precision=main.precision,
        code=code_hash(main, gpu().architecture),
        sources=own_sources(variant),
        checks=tuple(each if each else dataclasses.replace(each, error=1.0) for each in checks),  # JSON has no NaN
    )
    if not all(checks):
        return kernel

    real = (shape for shape in map(op.shape, op.real_shapes) if op.flops(shape) <= _MOST_FLOPS)
    shapes = [shape for shape in real if not why_not_at(variant, shape)] or [main.shape]
    own = [case_for(variant, shape, main.precision) for shape in shapes]
    cases = [each for case in own for each in (case, *companions(case, gpu()))]
    notes: list[str] = []
    figures = list(_figures(cases, [case for case in cases if case.shape == main.shape], notes))
    has_choices = any(len(values) > 1 for values in variant.parameters.values())
    sweep = _recorded(sweep_here(main, configurations(variant, None), progress=progress)) if has_choices else None
    if sweep:
        rows = (
            dataclasses.replace(row, failure=row.failure and _without_folders(row.failure, variant))
            for row in sweep.rows
        )
        sweep = dataclasses.replace(sweep, rows=tuple(rows))
    said = tuple(_without_folders(note, variant) for note in notes)
    return dataclasses.replace(kernel, figures=tuple(figures), sweep=sweep, notes=said)


def _figures(cases: list[Case], counted: list[Case], notes: list[str]) -> Iterator[Figures]:
    traffic: dict[str, Traffic] = {}
    try:
        traffic = {str(case): _recorded(each) for case, each in zip(counted, traffic_many(counted), strict=True)}
    except LabError as error:
        notes.append(f"There are no counters: {error}")
    for case in cases:
        try:
            benchmark = _recorded(time_case(case))
        except KernelError as error:
            notes.append(f"{case} has no time: {error}")
            continue
        code = code_hash(case, gpu().architecture)
        yield Figures(code=code, benchmark=benchmark, traffic=traffic.get(str(case)), footprint=footprint_here(case))


def _measure_models(kernels: dict[Variant, OwnKernel], precision: str) -> OwnModels:
    fastest, notes = random_model(Config(), device="cuda", precision=precision).using(decoder=GRAPH.name), []

    def fits(*variants: Variant) -> bool:
        try:
            fastest.using(None, **{each.op: each for each in variants})
        except LabError as error:
            notes.append(f"The model cannot have {' with '.join(map(key_of, variants))}: {error}")
            return False
        return True

    usable = [each for each in kernels if fits(each)]
    best: dict[str, Variant] = {}
    for each in sorted(usable, key=lambda each: kernels[each].figures[0].benchmark.microseconds):
        if each.op not in best and fits(*best.values(), each):
            best[each.op] = each
    start = fastest.using(None, **{op: op_of(each).variants[0] for op, each in best.items()})

    def row(model: Model, variants: Sequence[Variant]) -> ModelRow:
        model = model.using(None, **{each.op: each for each in variants})
        prefill = time_prefill(model, 1, _TOKENS)
        decode = min(time_decode(model, 1, _POSITION, _STEPS) for _ in range(2))  # the first compiles
        return ModelRow(kernels=tuple(map(key_of, variants)), prefill_microseconds=prefill, decode_microseconds=decode)

    singles = [(each,) for each in usable if each.op in best]
    groups = [(), *singles, *itertools.combinations(best.values(), 2), tuple(best.values())]
    return OwnModels(
        precision=precision,
        tokens=_TOKENS,
        codes={key_of(each): kernel.code for each, kernel in kernels.items()},
        rows=tuple(row(start, group) for group in dict.fromkeys(groups)),
        fastest=row(fastest, ()),
        notes=tuple(notes),
    )


def _recorded(result: _Result) -> _Result:
    changes: dict[str, Any] = {"origin": "recorded"}
    return dataclasses.replace(result, **changes)  # type: ignore[type-var]


def _without_folders(message: str, variant: Variant) -> str:
    """A recording is handed in, and its author's folders are private."""
    return message.replace(variant.file, Path(variant.file).name).replace(
        str(Path(variant.file).absolute().parent), "."
    )
