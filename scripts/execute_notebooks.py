"""Execute notebooks in place, and store a still picture of each figure, so that they can be read on GitHub.

Usage: .venv/bin/python -m scripts.execute_notebooks [--stale | NOTEBOOK ...]

A notebook is a path, or the start of a name in notebooks/, such as 06; the default is all of them. --stale takes
those whose cells, or the kernels, or the shipped recordings, have changed since they last ran. The pictures are made by
kaleido, with a Chromium or Chrome from PATH. A notebook that fails, or is too large, stays as it was.
"""

import ast
import asyncio
import base64
import io
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, CellTimeoutError, DeadKernelError
from nbformat import NotebookNode
from PIL import Image

from gpt2lab.ops.stored.fingerprint import digest
from gpt2lab.report.chromium import chromium_on_path

ROOT = Path(__file__).resolve().parent.parent
PLOTLY, WIDGET = "application/vnd.plotly.v1+json", "application/vnd.jupyter.widget-view+json"
MOST_BYTES = 400_000
WIDTH = 960
SCALES = 1.5, 1.25, 1  # the sharpest that fits is kept


class Refused(Exception):
    """The notebook is not fit to store."""


def notebooks_named(names: list[str]) -> list[Path]:
    every = sorted((ROOT / "notebooks").glob("*.ipynb")) + sorted(ROOT.glob("notebooks/advanced/*.ipynb"))
    found = []
    for name in names:
        matches = [Path(name)] if Path(name).is_file() else [path for path in every if path.name.startswith(name)]
        if not matches:
            sys.exit(f"There is no notebook {name}. Choose from: {', '.join(path.stem for path in every)}.")
        found += matches
    return found or every


def inputs_hash(notebook: NotebookNode) -> str:
    """Of what its outputs show. A listing shows a kernel's comments too."""
    files = [*ROOT.glob("kernels/**/*.cu*"), *ROOT.glob("data/recordings/*.json")]
    texts = [file.read_text(encoding="utf-8") for file in sorted(files)]
    return digest([cell.source for cell in notebook.cells if cell.cell_type == "code"], texts)


def is_stale(path: Path) -> bool:
    notebook = nbformat.read(path, as_version=4)
    return notebook.metadata.get("gpt2lab_inputs") != inputs_hash(notebook)


async def execute(notebook: NotebookNode, folder: Path) -> None:
    """Run each cell, and replace each widget that it shows with what the widget holds at the cell's end."""

    async def freeze(cell: NotebookNode, **_: Any) -> None:
        outputs = []
        for output in cell.outputs:
            if WIDGET in output.get("data", {}):
                outputs += await widget_parts(client, output.data[WIDGET]["model_id"])
            elif "gpt2lab_stand_in" in output.get("metadata", {}):  # words for a widget whose kernel has gone
                continue
            elif output.get("name") != "stderr":  # progress bars and warnings belong to one run on one machine
                outputs.append(output)
        cell.outputs = outputs

    client = NotebookClient(
        notebook,
        timeout=600,
        store_widget_state=False,
        record_timing=False,
        coalesce_streams=True,
        resources={"metadata": {"path": str(folder)}},
        on_cell_executed=freeze,
    )
    await client.async_execute(env={**os.environ, "PLOTLY_RENDERER": "plotly_mimetype"})
    notebook.metadata.pop("widgets", None)
    notebook.metadata.language_info = {"name": "python"}
    notebook.metadata.gpt2lab_inputs = inputs_hash(notebook)


async def widget_parts(client: NotebookClient, model_id: str) -> list[NotebookNode]:
    question = f"__import__('importlib').import_module('gpt2lab.views.still').parts({model_id!r})"
    request = client.kc.execute("", silent=True, user_expressions={"parts": question})
    answer = (await client.async_wait_for_reply(request))["content"]["user_expressions"]["parts"]
    if answer["status"] != "ok":
        raise Refused(f"a widget has no still picture: {answer['ename']}: {answer['evalue']}")
    bundles = json.loads(ast.literal_eval(answer["data"]["text/plain"]))
    return [nbformat.from_dict({"output_type": "display_data", "data": each, "metadata": {}}) for each in bundles]


async def with_stills(notebook: NotebookNode, browser: str) -> str:
    """The notebook's text, with a picture in place of each Plotly figure. One browser draws them all."""
    import kaleido

    outputs = [each for cell in notebook.cells for each in cell.get("outputs", []) if PLOTLY in each.get("data", {})]
    figures = [json.loads(json.dumps(output.data[PLOTLY])) for output in outputs]
    async with kaleido.Kaleido(path=browser, mathjax=False, timeout=120) as renderer:
        for scale in SCALES:
            for output, figure in zip(outputs, figures, strict=True):
                layout = figure["layout"]
                size = {"width": layout.get("width", WIDTH), "height": layout.get("height", 450)}
                picture = await renderer.calc_fig(figure, opts={"format": "png", "scale": scale, **size})
                title = layout.get("title", {}).get("text", "A figure")
                output.data = {"image/png": base64.b64encode(compressed(picture)).decode(), "text/plain": title}
                output.metadata = {"image/png": {"width": size["width"]}}
            text = nbformat.writes(nbformat.from_dict(notebook)) + "\n"
            if len(text.encode()) < MOST_BYTES:
                return text
    raise Refused(f"it would have {len(text.encode()):,} bytes, and the most is {MOST_BYTES:,}. Show less.")


def compressed(picture: bytes) -> bytes:
    """A plot has few colours, and with a palette takes a third of the bytes."""
    file = io.BytesIO()
    image = Image.open(io.BytesIO(picture)).convert("RGB")
    image.quantize(128, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(file, "PNG", optimize=True)
    return file.getvalue()


async def refresh(path: Path, browser: str) -> str:
    notebook = nbformat.read(path, as_version=4)
    start = time.perf_counter()
    await execute(notebook, path.parent)
    seconds = time.perf_counter() - start
    text = await with_stills(notebook, browser)
    for folder in ROOT, Path.home():
        if len(folder.parts) > 1 and f"{folder}/" in text:
            raise Refused(f"an output names {folder}, a folder of this machine.")
    draft = path.with_name(f".{path.name}.draft")
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)
    return f"ran in {seconds:.0f} s, {len(text.encode()) / 1000:.0f} KB"


def main(names: list[str]) -> int:
    paths = list(filter(is_stale, notebooks_named([]))) if names == ["--stale"] else notebooks_named(names)
    browser = chromium_on_path()
    if browser is None:
        sys.exit("The pictures need Chromium or Chrome on PATH. On Debian: apt-get install chromium")
    failed = False
    for path in paths:
        try:
            print(f"{path.name}: {asyncio.run(refresh(path, browser))}", flush=True)
        except (Refused, CellExecutionError, CellTimeoutError, DeadKernelError) as error:
            print(f"{path.name} is unchanged, because {error}", file=sys.stderr)
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
