"""A document as a list of parts, and how to write those as HTML, Markdown and CSV.

A plain str is text, whatever it holds: a name from a recording, a prompt. Only `Marked` text has markup.
"""

import csv
import html
import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import jinja2
from markupsafe import Markup

if TYPE_CHECKING:
    import plotly.graph_objects as go

Row: TypeAlias = dict[str, str]

_EMPTY = ("", "-")
_NUMBER = re.compile(r"-?[\d,]+(\.\d+)?(e[-+]\d+)?%?")
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f\ud800-\udfff]")
# Markup, and the starts of the links that GitHub makes of bare addresses. An underscore inside a word is not markup.
_MARKDOWN = re.compile(r"[\\`*\[\]<>&|~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.", re.IGNORECASE)


class Marked(str):
    """The project's own words, in which backticks enclose code."""


@dataclass(frozen=True)
class Heading:
    level: int
    text: str


@dataclass(frozen=True)
class Paragraph:
    """It starts with the project's own words, so that nothing at the start of a line can be taken for markup."""

    text: str


@dataclass(frozen=True)
class Commands:
    text: str


@dataclass(frozen=True)
class Listing:
    text: str
    language: str


@dataclass(frozen=True)
class Analysis:
    """Room for the author's own words, which only the Markdown form has."""

    subject: str


@dataclass(frozen=True)
class Table:
    name: str  # of its file
    rows: Sequence[Row]

    @property
    def columns(self) -> list[str]:
        """A column with nothing in it is left out."""
        return [name for name in self.rows[0] if any(row[name] not in _EMPTY for row in self.rows)]

    @property
    def numeric_columns(self) -> set[str]:
        return {
            name
            for name in self.columns
            if all(row[name] in _EMPTY or _NUMBER.fullmatch(row[name]) for row in self.rows)
        }


@dataclass(frozen=True)
class Picture:
    name: str  # of its file
    figure: "go.Figure"

    @property
    def caption(self) -> str:
        return html.unescape(re.sub("<[^>]*>", " ", self.figure.layout.title.text or self.name))


Block: TypeAlias = Heading | Paragraph | Commands | Listing | Analysis | Table
Part: TypeAlias = Block | Picture


def code(*names: str, between: str = " ") -> str:
    """Format names as code. If one has an unusual character, which could be markup, all stay plain text."""
    if all(re.fullmatch(r"[\w =/.-]+", name) for name in names):
        return Marked(between.join(f"`{name}`" for name in names))
    return between.join(names)


def _printable(text: str) -> str:
    """Control characters, and halves of characters that UTF-8 cannot hold, are spelled as escapes."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def html_page(parts: Sequence[Part], figures: Mapping[str, str], scripts: Sequence[str] = ()) -> str:
    """One page that needs no network. The first part is its title, and `figures` has each picture's HTML by name."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["text"] = _html_text
    environment.tests["instance"] = isinstance
    environment.globals.update(Heading=Heading, Paragraph=Paragraph, Commands=Commands, Picture=Picture)
    environment.globals.update(Listing=Listing, Analysis=Analysis)
    return environment.get_template("page.html.jinja").render(parts=parts, figures=figures, scripts=scripts)


def _html_text(text: str) -> Markup:
    escaped = html.escape(_printable(text))
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", escaped) if isinstance(text, Marked) else escaped)


def markdown(block: Block) -> str:
    match block:
        case Heading(level, text):
            return f"{'#' * level} {_markdown_text(text)}"
        case Paragraph(text):
            return _markdown_text(text)
        case Commands(text):
            return markdown(Listing(text, "sh"))
        case Analysis(subject):
            return f"### Analysis\n\n*Write here: {_markdown_text(subject)}.*"
        case Listing(text, language):
            fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
            return f"{fence}{language}\n{_printable(text)}\n{fence}"
    names, numeric = block.columns, block.numeric_columns
    rules = ["--:" if name in numeric else "---" for name in names]
    lines = [names, rules, *([_markdown_cell(row[name]) for name in names] for row in block.rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def comma_separated(table: Table) -> str:
    """Numbers lose their commas, and text that a spreadsheet would run as a formula gains a leading apostrophe."""

    def cell(text: str, numeric: bool) -> str:
        if text in _EMPTY:
            return ""
        if numeric:
            return text.replace(",", "")
        text = _printable(text.replace("`", "") if isinstance(text, Marked) else text)
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text

    names, numeric = table.columns, table.numeric_columns
    file = io.StringIO()
    csv.writer(file).writerows([names, *([cell(row[n], n in numeric) for n in names] for row in table.rows)])
    return file.getvalue()


def _markdown_text(text: str) -> str:
    if isinstance(text, Marked):
        return text
    return _MARKDOWN.sub(r"\\\g<0>", _printable(text)).replace("\n", "<br>")


def _markdown_cell(text: str) -> str:
    return text.replace("|", "\\|") if isinstance(text, Marked) else _markdown_text(text)
