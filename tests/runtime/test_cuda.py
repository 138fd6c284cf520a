"""The `cuda` device on a fake driver with two GPUs, and in other threads on a real one."""

import ctypes
import importlib.util
import struct
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import gpt2lab
from gpt2lab.errors import LaunchRefusedError
from gpt2lab.runtime import toolkit
from gpt2lab.runtime.compiler import compile_kernel
from gpt2lab.runtime.device import Launch
from gpt2lab.runtime.program import Program

real_driver = pytest.importorskip("cuda.bindings.driver")
Status = real_driver.CUresult
OK = Status.CUDA_SUCCESS


class FakeRuntimeError(Exception):
    def __init__(self, status):
        self.status = status


class Machine(threading.local):
    """CuPy and the driver. GPU n has the context 100 + n, and each thread has its own stack of contexts."""

    def __init__(self, shared):
        self.stack, self.shared = [0], shared

    @property
    def gpu(self):
        return max(self.stack[-1] - 100, 0)

    def noting(self, name, result=None):
        return lambda *given, **_: self.shared.calls.append((name, self.gpu, given)) or result

    def driver(self, version):
        calls = {
            "cuInit": lambda _: (OK,),
            "cuDriverGetVersion": lambda: (OK, version),
            "cuDeviceGet": lambda index: (OK, index),
            "cuDeviceGetAttribute": lambda *_: (OK, 1),
            "cuDevicePrimaryCtxRetain": lambda index: (OK, 100 + index),
            "cuCtxGetCurrent": lambda: (OK, self.stack[-1]),
            "cuCtxSetCurrent": lambda context: self.stack.__setitem__(-1, context) or (OK,),
            "cuCtxPushCurrent": lambda context: self.stack.append(context) or (OK,),
            "cuCtxPopCurrent": lambda: (OK, self.stack.pop()),
            "cuModuleLoadData": lambda image: self.noting("load", (self.shared.load, 1))(image),
            "cuModuleGetFunction": lambda *_: (OK, 1),
            "cuFuncGetAttribute": lambda *_: (OK, 0),
            "cuFuncSetAttribute": lambda *_: (OK,),
            "cuLaunchKernelEx": lambda *_: self.noting("launch", (self.shared.launch,))(),
        }
        return SimpleNamespace(**{name: getattr(real_driver, name) for name in dir(real_driver)} | calls)

    def cupy(self, capability):
        major, minor = divmod(capability, 10)
        sizes = dict.fromkeys(["sharedMemPerBlockOptin", "multiProcessorCount", "l2CacheSize"], 1)
        data = SimpleNamespace(copy_from_device_async=self.noting("copy"), memset_async=self.noting("fill"))
        array = SimpleNamespace(set=self.noting("write"), get=self.noting("read"), data=data, nbytes=4)
        stream = SimpleNamespace(ptr=0, synchronize=self.noting("wait"), begin_capture=self.noting("capture"))

        def end_capture():
            if self.shared.end_capture:
                raise FakeRuntimeError(self.shared.end_capture)
            return SimpleNamespace(launch=self.noting("replay"))

        stream.end_capture = end_capture
        cupy = mock.MagicMock(empty=self.noting("allocate", array))
        cupy.cuda.runtime.getDevice, cupy.cuda.runtime.CUDARuntimeError = lambda: self.gpu, FakeRuntimeError
        cupy.cuda.runtime.getDeviceProperties.return_value = {"name": b"Fake", "major": major, "minor": minor, **sizes}
        cupy.cuda.get_current_stream = self.noting("stream", stream)
        cupy.cuda.Stream = lambda non_blocking: nullcontext(stream)
        return cupy


@pytest.fixture
def machine():
    return Machine(SimpleNamespace(calls=[], load=OK, launch=OK, end_capture=0))


@pytest.fixture
def open_gpu(machine, monkeypatch):
    """The real module is not imported, so that no other test gets a fake one."""

    def open_gpu(capability=80, version=13000):
        monkeypatch.setitem(sys.modules, "cupy", machine.cupy(capability))
        spec = importlib.util.find_spec("gpt2lab.runtime.cuda")
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        module.driver = machine.driver(version)
        return module.Cuda()

    return open_gpu


def program_on(device, cooperative=False):
    kernel = compile_kernel('extern "C" __global__ void idle() {}', "idle", device.architecture, "idle.cu", {})
    program = Program(device)
    program.add_launch("idle", Launch(kernel, (7, 1, 1), (1, 1, 1), (), 0, {}, cooperative))
    return program


@pytest.mark.parametrize("context", [0, 100, 101])
def test_all_work_goes_to_the_devices_own_gpu_in_any_thread(machine, open_gpu, context):
    machine.stack = [101]
    device = open_gpu()

    def work():
        machine.stack = [context]
        array = device.upload(np.zeros(1, np.int32))
        device.copy(array, array)
        device.fill_bytes(array, 0)
        program = program_on(device)
        program.run()
        device.capture(program.run)()
        device.read(None, array)
        return machine.stack

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(work).result() == [context or 101]
    kinds = ["allocate", "write", "copy", "fill", "load", "launch", "stream", "capture", "replay", "wait", "read"]
    assert {call[:2] for call in machine.shared.calls} == {(kind, 1) for kind in kinds}


@pytest.mark.parametrize(
    ("capability", "architecture", "from_ptx"),
    [(86, "sm_86", False), (90, "sm_90a", False), (88, "sm_86", True), (110, "sm_90", True), (130, "sm_120", True)],
)
def test_a_card_that_nvrtc_does_not_list_runs_from_ptx(machine, open_gpu, capability, architecture, from_ptx):
    listing = SimpleNamespace(nvrtcGetSupportedArchs=lambda: (0, [75, 80, 86, 89, 90, 120]))
    with mock.patch.object(toolkit, "nvrtc", lambda: listing):
        device = open_gpu(capability)
    program_on(device)
    ((_, _, (image,)),) = machine.shared.calls
    assert (device.architecture, image.startswith(b"\x7fELF")) == (architecture, not from_ptx)
    assert not from_ptx or (f".target {architecture}\n".encode() in image and image.endswith(b"\0"))


def test_the_driver_gets_each_arguments_bytes_and_the_current_stream(open_gpu):
    device, seen = open_gpu(), []
    module = type(device).prepare.__globals__

    def launch(config, function, table, extra):
        pointers = (ctypes.c_void_p * 3).from_address(table)
        values = b"".join(map(ctypes.string_at, pointers, (8, 4, 4)))
        seen.append((config.gridDimX, config.numAttrs, int(config.hStream), values))
        return (OK,)

    module["driver"].cuLaunchKernelEx = launch
    arguments = SimpleNamespace(data=SimpleNamespace(ptr=1 << 40)), np.int32(256), np.float32(0.5)
    run = device.prepare(Launch(program_on(device).launches[0].kernel, (7, 1, 1), (1, 1, 1), arguments, 0, {}, True))
    for stream in 0, 64, 0:
        module["cupy"].cuda.get_current_stream().ptr = stream
        run()
    assert seen == [(7, 1, stream, struct.pack("<Qif", 1 << 40, 256, 0.5)) for stream in (0, 64, 0)]


def test_a_driver_too_old_for_the_ptx_is_named(machine, open_gpu):
    machine.shared.load = Status.CUDA_ERROR_UNSUPPORTED_PTX_VERSION
    with pytest.raises(gpt2lab.KernelError, match=r"sm_990.*Update the driver"):
        program_on(open_gpu(990))


@pytest.mark.parametrize(
    ("capability", "version", "lacks"), [(90, 12020, True), (90, 12030, False), (80, 12000, False)]
)
def test_overlap_in_a_graph_needs_a_driver_for_cuda_12_3(open_gpu, capability, version, lacks):
    assert bool(open_gpu(capability, version).why_no_overlap) == lacks


@pytest.mark.parametrize("cooperative", [True, False])
@pytest.mark.parametrize("status", ["COOPERATIVE_LAUNCH_TOO_LARGE", "NOT_SUPPORTED", "ILLEGAL_ADDRESS"])
def test_a_refusal_is_told_from_a_fault_even_if_it_ruins_a_capture(machine, open_gpu, cooperative, status):
    device = open_gpu()
    machine.shared.launch, machine.shared.end_capture = getattr(Status, f"CUDA_ERROR_{status}"), 901
    with pytest.raises(gpt2lab.KernelError, match=status) as error:
        device.capture(program_on(device, cooperative).run)
    assert isinstance(error.value, LaunchRefusedError) == (cooperative and status != "ILLEGAL_ADDRESS")


def test_a_refusal_may_come_only_when_the_graph_is_built(machine, open_gpu):
    device, machine.shared.end_capture = open_gpu(), 720
    with pytest.raises(LaunchRefusedError):
        device.capture(program_on(device, cooperative=True).run)


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{}, {"matmul": "cublas", "decoder": "graph"}])
@pytest.mark.parametrize("foreign", [False, True])
def test_a_model_works_in_a_new_thread_and_leaves_its_context_alone(settings, foreign):
    """A second context on the same GPU stands in for another GPU: nothing of the model is valid in it."""
    config = gpt2lab.Config(layers=2, heads=2, width=128, context=96, vocabulary=203)
    there, here = (gpt2lab.random_model(config, device="cuda").using(**settings) for _ in range(2))
    ids = list(range(70))

    def use(model):
        return model.logits(ids), model.generate(ids, 5, temperature=0).tokens, model.perplexity(ids)

    def in_thread():
        if not foreign:
            return use(there)
        arguments = (None, 0) if real_driver.CUDA_VERSION >= 13000 else (0,)  # CUDA 13 added a parameter
        status, context = real_driver.cuCtxCreate(*arguments, real_driver.cuDeviceGet(0)[1])
        assert status == OK
        try:
            results = use(there)
            assert int(real_driver.cuCtxGetCurrent()[1]) == int(context)
            return results
        finally:
            real_driver.cuCtxDestroy(context)

    with ThreadPoolExecutor(1) as pool:
        got = pool.submit(in_thread).result()
    wanted = use(here)
    np.testing.assert_allclose(got[0], wanted[0], atol=1e-3, rtol=0)
    assert got[1:] == (wanted[1], pytest.approx(wanted[2], rel=1e-4))
