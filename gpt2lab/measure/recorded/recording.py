"""One GPU's figures, read from a file, for a machine that lacks that GPU."""

import dataclasses
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from gpt2lab.errors import LabError
from gpt2lab.files import KERNELS
from gpt2lab.measure.estimate.rates import Rates
from gpt2lab.measure.kernel.case import Case, ShapeLike, case_for, shipped
from gpt2lab.measure.model_results import Ablation, DecodeStudy, Perplexity, Timeline
from gpt2lab.measure.recorded.entries import Address, Entry, read_file
from gpt2lab.measure.recorded.jobs import PeerTimes, case_address, stale_among
from gpt2lab.measure.recorded.own import OWN_KINDS, OwnKernel, OwnModels, code_hash
from gpt2lab.measure.results import Benchmark, Ceilings, Footprint, Grid, Sweep, Traffic
from gpt2lab.measure.sweeping import configurations
from gpt2lab.measure.whole_model.peers import PeerTime
from gpt2lab.measure.whole_model.workloads import WorkloadTime
from gpt2lab.ops.catalogue import OPS, variants
from gpt2lab.ops.stored.migration import damaged
from gpt2lab.ops.variant import Variant

_KINDS: dict[str, type] = {
    "benchmark": Benchmark,
    "traffic": Traffic,
    "footprint": Footprint,
    "sweep": Sweep,
    "ceilings": Ceilings,
    "rates": Rates,
    "timeline": Timeline,
    "decode_study": DecodeStudy,
    "ablation": Ablation,
    "workload": WorkloadTime,
    "peers": PeerTimes,
    "perplexity": Perplexity,
    "own_kernel": OwnKernel,
    "own_models": OwnModels,
}


class NotRecordedError(LabError):
    """A recording lacks a figure."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Recording:
    """Its results have the origin "recorded", and are `stale` where the lab would now launch something else.

    Asking for one that it lacks raises a LabError.
    """

    path: Path
    gpu: str
    architecture: str
    driver: str
    nvrtc: str
    date: str
    _entries: dict[Address, Entry] = field(repr=False)
    _results: dict[Address, Any] = field(repr=False)
    _stale: dict[Address, bool] = field(repr=False, default_factory=dict)  # of the results that were asked for

    @property
    def results(self) -> dict[Address, Any]:
        """All of them, by their kinds and keys."""
        return self._checked(list(self._results))

    @property
    def is_empty(self) -> bool:
        """As a run leaves it that is stopped before its first entry."""
        return not self._results

    @property
    def has_only_own(self) -> bool:
        """Whether it is of the user's kernels alone, and so cannot serve the lessons."""
        return bool(self.own_kernels) and all(kind in (*OWN_KINDS, "ceilings") for kind, _ in self._results)

    @property
    def own_kernels(self) -> dict[str, OwnKernel]:
        """The user's, by names such as "attention/my_flash"."""
        return self._by_key("own_kernel")

    @property
    def own_models(self) -> tuple[OwnModels, ...]:
        return self._all("own_models")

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
        return self._by_key("timeline")

    @property
    def workloads(self) -> dict[str, WorkloadTime]:
        """The times of `fastest`, by names such as "decode batch 1"."""
        return self._by_key("workload")

    @property
    def peers(self) -> dict[str, PeerTime]:
        """PyTorch's times, by names such as "compile+graph/decode batch 1"."""
        return {time.name: time for part in self._all("peers") for time in part.times}

    @property
    def ceilings(self) -> Ceilings:
        return self._one("ceilings", "card")

    @property
    def rates(self) -> Rates:
        """What an estimate for this card rests on."""
        return self._one("rates", "card")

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
        case = case_for(variant, shape, precision, alignment, l2=l2)
        return self.find("benchmark", case) or self._one(*case_address("benchmark", _unedited(case)))

    def traffic(
        self,
        variant: Variant,
        *,
        shape: ShapeLike | None = None,
        precision: str | None = None,
        alignment: int | None = None,
    ) -> Traffic:
        """What Nsight Compute counted, by default at the op's first real shape."""
        case = case_for(variant, shape, precision, alignment)
        return self.find("traffic", case) or self._one(*case_address("traffic", _unedited(case)))

    def sweep(
        self,
        variant: Variant,
        *,
        shape: ShapeLike | None = None,
        precision: str | None = None,
        parameters: Grid | None = None,
    ) -> Sweep:
        """The variant's largest recorded sweep, or with `parameters` those rows of its sweeps."""
        case, wanted = case_for(variant, shape, precision), configurations(variant, parameters)
        if shipped(variant):
            sweeps = {address: each for address, each in self._results.items() if address[0] == "sweep"}
            matching = [address for address, each in sweeps.items() if case.identity.items() <= vars(each).items()]
            own = list(self._checked(matching).values())
        else:
            code, parameters = code_hash(case, self.architecture), parameters or variant.parameters
            own = [each.sweep for each in self.own_kernels.values() if each.code == code and each.sweep]
        if own and parameters is None:
            return max(own, key=lambda each: len(each.rows))
        rows = {_sorted(row.settings): (row, each.stale) for each in own for row in each.rows}
        if not all(_sorted(settings) in rows for settings in wanted):
            raise NotRecordedError(f"{self.path} lacks this sweep of {case}. Its `sweeps` are the ones that it has.")
        found = [rows[_sorted(settings)] for settings in wanted]
        return dataclasses.replace(own[0], rows=tuple(row for row, _ in found), stale=any(stale for _, stale in found))

    def find(self, kind: str, case: Case) -> Any:
        """The "benchmark", "traffic" or "footprint" of a case, or None if it was not recorded."""
        address = case_address(kind, case)
        if address in self._results and shipped(case.variant):
            return self._one(*address)
        asked = case.variant.op, case.shape, case.precision, case.alignment
        alike = [
            each
            for kernel in self.own_kernels.values()
            for each in kernel.figures
            if (each.benchmark.op, each.benchmark.shape, each.benchmark.precision, None) == asked
            and (kind != "benchmark" or each.benchmark.l2 == case.l2)
            and getattr(each, kind)
        ]
        code = code_hash(case, self.architecture) if alike else None
        found = next((getattr(each, kind) for each in alike if each.code == code), None)
        return dataclasses.replace(found, variant=case.variant.name) if found and kind != "footprint" else found

    def _all(self, kind: str) -> tuple[Any, ...]:
        return tuple(self._by_key(kind).values())

    def _by_key(self, kind: str) -> dict[str, Any]:
        results = self._checked([address for address in self._results if address[0] == kind])
        return {key: result for (_, key), result in results.items()}

    def _one(self, kind: str, key: str) -> Any:
        if (kind, key) not in self._results:
            raise NotRecordedError(f"{self.path} has no {kind} of {key}. Choose another, or run `gpt2lab record`.")
        return self._checked([(kind, key)])[kind, key]

    def _checked(self, addresses: list[Address]) -> dict[Address, Any]:
        """Those results, marked if they are stale. Each is checked when first asked for, which may compile a kernel."""
        new = [each for each in addresses if each not in self._stale and hasattr(self._results[each], "stale")]
        stale = stale_among([self._entries[address] for address in new])
        self._results.update({address: dataclasses.replace(self._results[address], stale=True) for address in stale})
        self._stale.update({address: address in stale for address in new})
        return {address: self._results[address] for address in addresses}


def read_recording(path: Path) -> Recording:
    """An entry of a kind that a later release added is left out."""
    header, entries = read_file(path)
    results = {}
    result: Any
    for address, entry in entries.items():
        if entry.kind in _KINDS:
            try:
                result = msgspec.convert(entry.data | {"gpu": header.gpu, "origin": "recorded"}, _KINDS[entry.kind])
            except msgspec.ValidationError as error:
                raise damaged(path, f"{entry.key}: {error}") from None
            op = OPS.get(getattr(result, "op", "")) if entry.kind not in OWN_KINDS else None
            if op and (missing := [size for size in op.sizes if size not in entry.data["shape"]]):
                raise damaged(path, f"a shape of {op.name} lacks {', '.join(missing)}")
            results[address] = result
    return Recording(path=path, **dataclasses.asdict(header), _entries=entries, _results=results)


def lab_state() -> tuple[object, ...]:
    """Changes with a kernel's file, with the catalogue, and when a name in the ops or the model is bound anew.

    A Recording remembers what is stale, so one that was read in another state must be read again.
    """
    statuses = [file.stat() for file in KERNELS.rglob("[!.]*.cu*") if file.suffix in (".cu", ".cuh")]
    files = [(each.st_ino, each.st_mtime_ns, each.st_ctime_ns, each.st_size) for each in statuses]
    modules = [each for name, each in list(sys.modules.items()) if name.startswith(("gpt2lab.ops", "gpt2lab.model"))]
    bindings = tuple(id(value) for module in modules for value in list(vars(module).values()))
    return *files, *variants(), hash(bindings)


def _unedited(case: Case) -> Case:
    if shipped(case.variant) is None:
        name = f"{case.variant.op}/{case.variant.name}"
        raise NotRecordedError(f"{name} is your own variant, and the recording does not hold it as it is now.")
    return case


def _sorted(settings: dict[str, int]) -> tuple[tuple[str, int], ...]:
    return tuple(sorted(settings.items()))
