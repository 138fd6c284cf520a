"""Keeps the compiler from making up a value for a variable that was never set, so that the emulator sees its use.

The compiler may take any value for such a variable, and then leaves no trace of it: `float best;` followed by
`if (x > best) best = x;` can vanish altogether. So each local variable with no initialiser is made the output of an
empty `asm`. Where the variable is always set before its use, the compiler drops that. Otherwise the PTX reads a
register that nothing has written.
"""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from gpt2lab.runtime.host_code import syntax_tree

if TYPE_CHECKING:
    from tree_sitter import Node

HEADER = "gpt2lab/unset.h"
_CONSTRAINTS = {"float": "f", "double": "d", "int": "r", "unsigned": "r", "long": "l", "unsigned long": "l"}
_CONSTRAINTS |= {"long long": "l", "unsigned long long": "l", "short": "h", "unsigned short": "h"}
_START = "__device__ __forceinline__ void gpt2lab_unset"
# It comes before the source, but after the lab's macros, which may have any plain name.
HEADER_TEXT = "\n".join(
    [
        f"template <class _LabT> {_START}(_LabT&) {{}}",
        *(f'{_START}({kind}& _v) {{ asm("" : "={letter}"(_v)); }}' for kind, letter in _CONSTRAINTS.items()),
        f"template <class _LabT, size_t _LabN> {_START}(_LabT (&_v)[_LabN]) {{",
        "  if constexpr (sizeof(_v) <= 512) {",  # a larger array lies in local memory, which the emulator follows
        "#pragma unroll",
        "    for (size_t _i = 0; _i < _LabN; ++_i) gpt2lab_unset(_v[_i]);",
        "  }",
        "}",
    ]
)


def with_unset_variables_marked(text: str, device_words: set[str]) -> str:
    """Every line keeps its number. `device_words` has the macros that may hide a __shared__."""
    source = text.encode()
    for end, kind, names in sorted(_declarations(syntax_tree(source)), reverse=True):
        if kind.decode() not in device_words:
            source = source[:end] + b"".join(b" gpt2lab_unset(%s);" % name for name in names) + source[end:]
    return source.decode()


def _declarations(node: "Node") -> Iterator[tuple[int, bytes, list[bytes]]]:
    """Where each statement ends that declares such variables, their type, and their names."""
    if node.type == "function_definition":
        head = (node.text or b"").partition(b"{")[0]
        if re.search(rb"\bconst(?:expr|eval)\b", head):
            return
    for child in node.named_children:
        if child.type != "declaration" or node.type != "compound_statement":
            yield from _declarations(child)
            continue
        declarators, kind = child.children_by_field_name("declarator"), child.child_by_field_name("type")
        # Any further word, such as __shared__, static or a macro, may mean that it is no plain local variable.
        others = [each for each in child.children if each not in declarators and each.type not in (",", ";")]
        if kind and others == [kind] and not child.has_error:
            yield child.end_byte, kind.text or b"", [name for each in declarators if (name := _unset_name(each))]
        yield from _declarations(child)


def _unset_name(declarator: "Node") -> bytes | None:
    inner = declarator.child_by_field_name("declarator")
    if declarator.type == "array_declarator" and inner:
        return _unset_name(inner)
    return declarator.text if declarator.type == "identifier" else None
