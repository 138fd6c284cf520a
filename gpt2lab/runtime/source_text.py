"""Reads CUDA source: its code without the comments, and the places where it names a header."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

LITERAL = r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'"""
LITERAL_OR_COMMENT = re.compile(rf"({LITERAL})|//(?:\\\n|[^\n])*|/\*.*?\*/", re.DOTALL)


def code_lines(text: str) -> dict[int, str]:
    """The lines that hold code, by their numbers, without comments or indentation."""
    code = LITERAL_OR_COMMENT.sub(lambda match: match[1] or " " + "\n" * match[0].count("\n"), text)
    return {number: line.strip() for number, line in enumerate(code.split("\n"), 1) if line.strip()}


_DIRECTIVE = re.compile(r"^[^\S\n]*#[^\n]*", re.MULTILINE)
_NAME = r'"[^"\n]+"|<[^<>\n]+>'
_INCLUDE = re.compile(rf"(?:^\s*#\s*include(?:_next)?\b|\b__has_include\s*\()\s*(?:({_NAME})|(\w.*))")

_MARK = "included through a macro"
_QUOTE = "#define GPT2LAB_QUOTE(...) #__VA_ARGS__\n#define GPT2LAB_EXPAND(...) GPT2LAB_QUOTE(__VA_ARGS__)\n"
_REPORT = re.compile(rf'{_MARK} (\d+) (?:\\?"(.+?)\\?"|(<.+?>))"')


class Include(NamedTuple):
    """`spelling` keeps its quotes or angle brackets. The text has it from `start` on."""

    spelling: str
    start: int


class Includes(NamedTuple):
    written: tuple[Include, ...]  # in any branch of an #if
    through_macro: bool  # whether it also has an include such as `#include HEADER`
    in_macros: tuple[str, ...]  # whatever its macros hold that looks like a header's name


@lru_cache(maxsize=512)
def includes_of(text: str) -> Includes:
    directives = list(_DIRECTIVE.finditer(_code(text)))
    found = [(directive.start(), match) for directive in directives for match in _INCLUDE.finditer(directive[0])]
    macros = [directive[0] for directive in directives if re.match(r"\s*#\s*define\b", directive[0])]
    return Includes(
        written=tuple(Include(match[1], start + match.start(1)) for start, match in found if match[1]),
        through_macro=any(match[2] for _, match in found),
        in_macros=tuple(name for macro in macros for name in re.findall(_NAME, macro)),
    )


def renamed(text: str, names: Mapping[str, str]) -> str:
    """The text with a new name for each include whose spelling is in `names`. Every line keeps its number."""
    for spelling, start in reversed(includes_of(text).written):
        if spelling in names:
            text = f'{text[:start]}"{names[spelling]}"{text[start + len(spelling) :]}'
    return text


def macro_probe(text: str, number: int) -> str:
    """The text's directives alone, and a failing assertion that spells out each include through a macro."""
    lines = [_QUOTE]
    for directive in _DIRECTIVE.findall(_code(text)):
        if (match := _INCLUDE.search(directive)) and match[2]:
            macro = match[2].partition(")")[0] if "__has_include" in match[0] else match[2]
            lines.append(f'static_assert(false, "{_MARK} {number} " GPT2LAB_EXPAND({macro}));;')
        lines.append(directive)
    return "\n".join(lines) + "\n"


def probed_includes(log: str) -> list[tuple[int, str]]:
    """From the compiler's log of `macro_probe`s: each probe's number, with a spelling that it included."""
    return [(int(number), angled or f'"{quoted}"') for number, quoted, angled in _REPORT.findall(log)]


def _code(text: str) -> str:
    """Comments and continued line breaks become spaces, so that every character keeps its place."""
    joined = re.sub(r"\\\r?\n|^\ufeff", lambda match: " " * len(match[0]), text)
    return LITERAL_OR_COMMENT.sub(lambda match: match[1] or " " * len(match[0]), joined)
