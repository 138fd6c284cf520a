"""Write the headline figures of README.md and docs/performance.md from the shipped recording.

Each stands between `<!-- NAME: written by make refresh -->` and `<!-- end -->`. One whose entries the recording lacks
is left as it is.
"""

import re
import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from gpt2lab import LabError
from gpt2lab.measure.recorded.recording import NotRecordedError, Recording, read_recording
from gpt2lab.measure.whole_model.peers import PEER
from gpt2lab.measure.whole_model.workloads import WORKLOADS
from gpt2lab.report.document import Marked, Row, Table, markdown
from scripts.kernels_doc import ROOT, shipped_recording

PAGES = ROOT / "README.md", ROOT / "docs" / "performance.md"

BLOCK = re.compile(r"(<!-- ([\w ]+): written by make refresh -->\n).*?(<!-- end -->)", re.DOTALL)
_ENGINES = {  # the microseconds of llama.cpp and of vLLM, and the floor
    "first token": (None, 5838, None),
    "decode batch 1": (763, 1582, 85),
    "decode batch 8": (1668, 1809, 108),
    "decode batch 32": (2693, 2176, 183),
    "decode batch 256": (None, 5965, 888),
    "ragged": (None, 1_564_198, None),
}
_PEER_KERNELS = {
    "sdpa/FLASH_ATTENTION": ("Flash attention, 4 x 12 heads x 1024", "attention `flash`"),
    "sdpa/CUDNN_ATTENTION": ("cuDNN attention, the same", "attention `flash_hopper`"),
    "torch/cross_entropy": ("Cross-entropy, 4,096 rows of 50,257", "classifier `block`"),
}


def speed(recording: Recording, names: Iterable[str] = WORKLOADS) -> str:
    """A workload that the peer does not run has no speedup."""
    times, peers = recording.workloads, recording.peers
    if WORKLOADS.keys() - times.keys() or not any(name.startswith(f"{PEER}/") for name in peers):
        raise NotRecordedError("the parts workloads and peer-model")
    rows: list[Row] = []
    for name in names:
        time, peer = times[name], peers.get(f"{PEER}/{name}")
        rows.append(
            {
                "GPT-2 124M in float16": WORKLOADS[name].title,
                "gpt2lab, us": f"{time.microseconds:,.{int(time.microseconds < 1e4)}f}",
                "Spread": f"{time.spread:,.{int(time.microseconds < 1e4)}f}",
                "PyTorch, us": f"{peer.microseconds:,.1f}" if peer else "-",
                "Speedup": f"{peer.microseconds / time.microseconds:.2f}" if peer else "-",
                "Stale": "stale" if time.stale else "",
            }
        )
    version = next(time.pytorch for name, time in peers.items() if name.startswith(f"{PEER}/")).partition("+")[0]
    origin = f"Recorded: {recording.gpu}, against PyTorch {version} under `torch.compile` in a CUDA graph."
    return f"{markdown(Table('speed', rows))}\n\n{origin}"


def engines(recording: Recording) -> str:
    """The other engines' times are not in a recording: docs/performance.md gives their versions and method."""
    if _ENGINES.keys() - recording.workloads.keys():
        raise NotRecordedError("the part workloads")
    rows: list[Row] = []
    for name, others in _ENGINES.items():
        own = recording.workloads[name]
        times = zip(("gpt2lab, recorded", "llama.cpp", "vLLM", "Floor"), (own.microseconds, *others), strict=True)
        cells = {engine: f"{time:,.0f}" if time else "-" for engine, time in times}
        rows.append({"us": WORKLOADS[name].title, **cells, "Stale": "stale" if own.stale else ""})
    return markdown(Table("engines", rows))


def graph_decoder(recording: Recording) -> str:
    study = recording.decode_study
    stale = " (stale)" if study.stale else ""
    return f'With `decoder="graph"`, a token at batch 1 takes {study.decoders["graph"]:,.1f} us{stale}.'


def peer_kernels(recording: Recording) -> str:
    peers = recording.peers
    if _PEER_KERNELS.keys() - peers.keys():
        raise NotRecordedError("the part peer-kernels")
    rows: list[Row] = [
        {"PyTorch's kernel, in float16": title, "us": f"{peers[name].microseconds:,.1f}", "The lab's": Marked(own)}
        for name, (title, own) in _PEER_KERNELS.items()
    ]
    return markdown(Table("peers", rows))


WRITERS: dict[str, Callable[[Recording], str]] = {
    "speed": speed,
    "headlines": partial(speed, names=["first token", "decode batch 1", "decode batch 32", "prefill 4x1024"]),
    "engines": engines,
    "graph decoder": graph_decoder,
    "peer kernels": peer_kernels,
}


def rewritten(page: Path, recording: Recording) -> tuple[str, list[str]]:
    """The page's text with the recording's figures, and what was left alone and why."""
    left = []

    def write(block: re.Match[str]) -> str:
        try:
            return f"{block[1]}\n{WRITERS[block[2]](recording)}\n\n{block[3]}"
        except NotRecordedError as error:
            left.append(f"{page.name} keeps its earlier figures of {block[2]}. The recording lacks: {error}")
            return block[0]

    return BLOCK.sub(write, page.read_text(encoding="utf-8")), left


if __name__ == "__main__":
    try:
        shipped = read_recording(shipped_recording())
    except LabError as error:
        sys.exit(str(error))
    for path in PAGES:
        text, notes = rewritten(path, shipped)
        path.write_text(text, encoding="utf-8", newline="\n")
        for note in notes:
            print(note, file=sys.stderr)
