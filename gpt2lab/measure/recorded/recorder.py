"""Measure everything on this GPU, and keep it in one file."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from gpt2lab.errors import KernelError, LabError
from gpt2lab.files import file_name, read_text
from gpt2lab.measure.kernel.case import Case
from gpt2lab.measure.kernel.nsight import NoCountersError
from gpt2lab.measure.kernel.traffic import traffic_many
from gpt2lab.measure.progress import with_progress
from gpt2lab.measure.recorded.entries import (
    Address,
    Entry,
    Header,
    add_perplexity,
    entry_for,
    read_file,
    read_for,
    subject_of,
    update_file,
)
from gpt2lab.measure.recorded.evidence import PERPLEXITY_TOKENS
from gpt2lab.measure.recorded.jobs import DEFAULT_PARTS, PARTS, Job, gpu_jobs, part_of, perplexity_jobs, stale_among
from gpt2lab.measure.recorded.own_jobs import own_jobs
from gpt2lab.measure.recorded.store import own_folder
from gpt2lab.measure.sweeping import gpu_is_lost
from gpt2lab.model.model import load
from gpt2lab.ops.catalogue import op_named
from gpt2lab.ops.stored.fingerprint import Fingerprint, KernelSource, fingerprints
from gpt2lab.ops.variant import Variant
from gpt2lab.runtime.detection import gpu, why_no_gpu
from gpt2lab.runtime.threads import in_threads
from gpt2lab.runtime.toolkit import nvrtc_version

PathLike = str | os.PathLike[str]

_SAVE_SECONDS = 1  # a run that is killed loses no more than this, and the entry under way
_PROBLEMS_AT_ONCE = 3  # as many as are cached
_COUNTED_AT_ONCE = 48  # the profiler takes seconds to start


@dataclass(frozen=True, kw_only=True)
class RecordReport:
    """What one run of `record` did."""

    path: Path
    recorded: int  # entries
    failures: dict[str, str]  # why each entry that was tried has not been measured
    skipped: tuple[str, ...]  # why this GPU cannot run some variants
    seconds: float


def record(
    path: PathLike | None = None,
    *,
    parts: Sequence[str] | None = None,
    op: str | None = None,
    stale_only: bool = False,
    text: PathLike | None = None,
    model: PathLike = "gpt2",
    kernels: Sequence[Variant] = (),
    progress: bool = True,
) -> RecordReport:
    """Write this GPU's figures to a file, by default among your own recordings. What is not redone there stays.

    `parts` are by default "workloads", "kernels", "counters", "sweeps" and "ablation". "peer-kernels" and "peer-model"
    time PyTorch. "perplexity" scores `model` on the file `text`, and is among the default if there is a text; it alone
    can join a recording with no GPU.
    `op` redoes the entries of one op, and `stale_only` those that are stale or missing.
    `kernels` are your own, from `load_variant`. With them, no part is recorded unless it is named.
    Several runs may add to one file at once.
    """
    started = time.perf_counter()
    if not isinstance(kernels, list | tuple) or not all(isinstance(each, Variant) and each.source for each in kernels):
        raise LabError(f"kernels must be a list of variants, such as gpt2lab.load_variant gives, not {kernels!r}.")
    is_own_alone = kernels and parts is None and op is None and text is None
    chosen = set() if is_own_alone else _checked_parts(parts, op, text)
    file, header, earlier = _open(path, chosen | ({"kernels"} if kernels else set()))
    run = _Run(file, header, progress)
    jobs = gpu_jobs(progress) if chosen != {"perplexity"} else []
    if "perplexity" in chosen and text is not None:
        jobs += _perplexity_jobs(model, text, earlier)
    jobs = [job for job in jobs if part_of(job.address) in chosen and _concerns(job.key, op)]
    planned = {job.address for job in jobs}

    obstacles = {job.address: job.why_not_on(gpu()) for job in jobs if job.kind != "perplexity"}
    jobs = [job for job in jobs if not obstacles.get(job.address)]
    if stale_only:
        jobs = stale_or_missing(jobs, earlier)
    if kernels:
        ceilings = [job for job in gpu_jobs() if job.kind == "ceilings" and job.address not in {*earlier, *planned}]
        jobs += [*ceilings, *own_jobs(kernels, progress)]
    run.save()  # so that a file that cannot be written shows before the work
    try:
        run.measure(jobs)
        redone = chosen - {"perplexity"}  # another text's perplexities stay
        run.save(lambda address: part_of(address) in redone and _concerns(address[1], op) and address not in planned)
    except BaseException:
        run.save()
        raise
    return RecordReport(
        path=run.path,
        recorded=run.recorded,
        failures=run.failures,
        skipped=tuple(dict.fromkeys(filter(None, obstacles.values()))),
        seconds=time.perf_counter() - started,
    )


def stale_or_missing(jobs: list[Job], entries: dict[Address, Entry]) -> list[Job]:
    stale = stale_among([entries[job.address] for job in jobs if job.address in entries])
    return [job for job in jobs if job.address in stale or job.address not in entries]


def _concerns(key: str, op: str | None) -> bool:
    return op is None or key.startswith(f"{op}/")


def _checked_parts(parts: Sequence[str] | None, op: str | None, text: PathLike | None) -> set[str]:
    if parts is None:
        parts = DEFAULT_PARTS if text is None else (*DEFAULT_PARTS, "perplexity")
    if isinstance(parts, str) or not isinstance(parts, Sequence) or not parts or any(p not in PARTS for p in parts):
        raise LabError(f"parts must be a list of one or more of {', '.join(PARTS)}, not {parts!r}.")
    if ("perplexity" in parts) != (text is not None):
        raise LabError("The part perplexity and a text to score go together. Give both, or neither.")
    if op is not None:
        op_named(op)
        if text is not None or not {"kernels", "counters", "sweeps"} & set(parts):
            raise LabError(
                "Only kernels, counters and sweeps are of one op. Record the whole model without naming one."
            )
    return set(parts)


def _open(path: PathLike | None, parts: set[str]) -> tuple[Path, Header, dict[Address, Entry]]:
    if not isinstance(path, str | os.PathLike | None):
        raise LabError(f"A recording's path must be a str or a path, not {path!r}.")
    file = None if path is None else Path(os.path.expanduser(path))  # noqa: PTH111
    if reason := why_no_gpu():
        if parts != {"perplexity"} or file is None or not file.exists():
            raise LabError(f"Recording needs a GPU, and {reason} Only perplexity can be added to a file without one.")
        return file, *read_file(file)

    header = _this_machine()
    if file is None or os.path.isdir(file) or str(path).endswith(("/", os.sep)):  # noqa: PTH112
        file = (file or own_folder()) / file_name(header.gpu)
    return file, header, read_for(file, header)[1]


def _this_machine() -> Header:
    import cupy

    driver = cupy.cuda.runtime.driverGetVersion()
    return Header(
        gpu=gpu().description,
        architecture=gpu().architecture,
        driver=f"CUDA {driver // 1000}.{driver % 1000 // 10}",
        nvrtc="{}.{}".format(*nvrtc_version()),
        date=datetime.now(UTC).date().isoformat(),
    )


def _perplexity_jobs(source: PathLike, text: PathLike, earlier: dict[Address, Entry]) -> list[Job]:
    words = read_text(text)
    model = load(source, "cpu" if why_no_gpu() else "cuda")
    if model.tokenizer is None:
        raise LabError(f"{source} has no tokenizer, so it cannot score a text. Name a model that has one.")
    ids = model.tokenizer.encode(words)[:PERPLEXITY_TOKENS]
    name = Path(os.path.abspath(source)).name  # noqa: PTH100  ("." has none of its own, and a symlink keeps its own)
    name, text_name = (os.fsencode(each).decode(errors="replace") for each in (name, Path(text).name))
    return perplexity_jobs(model, subject_of(model.checkpoint, name, text_name, ids), ids, earlier)


class _Run:
    """Measures entries, and saves them as it goes."""

    def __init__(self, path: Path, header: Header, progress: bool) -> None:
        self.path = path
        self.recorded = 0
        self.failures: dict[str, str] = {}
        self._header, self._progress = header, progress
        self._unsaved: list[Entry] = []
        self._fingerprints: dict[Address, Fingerprint] = {}
        self._renamed: set[str] = set()
        self._saved = time.monotonic()

    def measure(self, jobs: list[Job]) -> None:
        """The headline times come first. The profiler and PyTorch come last, being the likeliest to be cut short."""
        listings = {job.address: job.listing(self._header.architecture) for job in jobs if job.programs}
        if kernels := [*{kernel: None for listing in listings.values() for kernel in listing.kernels}]:
            with self._stage(f"Compiled {len(kernels)} kernels"):
                _compile_ahead(kernels[::-1])  # the megakernels come last, and take longest
        self._fingerprints = dict(zip(listings, fingerprints(list(listings.values())), strict=True))
        users = [job for job in jobs if job.kind in ("own_kernel", "own_models")]
        whole = [job for job in jobs if not job.cases and job.kind not in ("workload", "peers") and job not in users]
        stages: dict[str, tuple[Callable[[list[Job]], None], list[Job]]] = {
            "workload": (self._one_by_one, [job for job in jobs if job.kind == "workload"]),
            "kernel": (self._time_kernels, [job for job in jobs if job.cases and job.measure]),
            "whole-model": (self._one_by_one, whole),
            "own-kernel": (self._one_by_one, users),
            "counter": (self._count, [job for job in jobs if not job.measure]),
            "PyTorch": (self._one_by_one, [job for job in jobs if job.kind == "peers"]),
        }
        for name, (measure, own) in stages.items():
            if own:
                with self._stage(f"Went through {len(own)} {name} entries"):
                    measure(own)
                self.save()

    def save(self, unwanted: Callable[[Address], bool] = lambda address: False) -> None:
        """Add what has been measured since the last time, and drop the entries that are `unwanted`."""

        def change(entries: dict[Address, Entry]) -> None:
            for address in [address for address in entries if unwanted(address)]:
                del entries[address]
            for entry in self._unsaved:
                if entry.kind == "perplexity":
                    self._note_new_names(entry, add_perplexity(entries, entry))
                else:
                    entries[entry.address] = entry

        update_file(self.path, self._header, change, on_gpu=not why_no_gpu())
        self._unsaved.clear()
        self._saved = time.monotonic()

    def _note_new_names(self, measured: Entry, stored: Entry) -> None:
        for what in "model", "text":
            name, given = measured.data[what], stored.data[what]
            if name != given and what not in self._renamed:
                self._renamed.add(what)
                self._note(f"The recording has another {what} named {name}, so this one is {given}.")

    def _time_kernels(self, jobs: list[Job]) -> None:
        """A few problems' references are computed side by side, and never while a kernel is being timed."""
        groups = _by_problem(jobs)
        batches = [groups[first : first + _PROBLEMS_AT_ONCE] for first in range(0, len(groups), _PROBLEMS_AT_ONCE)]
        for batch in with_progress(batches, "kernels", self._progress):
            with ThreadPoolExecutor() as pool:
                for group in batch:
                    pool.submit(_prepare, group)  # an error here comes again in each job, which reports it
            for job in (job for group in batch for job in group):
                self._attempt(job)

    def _one_by_one(self, jobs: list[Job]) -> None:
        for job in jobs:
            self._attempt(job)
            self.save()  # the next one may take minutes

    def _attempt(self, job: Job) -> None:
        assert job.measure is not None
        try:
            entry = entry_for(job.address, self._fingerprints.get(job.address), job.measure())
        except Exception as error:  # CuPy's own errors too: one bad entry must not cost the others
            self._fail(job, error)
        else:
            self._keep(entry)
            if wrong := [check["message"] for check in entry.data.get("checks", ()) if not check["passed"]]:
                self.failures[f"{job.kind} of {job.key}"] = wrong[0]
        if not why_no_gpu() and gpu_is_lost():
            raise KernelError(
                f"The GPU faulted in the {job.kind} of {job.key}. {self.path} keeps what came before. "
                "Mend the kernel, or record the other ops by name."
            )

    def _count(self, jobs: list[Job]) -> None:
        """When the profiler fails on a batch, each half is tried, until the case at fault stands alone."""
        jobs = [job for group in _by_problem(jobs) for job in group]
        waiting = [jobs[first : first + _COUNTED_AT_ONCE] for first in range(0, len(jobs), _COUNTED_AT_ONCE)]
        failed_in_a_row = 0
        while waiting:
            batch = waiting.pop(0)
            self._note(f"Counting {len(batch)} cases with Nsight Compute.")
            try:
                results = traffic_many([job.cases[0] for job in batch])
            except LabError as error:
                failed_in_a_row += len(batch) == 1
                if isinstance(error, NoCountersError) or failed_in_a_row == 3:  # the fault is the profiler's own
                    self.failures["counters"] = str(error)
                    return
                if len(batch) == 1:
                    self._fail(batch[0], error)
                else:
                    waiting[:0] = batch[: len(batch) // 2], batch[len(batch) // 2 :]
                continue
            failed_in_a_row = 0
            for job, result in zip(batch, results, strict=True):
                self._keep(entry_for(job.address, self._fingerprints[job.address], result))
            self.save()

    def _keep(self, entry: Entry) -> None:
        self._unsaved.append(entry)
        self.recorded += 1
        if time.monotonic() - self._saved > _SAVE_SECONDS:
            self.save()

    def _fail(self, job: Job, error: Exception) -> None:
        """An earlier result of the entry stays in the file."""
        reason = str(error) if isinstance(error, LabError) else f"{type(error).__name__}: {error}"
        self.failures[f"{job.kind} of {job.key}"] = reason

    @contextmanager
    def _stage(self, done: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._note(f"{done} in {time.perf_counter() - started:.0f} s.")

    def _note(self, text: str) -> None:
        if self._progress:
            print(text, file=sys.stderr, flush=True)


def _compile_ahead(kernels: list[KernelSource]) -> None:
    """Into the cache, side by side. An error comes again in the entry that has the kernel, which reports it."""
    in_threads(partial(gpu().compile, each.text, each.name, each.file, each.defines) for each in kernels)


def _by_problem(jobs: list[Job]) -> list[list[Job]]:
    """The smallest problems first, so that those made side by side take about as long as each other."""
    groups: dict[Any, list[Job]] = {}
    for job in jobs:
        case = job.cases[0]
        groups.setdefault((case.variant.op, *case.shape.values(), case.precision), []).append(job)
    return sorted(groups.values(), key=lambda group: _reference_bytes(group[0].cases[0]))


def _reference_bytes(case: Case) -> int:
    shape = case.shape
    scores = 8 * shape["B"] * shape["H"] * shape["T"] ** 2 if case.variant.op == "attention" else 0
    return case.least_bytes + scores


def _prepare(group: list[Job]) -> object:
    return group[0].cases[0].expected
