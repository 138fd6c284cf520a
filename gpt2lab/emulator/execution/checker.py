"""Runs a launch with the search for races and undefined values, and decides which fault to name."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from gpt2lab.emulator.analysis.conflicts import LaunchRecord
from gpt2lab.emulator.analysis.history import actors_of
from gpt2lab.emulator.analysis.in_flight import InFlight
from gpt2lab.emulator.analysis.races import RaceDetector
from gpt2lab.emulator.analysis.racy_reads import RacyShadow
from gpt2lab.emulator.analysis.shadow import Shadow
from gpt2lab.emulator.analysis.traffic import TrafficCounter
from gpt2lab.emulator.execution.grid import Grid
from gpt2lab.emulator.execution.undefined import never_set, with_tracking
from gpt2lab.emulator.execution.unfinished import with_unfinished_sums
from gpt2lab.emulator.execution.warpgroup_registers import with_register_counts, with_wgmma_fences
from gpt2lab.emulator.faults import Finding, Findings
from gpt2lab.emulator.instructions.memory import Memory
from gpt2lab.emulator.instructions.steps import Step
from gpt2lab.emulator.ptx.dataflow import Dataflow
from gpt2lab.emulator.regions import Region
from gpt2lab.errors import TooLargeError

_LONGEST_WITH_STRAGGLER = 3000  # instructions. A late block takes as long as all the rest, too long for a megakernel


class Checker:
    """For the launches of one kernel."""

    def __init__(self, steps: list[Step], cluster: int, most_registers: int | None, sources: Mapping[str, str]) -> None:
        code = [step.instruction for step in steps]
        self._dataflow = Dataflow(code)
        self._cluster = cluster
        self._has_engines = cluster > 1 or any(each.name == "wgmma" or each.has("bulk") for each in code)
        self._has_teams = self._has_engines or any(each.is_counted_barrier or each.name == "mbarrier" for each in code)
        self._has_straggler = self._dataflow.waits_for_other_blocks and len(code) <= _LONGEST_WITH_STRAGGLER
        tracked = with_wgmma_fences(with_unfinished_sums(with_tracking(steps, sources)), self._dataflow)
        self._steps, self._never_set = with_register_counts(tracked, most_registers), never_set(steps)

    def run(
        self, grid: Grid, undefined: Mapping[Region, np.ndarray], awaited: set[Region], traffic: TrafficCounter | None
    ) -> Finding | TooLargeError | None:
        """`undefined` has the bits of global arrays that nobody has written."""
        grid = replace(grid, has_straggler=self._has_straggler)
        symbols, layout = self._dataflow.written_symbols, grid.layout
        written = [region for name, region in layout.targets.items() if symbols is None or name in symbols]
        record = LaunchRecord(self._dataflow, layout.regions, written, awaited)
        storing: list[InFlight] = []
        before = {region: region.data.copy() for region in record.histories if region.data.flags.writeable}

        def memory_for(regions: list[Region], blocks: range) -> Memory:
            shadows = {
                each: Shadow(each, undefined.get(each))
                for each in regions
                if each.starts_undefined or each in undefined
            }
            detector = RaceDetector(
                record, blocks, grid.warps, self._has_teams, self._has_engines, self._cluster, storing
            )
            return Memory(regions, blocks, traffic, detector, shadows, record.findings, cluster=self._cluster)

        ending = grid.run(self._steps, memory_for, self._never_set, self._block_bytes(grid))
        if record.racy_reads.writers and not isinstance(ending, TooLargeError):
            for region, data in before.items():
                region.data[:] = data
            if race := self._harmful_race(grid, record):
                record.findings.add(race)
        return record.findings.held or ending  # what was found before the ending may well be its cause

    def _harmful_race(self, grid: Grid, record: LaunchRecord) -> Finding | None:
        """Run the launch again, to see whether the value of a racy read gets anywhere."""
        racy, findings = record.racy_reads, Findings()

        def memory_for(regions: list[Region], blocks: range) -> Memory:
            shadows: dict[Region, Shadow | RacyShadow] = {
                each: Shadow(each) for each in regions if each.starts_undefined
            }
            for region, (history, start) in record.histories.items():
                if history in racy.writers:
                    shadows[region] = RacyShadow(racy.writers[history], start, actors_of(blocks, grid.warps))
            return Memory(regions, blocks, None, None, shadows, findings, is_quiet=True, cluster=self._cluster)

        grid.run(self._steps, memory_for, self._never_set, self._block_bytes(grid))
        escape, known = findings.held, record.findings.held
        return racy.race_behind(escape) if escape and escape != known else None

    def _block_bytes(self, grid: Grid) -> int:
        """With teams, the detector keeps a stamp a warp for each word of shared memory, and a clock for each thread."""
        return self._has_teams * (2 * grid.warps * grid.layout.private_bytes(grid.threads) + 8 * grid.threads**2)
