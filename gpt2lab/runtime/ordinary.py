"""CUDA as people write it for nvcc, made fit for NVRTC, which has no standard headers and takes no host code.

A source that NVRTC refuses gets stand-ins for those headers. Then whatever NVRTC still complains of, and that is not
marked as device code, is blanked, until it compiles or only device code is at fault.
"""

import re
from collections.abc import Mapping
from pathlib import Path

from gpt2lab.files import DATA
from gpt2lab.runtime import host_code, unset_variables
from gpt2lab.runtime.host_code import Marks, device_words, without_host_code
from gpt2lab.runtime.kernel_names import plain_name
from gpt2lab.runtime.source_text import includes_of, renamed
from gpt2lab.runtime.toolkit import include_folders, library_folders

PRELUDE = "gpt2lab/prelude.h"
_STANDARD_NAMES = (DATA / "standard_names.cuh").read_text(encoding="utf-8")
# All that decides what becomes of a source here. The compile cache must follow it.
RULES = _STANDARD_NAMES, *(Path(file).read_bytes() for file in (__file__, host_code.__file__, unset_variables.__file__))

_HOST_LIBRARY = re.compile(
    r"(torch|ATen|c10|pybind11|thrust|nvtx3|cub/device|cutlass/util)/|cub/util_(allocator|debug)"
    r"|(helper_\w+|cublas\w*|cudnn\w*|cufft\w*|cusolver\w*|cusparse\w*|curand|nccl|nvml|nvToolsExt\w*|mpi|omp|Python)\.h$"
    r"|(cuda_runtime|cuda_runtime_api|cuda_profiler_api|device_launch_parameters|device_functions)\.h$"
    r"|(cudaTypedefs|cuda_gl_interop|cuda_occupancy|nvrtc)\.h$"
)
_HOST_LIBRARY_GIVES = "#include <cuda_bf16.h>\n#include <cuda_fp16.h>\n"
_PYTORCH = re.compile(r"(torch|ATen|c10)/")
_PYTORCH_GIVES = """#pragma once
#define C10_WARP_SIZE 32
#define C10_HOST_DEVICE __host__ __device__
#define C10_DEVICE __device__
#define C10_LAUNCH_BOUNDS_1(threads) __launch_bounds__(threads)
#define C10_LAUNCH_BOUNDS_2(threads, blocks) __launch_bounds__(threads, blocks)
#define CUDA_KERNEL_ASSERT(condition) assert(condition)
#define CUDA_KERNEL_LOOP(i, n) for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < (n); i += blockDim.x * gridDim.x)
#define gpuAtomicAdd atomicAdd
"""
_SAMPLES_GIVE = "#define MIN(a, b) ((a) < (b) ? (a) : (b))\n#define MAX(a, b) ((a) > (b) ? (a) : (b))\n"
_THRUST_GIVES = """#ifndef GPT2LAB_THRUST
#define GPT2LAB_THRUST
namespace thrust {
template <class _In, class _Out> struct unary_function { using argument_type = _In; using result_type = _Out; };
template <class _First, class _Second, class _Out> struct binary_function {
  using first_argument_type = _First; using second_argument_type = _Second; using result_type = _Out;
};
}
#endif
"""
_DRIVER_GIVES = """#pragma once
#define CUDA_VERSION CUDART_VERSION
typedef struct alignas(64) CUtensorMap_st { long long opaque[16]; } CUtensorMap;
"""
_CUB_PARTS = re.compile(r"^#\s*include <cub/(?:block/|warp/|thread/|util_ptx|util_type).*\n", re.MULTILINE)
_C_HEADERS = ("assert.h", "float.h", "limits.h", "math.h", "memory.h", "stddef.h", "stdint.h", "stdio.h", "stdlib.h")
_HOST_HEADER = re.compile(r"(ctype|errno|inttypes|malloc|stdarg|stdbool|string|time|unistd|windows|sys/\w+)\.h$|\w+$")
_IN_PRELUDE = ("cassert", "cmath", "cstdlib")  # libcu++'s own would clash with CUDA's functions of the same names
# These cannot be macros, which NVIDIA's own headers would see too.
_RESPELLED = {
    r"\b(using +namespace +std) *;": r"\1::unqualified;",
    r"\b__NVCC__\b": "__CUDACC__",
    r"\bcudaGridDependencySynchronize\(\)": 'asm volatile("griddepcontrol.wait;" ::: "memory")',
    r"\bcudaTriggerProgrammaticLaunchCompletion\(\)": 'asm volatile("griddepcontrol.launch_dependents;")',
}
_ERROR = re.compile(r"^(.+?)\((\d+)\): (?:catastrophic )?error(?!: static assertion).*", re.MULTILINE)
_CHANGED_MACRO = re.compile(r"#\s*(?:define|undef)\s+(\w+)")
_UNKNOWN = re.compile(r'identifier "(\w+)" is undefined|"(\w+)" is not a type|name followed by "::"|no member "(\w+)"')


class Ordinary:
    """A source with its headers, on their way to compiling. `macros` are what the lab defines for it."""

    def __init__(self, source: str, file: str, headers: Mapping[str, str], macros: Mapping[str, object]) -> None:
        self._file, self._macros = file, macros
        self._texts = {**headers, file: source}
        changed = {name for text in self._texts.values() for name in _CHANGED_MACRO.findall(text)}
        self._shields = {name: value for name, value in macros.items() if name not in changed}
        self._marks = device_words(self._texts.values())
        uses_std = any(re.search(r"\b(std|cub)\b", text) for text in self._texts.values())
        prelude = f"#define GPT2LAB_USES_STD {int(uses_std)}\n{_STANDARD_NAMES}"
        self._stand_ins = {PRELUDE: self._shielded(prelude), **dict.fromkeys(_C_HEADERS, "")}
        self._passed_over: list[str] = []  # headers
        self._blanked: dict[str, str] = {}  # NVRTC's first complaint of each name of the host code
        for name, text in self._texts.items():
            spellings = {each.spelling for each in includes_of(text).written if each.spelling[1:-1] not in headers}
            text = renamed(text, {each: found for each in spellings if (found := self._stand_in(each))})
            for pattern, replacement in _RESPELLED.items():
                text = re.sub(pattern, replacement, text)
            self._texts[name] = text

    @property
    def source(self) -> str:
        return self._texts[self._file]

    @property
    def headers(self) -> dict[str, str]:
        return self._stand_ins | {name: text for name, text in self._texts.items() if name != self._file}

    def drop_host_code(self, log: str, kernel: str) -> bool:
        """Blank the host code that the log's errors lie in, and say whether there was any.

        Any kernel but the one that is wanted goes too, if it may take a type of a header that was passed over.
        """
        wanted = plain_name(kernel) if self._passed_over else None
        before, found = dict(self._texts), list(_ERROR.finditer(log))
        for name, text in before.items():
            if errors := {int(each[2]): each[0] for each in reversed(found) if _is_named(each[1], name)}:
                self._texts[name], names = without_host_code(text, errors, Marks(self._marks, wanted))
                self._blanked |= {each: errors[min(errors.keys() & set(lines))] for each, lines in names.items()}
        return self._texts != before

    def advice(self, log: str) -> list[str]:
        """What to do about the errors that are left."""
        lines, unknown = [], [first or second or third for first, second, third in _UNKNOWN.findall(log)]
        for name in dict.fromkeys(filter(self._blanked.__contains__, unknown)):
            lines.append(
                f"{name} was passed over as host code, because of: {self._blanked[name]}\nIf a kernel needs it, mend "
                "that. Mark a function __device__, and make a variable constexpr or __constant__, or an argument."
            )
        if unknown and not lines and self._passed_over:
            lines.append(
                f"These headers were passed over, as they are the host's or were not found: "
                f"{', '.join(self._passed_over)}. If a kernel needs a type from one, give it plain pointers and sizes."
            )
        if missing := re.search(r'cannot open source file "(.+?)"', log):
            lines.append(f"Put {missing[1]} beside the file, or take its #include out if only the host needs it.")
        for macro in self._macros:
            if re.search(rf"\berror\b.*\n.*\b(?:int|unsigned|size_t|auto|float|uint)\s+{re.escape(macro)}\b", log):
                lines.append(f"{macro} is a macro that the lab defines. Use it as it is, or choose another name.")
        return lines

    def _stand_in(self, spelling: str) -> str | None:
        """The header that takes its place. One in quotes that is nowhere stays, so that it is reported."""
        path = spelling[1:-1]
        if _HOST_LIBRARY.match(path):
            text = _HOST_LIBRARY_GIVES + _PYTORCH_GIVES * bool(_PYTORCH.match(path))
            text += _SAMPLES_GIVE * (path == "helper_cuda.h") + _THRUST_GIVES * path.startswith("thrust/")
            self._passed_over += [path] * (path not in self._passed_over and not path.startswith(("cuda_", "device_")))
        elif path == "cuda.h":
            text = _DRIVER_GIVES
        elif path == "cub/cub.cuh":  # its algorithms for a whole device are host code
            text = "".join(_CUB_PARTS.findall(_find(path).read_text(encoding="utf-8")))
        elif path in _C_HEADERS or path in _IN_PRELUDE:
            text = ""
        elif _find(path).is_file():
            text = f"#include <{path}>\n"
        elif "." not in path and _find(f"cuda/std/{path}").is_file():
            text = f"#include <cuda/std/{path}>\n"
        elif (spelling.startswith("<") or _HOST_HEADER.match(path)) and not path.startswith("curand"):
            text = ""
            self._passed_over += [path] * (path not in self._passed_over)
        else:
            return None
        self._stand_ins[name := f"gpt2lab/stand-in/{path}.h"] = self._shielded(text)
        return name

    def _shielded(self, text: str) -> str:
        """A library may use a name such as WARPS for something of its own. One that the source changes is left be."""
        before = "".join(f"#undef {name}\n" for name in self._shields)
        return before + text + "".join(f"#define {name} {value}\n" for name, value in self._shields.items())


def _find(path: str) -> Path:
    """In the toolkit or a library that comes with the lab. The result is no file if it is in neither."""
    files = [folder / path for folder in (*include_folders(), *library_folders())]
    return next((file for file in files if file.is_file()), files[0])


def _is_named(path: str, name: str) -> bool:
    """NVRTC may put the includer's folder before a header's name."""
    return path == name or path.endswith("/" + name.removeprefix("./").lstrip("/"))
