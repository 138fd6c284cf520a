"""Writes a report's files. Nothing is written until all are ready, and nothing is replaced without --force."""

import base64
import html
import os
import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from plotly.offline import get_plotlyjs

from gpt2lab.errors import LabError
from gpt2lab.files import real_path, write_files
from gpt2lab.report.chromium import draw, find_chromium, print_to_pdf
from gpt2lab.report.document import Paragraph, Part, Picture, Table, comma_separated, html_page, markdown

_ENDINGS = (".html", ".pdf", ".md")
_NO_SCRIPTS = "A script draws this figure. In JupyterLab, press Trust HTML above the page."


def check_destination(path: Path, *, force: bool) -> None:
    """Refuse a destination that cannot be written, before any time is spent measuring."""
    ending = path.suffix.lower()
    if ending not in _ENDINGS:
        raise LabError(f"A report's format comes from its ending, and {path} has none of {', '.join(_ENDINGS)}.")
    folder = real_path(path).parent
    if not os.path.isdir(folder) or not os.access(folder, os.W_OK):  # noqa: PTH112  (Path's own may raise)
        raise LabError(f"Cannot write to the folder {folder}. Make it, or name another.")
    if os.path.isdir(path):  # noqa: PTH112
        raise LabError(f"{path} is a folder. Name a file.")
    for each in [path, _folder(path)] if ending == ".md" else [path]:
        if os.path.lexists(each) and not force:
            raise LabError(f"{each} exists, and may hold your edits. Name another file, or replace it with --force.")
    if ending != ".html":
        find_chromium()


def write_report(parts: Sequence[Part], path: Path, *, force: bool) -> list[Path]:
    """The files written, the report itself first."""
    pictures = [part for part in parts if isinstance(part, Picture)]
    match path.suffix.lower():
        case ".html":
            files = {path: _interactive_page(parts).encode()}
        case ".pdf":
            files = {path: print_to_pdf(html_page(parts, _images(draw(pictures))))}
        case _:
            files = _markdown_files(parts, path, draw(pictures))
    check_destination(path, force=force)  # again: minutes may have passed
    try:
        write_files(files)
    except OSError as error:
        raise LabError(f"Cannot write {path}: {error.strerror}. Free some space, or name another file.") from error
    return list(files)


def _interactive_page(parts: Sequence[Part]) -> str:
    """Plotly is in the page, and draws the figures when it opens.

    JupyterLab runs no script of a page until it is trusted. So each figure has a still, or with no Chromium, words.
    """
    pictures = [part for part in parts if isinstance(part, Picture)]
    try:
        stills = _images(draw(pictures))
    except LabError:  # this format needs no browser, and the page says what it lacks
        stills = {}
    options = {
        "full_html": False,
        "include_plotlyjs": False,
        "config": {"displaylogo": False, "showSendToCloud": False},
    }
    figures = {}
    for index, picture in enumerate(pictures):
        still = stills.get(picture.name) or f"<p><b>{html.escape(picture.caption)}.</b> {_NO_SCRIPTS}</p>"
        live = picture.figure.to_html(div_id=f"figure-{index}", **options)
        figures[picture.name] = f"{live}<noscript>{still}</noscript>"
    return html_page(parts, figures, [get_plotlyjs()])


def _images(drawings: dict[str, str]) -> dict[str, str]:
    encoded = {name: base64.b64encode(drawing.encode()).decode() for name, drawing in drawings.items()}
    return {name: f'<img src="data:image/svg+xml;base64,{data}">' for name, data in encoded.items()}


def _folder(path: Path) -> Path:
    return path.with_name(f"{path.stem}-files")


def _markdown_files(parts: Sequence[Part], path: Path, drawings: dict[str, str]) -> dict[Path, bytes]:
    beside: dict[Path, bytes] = {}

    def link(name: str, ending: str, content: bytes) -> str:
        file = _folder(path) / ("-".join(re.findall("[a-z0-9]+", name.lower())) + ending)
        assert file not in beside, f"two parts of the report are named {name}"
        beside[file] = content
        return quote(os.fsencode(f"{file.parent.name}/{file.name}"))

    texts = []
    for part in parts:
        if isinstance(part, Picture):
            caption = markdown(Paragraph(part.caption))
            texts.append(f"![{caption}]({link(part.name, '.svg', drawings[part.name].encode())})")
            continue
        texts.append(markdown(part))
        if isinstance(part, Table):
            texts.append(f"[CSV]({link(part.name, '.csv', comma_separated(part).encode())})")
    return {path: ("\n\n".join(texts) + "\n").encode(), **beside}
