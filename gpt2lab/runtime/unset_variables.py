"""Keeps the compiler from making up a value for a variable that was never set, so that the emulator sees its use.

The compiler may take any value for such a variable, and then leaves no trace of it: `float best;` followed by
`if (x > best) best = x;` can vanish altogether. So each local variable with no initialiser is given a copy of a
register that nothing has written. Where the variable is always set before its use, the compiler drops that.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from gpt2lab.runtime.host_code import syntax_tree

if TYPE_CHECKING:
    from tree_sitter import Node

HEADER = "gpt2lab/unset.h"
_CONSTRAINTS = {"float": "f", "double": "d", "int": "r", "unsigned": "r", "long": "l", "unsigned long": "l"}
_CONSTRAINTS |= {"long long": "l", "unsigned long long": "l", "short": "h", "unsigned short": "h"}
_BITS = {"h": 16, "f": 32, "r": 32, "d": 64, "l": 64}
_COPY = "{{ .reg .b{bits} unset; mov.b{bits} %0, unset; }}"
_START = "__device__ __forceinline__ void gpt2lab_unset"
# It comes before the source, but after the lab's macros, which may have any plain name.
HEADER_TEXT = "\n".join(
    [
        f"template <class _LabT> {_START}(_LabT&) {{}}",
        *(
            f'{_START}({kind}& _v) {{ asm("{_COPY.format(bits=_BITS[letter])}" : "={letter}"(_v)); }}'
            for kind, letter in _CONSTRAINTS.items()
        ),
        f"{_START}(bool& _v) {{ short _bit; gpt2lab_unset(_bit); _v = _bit; }}",
        f"template <class _LabT, size_t _LabN> {_START}(_LabT (&_v)[_LabN]) {{",
        "  if constexpr (sizeof(_v) <= 512) {",  # a larger array lies in local memory, which the emulator follows
        "#pragma unroll",
        "    for (size_t _i = 0; _i < _LabN; ++_i) gpt2lab_unset(_v[_i]);",
        "  }",
        "}",
    ]
)


class Insertion(NamedTuple):
    file: str
    place: int  # in bytes
    text: bytes


def insertions_for(file: str, text: str, device_words: set[str]) -> list[Insertion]:
    """`device_words` has the macros that may hide a __shared__."""
    found = _marks(syntax_tree(text.encode()))
    return [Insertion(file, place, mark) for place, kind, mark in found if mark and kind.decode() not in device_words]


def inserted(texts: Mapping[str, str], insertions: Iterable[Insertion]) -> dict[str, str]:
    """Every line keeps its number."""
    sources = {file: text.encode() for file, text in texts.items()}
    for file, place, mark in sorted(insertions, reverse=True):
        sources[file] = sources[file][:place] + mark + sources[file][place:]
    return {file: source.decode() for file, source in sources.items()}


def _marks(node: "Node") -> Iterator[tuple[int, bytes, bytes]]:
    """Where each goes, the type that it is for, and its text."""
    if node.type == "function_definition":
        head = (node.text or b"").partition(b"{")[0]
        if re.search(rb"\bconst(?:expr|eval)\b", head):
            return
        yield from _missing_return(node)
    for child in node.named_children:
        if child.type == "declaration" and node.type == "compound_statement":
            declarators, kind = child.children_by_field_name("declarator"), child.child_by_field_name("type")
            # Any further word, such as __shared__, static or a macro, may mean that it is no plain local variable.
            others = [each for each in child.children if each not in declarators and each.type not in (",", ";")]
            if kind and others == [kind] and not child.has_error:
                names = filter(None, map(_unset_name, declarators))
                yield child.end_byte, kind.text or b"", b"".join(b" gpt2lab_unset(%s);" % name for name in names)
        yield from _marks(child)


def _missing_return(function: "Node") -> Iterator[tuple[int, bytes, bytes]]:
    """A function that reaches its end gives the same kind of value as a variable that was never set."""
    kind, declarator, body = map(function.child_by_field_name, ("type", "declarator", "body"))
    if not (kind and declarator and body) or declarator.type != "function_declarator" or function.has_error:
        return
    statements = [each.type for each in body.named_children if each.type != "comment"]
    is_on_device = b"__device__" in (function.text or b"").partition(b"{")[0]
    if is_on_device and kind.text and kind.text not in (b"void", b"auto") and statements[-1:] != ["return_statement"]:
        yield (
            body.end_byte - 1,
            kind.text,
            b"%s _lab; gpt2lab_unset(_lab); return _lab; " % b" ".join(kind.text.split()),
        )


def _unset_name(declarator: "Node") -> bytes | None:
    inner = declarator.child_by_field_name("declarator")
    if declarator.type == "array_declarator" and inner:
        return _unset_name(inner)
    return declarator.text if declarator.type == "identifier" else None
