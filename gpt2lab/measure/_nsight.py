"""Runs cases under Nsight Compute, and reads its counters."""

import csv
import itertools
import os
import pickle
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from gpt2lab._errors import KernelError, LabError
from gpt2lab.measure._case import Case

Counters = dict[str, float]  # of one launch, by metric. A metric that the profiler could not give is absent

_REFUSAL = "ERR_NVGPUCTRPERM"
_REFUSED = f"The driver keeps the GPU's counters for administrators ({_REFUSAL})"
_QUOTED_LINES = 8
_NUMBER = re.compile(r"-?\d+([^\w-]\d+)*(e[-+]\d+)?")
_FRACTION = re.compile(r"\d(\D)(\d{1,2}|\d{5,})(e|$)")  # a number's last group has three digits, or in places four

_refused: set[str] = set()  # asking takes seconds, and the answer holds until the driver is loaded again


class NsightError(LabError):
    """Nsight Compute failed, through no fault of the kernel's."""


class NoCountersError(NsightError):
    """Nsight Compute is missing, or this user may not read the GPU's counters."""


def find_ncu() -> str:
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    folders = [Path(home) / "bin" for home in homes if home]
    folders += sorted(Path("/opt/nvidia/nsight-compute").glob("*"), reverse=True)
    if found := shutil.which("ncu") or shutil.which("ncu", path=os.pathsep.join(map(str, folders))):
        return str(Path(found).absolute())
    raise NoCountersError("Nsight Compute's ncu is neither on PATH nor in the CUDA toolkit (install it for counters)")


def run_ncu(cases: Sequence[Case], options: Sequence[str], sources: Path | None = None) -> tuple[list[str], str]:
    """Profile the cases in one process. Returns the command, and what the profiler wrote.

    NVRTC notes a source's path as if it lay in the working folder. With `sources`, kernels are compiled anew there.
    """
    ncu = find_ncu()
    if ncu in _refused:
        raise NoCountersError(_REFUSED)
    with tempfile.TemporaryDirectory(prefix="gpt2lab-") as folder:
        job, log = Path(folder) / "cases.pickle", Path(folder) / "ncu.log"
        job.write_bytes(pickle.dumps(list(cases)))
        command = [ncu, "--clock-control", "none", "--profile-from-start", "off", "--log-file", str(log), *options]
        command += [sys.executable, "-P", "-m", "gpt2lab.measure._nsight_worker", str(job)]
        # The worker imports what this process does, and the profiler writes plain numbers wherever it heeds LC_ALL.
        path = os.pathsep.join(str(Path(entry).resolve()) for entry in [str(Path(__file__).parents[2]), *sys.path])
        environment = os.environ | {"PYTHONPATH": path, "LC_ALL": "C", "PYTHONUTF8": "1"}
        if sources:
            environment["GPT2LAB_CACHE"] = folder
        try:
            finished = subprocess.run(
                command, capture_output=True, encoding="utf-8", errors="replace", cwd=sources, env=environment
            )
        except OSError as error:
            raise NoCountersError(f"Nsight Compute's {ncu} does not start ({error.strerror})") from None
        output, failure = _text(log), _text(job.with_suffix(".error"))

    everything = "\n".join([output, finished.stdout, finished.stderr])
    if _REFUSAL in everything:
        _refused.add(ncu)
        raise NoCountersError(_REFUSED)
    if failure:
        raise KernelError(f"{failure} {last_words(output)}".strip())
    if finished.returncode != 0 or "==ERROR==" in everything:
        raise NsightError(f"Nsight Compute stopped with status {finished.returncode}: {last_words(everything)}")
    return command, output


def read_counters(cases: Sequence[Case], metrics: Sequence[str]) -> list[list[Counters]]:
    """For each case, the counters of each of its launches."""
    _, output = run_ncu(cases, ["--csv", "--print-units", "base", "--metrics", ",".join(metrics)])
    groups = parse_csv(output)
    if len(groups) != len(cases):
        raise NsightError(
            f"Nsight Compute saw the kernels of {len(groups)} of {len(cases)} cases. {last_words(output)}"
        )
    return groups


def parse_csv(output: str) -> list[list[Counters]]:
    """The launches, grouped by stream. The table has a row for each metric of each launch, amid lines of progress."""
    lines = itertools.dropwhile(lambda line: not line.startswith('"ID"'), output.splitlines())
    streams: dict[str, dict[str, Counters]] = {}
    values: list[tuple[Counters, str, str]] = []
    for row in csv.DictReader(line for line in lines if line.startswith('"')):
        try:
            counters = streams.setdefault(row["Stream"], {}).setdefault(row["ID"], {})
            name, text = row["Metric Name"], row["Metric Value"]
        except KeyError as column:
            raise NsightError(f"Nsight Compute's table has no column {column}, only {list(row)}. Update it.") from None
        text = (text or "").partition("(")[0].strip()  # "96 (32; 64)" is a sum and its parts
        if _NUMBER.fullmatch(text):  # and "n/a" is no value
            values.append((counters, name, text))
    mark = _decimal_mark(text for _, _, text in values)
    for counters, name, text in values:
        counters[name] = _number(text, mark)
    return [list(launches.values()) for launches in streams.values()]


def _decimal_mark(numbers: Iterable[str]) -> str | None:
    """On Windows the profiler follows the user's region, so 1,234.50 may be 1.234,50 or 1 234,50 or 1'234.50.

    It gives a fraction two decimals, so any fraction in the table shows the mark. None if all its numbers are whole.
    """
    return next((found[1] for number in numbers if (found := _FRACTION.search(number))), None)


def _number(text: str, mark: str | None) -> float:
    return float(re.sub(r"[^-+e\d]", lambda found: "." if found[0] == mark else "", text))


def _text(file: Path) -> str:
    return file.read_text(encoding="utf-8", errors="replace") if file.exists() else ""


def last_words(output: str) -> str:
    """The profiler's errors and warnings, and the end of whatever else was said."""
    lines = [line.strip() for line in output.splitlines() if line.strip() and not line.startswith(('"', "==PROF=="))]
    own = [line for line in lines if line.startswith("==")]
    others = [line for line in lines if not line.startswith("==")]
    return " ".join(own[:_QUOTED_LINES] + others[-_QUOTED_LINES:])
