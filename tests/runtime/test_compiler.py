import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpt2lab import KernelError
from gpt2lab.files import KERNELS
from gpt2lab.runtime import compiler
from gpt2lab.runtime.compiler import compile_kernel
from gpt2lab.runtime.toolkit import why_no_compiler

SOURCE = '#include "value.cuh"\nextern "C" __global__ void fill(int* out) { *out = VALUE + EXTRA; }'


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Compiles as a new process would, and lists each real compilation in `build.runs`."""
    monkeypatch.setenv("GPT2LAB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(compiler, "KERNELS", tmp_path)
    (tmp_path / "value.cuh").write_text("#define VALUE 1000\n")
    real = compiler._run_nvrtc
    monkeypatch.setattr(compiler, "_run_nvrtc", lambda *given: build.runs.append(given) or real(*given))

    def build(source=SOURCE, architecture="compute_80", extra=1):
        compiler._compile.cache_clear()
        return compile_kernel(source, "fill", architecture, "fill.cu", {"EXTRA": extra})

    build.runs = []
    return build


def test_a_second_compilation_comes_from_the_disk(build):
    assert build().ptx == build().ptx
    assert len(build.runs) == 1


def test_threads_that_want_the_same_kernel_compile_it_once(build):
    with ThreadPoolExecutor(4) as pool:
        kernels = set(pool.map(lambda _: compile_kernel(SOURCE, "fill", "sm_80", "fill.cu", {"EXTRA": 1}), range(4)))
    assert len(kernels) == len(build.runs) == 1


def test_the_key_covers_source_headers_options_and_compiler(build, tmp_path, monkeypatch):
    assert "1001" in build().ptx
    assert "1002" in build(extra=2).ptx
    assert "999" in build(SOURCE.replace("+", "-")).ptx
    assert build(architecture="sm_80").cubin
    (tmp_path / "value.cuh").write_text("#define VALUE 2000\n")
    assert "2001" in build().ptx
    monkeypatch.setattr(compiler, "nvrtc_version", lambda: (99, 0))
    build()
    assert len(build.runs) == 6


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-40], lambda data: data.replace(b"1001", b"7")]
)
def test_a_damaged_entry_is_compiled_again(build, tmp_path, damage):
    build()
    (entry,) = (tmp_path / "cache").rglob("*.zip")
    entry.write_bytes(damage(entry.read_bytes()))
    assert "1001" in build().ptx
    assert len(build.runs) == 2


def test_a_cache_that_cannot_be_written_warns_and_goes_on(build, tmp_path):
    (tmp_path / "cache").write_text("a file, where a folder should be")
    with pytest.warns(UserWarning, match="GPT2LAB_CACHE"):
        assert "1001" in build().ptx


@pytest.mark.skipif(why_no_compiler() is not None, reason="needs NVRTC")
def test_processes_can_compile_the_same_kernel_at_once(tmp_path):
    code = "import gpt2lab; assert gpt2lab.check(gpt2lab.variant('gelu', 'naive'), 'emulator')"
    environment = os.environ | {"GPT2LAB_CACHE": str(tmp_path)}
    processes = [subprocess.Popen([sys.executable, "-c", code], env=environment, cwd=KERNELS.parent) for _ in range(3)]
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert [file.suffix for file in (tmp_path / "kernels").iterdir()] == [".zip"]


def test_an_error_names_the_line_and_nothing_of_the_probe(build):
    with pytest.raises(KernelError, match=r"fill\.cu\(2\).*nonsense") as error:
        build(SOURCE.replace("VALUE", "nonsense"))
    assert "probe" not in str(error.value)


def test_a_missing_kernel_is_named(build):
    with pytest.raises(KernelError, match="no __global__ function named 'fill'"):
        build(SOURCE.replace("fill", "other"))


def test_a_kernel_neither_waits_nor_cooperates_for_its_neighbours():
    source = """
    #include <cooperative_groups.h>
    extern "C" __global__ void waits(int* y) { asm volatile("griddepcontrol.wait;" ::: "memory"); *y = 1; }
    extern "C" __global__ void syncs(int* y) { cooperative_groups::this_grid().sync(); *y = 1; }
    extern "C" __global__ void plain(int* y) { *y = 1; }
    """
    kernels = [compile_kernel(source, name, "compute_90", "three.cu", {}) for name in ("waits", "syncs", "plain")]
    assert [each.waits_for_previous for each in kernels] == [True, False, False]
    assert [each.syncs_grid for each in kernels] == [False, True, False]
