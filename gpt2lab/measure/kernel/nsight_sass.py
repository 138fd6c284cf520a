"""Finds a launch's hot loop in an Nsight Compute report, which lists its machine code."""

import csv
import re
from collections import Counter
from collections.abc import Sequence

from gpt2lab.measure.results import SassLine

METRICS = "inst_executed", "smsp__pcsamp_sample_count"  # each has a value for every address
_MOST_LINES = 64
_ADDRESS = re.compile(r"0x[0-9a-f]+")
_INSTANCE = re.compile(r"(0x[0-9a-f]+|[1-9]\d*): ([^;)]*)")  # as in "96 (0x7f00: 32; 0x7f10: 64)", or in decimal


def parse_code(source_page: str, raw_page: str) -> list[list[SassLine]]:
    """The code of each launch, in the report's order.

    The raw page has a row for each launch, with counts by address. The source page has tables: a row with a kernel's
    name, a header, and code. They do not always follow the launches one for one, so a launch's is found by address.
    """
    table: dict[str, str] = {}
    table_at: dict[str, dict[str, str]] = {}
    for first, second, *_ in _rows(source_page):
        if first == "Kernel Name":
            table = {}
        elif _ADDRESS.fullmatch(first):
            table[first], table_at[first] = second, table
    header, *rows = _rows(raw_page) or [[]]
    launches = [dict(zip(header, row, strict=False)) for row in rows if row[0]]  # the row of units has no ID
    return [_code(table_at, launch) for launch in launches]


def _rows(page: str) -> list[list[str]]:
    csv.field_size_limit(max(csv.field_size_limit(), len(page)))  # all of a long kernel's counts are one field
    return [row for row in csv.reader(line for line in page.splitlines() if line.startswith('"')) if len(row) > 1]


def _code(table_at: dict[str, dict[str, str]], launch: dict[str, str]) -> list[SassLine]:
    """Addresses differ from run to run, so they become offsets into the kernel, also where a branch names one."""
    executed, samples = (
        {hex(int(at, 0)): int(re.sub(r"\D", "", text) or 0) for at, text in _INSTANCE.findall(launch.get(metric, ""))}
        for metric in METRICS
    )
    texts = next((table_at[at] for at in executed if at in table_at), {})
    start = int(next(iter(texts), "0"), 16)
    offsets = {address: int(address, 16) - start for address in texts}

    def relative(found: re.Match[str]) -> str:
        return hex(offsets[found[0]]) if found[0] in offsets else found[0]

    return [
        SassLine(offsets[at], _ADDRESS.sub(relative, " ".join(text.split())), executed.get(at, 0), samples.get(at, 0))
        for at, text in texts.items()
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
