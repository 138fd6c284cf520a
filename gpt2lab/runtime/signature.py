"""A kernel's parameter types, as the compiler sees them.

Reading C++ declarations would go wrong at the first typedef or macro. Instead a few templates, added after the
source, turn each type into a number, and the numbers come back in the mangled name of a variable.
"""

import re
from dataclasses import dataclass

import numpy as np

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

_NUMBERED = "\n".join(
    f"template <> constexpr int code<{name}> = {number} + {_ALIGNMENT} * alignment<{name}>;"
    for number, names in enumerate(_TYPES.values())
    for name in names
)
PROBE = f"""
struct __half;
struct __half2;
namespace gpt2lab_probe {{
template <class T> constexpr int alignment = alignof(T);
template <> constexpr int alignment<void> = 1;
template <> constexpr int alignment<__half> = 2;
template <> constexpr int alignment<__half2> = 4;
template <class T> constexpr int code = {_ALIGNMENT} * alignment<T>;
{_NUMBERED}
template <class T> constexpr int code<volatile T> = code<T>;
template <class T> constexpr int code<T*> = code<T> + {_POINTER};
template <class T> constexpr int code<const T*> = code<T> + {_POINTER + _CONSTANT};
template <int... Codes> struct List {{}};
template <class... Types> __device__ List<code<Types>...> list_of(void (*)(Types...));
template <class Codes> __device__ char signature;
}}
"""


@dataclass(frozen=True)
class Parameter:
    name: str
    dtype: np.dtype | None  # of the scalar, or of what the pointer points to; None where any will do
    pointer: bool
    constant: bool
    alignment: int


def probe_expression(kernel: str) -> str:
    """The expression whose mangled name `read_parameters` takes."""
    return f"&gpt2lab_probe::signature<decltype(gpt2lab_probe::list_of({kernel}))>"


def read_parameters(mangled: str, source: str, kernel: str) -> tuple[Parameter, ...]:
    codes = [int(code) for code in re.findall(r"Li(\d+)E", mangled)]
    parameters = []
    for name, code in zip(_names(source, kernel, len(codes)), codes, strict=True):
        alignment, rest = divmod(code, _ALIGNMENT)
        constant, rest = divmod(rest, _CONSTANT)
        pointer, number = divmod(rest, _POINTER)
        dtype = list(_TYPES)[number]
        parameters.append(Parameter(name, np.dtype(dtype) if dtype else None, bool(pointer), bool(constant), alignment))
    return tuple(parameters)


def _names(source: str, kernel: str, count: int) -> list[str]:
    """The names serve messages alone, so a declaration that is too unusual to read gets numbers."""
    declaration = re.search(rf"__global__[^;{{]*?\b{re.escape(kernel)}\s*\(([^)]*)\)", source)
    names = re.findall(r"(\w+)\s*(?:,|$)", declaration[1]) if declaration else []
    return names if len(names) == count else [f"argument {index}" for index in range(count)]
