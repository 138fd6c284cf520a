"""The `cuda` device. CuPy owns the memory, streams and graphs; the driver loads and launches the kernels."""

import ctypes
import math
import os
import threading
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import lru_cache
from typing import Any

import cupy
import numpy as np
from cuda.bindings import driver
from numpy.typing import DTypeLike

from gpt2lab.errors import KernelError, LaunchRefusedError, OutOfMemoryError
from gpt2lab.limits import Triple
from gpt2lab.runtime.cards import Card
from gpt2lab.runtime.compiler import Kernel
from gpt2lab.runtime.device import Action, Array, Device, Download, Launch, Mark
from gpt2lab.runtime.kept import release
from gpt2lab.runtime.launch import TensorMap
from gpt2lab.runtime.toolkit import architecture_for, nvrtc_version

_ATTRIBUTE = driver.CUfunction_attribute
_ALREADY_CURRENT = nullcontext()
_OVERLAP_IN_GRAPHS = 12030  # the first driver version, CUDA 12.3, whose graphs can hold an overlapping launch
# The driver and the runtime give their errors the same numbers.
_UNSUPPORTED_PTX_VERSION, _COOPERATIVE_LAUNCH_TOO_LARGE, _NOT_PERMITTED, _NOT_SUPPORTED = 222, 720, 800, 801


class Cuda(Device):
    """The GPU that is current when this is made. In any thread, all work goes to CuPy's current stream on that GPU."""

    name = "cuda"
    runs_kernels = True
    has_graphs = True
    has_libraries = True

    def __init__(self) -> None:
        self.index = cupy.cuda.runtime.getDevice()
        self.properties = cupy.cuda.runtime.getDeviceProperties(self.index)
        self.description = self.properties["name"].decode()
        self.capability = 10 * self.properties["major"] + self.properties["minor"]
        self.architecture = architecture_for(self.capability)
        self.runs_ptx = self.architecture.removesuffix("a") != f"sm_{self.capability}"  # which the driver translates
        self.shared_bytes = self.properties["sharedMemPerBlockOptin"]
        self.multiprocessors = self.properties["multiProcessorCount"]
        self.l2_bytes: int = self.properties["l2CacheSize"]
        self._modules: dict[Hashable, Any] = {}
        self._loaded: dict[Kernel, tuple[Any, Any]] = {}
        _result(driver.cuInit(0))
        self._context = _result(driver.cuDevicePrimaryCtxRetain(_result(driver.cuDeviceGet(self.index))))
        self._context_address = int(self._context)
        version = _result(driver.cuDriverGetVersion())
        if self.capability >= 90 and version < _OVERLAP_IN_GRAPHS:
            self.why_no_overlap = (
                f"The NVIDIA driver serves CUDA {version // 1000}.{version % 1000 // 10}, and overlapping launches "
                "in a graph need 12.3 (driver 545) or later."
            )
        self.current()  # a thread with no context gets this one, for those who call the driver themselves
        memory_clock, clock = self.attribute("MEMORY_CLOCK_RATE"), self.attribute("CLOCK_RATE")
        self.peak_bytes_a_cycle = 2 * memory_clock * self.attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8 / clock
        self.card = Card(
            name=self.description,
            architecture=self.architecture,
            capability=self.capability,
            multiprocessors=self.multiprocessors,
            shared_bytes=self.attribute("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
            warps=self.attribute("MAX_THREADS_PER_MULTIPROCESSOR") // 32,
            blocks=self.attribute("MAX_BLOCKS_PER_MULTIPROCESSOR"),
        )

    def attribute(self, name: str) -> int:
        """The driver's CU_DEVICE_ATTRIBUTE_`name`. CUDA 13's table of properties has no clock rates."""
        key = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_result(driver.cuDeviceGetAttribute(key, _result(driver.cuDeviceGet(self.index)))))

    @property
    def memory_bytes(self) -> int:
        return self.properties["totalGlobalMem"]

    def current(self) -> AbstractContextManager[object]:
        """CuPy and cuBLAS follow the driver's current context. A thread that works on another GPU gets that back."""
        address = int(_result(driver.cuCtxGetCurrent()))
        if not address:
            _result(driver.cuCtxSetCurrent(self._context))
        return _pushed(self._context) if address and address != self._context_address else _ALREADY_CURRENT

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        with self.current():
            with suppress(cupy.cuda.memory.OutOfMemoryError):
                return cupy.empty(shape, dtype)
            if release(self):
                return self.empty(shape, dtype)
            free, total = cupy.cuda.runtime.memGetInfo()
        raise OutOfMemoryError(
            f"The GPU is out of memory: {math.prod(shape) * np.dtype(dtype).itemsize / 1e6:,.0f} MB more were "
            f"needed, and {free / 1e6:,.0f} of its {total / 1e6:,.0f} MB are free. "
            "Use a smaller batch, fewer tokens or a smaller model."
        )

    def write(self, array: Array, host: np.ndarray) -> None:
        with self.current():
            # The driver has taken its own copy of pageable memory by the time that this returns.
            array.set(np.ascontiguousarray(host), stream=cupy.cuda.get_current_stream())

    def read(self, host: np.ndarray, array: Array) -> None:
        self.synchronize()
        with self.current():
            array.get(out=host)

    def start_download(self, array: Array) -> Download:
        with self.current():
            pinned = cupy.cuda.alloc_pinned_memory(array.nbytes)  # a copy to other memory would wait
            array.data.copy_to_host_async(pinned.ptr, array.nbytes, cupy.cuda.get_current_stream())
            values = np.frombuffer(pinned, array.dtype, array.size).reshape(array.shape)
            return Download(values, _Event(self, filling=pinned))

    def mark(self) -> Mark:
        with self.current():
            return _Event(self)

    def copy(self, target: Array, source: Array) -> None:
        with self.current():
            target.data.copy_from_device_async(source.data, source.nbytes, cupy.cuda.get_current_stream())

    def fill_bytes(self, array: Array, byte: int) -> None:
        with self.current():
            array.data.memset_async(byte, array.nbytes, cupy.cuda.get_current_stream())

    def holds(self, value: object) -> bool:
        return isinstance(value, cupy.ndarray)

    def address(self, array: Array) -> int:
        return array.data.ptr

    def prepare(self, launch: Launch) -> Action:
        module, function = self.load(launch.kernel)
        with self.current():
            values: list[Any] = [self._bytes_of(value) for value in launch.arguments]
            constants = [(self._symbol(module, name, array), array) for name, array in launch.constants.items()]
        table = (ctypes.c_char_p * len(values))()
        table[:] = values  # the driver takes pointers to the bytes
        table_address = ctypes.addressof(table)
        shape = launch.grid, launch.block, launch.shared_bytes, launch.cooperative, launch.overlaps

        def run(_kept_alive: object = (launch, values, table)) -> None:
            stream = cupy.cuda.get_current_stream().ptr
            for symbol, array in constants:
                _result(driver.cuMemcpyDtoDAsync(symbol, array.data.ptr, array.nbytes, stream))
            (status,) = driver.cuLaunchKernelEx(_configuration(*shape, stream), function, table_address, 0)
            if status != 0:
                raise _launch_error(launch, status)

        return run

    def load(self, kernel: Kernel) -> tuple[Any, Any]:
        """The driver's module and function, allowed all the shared memory that the card has."""
        if kernel in self._loaded:
            return self._loaded[kernel]
        with self.current():
            module = self._modules.get(kernel.module)
            if module is None or driver.cuModuleGetFunction(module, kernel.entry.encode())[0] != 0:
                module = self._module(kernel)  # a template's instance is only in the module that was compiled for it
                self._modules.setdefault(kernel.module, module)
            function = _result(driver.cuModuleGetFunction(module, kernel.entry.encode()))
            static = _result(driver.cuFuncGetAttribute(_ATTRIBUTE.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))
            dynamic = _ATTRIBUTE.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _result(driver.cuFuncSetAttribute(function, dynamic, self.shared_bytes - static))
            self._loaded[kernel] = module, function
        return self._loaded[kernel]

    def labelled(self, label: str, run: Action) -> Action:
        """An NVTX range. A profiler that listens for them names its library in this variable."""
        nvtx = cupy.cuda.nvtx  # an empty stand-in, if CuPy was built without it
        if "NVTX_INJECTION64_PATH" not in os.environ or not hasattr(nvtx, "RangePush"):
            return run

        def run_in_range() -> None:
            nvtx.RangePush(label)
            try:
                run()
            finally:
                nvtx.RangePop()

        return run_in_range

    def capture(self, run: Action) -> Action:
        with self.current(), cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            try:
                run()
            except BaseException:
                with suppress(cupy.cuda.runtime.CUDARuntimeError):  # a failed launch may have ruined the capture
                    stream.end_capture()
                raise
            try:
                graph = stream.end_capture()
            except cupy.cuda.runtime.CUDARuntimeError as error:
                raise _graph_error(error) from None

        def replay(_kept_alive: object = run) -> None:  # the graph holds bare addresses; `run` holds the arrays
            try:
                with self.current():
                    graph.launch(cupy.cuda.get_current_stream())
            except cupy.cuda.runtime.CUDARuntimeError as error:
                raise _graph_error(error) from None

        return replay

    def synchronize(self) -> None:
        with self.current():
            _wait_for(cupy.cuda.get_current_stream())

    def microseconds(self, run: Action) -> float:
        """The GPU's time from before `run` to after it, by CUDA events."""
        with self.current():
            start, end = cupy.cuda.Event(), cupy.cuda.Event()
            start.record()
            run()
            end.record()
            self.synchronize()
            return 1e3 * cupy.cuda.get_elapsed_time(start, end)

    def _module(self, kernel: Kernel) -> Any:
        returned = driver.cuModuleLoadData(kernel.ptx.encode() + b"\0" if self.runs_ptx else kernel.cubin)
        if returned[0] == _UNSUPPORTED_PTX_VERSION:
            major, minor = nvrtc_version()
            raise KernelError(
                f"NVRTC {major}.{minor} has no machine code for sm_{self.capability}, and the NVIDIA driver is too old "
                f"to translate its PTX. Update the driver to one for CUDA {major}.{minor} or later."
            )
        return _result(returned)

    def _bytes_of(self, argument: Any) -> bytes:
        if isinstance(argument, TensorMap):
            return argument.encode(argument.array.data.ptr)
        if isinstance(argument, np.generic):
            return argument.data.tobytes()
        return argument.data.ptr.to_bytes(8, "little")

    def _symbol(self, module: Any, name: str, array: Array) -> Any:
        status, address, size = driver.cuModuleGetGlobal(module, name.encode())
        if status != 0 or size < array.nbytes:
            raise KernelError(f"The kernel has no __constant__ named {name!r} of at least {array.nbytes} bytes.")
        return address


class _Event(Mark):
    """It holds the pinned memory that a copy before it is `filling`, which nobody else may be given until then."""

    def __init__(self, device: Cuda, filling: object = None) -> None:
        self._device, self._filling = device, filling
        self._event, self._queue = cupy.cuda.Event(), _queue()
        self._event.record()

    def __del__(self) -> None:
        if self._filling is not None:
            with suppress(Exception):  # a fault has been reported by now, and Python may be shutting down
                self.wait()

    def wait(self) -> None:
        with self._device.current():
            _wait_for(self._event)
        self._filling = None

    def hold_back_later_work(self) -> None:
        with self._device.current():
            if _queue() != self._queue:
                cupy.cuda.get_current_stream().wait_event(self._event)

    def seconds_since(self, earlier: Any) -> float:
        return cupy.cuda.get_elapsed_time(earlier._event, self._event) / 1e3


def _queue() -> tuple[int, Any]:
    """Work that shares it runs in order. The thread counts, since one name of a stream can mean each thread's own."""
    return threading.get_ident(), cupy.cuda.get_current_stream()


def _wait_for(stream_or_event: Any) -> None:
    try:
        stream_or_event.synchronize()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise KernelError(
            f"A kernel faulted on the GPU ({error}). Restart Python to use the GPU again, "
            'and check the kernel with device="emulator" to find the line.'
        ) from None


@contextmanager
def _pushed(context: Any) -> Iterator[None]:
    _result(driver.cuCtxPushCurrent(context))
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


def _launch_error(launch: Launch, status: Any) -> KernelError:
    name = launch.kernel.name
    if launch.cooperative and status in (_COOPERATIVE_LAUNCH_TOO_LARGE, _NOT_PERMITTED, _NOT_SUPPORTED):
        blocks = math.prod(launch.grid)
        return LaunchRefusedError(f"The driver refused to start {blocks} blocks at once ({status.name}).", name)
    return KernelError(f"{name} could not start on blocks of {launch.block}: {status.name}.")


def _graph_error(error: Any) -> KernelError:
    if error.status == _COOPERATIVE_LAUNCH_TOO_LARGE:
        return LaunchRefusedError(f"The driver refused a cooperative launch in a graph ({error}).")
    return KernelError(f"A CUDA graph could not start ({error}). `gpt2lab doctor` checks the set-up.")


@lru_cache(maxsize=1024)
def _configuration(
    grid: Triple, block: Triple, shared_bytes: int, cooperative: bool, overlaps: bool, stream: int
) -> Any:
    """Launches that are alike share one, as those of every layer are. The driver only reads it."""
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = grid
    config.blockDimX, config.blockDimY, config.blockDimZ = block
    config.sharedMemBytes, config.hStream = shared_bytes, stream
    attributes = []
    if cooperative:
        attributes.append(driver.CUlaunchAttribute())
        attributes[-1].id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
        attributes[-1].value.cooperative = 1
    if overlaps:
        attributes.append(driver.CUlaunchAttribute())
        attributes[-1].id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attributes[-1].value.programmaticStreamSerializationAllowed = 1
    if attributes:
        config.attrs, config.numAttrs = attributes, len(attributes)
    return config


def _result(returned: tuple[Any, ...]) -> Any:
    if returned[0] != 0:
        raise KernelError(f"The CUDA driver failed with {returned[0].name}. `gpt2lab doctor` checks the set-up.")
    return returned[-1]
