"""Tells whether an answer is one of the lab's kernels, whatever was done to its names, comments and layout.

A source is cut into overlapping runs of tokens. Within a run, a name stands for the place where it first occurs, so
a renaming changes no run. The answer is a copy if it holds most of a kernel's runs, in any order and among any others.
"""

import re
from functools import lru_cache

from gpt2lab.ops.catalogue import op_of
from gpt2lab.ops.variant import Variant
from gpt2lab.runtime.compiler import project_headers
from gpt2lab.runtime.source_text import code_lines

_RUN = 12  # tokens
_MOST = 0.8
_TOKEN = re.compile(r"\w+(?:\.\d\w*)?|\S")
_DECORATION = re.compile(r'^#\s*(?:include|pragma).*|extern\s*"C"|\b(?:const|inline|static|__forceinline__)\b|[{}]')
_FIXED = re.compile(r"\W|\d.*|__\w+|(?:thread|block)Idx|(?:block|grid)Dim|for|while|if|else|return")

Runs = frozenset[tuple[str | int, ...]]


def shipped_original(answer: Variant, starter: Variant) -> Variant | None:
    """The shipped variant that the answer is a copy of. What the starter has of it already is no evidence."""
    if answer.source is None:
        return None
    texts = answer.source, *project_headers(answer.source, answer.file).values()  # it may include the kernel whole
    held, given = frozenset().union(*map(_runs, texts)), _runs(starter.source or "")
    copies = []
    for each in op_of(answer).variants:
        theirs = _runs(each.source or "")
        most = _MOST if theirs - given else 1  # where it is the starter, any change makes it the student's
        if theirs and all(len(runs & held) >= most * len(runs) for runs in (theirs, theirs - given)):
            copies.append((len(theirs & held) / len(theirs), len(theirs), each))
    return max(copies, key=lambda copy: copy[:2])[2] if copies else None


def is_mostly(source: str, original: Variant) -> bool:
    theirs = _runs(original.source or "")
    return len(theirs & _runs(source)) >= _MOST * len(theirs)


@lru_cache(maxsize=64)
def _runs(source: str) -> Runs:
    tokens = [token for line in code_lines(source).values() for token in _TOKEN.findall(_DECORATION.sub(" ", line))]
    fixed = set(filter(_FIXED.fullmatch, tokens))
    runs = (tokens[start : start + _RUN] for start in range(len(tokens) - _RUN + 1))
    return frozenset(tuple(token if token in fixed else run.index(token) for token in run) for run in runs)
