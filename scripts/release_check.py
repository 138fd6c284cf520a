"""Fail unless all that the lab ships of figures, PTX and pictures is of the code as it is now."""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from gpt2lab.measure.recorded.entries import read_file
from gpt2lab.measure.recorded.jobs import gpu_jobs, part_of
from gpt2lab.measure.recorded.recorder import stale_or_missing
from gpt2lab.measure.recorded.recording import read_recording
from gpt2lab.ops.stored.fingerprint import index
from scripts import execute_notebooks, headlines, index_kernels, kernels_doc


def faults_of_recording(path: Path) -> Iterator[str]:
    if wanting := stale_or_missing(gpu_jobs(), read_file(path)[1]):
        parts = " ".join(f"--part {part}" for part in dict.fromkeys(part_of(job.address) for job in wanting))
        yield (
            f"{path.name} has {len(wanting)} stale or missing entries, such as the {wanting[0].kind} of "
            f"{wanting[0].key}. On that GPU, run: gpt2lab record data/recordings --stale-only {parts}"
        )


def faults_of_docs(path: Path) -> Iterator[str]:
    recording = read_recording(path)
    texts = {kernels_doc.PAGE: kernels_doc.page(recording)}
    for page in headlines.PAGES:
        texts[page], left_alone = headlines.rewritten(page, recording)
        yield from left_alone
    for page, text in texts.items():
        if page.read_text(encoding="utf-8") != text:
            yield f"{page.name} does not have the recording's figures. Run: make refresh"


def faults() -> Iterator[str]:
    yield from faults_of_recording(kernels_doc.shipped_recording())
    yield from faults_of_docs(kernels_doc.shipped_recording())
    if index_kernels.wanted_kernels().keys() != index()["kernels"].keys():
        yield "The index of the kernels is stale. Run: make refresh"
    if stale := [path.stem for path in execute_notebooks.notebooks_named([]) if execute_notebooks.is_stale(path)]:
        yield f"The stored pictures of {', '.join(stale)} are stale. Run: make refresh"
    command = [sys.executable, "-m", "scripts.ship_ptx", "--check"]  # it needs a process that has compiled nothing
    checked = subprocess.run(command, cwd=kernels_doc.ROOT, capture_output=True, encoding="utf-8", check=False)
    if checked.returncode != 0:
        yield checked.stderr.strip()


if __name__ == "__main__":
    sys.exit("\n".join(faults()) or None)
