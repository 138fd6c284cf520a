"""Checks an edited kernel in a process of its own: a fault ruins the CUDA context of the process that caused it."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from gpt2lab.errors import LabError
from gpt2lab.measure.kernel.case import Case
from gpt2lab.ops.catalogue import op_of
from gpt2lab.ops.stored.fingerprint import variant_headers
from gpt2lab.ops.variant import Variant

KERNEL_SECONDS = 20.0  # for the launches of one shape
_PROCESS_SECONDS = 600  # for everything, compiling and the references too


class Outcome(NamedTuple):
    """Of one kernel at one shape."""

    error: float
    failure: str | None = None
    refused: bool = False  # the device could not compile, start or interpret it, which another device might


_remembered: dict[tuple[object, ...], Outcome] = {}


def is_edited(variant: Variant) -> bool:
    """Whether its source or its launch function is the user's. Another name, or other settings, are no edit."""
    return not op_of(variant).is_shipped(variant)


def outcome_key(case: Case, device: str) -> tuple[object, ...]:
    """All that an outcome depends on, with the headers as they are now."""
    kernel = pickle.dumps(Case(case.variant, {}, case.precision, case.alignment))
    return device, kernel, *variant_headers(case.variant).texts.items(), *case.shape.items(), case.multiprocessors


def run_isolated(cases: Sequence[Case], device: str) -> list[Outcome]:
    """The outcomes of one variant's cases, up to the first failure. No case is run twice."""
    keys = [outcome_key(case, device) for case in cases]
    outcomes = []
    for index, key in enumerate(keys):
        if key not in _remembered:
            waiting = {
                each: case for each, case in zip(keys[index:], cases[index:], strict=True) if each not in _remembered
            }
            _remembered.update(zip(waiting, _run_worker(list(waiting.values()), device), strict=False))
        outcomes.append(_remembered[key])
        if outcomes[-1].failure is not None:
            break
    return outcomes


def run_ahead(cases: Sequence[Case], device: str) -> None:
    """Remember the outcomes of a sweep's cases. They share a process, and so their reference, up to each failure."""
    while cases:
        cases = cases[len(run_isolated(cases, device)) :]


def _run_worker(cases: list[Case], device: str) -> list[Outcome]:
    name = f"{cases[0].variant.op}/{cases[0].variant.name}"
    # The worker imports what this process does.
    path = os.pathsep.join(str(Path(entry).resolve()) for entry in [str(Path(__file__).parents[3]), *sys.path])
    with tempfile.TemporaryDirectory(prefix="gpt2lab-") as folder:
        job, reply = Path(folder) / "job.pickle", Path(folder) / "reply.pickle"
        job.write_bytes(pickle.dumps((cases, device, KERNEL_SECONDS)))
        try:
            finished = subprocess.run(
                [sys.executable, "-P", "-u", "-m", "gpt2lab.measure.kernel.isolated_worker", str(job), str(reply)],
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                env=os.environ | {"PYTHONPATH": path, "PYTHONUTF8": "1"},
                timeout=_PROCESS_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise LabError(f"Checking {name} took over {_PROCESS_SECONDS} s. Use a smaller shape.") from None
        result = pickle.loads(reply.read_bytes()) if reply.exists() else None

    print(finished.stdout, end="", file=sys.stderr)  # the kernel's printf
    if isinstance(result, LabError):
        raise result
    if result is None:
        last_words = "\n".join(finished.stderr.strip().splitlines()[-4:])
        raise LabError(
            f"The process that checks {name} stopped with status {finished.returncode}. Look at the launch function, "
            f"and see that the GPU is not in exclusive mode, which admits one process only.\n{last_words}"
        )
    return result
