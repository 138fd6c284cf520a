"""Small mistakes, planted in the shipped kernels one at a time."""

import hashlib
import re
from dataclasses import dataclass

SEED = 0
_WAITS = r"__sync(?:threads|warp)|__threadfence|wait_for_copies<.*>|close_copy_group|sync_\w+|[\w.\[\]>% -]+\.wait"
_WAITS += r"|wait_for_(?:wgmmas|stores)<.*>|close_(?:wgmma|store)_group|publish_shared_writes"
_PLAIN_INCREMENT = "[](unsigned* p, unsigned most) { unsigned old = *p; *p = old < most ? old + 1 : 0; return old; }"
# For each kind of mistake: the share of its places that is tried, and patterns with their replacements.
KINDS = {
    "barrier, fence or wait removed": (1.0, {rf"^(?:{_WAITS})\(.*\);$": ";"}),
    "wait too short": (1.0, {r"wait_for_(copies|wgmmas|stores)<(.+)>": r"wait_for_\1<\2 + 1>"}),
    "wrong phase": (1.0, {r"\.wait\((.+)\);": r".wait((\1) ^ 1);"}),
    "wrong count": (1.0, {r"(arrive_and_expect\(.+)\);": r"\1 - 16);", r"(\]\.init\(.+)\);": r"\1 + 1);"}),
    "atomic made plain": (1.0, {r"atomicInc\(": _PLAIN_INCREMENT + "("}),
    "block index dropped": (1.0, {r"blockIdx\.[xyz]": "0u"}),
    "bound off by one": (0.45, {" < ": " <= ", " <= ": " < ", " >= ": " > ", " > ": " >= ", r"\b([A-Z]) - 1\b": r"\1"}),
    "stride off by one": (0.45, {r"\+= ([^;)]+)\) \{": r"+= \1 + 1) {", r"\* ([A-Z]|stride)\b": r"* (\1 + 1)"}),
}


@dataclass(frozen=True)
class Mutant:
    kind: str
    line: int
    code: str  # what the line becomes
    twin: int  # how many lines before it in the file have the same text
    original: str

    @property
    def change(self):
        """It holds no line number, so it outlives edits elsewhere in the file."""
        change = f"no {self.original}" if self.code == ";" else self.code
        return change + (f" ({self.twin + 1})" if self.twin else "")

    def applied_to(self, text):
        lines = text.split("\n")
        lines[self.line - 1] = self.code
        return "\n".join(lines)


def mutants_of(file, text):
    """Whether a place is tried depends on the seed and on its own text alone."""
    lines = [line.partition("//")[0].strip() for line in text.split("\n")]
    for index, line in enumerate(lines):
        if line.startswith(("#", "static_assert", "constexpr", '"')):
            continue
        for kind, (share, patterns) in KINDS.items():
            for pattern, replacement in patterns.items():
                for found in re.finditer(pattern, line):
                    code = line[: found.start()] + found.expand(replacement) + line[found.end() :]
                    mutant = Mutant(kind, index + 1, code, lines[:index].count(line), line)
                    if hashlib.sha256(f"{SEED} {file}: {mutant.change}".encode()).digest()[0] < 256 * share:
                        yield mutant
