"""What each instruction of a sampled launch asks of each unit of the card, in cycles of that unit."""

import math
from collections import defaultdict
from functools import cached_property

import numpy as np

from gpt2lab.emulator.analysis.traffic import SECTOR, WORD
from gpt2lab.emulator.lanes import WARP
from gpt2lab.emulator.ptx.syntax import Instruction
from gpt2lab.emulator.sampling.sample import Sample
from gpt2lab.emulator.sampling.watch import LINE, Site, Tally
from gpt2lab.measure.estimate.caches import chance_of_miss, l1_misses, l2_misses, uses_l1
from gpt2lab.measure.estimate.chain import Timing
from gpt2lab.measure.estimate.instructions import cost_of
from gpt2lab.measure.estimate.rates import Rates
from gpt2lab.measure.kernel.resources import LaunchResources

ISSUE, FLOAT32, LOGIC, SPECIAL, FLOAT64 = "instruction issue", "float32", "logic", "special functions", "float64"
TENSOR, L1, CONSTANT, L1_TO_L2 = "tensor cores", "L1 and shared memory", "constant cache", "L1 to L2"

# These are the same on every card that the lab knows.
SCHEDULERS = 4  # of a multiprocessor. Each issues one instruction a cycle, and has a quarter of the arithmetic units
_LOGIC_LANES, _SPECIAL_LANES = 64, 16
_PORT_BYTES = 64  # a cycle, between one multiprocessor and L2
_LEAST_GLOBAL_CYCLES = 1.5  # of L1, for a warp's access to global memory
_WRITE_CYCLES = 3  # for each line that it writes, which goes through to L2
_RETRY_CYCLES = 12  # for one lane's atomic on a shared float, with the other warps' attempts that it spoils
_CONSTANT_CYCLES = 1.5  # for each different address of a warp
_BARRIER_LATENCY, _BRANCH_LATENCY = 30, 10


class Demands:
    """`totals` are over the whole launch. Everything else is for one run of an instruction by one warp."""

    def __init__(self, sample: Sample, used: LaunchResources, rates: Rates) -> None:
        self.sample, self.used, self.rates, card = sample, used, rates, rates.card
        self.blocks = math.prod(used.grid)
        self.resident = min(used.resident_blocks, math.ceil(self.blocks / card.multiprocessors))
        self.runs = sample.counts.sum(axis=2) @ self.sample.shares  # of each basic block, by all the launch's warps
        self.home = {instruction: at for at, code in enumerate(sample.code) for instruction in code}
        self.site_runs = np.array([self.runs[self.home[site.instruction]] for site in sample.sites])
        self._places: defaultdict[Instruction, list[int]] = defaultdict(list)
        for at, site in enumerate(sample.sites):
            self._places[site.instruction].append(at)

        room = max(rates.l1_bytes - self.resident * used.shared_bytes, rates.l1_bytes / 8)
        self._local_miss = float(chance_of_miss(used.local_bytes * math.prod(used.block) * self.resident, room))
        missed, waited = l1_misses(sample, room / self.resident, max(1, self.blocks / card.multiprocessors))
        pairs = zip(sample.sites, sample.tallies, missed, waited, strict=True)
        self.l2_sectors, self.l1_waits = np.array([self._past_l1(*each) for each in pairs]).reshape(-1, 2).T
        self.l2_bytes = self.l2_sectors * self.site_runs * SECTOR  # totals, like the misses
        self.l2_misses = l2_misses(
            sample, self.l2_bytes * self._is_global, rates.l2_bytes, self.resident * card.multiprocessors
        )

    @cached_property
    def _is_global(self) -> np.ndarray:
        return np.array([site.space == "global" for site in self.sample.sites], bool)

    @cached_property
    def cycles(self) -> dict[Instruction, dict[str, float]]:
        """By the unit, for each instruction that runs. PTX has no spills, so they count for the busiest basic block."""
        cycles = {each: self._cycles(each) for each, at in self.home.items() if self.runs[at]}
        busiest = self.sample.code[int(np.argmax(self.runs * list(map(len, self.sample.code))))]
        stores, loads = (
            size / WORD / len(busiest) for size in (self.used.spill_store_bytes, self.used.spill_load_bytes)
        )
        for each in busiest:
            cycles[each][ISSUE] += (stores + loads) / SCHEDULERS
            cycles[each][L1] += _WRITE_CYCLES * stores + _LEAST_GLOBAL_CYCLES * loads
            cycles[each][L1_TO_L2] += (stores + loads * self._local_miss) * LINE / _PORT_BYTES
        return cycles

    def timing(self, instruction: Instruction, dram_shares: np.ndarray) -> Timing:
        """`dram_shares` has for each site the share of its requests to L2 that miss."""
        cost, cycles, rates = cost_of(instruction), self.cycles[instruction], self.rates
        holds = {unit: SCHEDULERS * cycles[unit] for unit in (ISSUE, FLOAT32, LOGIC, SPECIAL, FLOAT64, TENSOR)}
        holds |= {unit: cycles[unit] for unit in (L1, CONSTANT)}
        latency = cost.latency
        for at in self._places.get(instruction, ()):
            site, beyond = (
                self.sample.sites[at],
                rates.l2_latency + dram_shares[at] * (rates.dram_latency - rates.l2_latency),
            )
            near = rates.shared_latency if site.space == "shared" else rates.l1_latency
            turns = self.sample.tallies[at].turns if _is_retried(site) else 1
            latency = max(latency, turns * near + self.l1_waits[at] * (beyond - near))
        if instruction.name in ("shfl", "vote", "match", "redux", "mbarrier"):
            latency = rates.shared_latency
        elif instruction.name in ("bar", "barrier"):
            latency = 0 if instruction.has("warp") else _BARRIER_LATENCY + 2 * math.prod(self.used.block) / WARP
        elif instruction.name in ("bra", "brx"):
            latency = _BRANCH_LATENCY
        elif instruction.name in ("membar", "fence") and instruction.has("gl", "gpu", "sys"):
            latency = 2 * rates.l2_latency
        return Timing(holds[ISSUE], *max(holds.items(), key=lambda each: each[1]), latency)

    def _past_l1(self, site: Site, tally: Tally, missed: float, waited: float) -> tuple[float, float]:
        """The sectors of a warp's access that go to L2, and the chance that the warp waits for L2."""
        if site.space == "local":
            return self._local_miss * tally.bytes / SECTOR, self._local_miss
        if site.space != "global":
            return 0, 0
        if not uses_l1(site) or math.isnan(missed):
            return tally.sectors, 1
        at = self.home[site.instruction]
        visits = self.sample.counts[at].max(axis=1) @ self.sample.shares  # by whole blocks
        return min(tally.sectors, missed * visits / self.runs[at]), waited

    def _cycles(self, instruction: Instruction) -> dict[str, float]:
        cost, rates = cost_of(instruction), self.rates
        cycles = {
            ISSUE: cost.issue / SCHEDULERS,
            FLOAT32: cost.float32 * WARP / rates.float32_lanes,
            LOGIC: cost.logic * WARP / _LOGIC_LANES,
            SPECIAL: cost.special * WARP / _SPECIAL_LANES,
            FLOAT64: cost.float64 * WARP / rates.float64_lanes,
            TENSOR: cost.mma_flops / rates.mma_flops + (cost.wgmma_flops and cost.wgmma_flops / rates.wgmma_flops),
            L1: float(instruction.name in ("shfl", "movmatrix")),
            CONSTANT: 0.0,
            L1_TO_L2: 0.0,
        }
        for at in self._places.get(instruction, ()):
            site, tally = self.sample.sites[at], self.sample.tallies[at]
            cycles[L1_TO_L2] += self.l2_sectors[at] * SECTOR / _PORT_BYTES
            if site.space == "const":
                cycles[CONSTANT] += _CONSTANT_CYCLES * tally.addresses * cost.issue
            elif tally.lanes:
                cycles[L1] += _l1_cycles(site, tally)
        return cycles


def _is_retried(site: Site) -> bool:
    """Shared memory adds integers by itself. For a float, each lane reads, adds and swaps until it is first."""
    return site.kind == "atomic" and site.space == "shared" and "f" in site.instruction.types[-1]


def _l1_cycles(site: Site, tally: Tally) -> float:
    """L1 and shared memory are one unit, which serves one cache line or one wavefront a cycle."""
    if site.space == "shared":
        if site.kind == "atomic":
            return max(tally.wavefronts, tally.turns) * (_RETRY_CYCLES if _is_retried(site) else 2)
        return 0 if site.kind == "copy" else tally.wavefronts
    lines = tally.lines if site.space == "global" else tally.addresses  # local memory gives each offset a line
    return max(
        lines * (1 if site.kind == "load" else _WRITE_CYCLES), tally.bytes / LINE, _LEAST_GLOBAL_CYCLES * tally.requests
    )
