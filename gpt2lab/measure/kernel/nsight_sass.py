"""Finds a launch's hot loop on the source page of an Nsight Compute report, which lists its machine code."""

import csv
import re
from collections import Counter
from collections.abc import Sequence

from gpt2lab.measure.results import SassLine

METRICS = "inst_executed", "smsp__pcsamp_sample_count"  # the page's columns "Instructions Executed" and "# Samples"
_MOST_LINES = 64
_ADDRESS = re.compile(r"0x[0-9a-f]+")


def parse_source_page(output: str) -> list[list[SassLine]]:
    """The code of each launch, in the report's order. A table is a row with the kernel's name, a header, and code."""
    tables: list[list[dict[str, str]]] = []
    header: list[str] = []
    for row in csv.reader(line for line in output.splitlines() if line.startswith('"')):
        if row[0] == "Kernel Name":
            tables.append([])
        elif "Address" in row:
            header = row
        elif tables:
            tables[-1].append(dict(zip(header, row, strict=False)))
    return [_code([row for row in table if _ADDRESS.fullmatch(row.get("Address", ""))]) for table in tables]


def _code(rows: list[dict[str, str]]) -> list[SassLine]:
    """Addresses differ from run to run, so they become offsets into the kernel, also where a branch names one."""
    start = int(rows[0]["Address"], 16) if rows else 0
    offsets = {row["Address"]: int(row["Address"], 16) - start for row in rows}

    def relative(found: re.Match[str]) -> str:
        return hex(offsets[found[0]]) if found[0] in offsets else found[0]

    def count(row: dict[str, str], column: str) -> int:
        return int(re.sub(r"\D", "", row.get(column, "")) or 0)

    return [
        SassLine(
            offsets[row["Address"]],
            _ADDRESS.sub(relative, " ".join(row["Source"].split())),
            count(row, "Instructions Executed"),
            count(row, "# Samples"),
        )
        for row in rows
    ]


def hot_loop(code: Sequence[SassLine]) -> tuple[SassLine, ...] | None:
    """The loop that runs most of the instructions, or the whole path of a kernel with none. None if nothing ran.

    A loop's instructions all run equally often, which tells them from the rest with no need to follow a branch.
    Of a long one, only the stretch with the most samples is kept.
    """
    ran = [line for line in code if line.executed]
    if not ran:
        return None
    lengths = Counter(line.executed for line in ran)
    turns = max(lengths, key=lambda executed: executed * lengths[executed])
    places = [index for index, line in enumerate(ran) if line.executed == turns]
    loop = ran[places[0] : places[-1] + 1]
    stretches = [loop[first : first + _MOST_LINES] for first in range(max(len(loop) - _MOST_LINES, 0) + 1)]
    return tuple(max(stretches, key=lambda stretch: sum(line.samples for line in stretch)))
