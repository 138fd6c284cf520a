"""A linear layer by cuBLASLt, the part of cuBLAS that can add the bias in the matmul's own kernel."""

import ctypes
import weakref
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from functools import cache
from typing import Any

import numpy as np

from gpt2lab.errors import KernelError, LabError
from gpt2lab.install import install_command
from gpt2lab.runtime.device import Action, Array
from gpt2lab.runtime.toolkit import nvrtc_version

WORKSPACE_BYTES = 32 << 20  # what NVIDIA recommends for Hopper
WORKSPACE_ALIGNMENT = 256

# From library_types.h, cublas_api.h and cublasLt.h.
_DATA_TYPES = {np.dtype(np.float32): 0, np.dtype(np.float16): 2}
_COMPUTE_32F = 68  # float32 sums, and no TF32
_DESC_TRANSA, _OP_T = 3, 1
_DESC_EPILOGUE, _EPILOGUE_BIAS = 7, 4
_DESC_BIAS_POINTER = 8
_PREF_MAX_WORKSPACE_BYTES = 1
_PREF_REDUCTION_SCHEME_MASK, _REDUCTION_SCHEME_COMPUTE_TYPE = 3, 2
_PREF_MIN_ALIGNMENTS = (5, 6, 7, 8)  # of A, B, C and D


class _HeuristicResult(ctypes.Structure):
    _fields_ = (
        ("algorithm", c_uint64 * 8),
        ("workspace_bytes", c_size_t),
        ("state", c_int),
        ("waves", c_float),
        ("reserved", c_int * 4),
    )


def prepare_linear(y: Array, x: Array, w: Array, bias: Array, workspace: Array) -> Action:
    """A function that starts y = x w^T + bias on CuPy's current stream. The bias has y's dtype.

    The arrays' GPU must be current, now and when the function is called.

    cuBLAS's matrices are column-major, so it is asked for y^T = w x^T: A is w, transposed, and B is x.
    """
    import cupy

    owned: list[tuple[str, c_void_p]] = []

    def create(kind: str, *arguments: Any) -> c_void_p:
        owned.append((kind, c_void_p()))
        _call(f"{kind}Create", byref(owned[-1][1]), *arguments)
        return owned[-1][1]

    def layout(array: Array) -> c_void_p:
        rows, columns = array.shape
        return create("MatrixLayout", _DATA_TYPES[array.dtype], c_uint64(columns), c_uint64(rows), c_int64(columns))

    product = create("MatmulDesc", _COMPUTE_32F, _DATA_TYPES[np.dtype(np.float32)])
    _set("MatmulDesc", product, _DESC_TRANSA, c_int(_OP_T))
    _set("MatmulDesc", product, _DESC_EPILOGUE, c_uint32(_EPILOGUE_BIAS))
    _set("MatmulDesc", product, _DESC_BIAS_POINTER, c_void_p(bias.data.ptr))

    wishes = create("MatmulPreference")
    _set("MatmulPreference", wishes, _PREF_MAX_WORKSPACE_BYTES, c_uint64(workspace.nbytes))
    _set("MatmulPreference", wishes, _PREF_REDUCTION_SCHEME_MASK, c_uint32(_REDUCTION_SCHEME_COMPUTE_TYPE))
    for attribute, array in zip(_PREF_MIN_ALIGNMENTS, (w, x, y, y), strict=True):
        _set("MatmulPreference", wishes, attribute, c_uint32(min(256, array.data.ptr & -array.data.ptr)))

    a, b, d = layout(w), layout(x), layout(y)
    handle, best, found = _handle(y.device.id), _HeuristicResult(), c_int()
    _call("MatmulAlgoGetHeuristic", handle, product, a, b, d, d, wishes, 1, byref(best), byref(found))
    if not found.value:
        raise KernelError(f"cuBLAS has no kernel for x of {x.shape} and w of {w.shape}. Choose another matmul.")

    one, zero = byref(c_float(1)), byref(c_float(0))
    w_at, x_at, y_at, workspace_at = (c_void_p(array.data.ptr) for array in (w, x, y, workspace))
    arguments = (handle, product, one, w_at, a, x_at, b, zero, y_at, d, y_at, d, byref(best))

    def run(_kept_alive: object = (y, x, w, bias, workspace)) -> None:
        stream = c_void_p(cupy.cuda.get_current_stream().ptr)
        _call("Matmul", *arguments, workspace_at, c_size_t(workspace.nbytes), stream)

    for kind, descriptor in owned:
        weakref.finalize(run, _call, f"{kind}Destroy", descriptor)
    return run


def library_path() -> str:
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return load_nvidia_dynamic_lib("cublasLt").abs_path
    except (ImportError, OSError, RuntimeError) as error:
        raise LabError(f"cuBLAS is missing. Run: {install_command(f'cu{nvrtc_version()[0]}')}") from error


@cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(library_path())
    library.cublasLtGetStatusName.restype = ctypes.c_char_p
    return library


@cache
def _handle(gpu_index: int) -> c_void_p:
    """A handle belongs to the GPU that is current when it is made."""
    handle = c_void_p()
    _call("Create", byref(handle))
    return handle


def _set(kind: str, descriptor: c_void_p, attribute: int, value: Any) -> None:
    _call(f"{kind}SetAttribute", descriptor, attribute, byref(value), c_size_t(ctypes.sizeof(value)))


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(_library(), f"cublasLt{function}")(*arguments):
        raise KernelError(f"cublasLt{function} failed with {_library().cublasLtGetStatusName(status).decode()}.")
