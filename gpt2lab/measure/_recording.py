"""One GPU's figures, read from a file, for a machine that lacks that GPU."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpt2lab._errors import LabError
from gpt2lab.measure._ablation import Ablation
from gpt2lab.measure._benchmark import Benchmark
from gpt2lab.measure._ceilings import Ceilings
from gpt2lab.measure._decode_study import DecodeStudy
from gpt2lab.measure._plain import from_plain
from gpt2lab.measure._prediction import Footprint
from gpt2lab.measure._problem import ShapeLike
from gpt2lab.measure._recording_file import Address, damaged, hashes, read_file
from gpt2lab.measure._sweep import Grid, Sweep, configurations
from gpt2lab.measure._timeline import Timeline
from gpt2lab.measure._traffic import Traffic
from gpt2lab.measure._trial import Trial, shipped, trial_for
from gpt2lab.ops._catalogue import OPS
from gpt2lab.ops._variant import Variant


@dataclass(frozen=True, kw_only=True)
class Perplexity:
    """Of the first `tokens` tokens of a text, with one attention mask."""

    model: str
    text: str  # the file's name. Another text of that name is "test.txt (2)", and so is another model
    tokens: int
    window: int | None
    sinks: int
    perplexity: float
    device: str  # that it was computed on
    precision: str
    model_hash: str | None = None  # of the weights and their sizes
    text_hash: str | None = None  # of the tokens that were scored
    origin: str = "recorded"


_KINDS: dict[str, type] = {
    "benchmark": Benchmark,
    "traffic": Traffic,
    "footprint": Footprint,
    "sweep": Sweep,
    "ceilings": Ceilings,
    "timeline": Timeline,
    "decode_study": DecodeStudy,
    "ablation": Ablation,
    "perplexity": Perplexity,
}


class NotRecordedError(LabError):
    """A recording lacks a figure."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Recording:
    """Its results have the origin "recorded", and are `stale` where a shipped kernel has changed since.

    Asking for one that it lacks raises a LabError.
    """

    path: Path
    gpu: str
    architecture: str
    driver: str
    nvrtc: str
    date: str
    _results: dict[Address, Any] = field(repr=False)

    @property
    def is_empty(self) -> bool:
        """As a run leaves it that is stopped before its first entry."""
        return not self._results

    @property
    def benchmarks(self) -> tuple[Benchmark, ...]:
        return self._all("benchmark")

    @property
    def sweeps(self) -> tuple[Sweep, ...]:
        return self._all("sweep")

    @property
    def perplexities(self) -> tuple[Perplexity, ...]:
        return self._all("perplexity")

    @property
    def timelines(self) -> dict[str, Timeline]:
        """By names such as "fastest prefill 4x1024"."""
        return {key: result for (kind, key), result in self._results.items() if kind == "timeline"}

    @property
    def ceilings(self) -> Ceilings:
        return self._one("ceilings", "card")

    @property
    def ablation(self) -> Ablation:
        return self._one("ablation", "gpt2")

    @property
    def decode_study(self) -> DecodeStudy:
        return self._one("decode_study", "gpt2")

    def benchmark(
        self,
        variant: Variant,
        *,
        shape: ShapeLike | None = None,
        precision: str | None = None,
        l2: str | None = None,
        alignment: int | None = None,
    ) -> Benchmark:
        """The recorded result of `gpt2lab.benchmark` with the same arguments."""
        return self._one("benchmark", benchmark_key(_unedited(trial_for(variant, shape, precision, l2, alignment))))

    def traffic(
        self,
        variant: Variant,
        *,
        shape: ShapeLike | None = None,
        precision: str | None = None,
        alignment: int | None = None,
    ) -> Traffic:
        """What Nsight Compute counted, by default at the op's first real shape."""
        return self._one("traffic", str(_unedited(trial_for(variant, shape, precision, None, alignment))))

    def sweep(
        self,
        variant: Variant,
        *,
        shape: ShapeLike | None = None,
        precision: str | None = None,
        parameters: Grid | None = None,
    ) -> Sweep:
        """The variant's largest recorded sweep, or with `parameters` those rows of its sweeps."""
        trial = _unedited(trial_for(variant, shape, precision))
        wanted = configurations(variant, parameters)
        own = [
            each for each in self.sweeps if all(getattr(each, key) == value for key, value in trial.identity.items())
        ]
        if own and parameters is None:
            return max(own, key=lambda each: len(each.rows))
        rows = {_sorted(row.settings): (row, each.stale) for each in own for row in each.rows}
        if not all(_sorted(settings) in rows for settings in wanted):
            raise NotRecordedError(f"{self.path} lacks this sweep of {trial}. Its `sweeps` are the ones that it has.")
        found = [rows[_sorted(settings)] for settings in wanted]
        return dataclasses.replace(own[0], rows=tuple(row for row, _ in found), stale=any(stale for _, stale in found))

    def _all(self, wanted: str) -> tuple[Any, ...]:
        return tuple(result for (kind, _), result in self._results.items() if kind == wanted)

    def _one(self, kind: str, key: str) -> Any:
        if (kind, key) not in self._results:
            raise NotRecordedError(f"{self.path} has no {kind} of {key}. Choose another, or run `gpt2lab record`.")
        return self._results[kind, key]


def read_recording(path: Path) -> Recording:
    """An entry of a kind that a later release added is left out."""
    header, entries = read_file(path)
    current = hashes()
    results = {}
    for address, entry in entries.items():
        if entry.kind in _KINDS:
            implied = {"gpu": header.gpu, "origin": "recorded", "stale": not entry.kernels.items() <= current.items()}
            try:
                results[address] = from_plain(_KINDS[entry.kind], _with_all_options(entry.data) | implied)
            except TypeError as error:
                raise damaged(path, error) from None
    return Recording(path=path, **dataclasses.asdict(header), _results=results)


def _with_all_options(data: dict[str, Any]) -> dict[str, Any]:
    """A shape that was stored before its op had an option was measured with that option at its default."""
    op, shape = OPS.get(str(data.get("op"))), data.get("shape")
    if op is None or not isinstance(shape, dict):
        return data
    if missing := [size for size in op.sizes if size not in shape]:
        raise TypeError(f"a shape of {op.name} lacks {', '.join(missing)}")
    return data | {"shape": shape | {name: shape.get(name, option.default) for name, option in op.options.items()}}


def benchmark_key(trial: Trial) -> str:
    return f"{trial}, {trial.l2}"


def _unedited(trial: Trial) -> Trial:
    if shipped(trial.variant) is None:
        name = f"{trial.variant.op}/{trial.variant.name}"
        raise NotRecordedError(f"{name} is your own variant, and a recording holds only the shipped ones.")
    return trial


def _sorted(settings: dict[str, int]) -> tuple[tuple[str, int], ...]:
    return tuple(sorted(settings.items()))
