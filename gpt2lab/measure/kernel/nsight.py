"""Runs kernels under Nsight Compute, to read the counters behind `Traffic` or to save a full report."""

import csv
import itertools
import os
import pickle
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpt2lab.errors import KernelError, LabError
from gpt2lab.files import real_path, write_files
from gpt2lab.measure.kernel import nsight_sass
from gpt2lab.measure.kernel.case import Case, ShapeLike, case_for, dry_run, target_for
from gpt2lab.measure.results import SassLine
from gpt2lab.ops.call import why_not_on
from gpt2lab.ops.variant import Variant
from gpt2lab.runtime.detection import gpu, why_no_gpu

Counters = dict[str, float]  # of one launch, by metric. A metric that the profiler could not give is absent

_REFUSAL = "ERR_NVGPUCTRPERM"
_REFUSED = f"The driver keeps the GPU's counters for administrators ({_REFUSAL})"
_QUOTED_LINES = 8
_SUFFIX = ".ncu-rep"
_AS_CSV = "--csv", "--print-units", "base"
_NUMBER = re.compile(r"-?\d+([^\w-]\d+)*(e[-+]\d+)?")
_FRACTION = re.compile(r"\d(\D)(\d{1,2}|\d{5,})(e|$)")  # a number's last group has three digits, or in places four

_WAVEFRONTS = "smsp__sass_l1tex_data_pipe_lsu_wavefronts_mem_shared_op"
# The hardware's own counters of bank conflicts also count waits for other users of the L1 cache. The difference of
# these two is what the addresses alone cause, as in the emulator.
_ALL_WAVEFRONTS, _IDEAL_WAVEFRONTS = "memory_l1_wavefronts_shared", "memory_l1_wavefronts_shared_ideal"
_HITS_AND_MISSES = {
    "l1_hit_rate": ("l1tex__t_sectors_lookup_hit.sum", "l1tex__t_sectors_lookup_miss.sum"),
    "l2_hit_rate": ("lts__t_sectors_lookup_hit.sum", "lts__t_sectors_lookup_miss.sum"),
}
_RATES = {
    "occupancy": "sm__warps_active.avg.pct_of_peak_sustained_active",
    "eligible_warps": "smsp__warps_eligible.avg.per_cycle_active",
    "issued_warps": "smsp__issue_active.avg.per_cycle_active",
    "ipc": "sm__inst_executed.avg.per_cycle_active",
}
_SPEED_OF_LIGHT = {
    "compute": "sm__throughput.avg.pct_of_peak_sustained_elapsed",
    "memory": "gpu__compute_memory_throughput.avg.pct_of_peak_sustained_elapsed",
    "l1": "l1tex__throughput.avg.pct_of_peak_sustained_elapsed",
    "l2": "lts__throughput.avg.pct_of_peak_sustained_elapsed",
    "dram": "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed",
}
_WARP_CYCLES = "smsp__warps_active.sum"
_DURATION = "gpu__time_duration.sum"
_STALLS = {
    reason: f"smsp__warps_issue_stalled_{reason}.sum"
    for reason in (
        "long_scoreboard",
        "short_scoreboard",
        "barrier",
        "lg_throttle",
        "mio_throttle",
        "math_pipe_throttle",
        "wait",
        "not_selected",
    )
}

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
        command += [sys.executable, "-P", "-m", "gpt2lab.measure.kernel.nsight_worker", str(job)]
        # The worker imports what this process does, and the profiler writes plain numbers wherever it heeds LC_ALL.
        path = os.pathsep.join(str(Path(entry).resolve()) for entry in [str(Path(__file__).parents[3]), *sys.path])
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
        raise KernelError(f"{failure} {error_summary(output)}".strip())
    if finished.returncode != 0 or "==ERROR==" in everything:
        raise NsightError(f"Nsight Compute stopped with status {finished.returncode}: {error_summary(everything)}")
    return command, output


def count(cases: Sequence[Case], capability: int) -> list[dict[str, Any]]:
    """For each case, the fields of its `Traffic` that the profiler can give."""
    with tempfile.TemporaryDirectory(prefix="gpt2lab-") as folder:
        report = Path(folder) / f"report{_SUFFIX}"
        options = ["--export", str(report), "--page", "details", "--metrics", ",".join(metrics_for(capability))]
        _, output = run_ncu(cases, [*_AS_CSV, *options])
        groups = parse_csv(output)
        if len(groups) != len(cases):
            raise NsightError(
                f"Nsight Compute saw the kernels of {len(groups)} of {len(cases)} cases. {error_summary(output)}"
            )
        codes = iter(_machine_code(report, sum(map(len, groups))))

    results = []
    for case, launches in zip(cases, groups, strict=True):
        timed = [(launch.get(_DURATION, 0), next(codes)) for launch in launches]
        _, longest = max(timed, key=lambda pair: pair[0])
        loop = nsight_sass.hot_loop(longest) if case.variant.source else None
        results.append(figures_from(launches, capability) | {"hot_loop": loop})
    return results


def _machine_code(report: Path, launches: int) -> list[list[SassLine]]:
    """Of each launch in the report. The counters hold without it, so a failure here only warns."""

    def page(*options: str) -> str:
        command = [find_ncu(), "--import", str(report), *_AS_CSV, "--page", *options]
        finished = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
        return f"{finished.stdout}\n{finished.stderr}"

    source = page("source", "--print-source", "sass")
    raw = page("raw", "--metrics", ",".join(nsight_sass.METRICS), "--print-metric-instances", "details")
    codes = nsight_sass.parse_code(source, raw)
    counted = sum(any(line.executed for line in code) for code in codes)
    if counted < launches:
        problem = f"Nsight Compute counted the code of {counted} of {launches} launches, so the rest have no hot loop."
        warnings.warn(f"{problem} {error_summary(source + raw)}".strip(), stacklevel=2)
    return codes if len(codes) == launches else [[] for _ in range(launches)]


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


def error_summary(output: str) -> str:
    """The profiler's errors and warnings, and the last lines of any other output."""
    lines = [line.strip() for line in output.splitlines() if line.strip() and not line.startswith(('"', "==PROF=="))]
    own = [line for line in lines if line.startswith("==")]
    others = [line for line in lines if not line.startswith("==")]
    return " ".join(own[:_QUOTED_LINES] + others[-_QUOTED_LINES:])


def metrics_for(capability: int) -> list[str]:
    """The metrics to ask for. Only those that are kept, as the profiler runs a kernel again for each handful."""
    sums = [metric for metrics in (_sums(capability) | _HITS_AND_MISSES).values() for metric in metrics]
    others = [_ALL_WAVEFRONTS, _IDEAL_WAVEFRONTS, _WARP_CYCLES, _DURATION, *nsight_sass.METRICS]
    return [*sums, *others, *_RATES.values(), *_SPEED_OF_LIGHT.values(), *_STALLS.values()]


def figures_from(launches: Sequence[Counters], capability: int) -> dict[str, Any]:
    """Fields of `Traffic`, over all the launches of one case. A figure is left out if a counter of it is missing."""

    def known(*metrics: str) -> bool:
        return all(metric in launch for launch in launches for metric in metrics)

    def total(*metrics: str) -> float:
        return sum(launch[metric] for launch in launches for metric in metrics)

    def mean(metric: str) -> float:
        """Each launch weighs as much as it lasts. A percentage becomes a share."""
        weighted = sum(launch[metric] * launch[_DURATION] for launch in launches) / total(_DURATION)
        return weighted / 100 if ".pct" in metric else weighted

    figures: dict[str, Any] = {name: round(total(*parts)) for name, parts in _sums(capability).items() if known(*parts)}
    figures["launches"] = len(launches)
    if known(_ALL_WAVEFRONTS, _IDEAL_WAVEFRONTS):
        figures["bank_conflicts"] = round(total(_ALL_WAVEFRONTS) - total(_IDEAL_WAVEFRONTS))
    elif figures.get("shared_load_wavefronts") == figures.get("shared_store_wavefronts") == 0:
        figures["bank_conflicts"] = 0
    for name, (hits, misses) in _HITS_AND_MISSES.items():
        if known(hits, misses) and total(hits, misses):
            figures[name] = total(hits) / total(hits, misses)
    if known(_DURATION) and total(_DURATION):
        figures |= {name: mean(metric) for name, metric in _RATES.items() if known(metric)}
        if known(*_SPEED_OF_LIGHT.values()):
            figures["speed_of_light"] = {unit: mean(metric) for unit, metric in _SPEED_OF_LIGHT.items()}
    if known(_WARP_CYCLES, *_STALLS.values()) and total(_WARP_CYCLES):
        figures["stalls"] = {reason: total(metric) / total(_WARP_CYCLES) for reason, metric in _STALLS.items()}
    return figures


def _sums(capability: int) -> dict[str, tuple[str, ...]]:
    dram = "dram__bytes_op" if capability >= 120 else "dram__bytes"
    return {
        "global_load_sectors": ("l1tex__t_sectors_pipe_lsu_mem_global_op_ld.sum",),
        "global_store_sectors": ("l1tex__t_sectors_pipe_lsu_mem_global_op_st.sum",),
        "global_atomic_sectors": tuple(f"l1tex__t_sectors_pipe_lsu_mem_global_op_{op}.sum" for op in ("atom", "red")),
        "shared_load_wavefronts": (f"{_WAVEFRONTS}_ld.sum", f"{_WAVEFRONTS}_ldsm.sum"),
        "shared_store_wavefronts": (f"{_WAVEFRONTS}_st.sum",),
        "dram_read_bytes": (f"{dram}_read.sum",),
        "dram_write_bytes": (f"{dram}_write.sum",),
    }


@dataclass(frozen=True, kw_only=True)
class Profile:
    """A report that has been saved."""

    op: str
    variant: str
    shape: dict[str, Any]
    precision: str
    path: str
    command: str  # the temporary files that it names are gone
    gpu: str
    origin: str = "counted"


def profile(
    variant: Variant, path: str | os.PathLike[str], *, shape: ShapeLike | None = None, precision: str | None = None
) -> Profile:
    """Save Nsight Compute's full report of one warm use of a variant, with its source lines.

    `path` is given the suffix .ncu-rep if it lacks it. A report that is there is replaced once the new one is whole.
    """
    case = case_for(variant, shape, precision)
    destination = _destination(path)
    if reason := why_no_gpu():
        raise LabError(f"Profiling needs a GPU, and {reason} gpt2lab.traffic works without one.")
    if reason := why_not_on(variant, gpu()):
        raise LabError(reason)

    with tempfile.TemporaryDirectory(prefix="gpt2lab-") as name:
        folder, report = Path(name), Path(name) / f"report{_SUFFIX}"
        _write_sources(case, folder)
        options = ["--set", "full", "--import-source", "yes", "--source-folders", name, "--export", str(report)]
        try:
            command, output = run_ncu([case], options, folder)
        except NoCountersError as error:
            raise NoCountersError(f"{error}, so there is no report. gpt2lab.traffic works without counters.") from None
        if not report.exists():
            raise LabError(f"Nsight Compute saved no report. {error_summary(output)}")
        _save(report, destination)
    return Profile(**case.identity, path=str(destination), command=shlex.join(command), gpu=gpu().description)


def _destination(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise LabError(f"path must name a file, such as matmul{_SUFFIX}, not {path!r}.")
    file = Path(path).expanduser()
    destination = file if file.is_dir() or file.suffix == _SUFFIX else file.with_name(file.name + _SUFFIX)
    if destination.is_dir():
        raise LabError(f"{destination} is a folder. Name a file, such as {destination / f'matmul{_SUFFIX}'}.")
    folder = real_path(destination).parent
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise LabError(f"Cannot save in {folder}. Name a file in a folder that you can write to.")
    return destination


def _write_sources(case: Case, folder: Path) -> None:
    """NVRTC compiled from memory, and an edited source is in no file, but the profiler reads files."""
    if case.variant.source is None:
        return
    for launch in dry_run(case, target_for(None)):
        for name, text in launch.kernel.sources.items():
            file = (folder / name).resolve()
            if not file.is_relative_to(folder.resolve()):  # a variant's name can be any text
                file = folder / file.name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text, encoding="utf-8")


def _save(report: Path, destination: Path) -> None:
    try:
        write_files({destination: report.read_bytes()})
    except OSError as error:
        raise LabError(f"Cannot save {destination}: {error.strerror}. Name another file.") from None
