"""A case's launches, compiled and checked on a device that has only shapes."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from gpt2lab._errors import LabError
from gpt2lab.measure._case import Case
from gpt2lab.measure._progress import with_progress
from gpt2lab.ops._call import lay_out
from gpt2lab.runtime._device import Device, Launch
from gpt2lab.runtime._devices import gpu, why_no_gpu
from gpt2lab.runtime._shape_device import ShapeDevice

_Result = TypeVar("_Result")


def target_for(architecture: str | None) -> ShapeDevice:
    """A card to compile for: by default this GPU, or an H100 where there is none."""
    if architecture is None and not why_no_gpu():
        return ShapeDevice.like(gpu(), compiles=True)
    return ShapeDevice("sm_90a" if architecture is None else architecture, compiles=True)


def dry_run(case: Case, device: Device) -> list[Launch]:
    """A real device lends only its limits and its architecture."""
    if case.variant.source is None:
        raise LabError(f"{case.op.name}/{case.variant.name} is a library's kernel, with no source to compile.")
    twin = ShapeDevice.like(device, compiles=True) if device.has_values else device
    return lay_out(case.op, case.variant, case.shape, case.precision, twin).launches


def compile_ahead(cases: Sequence[Case], *, progress: bool = False) -> list[list[Launch] | LabError]:
    """The launches that each case would give this GPU, or why it would give none, as a library's kernel does."""
    target = target_for(None)
    return in_threads([partial(dry_run, case, target) for case in cases], progress)


def in_threads(jobs: Sequence[Callable[[], _Result]], progress: bool) -> list[_Result | LabError]:
    """Each job's result or error. NVRTC releases the GIL, so threads compile side by side."""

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
