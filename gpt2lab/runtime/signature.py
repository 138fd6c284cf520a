"""A kernel's parameter types, as the compiler sees them.

Reading C++ declarations would go wrong at the first typedef or macro. Instead a few templates, added after the
source, turn each type into a number, and the numbers come back in the mangled name of a variable.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from gpt2lab.runtime.kernel_names import kernels_in, name_of, plain_name

# The position in this table is the type's number. Number 0 is every other type, which goes unchecked.
_TYPES = {
    None: (),
    "bool": ("bool",),
    "int8": ("char", "signed char"),
    "uint8": ("unsigned char",),
    "int16": ("short",),
    "uint16": ("unsigned short",),
    "int32": ("int", "int2"),
    "uint32": ("unsigned",),
    "int64": ("long", "long long"),
    "uint64": ("unsigned long", "unsigned long long"),
    "float16": ("__half", "__half2"),
    "float32": ("float", "float2", "float4"),
    "float64": ("double", "double2"),
}
_POINTER, _CONSTANT, _ALIGNMENT = 100, 200, 1000
_STRUCT = re.compile(r"(?:struct|class)\s+(?:\w+\(\w+\)\s*)?(\w+)\s*\{|typedef\s+struct[^{};]*\{[^{}]*\}\s*(\w+)")

# It follows the user's source, which may have made a macro of any plain name.
_NUMBERED = "\n".join(
    f"template <> constexpr int gpt2lab_code<{name}> = {number} + {_ALIGNMENT} * gpt2lab_alignment<{name}>;"
    for number, names in enumerate(_TYPES.values())
    for name in names
)
PROBE = f"""
struct __half;
struct __half2;
namespace gpt2lab_probe {{
template <class _LabT> constexpr int gpt2lab_alignment = alignof(_LabT);
template <> constexpr int gpt2lab_alignment<void> = 1;
template <> constexpr int gpt2lab_alignment<__half> = 2;
template <> constexpr int gpt2lab_alignment<__half2> = 4;
template <class _LabT> constexpr int gpt2lab_code = {_ALIGNMENT} * gpt2lab_alignment<_LabT>;
{_NUMBERED}
template <class _LabT> constexpr int gpt2lab_code<volatile _LabT> = gpt2lab_code<_LabT>;
template <class _LabT> constexpr int gpt2lab_code<_LabT*> = gpt2lab_code<_LabT> + {_POINTER};
template <class _LabT> constexpr int gpt2lab_code<const _LabT*> = gpt2lab_code<_LabT> + {_POINTER + _CONSTANT};
template <int... _LabCodes> struct _LabList {{}};
template <class... _LabTypes> __device__ _LabList<gpt2lab_code<_LabTypes>...> gpt2lab_list_of(void (*)(_LabTypes...));
template <class _LabCodes> __device__ char gpt2lab_signature;
}}
"""


@dataclass(frozen=True)
class Parameter:
    name: str
    dtype: np.dtype | None  # of the scalar, or of what the pointer points to; None where any will do
    pointer: bool
    constant: bool
    alignment: int
    points_to_structs: bool = False  # it is declared so, or cast so


def probe_expression(kernel: str) -> str:
    """The expression whose mangled name `read_parameters` takes."""
    return f"&gpt2lab_probe::gpt2lab_signature<decltype(gpt2lab_probe::gpt2lab_list_of({kernel}))>"


def read_parameters(mangled: str, sources: Sequence[str], kernel: str) -> tuple[Parameter, ...]:
    """`sources` are the file and its headers."""
    codes = [int(code) for code in re.findall(r"Li(\d+)E", mangled)]
    parameters, to_structs = [], _pointers_to_structs("\n".join(sources))
    for name, code in zip(_names(sources, kernel, len(codes)), codes, strict=True):
        alignment, rest = divmod(code, _ALIGNMENT)
        constant, rest = divmod(rest, _CONSTANT)
        pointer, number = divmod(rest, _POINTER)
        dtype = np.dtype(kind) if (kind := list(_TYPES)[number]) else None
        parameters.append(Parameter(name, dtype, bool(pointer), bool(constant), alignment, name in to_structs))
    return tuple(parameters)


def _pointers_to_structs(text: str) -> set[str]:
    """The names in `Pair* y`, `(Pair*)y` and `reinterpret_cast<Pair*>(y)`, for each struct that the text defines."""
    structs = "|".join(first or second for first, second in _STRUCT.findall(text))
    return set(re.findall(rf"\b(?:{structs})\s*\*[\s>()]*(?:__restrict__\s+)?(\w+)", text)) if structs else set()


def _names(sources: Iterable[str], kernel: str, count: int) -> list[str]:
    """A macro in capitals may stand for `__global__ void`. A declaration that is too unusual to read gets numbers."""
    name = plain_name(kernel)
    spelled = (re.sub(rf"(?m)^[A-Z_]+(?= {re.escape(name)}\()", "__global__ void", each) for each in sources)
    declared = next(filter(None, (kernels_in(each).get(name) for each in spelled)), None)
    names = [name_of(each) for each in declared.parameters] if declared else []
    return names if len(names) == count else [f"argument {index}" for index in range(count)]
