"""Finds the host code that NVRTC has complained of, and blanks it. Every line keeps its number."""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from gpt2lab.runtime.source_text import LITERAL, code_lines

if TYPE_CHECKING:
    from tree_sitter import Node, Parser

_DEVICE_WORDS = ("__global__", "__device__", "__constant__", "__shared__", "__managed__")
_DEVICE_LAMBDA = re.compile(r"\]\s*(?:__host__\s+)?__device__")  # which a host function may hold
_MACRO = re.compile(r"^#\s*define\s+(\w+)(.*)", re.MULTILINE)
# The nodes that hold declarations side by side. In a class, only a function can go without changing the layout.
_LISTS = {"namespace_definition", "linkage_specification", "declaration_list"}
_LISTS |= {"preproc_if", "preproc_ifdef", "preproc_else", "preproc_elif"}
_DECLARATIONS = ("_definition", "declaration", "_specifier", "_instantiation")  # how their nodes' types end
_MACRO_CALL = re.compile(rb"[A-Z][A-Z0-9_]*\s*\(")
_CONDITIONAL = re.compile(
    rb"(^[ \t]*#[ \t]*if[^\n]*)([^#]*)(^[ \t]*#[ \t]*else[^#]*#[ \t]*endif)", re.MULTILINE
)  # with no directive inside
_DIRECTIVE = re.compile(rb"(^[ \t]*#(?:[^\n]*\\\r?\n)*[^\n]*)|[^\n]", re.MULTILINE)


class Blanked(NamedTuple):
    text: str
    names: dict[str, range]  # what the blanked code declared, with its lines


class Marks(NamedTuple):
    """What keeps a declaration from being blanked."""

    words: set[str]  # those of `device_words`
    only_kernel: str | None = None  # with a name, every other kernel may go

    def keep(self, node: "Node") -> bool:
        code = re.sub(LITERAL, "", " ".join(code_lines((node.text or b"").decode()).values()))
        words = set(re.findall(r"\w+", _DEVICE_LAMBDA.sub("", code)))
        is_other_kernel = self.only_kernel and "__global__" in words and self.only_kernel not in words
        return not is_other_kernel and not self.words.isdisjoint(words)


def device_words(texts: Iterable[str]) -> set[str]:
    """The words that mark device code: CUDA's own, and the macros that hold one."""
    code = "\n".join(line for text in texts for line in code_lines(re.sub(r"\\\r?\n", " ", text)).values())
    words, macros = set(_DEVICE_WORDS), [(name, set(re.findall(r"\w+", body))) for name, body in _MACRO.findall(code)]
    while more := {name for name, body in macros if body & words} - words:
        words |= more
    return words


def without_host_code(text: str, lines: Iterable[int], marks: Marks) -> Blanked:
    """Blank each declaration that has one of these lines, unless `marks` keep it as device code."""
    source, names = bytearray(text.encode()), {}
    root = syntax_tree(bytes(source))
    found = {node.id: node for line in lines for node in _host_declarations(root, line - 1, marks)}
    for node in sorted(found.values(), key=lambda each: -each.start_byte):
        old = bytes(source[node.start_byte : node.end_byte])
        head = old.partition(b"{")[0]
        if _is_function(node) and re.search(rb"\bconstexpr\b", head) and b"__host__" not in head:
            new = re.sub(rb"\bconstexpr\b", b"__host__ __device__ constexpr", old, count=1)  # it may size an array
        else:
            new = _DIRECTIVE.sub(lambda match: match[1] or b" ", old)
            names[_declared_name(node)] = range(node.start_point.row + 1, node.end_point.row + 2)
        source[node.start_byte : node.end_byte] = new
    return Blanked(source.decode(), names)


def syntax_tree(source: bytes) -> "Node":
    return _parser().parse(_CONDITIONAL.sub(_parsable, source)).root_node


def _parsable(conditional: re.Match[bytes]) -> bytes:
    """Where each branch of an #if opens the same block, the parser must see only one."""
    start, first, others = conditional.groups()
    if first.count(b"{") == first.count(b"}"):
        return conditional[0]
    return re.sub(rb"[^\n]", b" ", start) + first + re.sub(rb"[^\n]", b" ", others)


def _host_declarations(parent: "Node", row: int, marks: Marks) -> Iterator["Node"]:
    for node in parent.named_children:
        is_here = node.start_point.row <= row <= node.end_point.row
        if not is_here:
            continue
        if node.type in _LISTS:
            yield from _host_declarations(node, row, marks)
        elif methods := [each for each in _methods(node) if each.start_point.row <= row <= each.end_point.row]:
            yield from (each for each in methods if not marks.keep(each))
        elif (node.type.endswith(_DECLARATIONS) or _MACRO_CALL.match(node.text or b"")) and not marks.keep(node):
            yield node


def _methods(node: "Node") -> Iterator["Node"]:
    """The functions that a class defines or declares."""
    for child in node.named_children if not _is_function(node) else ():
        if node.type == "field_declaration_list" and (_is_function(child) or _declares_function(child)):
            yield child
        else:
            yield from _methods(child)


def _is_function(node: "Node") -> bool:
    inner = node.named_children[-1] if node.type == "template_declaration" else node
    return inner.type == "function_definition"


def _declares_function(node: "Node") -> bool:
    """A pointer to a function, which takes room in its class, has brackets around its name."""
    inner = node.children[-1] if node.type == "reference_declarator" else node.child_by_field_name("declarator")
    if inner and node.type == "function_declarator":
        return inner.type != "parenthesized_declarator"
    return inner is not None and _declares_function(inner)


def _declared_name(node: "Node") -> str:
    if node.type == "template_declaration":
        return _declared_name(node.named_children[-1])
    inner = node.child_by_field_name("declarator") or node.child_by_field_name("name")
    return _declared_name(inner) if inner else (node.text or b"").decode()


@cache
def _parser() -> "Parser":
    import tree_sitter
    import tree_sitter_cuda

    return tree_sitter.Parser(tree_sitter.Language(tree_sitter_cuda.language()))
