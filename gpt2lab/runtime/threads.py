"""Compiling side by side. NVRTC releases the GIL, so threads are enough."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from gpt2lab.errors import LabError

_Result = TypeVar("_Result")


def in_threads(
    jobs: Iterable[Callable[[], _Result]], watched: Callable[[Sequence[Future[Any]]], Iterable[Future[Any]]] = iter
) -> list[_Result | LabError]:
    """Each job's result or error. They start in order, one for each core. `watched` may draw a progress bar."""

    def attempt(job: Callable[[], _Result]) -> _Result | LabError:
        try:
            return job()
        except LabError as error:
            return error

    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count())
    try:
        return [future.result() for future in watched([pool.submit(attempt, job) for job in jobs])]
    finally:
        pool.shutdown(cancel_futures=True)  # so that Ctrl-C does not wait for the whole queue
