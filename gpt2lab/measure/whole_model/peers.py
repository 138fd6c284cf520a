"""Time the PyTorch peers in a process of their own, so that PyTorch never enters the lab's."""

import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import msgspec

from gpt2lab.errors import LabError
from gpt2lab.install import install_command

PEER_PARTS = ("ceilings", "ops", "hf", "graph", "compile")
PEER = "compile+graph"  # the one that speedups are taken against. Its times are named "compile+graph/WORKLOAD"

_SCRIPT = Path(__file__).with_name("torch_peers.py")
_LINES_SHOWN = 20  # of the error output of a run that fails


@dataclass(frozen=True, kw_only=True)
class PeerTime:
    name: str  # such as "compile+graph/decode batch 1"
    microseconds: float  # the median
    rates: dict[str, float]  # "gb_s", "tflops" or "tokens_s", where one applies
    gpu: str
    pytorch: str  # its version


def time_peers(parts: Sequence[str] = ("compile",)) -> dict[str, PeerTime]:
    """The times by their names. The part "compile" takes a minute or two."""
    if not parts or any(part not in PEER_PARTS for part in parts):
        raise LabError(f"parts must be a list of one or more of {', '.join(PEER_PARTS)}, not {parts!r}.")
    for package in ("torch", "transformers") if "hf" in parts else ("torch",):
        if find_spec(package) is None:
            raise LabError(f"The peers need {package}, from the extra `peers`. Run: {install_command('peers')}")

    # -P keeps the script's own folder, and so the lab's modules, off its import path.
    command = [sys.executable, "-P", str(_SCRIPT), *parts]
    finished = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace", check=False)
    if finished.returncode != 0:
        *earlier, last = finished.stderr.strip().splitlines()[-_LINES_SHOWN:] or [""]
        raise LabError("\n".join([f"The peers stopped with status {finished.returncode}: {last}", *earlier]))
    lines = [line for line in finished.stdout.splitlines() if line.startswith('{"name"')]
    return {time.name: time for time in (msgspec.json.decode(line, type=PeerTime) for line in lines)}
