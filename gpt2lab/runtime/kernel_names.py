"""Which kernels a source has, and the C++ name of the one that is meant, with its template's arguments."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from gpt2lab.errors import KernelError
from gpt2lab.runtime.source_text import LITERAL, code_lines

_BRACKETS = r"\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)"
_TEMPLATE = re.compile(r"\btemplate\s*<((?:[^<>]|<[^<>]*>)*)>")
_KERNEL = re.compile(
    rf"(?:{_TEMPLATE.pattern}[^;{{}}]*?)?\b__global__\b(?:[^;{{}}()]|\b__\w+__\s*{_BRACKETS})*?"
    rf"\b(?!__\w+__\b)(\w+)\s*({_BRACKETS})"
)


class Declared(NamedTuple):
    template: tuple[str, ...]  # each of its parameters as it is written, such as "int TILE = 32"
    parameters: tuple[str, ...]  # the same for the kernel's own, such as "const float* x"


@lru_cache(maxsize=512)
def kernels_in(source: str) -> dict[str, Declared]:
    """By name. One that a macro declares is not found."""
    found = _KERNEL.findall(_code(source))
    return {
        name: Declared(split_at_commas(template), split_at_commas(parameters[1:-1]))
        for template, name, parameters in found
    }


def name_of(parameter: str) -> str:
    """Of a parameter as it is written."""
    words = re.findall(r"\w+", re.sub(r"\[.*|=.*", "", parameter))
    return words[-1] if words else ""


def plain_name(kernel: str) -> str:
    """Without its namespaces and its template's arguments."""
    return kernel.partition("<")[0].rpartition("::")[2].strip()


def qualified(source: str, kernel: str) -> str:
    """The name with the namespaces that the kernel is declared in, unless it has some already."""
    if "namespace" not in source or "::" in kernel.partition("<")[0]:
        return kernel
    code, scopes = _code(source), [""]
    if code.count("{") != code.count("}"):  # an #if or a macro hides where the namespaces end
        return kernel
    end = next((each.end() for each in _KERNEL.finditer(code) if each[2] == plain_name(kernel)), 0)
    for brace in re.finditer(r"(?:\bnamespace\s+([\w:]+)\s*)?\{|\}", code[:end]):
        scopes = scopes[:-1] if brace[0] == "}" else [*scopes, brace[1]]
    return "::".join([*filter(None, scopes), kernel])


def _code(source: str) -> str:
    """In one line, without directives, comments and strings."""
    lines = code_lines(re.sub(r"(?m)^[ \t]*#(?:.*\\\r?\n)*.*", "", source)).values()
    return re.sub(LITERAL, '""', " ".join(lines))


def instance(source: str, name: str, defines: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """The name with a template's arguments, and the defines that are left as macros.

    A template's parameter takes the define of its name, and a type with no such define is `Real`.
    """
    plain, bracket, given = name.partition("<")
    kernels = kernels_in(source) if "template" in source else {}
    if not any(each.template for each in kernels.values()):
        return name, dict(defines)
    taken = {name_of(each) for match in _TEMPLATE.findall(source) for each in split_at_commas(match)}
    macros = {key: value for key, value in defines.items() if key not in taken}
    if not (declared := kernels.get(plain_name(name))) or not declared.template:
        return name, macros
    if bracket:
        return (
            f"{plain}<{re.sub(r'[A-Za-z_][A-Za-z_0-9]*', lambda word: str(defines.get(word[0], word[0])), given)}",
            macros,
        )

    arguments = []
    for parameter in declared.template:
        key, default = name_of(parameter), parameter.partition("=")[2].strip()
        is_type = parameter.startswith(("typename", "class"))
        value = defines.get(key, defines.get("Real") if is_type and not default else default or None)
        if value is None:
            raise KernelError(
                f"{name} is a template, and nothing gives its {key} a value. Name it with its arguments, as in "
                f"{name}<{', '.join(map(name_of, declared.template))}>, or in a kernel file use --set {key}=VALUE."
            )
        arguments.append(str(value))
    return f"{name}<{', '.join(arguments)}>", macros


def split_at_commas(text: str) -> tuple[str, ...]:
    """At the commas that are in no brackets."""
    parts = re.findall(rf"(?:[^,<(]|<(?:[^<>]|<[^<>]*>)*>|{_BRACKETS})+", text)
    return tuple(part.strip() for part in parts if part.strip() not in ("", "void"))
