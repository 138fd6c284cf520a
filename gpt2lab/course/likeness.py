"""Tells whether an answer is one of the lab's kernels, whatever was done to its names, comments and layout.

A source is cut into pieces in two ways, neither of which a renaming changes. Overlapping runs of tokens tell apart
kernels that differ in one index. Statements, taken as bags of tokens, stay the same under other types, casts and orders
of operands. The answer is a copy if it holds most of a kernel's pieces of either kind, among any others.
"""

import re
from collections import Counter
from functools import lru_cache

from gpt2lab.ops.catalogue import op_of
from gpt2lab.ops.variant import Variant
from gpt2lab.runtime.compiler import project_headers
from gpt2lab.runtime.source_text import code_lines

_RUN = 12  # tokens
_MOST = 0.8
_LEAST_EVIDENCE = 50  # tokens of statements. Honest work may well have fewer in common with a kernel
_TOKEN = re.compile(r"\d+\.\w*|\w+|\S")
_DECORATION = re.compile(r'^#\s*(?:include|pragma).*|extern\s*"C"|\b(?:const|inline|static|__forceinline__)\b|[{}]')
_OPERATOR = re.compile(r"\W|__\w+|(?:thread|block)Idx|(?:block|grid)Dim|for|while|if|else|return")
_NO_STATEMENT = re.compile(r"^#.*|\b(?:static_assert|__global__)\b[^;{]*|extern\s*\"C\"", re.MULTILINE)
_STYLE = re.compile(
    r"[()]|const(?:expr)?|inline|static|__(?:forceinline|restrict)__|auto|bool|int|unsigned|long|size_t|float|half|Real|Out"
)

Pieces = frozenset[tuple[object, ...]]


def shipped_original(answer: Variant, starter: Variant) -> Variant | None:
    """The shipped variant that the answer is a copy of. What the starter has of it already is no evidence."""
    if answer.source is None:
        return None
    texts = answer.source, *project_headers(answer.source, answer.file).values()  # it may include the kernel whole
    copies = []
    for cut, least in (_runs, 0), (_statements, _LEAST_EVIDENCE):
        held, given = frozenset().union(*map(cut, texts)), cut(starter.source or "")
        for each in op_of(answer).variants:
            theirs = cut(each.source or "")
            new = theirs - given
            most = _MOST if new else 1  # where it is the starter, any change makes it the student's
            if theirs and len(new) >= least and all(len(part & held) >= most * len(part) for part in (theirs, new)):
                copies.append((len(theirs & held) / len(theirs), cut is _runs, len(theirs), each))
    return max(copies, key=lambda copy: copy[:3])[3] if copies else None


def is_mostly(source: str, original: Variant) -> bool:
    theirs = _runs(original.source or "")
    return len(theirs & _runs(source)) >= _MOST * len(theirs)


@lru_cache(maxsize=64)
def _runs(source: str) -> Pieces:
    """Within a run, a name stands for the place where it first occurs."""
    tokens = [token for line in code_lines(source).values() for token in _TOKEN.findall(_DECORATION.sub(" ", line))]
    fixed = {token for token in tokens if token[0].isdigit() or _OPERATOR.fullmatch(token)}
    runs = (tokens[start : start + _RUN] for start in range(len(tokens) - _RUN + 1))
    return frozenset(tuple(token if token in fixed else run.index(token) for token in run) for run in runs)


@lru_cache(maxsize=64)
def _statements(source: str) -> Pieces:
    """A statement is its operators, and how often each of its names occurs. It gives a piece for each token."""
    code = _NO_STATEMENT.sub(" ", "\n".join(code_lines(source).values()))
    code = re.sub(r"\bstatic_cast\s*<[\w\s]*>", " ", code).replace(">", "<")
    seen, pieces = Counter[object](), set()
    for statement in re.split(r"[;{}]", code):
        tokens = [token for token in _TOKEN.findall(statement) if not _STYLE.fullmatch(token)]
        operators = sorted(filter(_OPERATOR.fullmatch, tokens))
        names = Counter(token for token in tokens if not _OPERATOR.fullmatch(token))
        bag = *operators, *sorted(names.values())
        seen[bag] += 1
        pieces |= {(bag, seen[bag], place) for place in range(len(tokens))}
    return frozenset(pieces)
