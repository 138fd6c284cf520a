"""The emulator is tested on its own, with NVRTC called directly."""

from functools import cache

import pytest

from gpt2lab.emulator.kernel import EmulatedKernel


@cache
def ptx_of(source):
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    pathfinder = pytest.importorskip("cuda.pathfinder")
    folders = filter(None, map(pathfinder.find_nvidia_header_directory, ("cudart", "nvcc", "cccl")))
    options = ["-arch=compute_80", "-lineinfo", "-std=c++17", *(f"-I{folder}" for folder in folders)]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"test.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
    ptx = bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
    nvrtc.nvrtcGetPTX(program, ptx)
    nvrtc.nvrtcDestroyProgram(program)
    return ptx.rstrip(b"\0").decode()


@pytest.fixture(scope="session")
def build():
    """Compiles CUDA source, as test.cu. The word KERNEL stands for the head of its kernel."""

    def build(source):
        code = source.replace("KERNEL", 'extern "C" __global__ void kernel')
        return EmulatedKernel(ptx_of(code), "kernel", {"test.cu": code})

    return build


@pytest.fixture(scope="session")
def launch(build):
    """Compiles and runs. A grid or a block may be a plain number."""

    def launch(source, grid, block, *args, **options):
        grid, block = ((extents, 1, 1) if isinstance(extents, int) else extents for extents in (grid, block))
        return build(source).run(grid, block, args, **options)

    return launch
