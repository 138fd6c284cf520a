"""A headless Chromium draws the figures, and prints the page."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

from plotly.offline import get_plotlyjs

from gpt2lab.errors import LabError
from gpt2lab.report.document import Picture, html_page

_NAMES = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable", "chrome")
_SECONDS = 180
_WIDTH = 960  # of a figure, in pixels
_FLAGS = ("--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking")

# This script leaves nothing in the page but each figure's SVG, as a data URL in a paragraph.
_DRAW = """
addEventListener("load", async () => {
  const urls = [];
  for (const figure of figures) {
    urls.push(await Plotly.toImage(figure, {format: "svg", width, height: figure.layout.height}));
  }
  document.head.replaceChildren();
  document.body.replaceChildren(...urls.map(url => Object.assign(document.createElement("p"), {textContent: url})));
});
"""


def chromium_on_path() -> str | None:
    return next(filter(None, map(shutil.which, _NAMES)), None)


def find_chromium() -> str:
    if found := chromium_on_path():
        return found
    raise LabError(
        f"A PDF, and the figures of a Markdown report, need Chromium, and none of {', '.join(_NAMES)} is on PATH. "
        "Install one, or write a .html report, which needs none."
    )


def draw(pictures: Sequence[Picture]) -> dict[str, str]:
    """Each picture's SVG, by name."""
    if not pictures:
        return {}
    figures = ",".join(picture.figure.to_json() for picture in pictures)  # in which Plotly has escaped every "<"
    page = html_page([], {}, [get_plotlyjs(), f"const width = {_WIDTH}, figures = [{figures}];{_DRAW}"])
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        shown = _open(Path(folder), page, "--dump-dom", f"--virtual-time-budget={1000 * _SECONDS}")
    drawings = re.findall(r"<p>data:image/svg\+xml,([^<]*)</p>", shown)
    if len(drawings) != len(pictures):
        raise LabError("Chromium did not draw the figures. Upgrade it, or write a .html report, which needs none.")
    return {picture.name: unquote(drawing) for picture, drawing in zip(pictures, drawings, strict=True)}


def print_to_pdf(page: str) -> bytes:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        pdf = Path(folder) / "page.pdf"
        _open(Path(folder), page, f"--print-to-pdf={pdf}", "--no-pdf-header-footer", "--generate-pdf-document-outline")
        if not pdf.is_file():
            raise LabError("Chromium did not print the page. Write a .html report, and print that from a browser.")
        return pdf.read_bytes()


def _open(folder: Path, page: str, *flags: str) -> str:
    """Open the page in a fresh profile, and return Chromium's output. As root, it starts only without its sandbox."""
    program, file = find_chromium(), folder / "page.html"
    sandbox = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [program, *_FLAGS, *sandbox, f"--user-data-dir={folder / 'profile'}", *flags, file.as_uri()]
    try:
        file.write_text(page, encoding="utf-8")
        done = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace", timeout=_SECONDS)
    except subprocess.TimeoutExpired:
        problem = f"it took over {_SECONDS} s"
    except OSError as error:
        problem = str(error)
    else:
        if done.returncode == 0:
            return done.stdout
        problem = (done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1]
    raise LabError(f"{program} failed ({problem}). Mend it, or write a .html report, which needs no browser.")
