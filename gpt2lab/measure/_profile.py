"""A full report for Nsight Compute's own window."""

import os
import shlex
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpt2lab._errors import LabError
from gpt2lab._files import real_path, write_files
from gpt2lab.measure._case import Case, case_for
from gpt2lab.measure._dry_run import dry_run, target_for
from gpt2lab.measure._nsight import NoCountersError, error_summary, run_ncu
from gpt2lab.measure._problem import ShapeLike
from gpt2lab.ops._call import why_not_on
from gpt2lab.ops._variant import Variant
from gpt2lab.runtime._devices import gpu, why_no_gpu

_SUFFIX = ".ncu-rep"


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
