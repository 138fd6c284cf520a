"""What every device offers, and the `cpu` device, which runs no kernels."""

import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from gpt2lab.errors import LabError, OutOfMemoryError
from gpt2lab.limits import Triple, host_bytes, owner_of
from gpt2lab.runtime.cards import Card, has_tensor_cores
from gpt2lab.runtime.compiler import Defines, Kernel, compile_kernel

Array: TypeAlias = Any  # a CuPy array on `cuda`, a NumPy array elsewhere
Action: TypeAlias = Callable[[], object]


@dataclass(frozen=True)
class Launch:
    """A launch that has passed its checks. Scalars have the kernel's own types."""

    kernel: Kernel
    grid: Triple
    block: Triple
    arguments: tuple[Any, ...]
    shared_bytes: int
    constants: Mapping[str, Array]  # copied to the __constant__ variables of these names first
    cooperative: bool = False  # every block is resident at once, or the launch is refused
    overlaps: bool = False  # it may start before the kernel before it has ended


class Mark:
    """A point in a device's work. The host does its work at once, so here it is only a time."""

    def __init__(self) -> None:
        self._time = time.perf_counter()

    def wait(self) -> None:
        """Return once the work before it is done."""

    def hold_back_later_work(self) -> None:
        """Let the work that this thread starts from now on wait for it, on whichever CUDA stream that goes."""

    def seconds_since(self, earlier: Any) -> float:
        """The device's own time between two marks that it has passed."""
        return self._time - earlier._time


class Download(NamedTuple):
    """A copy on its way to the host. `values` holds it once the mark has been passed."""

    values: np.ndarray
    end: Mark


class Device:
    """Host memory and no kernels. `Emulator` adds kernels; `Cuda` replaces both."""

    name = "cpu"
    description = "the CPU"
    runs_kernels = False
    has_graphs = False
    has_libraries = False  # such as cuBLAS
    has_values = True  # False where arrays have only shapes, and nothing runs
    card: Card  # of every device that runs kernels
    capability = 0  # 80 means sm_80
    architecture = ""  # what NVRTC compiles for
    shared_bytes = 0  # the most that a block may have
    multiprocessors = 0
    peak_bytes_a_cycle = 0.0  # from DRAM, in a cycle of an SM; 0 where nothing is timed
    why_no_overlap: str | None = None  # why its graphs cannot hold the overlapping launches that the card has

    @property
    def has_tensor_cores(self) -> bool:
        return has_tensor_cores(self.description, self.capability)

    @property
    def memory_bytes(self) -> int:
        """All of it, whether in use or not."""
        return host_bytes()

    def current(self) -> AbstractContextManager[object]:
        """Within it, this thread's work goes to this device. A step must run within it, as in `Program.run`."""
        return nullcontext()

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        try:
            return np.empty(shape, dtype)
        except MemoryError as error:
            raise OutOfMemoryError(f"Out of memory ({error}). Use a smaller batch, or fewer tokens.") from None

    def upload(self, host: np.ndarray) -> Array:
        """A copy of `host` on this device."""
        array = self.empty(host.shape, host.dtype)
        self.write(array, host)
        return array

    def write(self, array: Array, host: np.ndarray) -> None:
        """After the work that has been started. A small write does not wait for that work."""
        array[...] = host

    def download(self, array: Array) -> np.ndarray:
        """A copy of `array` on the host."""
        host = np.empty(array.shape, array.dtype)
        self.read(host, array)
        return host

    def read(self, host: np.ndarray, array: Array) -> None:
        """Once all the work that has been started is done."""
        host[...] = array

    def start_download(self, array: Array) -> Download:
        """`download` without the wait, so that more work can be started behind it."""
        return Download(self.download(array), self.mark())

    def mark(self) -> Mark:
        """The end of the work that has been started."""
        return Mark()

    def copy(self, target: Array, source: Array) -> None:
        target[...] = source

    def fill_bytes(self, array: Array, byte: int) -> None:
        array.view(np.uint8)[...] = byte

    def undefine(self, array: Array) -> None:
        """Say that nobody has written the array yet. A device that looks for faults reports a kernel that uses it."""

    def holds(self, value: object) -> bool:
        return isinstance(value, np.ndarray)

    def address(self, array: Array) -> int:
        """Right modulo 256. On the host, an array that owns its memory counts as aligned, as if from cudaMalloc."""
        return array.ctypes.data - owner_of(array).ctypes.data

    def compile(self, source: str, name: str, file: str, defines: Defines) -> Kernel:
        return compile_kernel(source, name, self.architecture, file, defines)

    def load(self, kernel: Kernel) -> object:
        """Hand a kernel to the driver, where there is one, so that `prepare` need not."""
        return None

    def prepare(self, launch: Launch) -> Action:
        """A function that starts the launch each time that it is called."""
        raise LabError('The device "cpu" runs no kernels. Use device="emulator" to run them without a GPU.')

    def prepare_library_call(self, prepare: Callable[["Device"], Action]) -> Action:
        """The same for a library's kernel, which `prepare` sets up."""
        with self.current():
            return prepare(self)

    def labelled(self, label: str, run: Action) -> Action:
        """`run` under a name that a profiler shows, where one is attached, and `run` itself elsewhere."""
        return run

    def capture(self, run: Action) -> Action:
        """`run` as a CUDA graph where there are graphs, and `run` itself elsewhere."""
        return run

    def synchronize(self) -> None:
        """Wait for all the work that has been started."""
