"""Which values of a kernel's parameters are fastest, and could a formula have told?"""

import itertools
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from gpt2lab._errors import KernelError, LabError
from gpt2lab.measure._benchmark import time_trial
from gpt2lab.measure._ceilings import Ceilings, live_ceilings
from gpt2lab.measure._check import check
from gpt2lab.measure._compile_ahead import compile_ahead
from gpt2lab.measure._dry_run import target_for
from gpt2lab.measure._prediction import footprint, predicted_microseconds
from gpt2lab.measure._problem import ShapeLike
from gpt2lab.measure._progress import with_progress
from gpt2lab.measure._trial import Trial, shipped, trial_for
from gpt2lab.ops import _winners
from gpt2lab.ops._call import why_not_on
from gpt2lab.ops._catalogue import op_named
from gpt2lab.ops._variant import Variant
from gpt2lab.runtime._devices import gpu, why_no_gpu
from gpt2lab.runtime._launch import Launch

Grid = Mapping[str, Sequence[int]]


@dataclass(frozen=True, kw_only=True)
class SweepRow:
    """One configuration. If it failed it has a reason and no time; if it did not compile, nothing else either."""

    settings: dict[str, int]
    microseconds: float | None = None
    spread: float | None = None
    predicted_microseconds: float | None = None  # modelled, whatever the sweep's origin
    registers: int | None = None  # a thread
    spill_bytes: int | None = None
    shared_bytes: int | None = None  # a block
    instructions: int | None = None  # in the machine code
    occupancy: float | None = None  # the most that the resources allow, from 0 to 1
    waves: float | None = None  # how many times the grid fills the GPU
    failure: str | None = None


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """A variant's time at each combination of its parameters' values."""

    op: str
    variant: str
    shape: dict[str, Any]
    precision: str
    rows: tuple[SweepRow, ...]
    gpu: str
    origin: str = "live"
    stale: bool = False

    @property
    def best(self) -> SweepRow | None:
        """The fastest configuration; None if every one failed."""
        timed = [row for row in self.rows if row.microseconds]
        return min(timed, key=lambda row: row.microseconds or 0, default=None)

    @property
    def rank_correlation(self) -> float | None:
        """Spearman's, of prediction and result: 1 if the formula orders them all rightly. None if it cannot be told."""
        pairs = [(row.predicted_microseconds, row.microseconds) for row in self.rows]
        timed = [(predicted, measured) for predicted, measured in pairs if predicted and measured]
        try:
            return statistics.correlation(_ranks([pair[0] for pair in timed]), _ranks([pair[1] for pair in timed]))
        except statistics.StatisticsError:
            return None

    def __str__(self) -> str:
        from tabulate import tabulate

        varied = [name for name in self.rows[0].settings if len({row.settings[name] for row in self.rows}) > 1]
        varied = varied or list(self.rows[0].settings)
        table = [
            [
                *(row.settings[name] for name in varied),
                *(row.microseconds, row.predicted_microseconds, row.registers, row.spill_bytes, row.instructions),
                *(row.occupancy, row.waves),
            ]
            for row in sorted(self.rows, key=lambda row: row.microseconds or 0)
            if row.failure is None
        ]
        headers = [*varied, "us", "modelled us", "registers", "spill bytes", "instructions", "occupancy", "waves"]
        title = (
            f"{self.op}/{self.variant} at {op_named(self.op).describe(self.shape)} in {self.precision}; "
            f"{self.origin}{', stale' if self.stale else ''}, {self.gpu}"
        )
        failures = [
            " ".join([*(f"{name}={row.settings[name]}" for name in varied), "failed:", *row.failure.split()])
            for row in self.rows
            if row.failure is not None
        ]
        return "\n".join([title, tabulate(table, headers, floatfmt=".2f"), *failures])


def sweep(
    variant: Variant,
    *,
    shape: ShapeLike | None = None,
    precision: str | None = None,
    parameters: Grid | None = None,
    save: bool = False,
    progress: bool = True,
) -> Sweep:
    """Check and time a variant at every combination of its parameters' declared values.

    `parameters` gives the values to try in place of those; a parameter that it leaves out keeps its value.
    With `save`, the preset `fastest` uses the winner on this GPU from then on.
    With no GPU that runs the variant, the result is the recorded sweep.
    """
    trial = trial_for(variant, shape, precision)
    grid = configurations(variant, parameters)
    if save and shipped(variant) is None:
        raise LabError(f"`fastest` never uses an edited {variant.op}/{variant.name}, so its winner cannot be saved.")
    if reason := why_no_gpu() or why_not_on(variant, gpu()):
        from gpt2lab.measure._recordings import recorded

        if save:
            raise LabError(f"A winner is saved for the GPU that ran the sweep, and {reason}")
        options: dict[str, Any] = {"shape": shape, "precision": precision, "parameters": parameters}
        return recorded(
            lambda recording: recording.sweep(variant, **options), f"this sweep of {trial}", reason, variant
        )
    result = sweep_trial(trial, grid, progress=progress)
    if save:
        _save_winner(trial, result)
    return result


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


def sweep_trial(trial: Trial, grid: Sequence[dict[str, int]], *, progress: bool) -> Sweep:
    """Sweep on the GPU. A fault ends the sweep, because the GPU is then lost until Python restarts."""
    device, variant, peaks = gpu(), trial.variant, live_ceilings()
    trials = [trial.with_settings(settings) for settings in grid]
    compiled = compile_ahead(trials, progress=progress)
    rows: list[SweepRow] = []
    lost = False
    for each, launches in with_progress(list(zip(trials, compiled, strict=True)), "timing", progress):
        if lost:
            rows.append(SweepRow(settings=each.variant.settings, failure="Not run: an earlier one faulted the GPU."))
        else:
            rows.append(_row(each, launches, peaks))
            lost = rows[-1].failure is not None and gpu_is_lost()
    return Sweep(
        op=variant.op,
        variant=variant.name,
        shape=trial.shape,
        precision=trial.precision,
        rows=tuple(rows),
        gpu=device.description,
    )


def gpu_is_lost() -> bool:
    try:
        gpu().synchronize()
    except KernelError:
        return True
    return False


def _row(trial: Trial, launches: list[Launch] | LabError, peaks: Ceilings) -> SweepRow:
    settings = trial.variant.settings
    if isinstance(launches, LabError):
        return SweepRow(settings=settings, failure=_brief(launches))
    card = target_for(None).card
    known = {name: value for name, value in asdict(footprint(launches, card)).items() if name != "loads"}
    known["predicted_microseconds"] = predicted_microseconds(trial, launches, card, peaks)
    try:
        timed = time_trial(trial)
    except LabError as error:
        return SweepRow(settings=settings, failure=_brief(error), **known)
    return SweepRow(settings=settings, microseconds=timed.microseconds, spread=timed.spread, **known)


def _brief(error: LabError) -> str:
    """Of a compiler's log, the first error."""
    first, *rest = str(error).splitlines()
    return " ".join([first, *[line.strip() for line in rest if "error" in line][:1]])


def _save_winner(trial: Trial, result: Sweep) -> None:
    """`fastest` will use the winner at every shape, so it must pass at them all."""
    if result.best is None:
        raise LabError(
            f"Every configuration failed, so there is no winner to save. The first: {result.rows[0].failure}"
        )
    winner = trial.with_settings(result.best.settings).variant
    if not (verdict := check(winner, "cuda", precision=trial.precision)):
        raise KernelError(f"The winner, {winner}, is not saved: {verdict.message}")
    _winners.save_winner(winner, result.gpu, trial.precision, trial.shape)


def _ranks(values: list[float]) -> list[float]:
    """Equal values share a rank."""
    return [sum((other < value) + (other == value) / 2 for other in values) for value in values]
