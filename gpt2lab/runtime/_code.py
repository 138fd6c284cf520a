"""CUDA source without its comments."""

import re

LITERAL = r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'"""
LITERAL_OR_COMMENT = re.compile(rf"({LITERAL})|//(?:\\\n|[^\n])*|/\*.*?\*/", re.DOTALL)


def code_lines(text: str) -> dict[int, str]:
    """The lines that hold code, by their numbers, without comments or indentation."""
    code = LITERAL_OR_COMMENT.sub(lambda match: match[1] or " " + "\n" * match[0].count("\n"), text)
    return {number: line.strip() for number, line in enumerate(code.split("\n"), 1) if line.strip()}
