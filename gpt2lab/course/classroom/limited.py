"""Grades one answer in a process of its own, under a limit of time and memory."""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from gpt2lab.course.classroom.handins import Answer
from gpt2lab.files import cache_folder

_SECONDS_BETWEEN_LOOKS = 0.03
_WAITING = 20  # on a busy machine, a second of CPU time may take this many by the clock


@dataclass(frozen=True)
class Limits:
    seconds: int = 60  # of CPU time, so that a verdict does not depend on the machine's load
    megabytes: int = 2000


def run_limited(answer: Answer, exercises: Path | None, limits: Limits, cancelled: threading.Event) -> dict[str, Any]:
    """The fields that the worker last sent. `stopped` says why, if it did not get to the end.

    `seconds` is the CPU time that it took.
    """
    if cancelled.is_set():
        raise CancelledError
    job = {
        "exercise": answer.exercise,
        "exercises": exercises and str(exercises.expanduser().absolute()),
        "source": answer.source,
        "file": str(answer.file),
        "has_own_folder": answer.has_own_folder,
        "written": dict(answer.written),
    }
    settings = {
        "PYTHONPATH": os.pathsep.join(
            str(Path(each).resolve()) for each in [str(Path(__file__).parents[3]), *sys.path]
        ),
        "GPT2LAB_CACHE": str(cache_folder().absolute()),
        "CUDA_VISIBLE_DEVICES": "",
        "OPENBLAS_NUM_THREADS": "1",
    }
    with tempfile.TemporaryDirectory(prefix="gpt2lab-") as name:
        folder = Path(name)
        (folder / "work").mkdir()
        (folder / "job").write_text(json.dumps(job), encoding="utf-8")
        (folder / "reply").touch()
        with (folder / "job").open("rb") as given, (folder / "errors").open("wb") as errors:
            worker = psutil.Popen(
                [sys.executable, "-P", "-m", "gpt2lab.course.classroom.worker", str(folder / "reply")],
                cwd=folder / "work",
                env=os.environ | settings,
                stdin=given,
                stdout=subprocess.DEVNULL,
                stderr=errors,
            )
            stopped, seconds = _watch(worker, limits, cancelled)
        lines = (folder / "reply").read_text(encoding="utf-8").split("\n")[:-1]  # the last may be cut off
        fields = {key: value for line in lines for key, value in json.loads(line).items()}
        if not stopped and worker.returncode:
            last_words = (folder / "errors").read_bytes()[-300:].decode(errors="replace").strip().rpartition("\n")[2]
            stopped = f"The grader's process ended with status {worker.returncode}. {last_words}"
    return fields | {"seconds": seconds} | ({"stopped": stopped} if stopped else {})


def _watch(worker: Any, limits: Limits, cancelled: threading.Event) -> tuple[str | None, float]:
    """Returns once the worker has ended: with the reason, if it had to be stopped, and its CPU time."""
    deadline, reason, seconds = time.monotonic() + _WAITING * limits.seconds, None, 0.0
    while reason is None and worker.poll() is None:
        with suppress(psutil.NoSuchProcess):
            family = [worker, *worker.children()]  # on Windows, a virtual environment's python starts the real one
            seconds = max(seconds, sum(sum(each.cpu_times()[:2]) for each in family))
            if sum(each.memory_info().rss for each in family) > limits.megabytes * 10**6:
                reason = f"It was stopped at the limit of {limits.megabytes:,} MB of memory."
            elif seconds > limits.seconds or time.monotonic() > deadline:
                reason = f"It was stopped at the limit of {limits.seconds:,} s of CPU time."
            elif cancelled.wait(_SECONDS_BETWEEN_LOOKS):
                reason = "Grading was interrupted."
            for each in family if reason else ():
                each.kill()
    worker.wait()
    return reason, seconds
