"""CUDA source to PTX and machine code, through NVRTC. It needs no GPU. With no NVRTC, the shipped PTX stands in."""

import hashlib
import re
import struct
import threading
import weakref
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from gpt2lab.errors import KernelError
from gpt2lab.files import KERNELS, read_text
from gpt2lab.runtime import disk_cache, shipped, unset_variables
from gpt2lab.runtime.headers import Headers, is_lab_header
from gpt2lab.runtime.host_code import device_words
from gpt2lab.runtime.kernel_names import instance, kernels_in, plain_name, qualified
from gpt2lab.runtime.ordinary import PRELUDE, RULES, Ordinary
from gpt2lab.runtime.shipped import Request
from gpt2lab.runtime.signature import PROBE, Parameter, probe_expression, read_parameters
from gpt2lab.runtime.toolkit import (
    cutlass_folder,
    include_folders,
    library_folders,
    nvrtc,
    nvrtc_version,
    why_no_compiler,
)
from gpt2lab.runtime.unset_variables import Insertion, inserted, insertions_for

Defines = Mapping[str, int | float | str]
Macros = tuple[tuple[str, Any], ...]  # the same, sorted by name

FAST_MATH = "GPT2LAB_FAST_MATH"  # a define that also turns on nvcc's --use_fast_math

_INCLUDES_CUTLASS = re.compile(r'^\s*#\s*include\s+[<"](?:cutlass|cute)/', re.MULTILINE)
_LACKS_HOPPER = re.compile(
    r"error: .*(__cluster_dims__|this_cluster|cp_async_bulk|fence_proxy_async|barrier_arrive_tx)"
)
_STANDARD, _NEWER_STANDARD = "-std=c++17", "-std=c++20"
_MACRO_DEFINED_AGAIN = 47  # NVRTC's warning. Libraries define INFINITY and the like for themselves
_OPCODE_BITS, _NOP = 0xFFF, 0x918  # of a 16-byte machine instruction

_lock = threading.Lock()  # so that all threads find the same headers, and the same lock for a kernel
_compiling: "weakref.WeakValueDictionary[Hashable, threading.Lock]" = weakref.WeakValueDictionary()


class CompileError(KernelError):
    """The compiler found an error in the source."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Kernel:
    """One kernel with its compile-time constants. Where it is only listed and not compiled, `ptx` is empty."""

    name: str
    file: str  # such as "matmul/naive.cu"
    defines: Defines
    sources: Mapping[str, str]  # the .cu file and its headers but the toolkit's, by name
    entry: str = ""  # its name in the PTX and the cubin
    module: Hashable = None  # the same for the kernels of one source, which share its __device__ variables
    parameters: tuple[Parameter, ...] = ()
    ptx: str = ""
    cubin: bytes = b""  # empty for a compute_ architecture, and where the PTX is the shipped one
    log: str = ""  # holds ptxas's report of registers, spills and shared memory
    shipped_instructions: int = 0  # in the cubin that was not shipped

    @property
    def instructions(self) -> int:
        """In the machine code, however often they run."""
        return count_instructions(self.cubin, self.entry) if self.cubin else self.shipped_instructions

    @cached_property
    def static_shared_bytes(self) -> int:
        report = re.search(rf"entry function '{self.entry}'.*?Used \d+ registers([^\n]*)", self.log, re.DOTALL)
        size = re.search(r"(\d+) bytes smem", report[1]) if report else None
        return int(size[1]) if size else 0

    @cached_property
    def registers(self) -> int:
        """Of a thread. It is 0 where ptxas has not run."""
        report = re.search(rf"entry function '{self.entry}'.*?Used (\d+) registers", self.log, re.DOTALL)
        return int(report[1]) if report else 0

    @cached_property
    def waits_for_previous(self) -> bool:
        """Whether it waits by itself for the kernel before it, and so may start early."""
        return self._holds("griddepcontrol.wait", f".entry {self.entry}(")

    @cached_property
    def syncs_grid(self) -> bool:
        """Whether it calls grid.sync(), which needs a cooperative launch."""
        return self._holds("%envreg1", f".entry {self.entry}(", ".func")

    def _holds(self, text: str, *starts: str) -> bool:
        """Within the PTX's functions that start so. The source's other kernels are in it too."""
        return any(text in each for each in re.split(r"(?=\.(?:entry|func)\b)", self.ptx) if each.startswith(starts))

    def uses_parameter(self, index: int) -> bool:
        """Whether the code does anything with that parameter, beyond declaring it."""
        return len(re.findall(rf"\b{re.escape(self.entry)}_param_{index}\b", self.ptx)) > 1


def compile_kernel(source: str, name: str, architecture: str, file: str, defines: Defines) -> Kernel:
    """Compile the kernel `name` for, say, "sm_90a" or "compute_80". Messages call the source `file`."""
    macros = tuple(sorted(defines.items()))
    key = source, name, architecture, file, macros, headers_of(source, file, macros, architecture)
    with _lock:
        compiling = _compiling.setdefault(key, threading.Lock())
    with compiling:  # a second thread that wants this kernel waits, and then finds it in the cache
        return _compile(*key)


def project_headers(source: str, file: str = "") -> dict[str, str]:
    """The present text of each header that `source` includes, directly or not: the lab's and the user's."""
    return dict(headers_of(source, file, ()).texts)


def headers_of(source: str, file: str, defines: Macros, architecture: str = "compute_80") -> Headers:
    """The same object for as long as no header changes, and for any defines unless a macro names a header."""

    def compiler_log(text: str, headers: Mapping[str, str]) -> str:
        if why_no_compiler():
            return ""
        with _program(text, file, headers) as program:
            return _build(program, _options(text, headers, architecture, defines))[1].decode(errors="replace")

    with _lock:
        latest = _latest_headers(source, file, KERNELS)
        headers = latest.get(None) or latest.get((defines, architecture))
        if headers is None or headers.changed():
            latest.pop(None, None)
            headers = Headers(source, KERNELS, Path(file).parent, compiler_log)
            latest[(defines, architecture) if headers.depends_on_defines else None] = headers
        return headers


@lru_cache(maxsize=512)
def _latest_headers(*key: object) -> dict[Hashable, Headers]:
    """A place for the headers that were last found for a source. Those under None serve any defines."""
    return {}


@lru_cache(maxsize=1024)
def _compile(source: str, name: str, architecture: str, file: str, defines: Macros, headers: Headers) -> Kernel:
    text, texts = headers.for_compiler()
    request = Request(text, name, architecture, file, defines, dict(sorted(texts.items())))
    outputs = shipped.read(request) if why_no_compiler() else compiled_outputs(request)
    return Kernel(
        name=name,
        file=file,
        defines=dict(defines),
        entry=outputs["entry"].decode(),
        module=(text, architecture, defines, *request.headers.items()),
        parameters=read_parameters(outputs["signature"].decode(), (source, *headers.texts.values()), name),
        sources={file: source, **{name.removeprefix("./"): text for name, text in headers.texts.items()}},
        ptx=outputs["ptx"].decode(),
        cubin=outputs["cubin"],
        log=outputs["log"].decode(errors="replace"),
        shipped_instructions=outputs.get("instructions", 0),
    )


def compiled_outputs(request: Request) -> dict[str, Any]:
    """From the disk cache, or else from NVRTC."""
    source, name, file, headers = request.source, request.name, request.file, dict(request.headers)
    name, macros = instance(source, qualified(source, name), dict(request.defines))
    options = _options(source, headers, request.architecture, tuple(macros.items()))
    asked = source, PROBE, RULES, name, file, headers, options, nvrtc_version()
    key = hashlib.sha256(repr(asked).encode()).hexdigest()
    if outputs := disk_cache.read(key):
        return outputs
    outputs, _ = _run_nvrtc(source, name, file, headers, options)
    if not outputs:
        outputs, ordinary, options = _compile_ordinary(request, name, macros, options)
        source, headers = ordinary.source, ordinary.headers
    if request.architecture.startswith("compute_"):
        outputs |= _with_unset_variables(request, source, name, headers, options)
    disk_cache.write(key, outputs)
    return outputs


def _compile_ordinary(
    request: Request, name: str, macros: Mapping[str, object], options: list[str]
) -> tuple[dict[str, bytes], Ordinary, list[str]]:
    """Also the text and the options that it took. C++20 is tried second, as it refuses some C++17."""
    source, file, failures = request.source, request.file, []
    options = [*options, f"--pre-include={PRELUDE}", f"--diag-suppress={_MACRO_DEFINED_AGAIN}"]
    options += [f"-I{folder}" for folder in library_folders()] + ["--device-int128"] * ("__int128" in source)
    for tried in options, [_NEWER_STANDARD if each == _STANDARD else each for each in options]:
        ordinary = Ordinary(source, file, request.headers, macros)
        while True:
            outputs, log = _run_nvrtc(ordinary.source, name, file, ordinary.headers, tried)
            if outputs:
                return outputs, ordinary, tried
            if not ordinary.drop_host_code(log, name):
                break
        failures.append((log, _advice_on_card(log, request.architecture) or ordinary.advice(log)))
    log, advice = min(failures, key=lambda each: each[0].count("): error"))
    raise _error(log, advice, source, name, file)


def _with_unset_variables(
    request: Request, source: str, name: str, headers: dict[str, str], options: list[str]
) -> dict[str, bytes]:
    """The emulator's PTX, where the user's own files have variables with no initialiser. The log stays the first."""
    original = KERNELS / request.file
    is_labs = original.is_relative_to(KERNELS) and original.is_file() and read_text(original) == request.source
    own = {each: headers[each] for each in request.headers if not is_lab_header(each)}
    if is_labs and not own:
        return {}
    own[request.file] = source
    words = device_words(list(own.values()))
    options = [*options, f"--pre-include={unset_variables.HEADER}"]
    kept: list[Insertion] = []
    result: dict[str, bytes] = {}
    waiting = [[each for file, text in own.items() for each in insertions_for(file, text, words)]]
    while waiting and (tried := waiting.pop()):
        texts = headers | inserted(own, kept + tried) | {unset_variables.HEADER: unset_variables.HEADER_TEXT}
        outputs, _ = _run_nvrtc(texts.pop(request.file), name, request.file, texts, options)
        if outputs:
            kept, result = kept + tried, {"ptx": outputs["ptx"]}
        elif len(tried) > 1:  # a macro can make something else of what looks like a variable. The others stay marked
            waiting += tried[len(tried) // 2 :], tried[: len(tried) // 2]
    return result


def _options(source: str, headers: Mapping[str, str], architecture: str, defines: Macros) -> list[str]:
    options = [f"-arch={architecture}", _STANDARD, "-lineinfo"]
    if architecture.startswith("sm_"):
        # With a driver, NVRTC has a cache of its own, and a hit there comes without ptxas's report.
        options += ["--ptxas-options=-v", *(["--no-cache"] if nvrtc_version() >= (12, 9) else [])]
    options += [f"-D{key}={value}" for key, value in defines]
    options += ["--use_fast_math"] if FAST_MATH in dict(defines) else []
    options += [f"-I{folder}" for folder in include_folders()]
    if any(map(_INCLUDES_CUTLASS.search, (source, *headers.values()))):
        options += [f"-I{cutlass_folder()}", "-default-device"]  # NVRTC refuses its host functions otherwise
    return options


def _run_nvrtc(
    source: str, name: str, file: str, headers: dict[str, str], options: list[str]
) -> tuple[dict[str, bytes], str]:
    """The outputs, which are empty if it did not compile, and the log."""
    library = nvrtc()
    with _program(f'{source}\n#line 1 "signature probe"\n{PROBE}', file, headers) as program:
        expressions = {"entry": name.encode(), "signature": probe_expression(name).encode()}
        for expression in expressions.values():
            _result(library.nvrtcAddNameExpression(program, expression))
        compiled, log = _build(program, options)
        if not compiled:
            return {}, re.sub(r" Consider using -default-device.*", "", log.decode(errors="replace"))
        lowered = {key: _result(library.nvrtcGetLoweredName(program, value)) for key, value in expressions.items()}
        code = {"ptx": _fetch(program, "PTX").rstrip(b"\0"), "cubin": _fetch(program, "CUBIN")}
        return {**lowered, **code, "log": log}, ""


@contextmanager
def _program(source: str, file: str, headers: Mapping[str, str]) -> Iterator[Any]:
    texts, names = [text.encode() for text in headers.values()], [header.encode() for header in headers]
    program = _result(nvrtc().nvrtcCreateProgram(source.encode(), file.encode(), len(headers), texts, names))
    try:
        yield program
    finally:
        nvrtc().nvrtcDestroyProgram(program)


def _build(program: Any, options: list[str]) -> tuple[bool, bytes]:
    """Whether it compiled, and the log."""
    (status,) = nvrtc().nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
    return status == 0, _fetch(program, "ProgramLog").rstrip(b"\0")


def _fetch(program: Any, what: str) -> bytes:
    buffer = bytearray(_result(getattr(nvrtc(), f"nvrtcGet{what}Size")(program)))
    if buffer:
        _result(getattr(nvrtc(), f"nvrtcGet{what}")(program, buffer))
    return bytes(buffer)


def _advice_on_card(log: str, architecture: str) -> list[str]:
    if int(re.sub(r"\D", "", architecture)) >= 90 or not _LACKS_HOPPER.search(log):
        return []
    return [
        f'That needs a Hopper GPU, and this was compiled for {architecture}. Give `emulate` gpu="H100", or put '
        "--min-arch 90 on a kernel file's first line."
    ]


def _error(log: str, advice: list[str], source: str, name: str, file: str) -> KernelError:
    """The compiler's own words, less the errors in the probe that follow from an error in the source."""
    own = re.split(r"^(?:__nv_name_map|signature probe)\(", log, maxsplit=1, flags=re.MULTILINE)[0].strip()
    if "error" in own or "fatal" in own:
        return CompileError("\n".join([f"{file} does not compile:", own, *advice]))
    if "<" in name and plain_name(name) in kernels_in(source):
        expected = ", ".join(kernels_in(source)[plain_name(name)].template)
        return KernelError(f"{name} is no instance of its template in {file}, whose parameters are: {expected}.")
    if re.search(r"^signature probe\(\d+\): error", log, re.MULTILINE):
        return CompileError(f"{file} does not compile: it ends inside a function or a bracket, so one is not closed.")
    if name in kernels_in(source):
        return KernelError(
            f"{file} has more than one __global__ function named {name!r}, or an #if leaves it out, or it needs its "
            f"namespace, as in mine::{name}."
        )
    others = f" Its kernels are: {', '.join(kernels)}." if (kernels := kernels_in(source)) else ""
    return KernelError(f"{file} has no __global__ function named {name!r}.{others}")


def _result(returned: tuple[Any, ...]) -> Any:
    if returned[0] != 0:
        raise KernelError(f"NVRTC failed with {returned[0].name}.")
    return returned[-1]


def count_instructions(cubin: bytes, entry: str) -> int:
    """The length of a kernel's code in the cubin, an ELF file, less the NOPs that pad its end."""
    table, header_bytes, count, names = struct.unpack_from("<Q10x3H", cubin, 0x28)
    sections = [struct.unpack_from("<I20x2Q", cubin, table + index * header_bytes) for index in range(count)]
    wanted = f".text.{entry}\0".encode()
    start, size = next(place for name, *place in sections if cubin.startswith(wanted, sections[names][1] + name))
    opcodes = np.frombuffer(cubin[start : start + size], "<u8")[::2] & _OPCODE_BITS
    return int(np.flatnonzero(opcodes != _NOP)[-1]) + 1
