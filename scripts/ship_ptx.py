"""Write data/ptx.json.xz: all that the lab compiles as it is shipped, for machines with no NVRTC.

Usage: .venv/bin/python -m scripts.ship_ptx [--check]

It notes what the compiler is asked for, as on a machine with no GPU, by the catalogue (every variant, and GPT-2's
presets in the emulator) and by each notebook. A notebook is run again only if its code cells have changed, or
something that it may compile; delete the file to run them all. With --check it writes nothing, needs no NVRTC, and
fails if the file is stale.
"""

import os
import sys
import tempfile

# These come before the imports that read them. There is a process a core, so BLAS gets no threads.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="", PLOTLY_RENDERER="json")

import hashlib
import importlib
import json
import lzma
import multiprocessing
import time
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import gpt2lab
from gpt2lab.files import DATA, KERNELS, NOTEBOOKS, write_files
from gpt2lab.measure import resources
from gpt2lab.measure.estimate import estimator
from gpt2lab.measure.kernel.case import Case, dry_run, teaching_case
from gpt2lab.measure.kernel.check import default_cases
from gpt2lab.model.decoders import start_decoder
from gpt2lab.model.model import shapes_only
from gpt2lab.model.packing import Layout, can_pack
from gpt2lab.model.scoring import score_program
from gpt2lab.model.speculation.rounds import Rounds
from gpt2lab.ops.call import emulator_for, why_not_at, why_not_on
from gpt2lab.ops.catalogue import OPS
from gpt2lab.runtime import compiler, shipped
from gpt2lab.runtime.compiler import count_instructions
from gpt2lab.runtime.emulated import Emulator
from gpt2lab.runtime.kept import Kept
from gpt2lab.runtime.shapes import ShapeDevice
from gpt2lab.runtime.source_text import code_lines
from gpt2lab.runtime.toolkit import nvrtc_version, why_no_compiler
from scripts.execute_notebooks import notebooks_named

PRESETS = ("baseline", "fastest")
PACKED, DRAFTED = ("int8", "int4"), "draft"
CATALOGUE = [*OPS, *PRESETS, *PACKED, DRAFTED]
PROMPT_LENGTHS = (1, 2, 4, 8, 16, 32, 64, 65)  # a matvec is compiled for a number of rows


class Harvest(NamedTuple):
    job: str  # a notebook's file name, or one of the catalogue
    entries: dict[str, dict[str, Any]]
    errors: list[str]
    seconds: float


def rehearse(job: str) -> None:
    """Compile and check an op's or a model's launches, and run none of them."""
    device = ShapeDevice.like(Emulator(), compiles=True)
    if job in PRESETS:
        model = shapes_only(gpt2lab.Config(layers=1), device).using(job)
        for length in PROMPT_LENGTHS:
            model.prefill_program(1, length)
            for sampling in {}, {"temperature": 0.8}:
                model.prompt_program(1, length)
                model.step_program(1, length, **sampling)
        model.logits([0])
        for layout in Layout(1, 64), Layout(2, 32, "padded"), Layout(1, 64, "packed"):
            for rows in PROMPT_LENGTHS[:-1] if layout.kind != "packed" or can_pack(model.planner) else ():
                score_program(model.weights, model.planner, layout, rows)
        decoding = start_decoder(model.weights, model.planner, [np.zeros(2)], 3, logprobs=True, repetition_penalty=2)
        decoding.step_program()
        decoding.slots.collecting(1)
        return
    if job in PACKED:
        model = shapes_only(gpt2lab.Config(layers=1), device).using(weights=job)
        for length in PROMPT_LENGTHS:
            model.prefill_program(1, length)
            model.prompt_program(1, length)
            model.step_program(1, length)
        return
    if job == DRAFTED:
        model = shapes_only(gpt2lab.Config(layers=1), device)
        for temperature in 0, 0.8:
            decoding = start_decoder(model.weights, model.planner, [np.zeros(2)], 32, temperature=temperature)
            Rounds(decoding, decoding, Kept(device)).start(2, 1, has_runners_up=False, follows=False)
        return
    h100 = ShapeDevice("sm_90a", compiles=True)
    for variant in OPS[job].variants:
        for precision in variant.precisions if variant.source else ():
            resources(variant, precision=precision)
            emulator, op = emulator_for(variant), OPS[job]
            real = [Case(variant, op.shape(name), precision) for name in op.real_shapes]
            for case in teaching_case(variant, precision=precision), *default_cases(variant, precision, emulator):
                dry_run(case, emulator)
            for case in real if not why_not_on(variant, h100) else ():  # for `estimate`
                if not why_not_at(variant, case.shape, h100):
                    dry_run(case, h100)


def run_notebook(path: Path) -> list[str]:
    """Run its cells, and say which failed."""
    import ipywidgets
    from IPython.core.interactiveshell import InteractiveShell
    from IPython.utils.capture import capture_output

    shell, errors = InteractiveShell.instance(user_module=ModuleType("notebook")), []
    widgets: list[ipywidgets.Widget] = []
    ipywidgets.Widget.on_widget_constructed(widgets.append)
    with capture_output():
        for number, cell in enumerate(code_cells(path), 1):
            result = shell.run_cell(cell)
            if not result.success:
                errors.append(f"code cell {number}: {result.error_before_exec or result.error_in_exec!r}")
        # A lesson emulates one shape in each precision, and the end of its list has the other precision.
        for widget in widgets:
            if isinstance(widget, ipywidgets.Dropdown) and widget.description == "Shape" and widget.options:
                widget.index = len(widget.options) - 1
    return errors


def code_cells(path: Path) -> list[str]:
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]


def harvest(job: str) -> Harvest:
    """Needs a process in which nothing has been compiled yet."""
    entries, errors, real, start = {}, [], compiler.compiled_outputs, time.perf_counter()

    def noted(request: shipped.Request) -> dict[str, Any]:
        try:
            outputs = real(request)
        except gpt2lab.KernelError as error:
            entries[request.key] = shipped.failure_for(request, error)
            raise
        instructions = count_instructions(outputs["cubin"], outputs["entry"].decode()) if outputs["cubin"] else 0
        entries[request.key] = shipped.entry_for(request, outputs, instructions)
        return outputs

    with (
        mock.patch.object(compiler, "compiled_outputs", noted),
        tempfile.TemporaryDirectory() as empty,
        mock.patch.object(estimator, "cache_folder", lambda: Path(empty)),  # a kept estimate compiles nothing
    ):
        try:
            if job in CATALOGUE:
                rehearse(job)
            else:
                errors = run_notebook(NOTEBOOKS / job)
        except gpt2lab.LabError as error:
            errors = [str(error)]
    return Harvest(job, entries, errors, time.perf_counter() - start)


def harvest_all(jobs: list[str]) -> Iterator[Harvest]:
    with multiprocessing.Pool(min(os.cpu_count() or 1, 8), maxtasksperchild=1) as pool:
        for result in pool.imap_unordered(harvest, jobs):
            print(f"{result.job}: {len(result.entries)} kernels, {result.seconds:.0f} s", *result.errors, sep="\n  ")
            yield result


def notebook_digests(catalogue: set[str]) -> dict[str, dict[str, str]]:
    """Of all that decides what each notebook compiles. The catalogue's keys stand for the declarations."""
    files = [*KERNELS.rglob("*.cu"), *KERNELS.rglob("*.cuh"), *(DATA / "exercises").glob("*.cu")]
    code = sorted(list(code_lines(file.read_text(encoding="utf-8")).values()) for file in files)
    exercises = [file.read_text(encoding="utf-8") for file in sorted((DATA / "exercises").glob("*.toml"))]
    shared = digest([code, exercises, sorted(catalogue)])
    paths = {path.relative_to(NOTEBOOKS).as_posix(): path for path in notebooks_named([])}
    return {name: {"cells": digest(code_cells(path)), "code": shared} for name, path in paths.items()}


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def is_fresh(stored: dict[str, Any] | None, digests: dict[str, str] | None) -> bool:
    """A notebook that compiles nothing does not depend on the kernels."""
    if stored is None or digests is None or stored["failed"]:
        return False
    return stored["cells"] == digests["cells"] and (stored["code"] == digests["code"] or not stored["keys"])


def why_stale() -> str | None:
    """Rehearses the catalogue on the shipped PTX alone."""
    asked, real = set(), shipped.read
    with (
        mock.patch.object(compiler, "why_no_compiler", lambda: "It is hidden."),
        mock.patch.object(shipped, "read", lambda request: asked.add(request.key) or real(request)),
    ):
        for job in CATALOGUE:
            try:
                rehearse(job)
            except gpt2lab.LabError:
                return f"it lacks a kernel of {job}"
    stored, now = shipped.contents()["notebooks"], notebook_digests(asked)
    changed = [name for name in sorted({*stored, *now}) if not is_fresh(stored.get(name), now.get(name))]
    return f"it was not made from the present cells and kernels of {', '.join(changed)}" if changed else None


def write() -> bool:
    """Whether every job ran without an error. What the others compiled is written all the same."""
    version = "{}.{}".format(*nvrtc_version())
    try:
        old = shipped.contents()
    except gpt2lab.LabError:
        old = {}
    results = list(harvest_all(CATALOGUE))
    kernels = {key: entry for result in results for key, entry in result.entries.items()}
    digests = notebook_digests(set(kernels))

    notebooks = {}
    for name, stored in old["notebooks"].items() if old.get("nvrtc") == version else ():
        if is_fresh(stored, digests.get(name)):
            notebooks[name] = stored | digests[name]
            kernels |= {key: old["kernels"][key] for key in stored["keys"]}
    if waiting := [name for name in reversed(digests) if name not in notebooks]:  # the last ones take longest
        for module in "gpt2lab.views", "nbformat":  # seconds that the forked processes then save
            importlib.import_module(module)
    for result in harvest_all(waiting):
        results.append(result)
        kernels |= result.entries
        notebooks[result.job] = digests[result.job] | {"failed": bool(result.errors), "keys": sorted(result.entries)}

    # Like PTX lies together, where the compressor sees it.
    order = sorted(kernels, key=lambda key: (kernels[key].get("entry", ""), len(kernels[key].get("ptx", "")), key))
    contents = {
        "nvrtc": version,
        "notebooks": dict(sorted(notebooks.items())),
        "kernels": {key: kernels[key] for key in order},
    }
    write_files({shipped.FILE: lzma.compress(json.dumps(contents).encode())})
    print(f"{shipped.FILE.name}: {len(kernels)} kernels by NVRTC {version}, {shipped.FILE.stat().st_size:,} bytes")
    return not any(result.errors for result in results)


def main(arguments: list[str]) -> str | None:
    """What went wrong, if anything."""
    if arguments == ["--check"]:
        return (reason := why_stale()) and f"The shipped PTX is stale: {reason}. Run: make refresh"
    if arguments:
        return __doc__
    if reason := why_no_compiler():
        return reason
    return None if write() else "The errors above left the shipped PTX incomplete. Mend them, and run: make ptx"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as empty:
        os.environ["GPT2LAB_DATA"] = empty  # no saved winners or recordings
        sys.exit(main(sys.argv[1:]))
