"""The memory traffic of sampled launches, scaled to their whole grids."""

from collections import Counter, defaultdict
from typing import Any

import numpy as np

from gpt2lab.emulator.analysis.traffic import SECTOR, LineCounts, Totals
from gpt2lab.emulator.ptx.syntax import Location
from gpt2lab.measure.estimate.caches import SURE_SHARE
from gpt2lab.measure.estimate.demands import Demands


def traffic_figures(launches: list[Demands]) -> dict[str, Any]:
    """The fields of a Traffic. As for Nsight Compute, each launch starts with empty caches, and leaves writes in L2."""
    lines: defaultdict[Location, Counter[str]] = defaultdict(Counter)
    read = written = asked = past_l1 = 0.0
    for each in launches:
        sample = each.sample
        for site, tally, runs in zip(sample.sites, sample.tallies, each.site_runs, strict=True):
            line = lines[next(iter(site.instruction.locations), Location("", 0))]
            if site.kind == "atomic":
                line["atomics"] += round(tally.lanes * runs)
            if site.instruction.has("bulk"):
                line[f"bulk_{site.kind}_bytes"] += round(tally.bytes * runs)
            elif site.space == "global":
                line[f"global_{site.kind}_sectors"] += round(tally.sectors * runs)
            elif site.space == "shared" and site.kind in ("load", "store"):
                line[f"shared_{site.kind}_wavefronts"] += round(tally.wavefronts * runs)
                line["bank_conflicts"] += round(tally.conflicts * runs)
        missed, kinds = each.l2_misses.total(1), np.array([site.kind for site in sample.sites])
        read += missed[kinds != "store"].sum()
        written += max(0, missed[kinds != "load"].sum() - SURE_SHARE * each.rates.l2_bytes)
        asked += sum(tally.sectors * runs for tally, runs in zip(sample.tallies, each.site_runs, strict=True)) * SECTOR
        past_l1 += each.l2_bytes.sum()
    places = sorted((at for at, counts in lines.items() if counts.total()), key=lambda at: (at.file, at.line))
    return {
        **vars(Totals(**sum(lines.values(), Counter[str]()))),
        "launches": len(launches),
        "lines": tuple(LineCounts(at.file, at.line, **lines[at]) for at in places),
        "dram_read_bytes": round(read),
        "dram_write_bytes": round(written),
        "l1_hit_rate": max(0.0, float(1 - past_l1 / asked)) if asked else None,
        "l2_hit_rate": max(0.0, float(1 - read / past_l1)) if past_l1 else None,
    }
