"""The `cuda` device. CuPy owns the memory, streams and graphs; the driver loads and launches the kernels."""

import math
import os
from typing import Any

import cupy
import numpy as np
from cuda.bindings import driver
from numpy.typing import DTypeLike

from gpt2lab._errors import KernelError, OutOfMemoryError
from gpt2lab.runtime._compiler import Kernel
from gpt2lab.runtime._device import Action, Array, Device
from gpt2lab.runtime._launch import Launch
from gpt2lab.runtime._tensor_map import TensorMap

_ATTRIBUTE = driver.CUfunction_attribute


class Cuda(Device):
    """All work goes to CuPy's current stream, in order."""

    name = "cuda"
    runs_kernels = True
    has_graphs = True

    def __init__(self) -> None:
        self._index = cupy.cuda.runtime.getDevice()
        self.properties = cupy.cuda.runtime.getDeviceProperties(self._index)
        self.description = self.properties["name"].decode()
        self.capability = 10 * self.properties["major"] + self.properties["minor"]
        self.architecture = "sm_90a" if self.capability == 90 else f"sm_{self.capability}"
        self.shared_bytes = self.properties["sharedMemPerBlockOptin"]
        self.multiprocessors = self.properties["multiProcessorCount"]
        self.l2_bytes: int = self.properties["l2CacheSize"]
        self._loaded: dict[Kernel, tuple[Any, Any]] = {}
        self._enter()
        memory_clock, clock = self.attribute("MEMORY_CLOCK_RATE"), self.attribute("CLOCK_RATE")
        self.peak_bytes_a_cycle = 2 * memory_clock * self.attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8 / clock

    def attribute(self, name: str) -> int:
        """The driver's CU_DEVICE_ATTRIBUTE_`name`. CUDA 13's table of properties has no clock rates."""
        key = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_result(driver.cuDeviceGetAttribute(key, _result(driver.cuDeviceGet(self._index)))))

    @property
    def memory_bytes(self) -> int:
        return self.properties["totalGlobalMem"]

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        try:
            return cupy.empty(shape, dtype)
        except cupy.cuda.memory.OutOfMemoryError:
            free, total = cupy.cuda.runtime.memGetInfo()
            raise OutOfMemoryError(
                f"The GPU is out of memory: {math.prod(shape) * np.dtype(dtype).itemsize / 1e6:,.0f} MB more were "
                f"needed, and {free / 1e6:,.0f} of its {total / 1e6:,.0f} MB are free. "
                "Use a smaller batch, fewer tokens or a smaller model."
            ) from None

    def write(self, array: Array, host: np.ndarray) -> None:
        array.set(np.ascontiguousarray(host))

    def download(self, array: Array) -> np.ndarray:
        self.synchronize()
        return array.get()

    def copy(self, target: Array, source: Array) -> None:
        target.data.copy_from_device_async(source.data, source.nbytes, cupy.cuda.get_current_stream())

    def fill_bytes(self, array: Array, byte: int) -> None:
        array.data.memset_async(byte, array.nbytes, cupy.cuda.get_current_stream())

    def holds(self, value: object) -> bool:
        return isinstance(value, cupy.ndarray)

    def address(self, array: Array) -> int:
        return array.data.ptr

    def prepare(self, launch: Launch) -> Action:
        module, function = self.load(launch.kernel)
        # The driver takes a table of pointers to the arguments' bytes.
        values = [self._bytes_of(value) for value in launch.arguments]
        table = np.array([value.ctypes.data for value in values], np.uint64)
        constants = [(self._symbol(module, name, array), array) for name, array in launch.constants.items()]
        config, table_address = _configuration(launch), table.ctypes.data

        def run(_kept_alive: object = (launch, values, table)) -> None:
            stream = cupy.cuda.get_current_stream().ptr
            for symbol, array in constants:
                _result(driver.cuMemcpyDtoDAsync(symbol, array.data.ptr, array.nbytes, stream))
            config.hStream = stream
            (status,) = driver.cuLaunchKernelEx(config, function, table_address, 0)
            if status != 0:
                raise KernelError(f"{launch.kernel.name} could not start on blocks of {launch.block}: {status.name}.")

        return run

    def load(self, kernel: Kernel) -> tuple[Any, Any]:
        """The driver's module and function, allowed all the shared memory that the card has."""
        self._enter()
        if kernel not in self._loaded:
            module = _result(driver.cuModuleLoadData(kernel.cubin))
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
        with cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            try:
                run()
            finally:
                graph = stream.end_capture()

        def replay(_kept_alive: object = run) -> None:  # the graph holds bare addresses; `run` holds the arrays
            graph.launch(cupy.cuda.get_current_stream())

        return replay

    def synchronize(self) -> None:
        try:
            cupy.cuda.get_current_stream().synchronize()
        except cupy.cuda.runtime.CUDARuntimeError as error:
            raise KernelError(
                f"A kernel faulted on the GPU ({error}). Restart Python to use the GPU again, "
                'and check the kernel with device="emulator" to find the line.'
            ) from None

    def microseconds(self, run: Action) -> float:
        """The GPU's time from before `run` to after it, by CUDA events."""
        start, end = cupy.cuda.Event(), cupy.cuda.Event()
        start.record()
        run()
        end.record()
        self.synchronize()
        return 1e3 * cupy.cuda.get_elapsed_time(start, end)

    def _enter(self) -> None:
        """The driver's calls need the context to be current, and a notebook's widgets may run on another thread."""
        _result(driver.cuInit(0))
        if not int(_result(driver.cuCtxGetCurrent())):
            handle = _result(driver.cuDeviceGet(self._index))
            _result(driver.cuCtxSetCurrent(_result(driver.cuDevicePrimaryCtxRetain(handle))))

    def _bytes_of(self, argument: Any) -> np.ndarray:
        if isinstance(argument, TensorMap):
            return argument.encode(self.address(argument.array))
        return np.array(self.address(argument), np.uint64) if self.holds(argument) else np.array(argument)

    def _symbol(self, module: Any, name: str, array: Array) -> Any:
        status, address, size = driver.cuModuleGetGlobal(module, name.encode())
        if status != 0 or size < array.nbytes:
            raise KernelError(f"The kernel has no __constant__ named {name!r} of at least {array.nbytes} bytes.")
        return address


def _configuration(launch: Launch) -> Any:
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = launch.grid
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.block
    config.sharedMemBytes = launch.shared_bytes
    attributes = []
    if launch.cooperative:
        attributes.append(driver.CUlaunchAttribute())
        attributes[-1].id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
        attributes[-1].value.cooperative = 1
    if launch.overlaps:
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
