"""Staleness follows what runs: the compiled code, its constants and its launch."""

import json
import shutil

import pytest

from gpt2lab import variant
from gpt2lab.files import KERNELS
from gpt2lab.measure import load_recording, record
from gpt2lab.measure.recorded import recorder as recorder_module
from gpt2lab.measure.recorded import recording
from gpt2lab.ops import gelu, matvec
from gpt2lab.ops.stored import fingerprint
from gpt2lab.ops.stored.fingerprint import hash_of_ptx
from gpt2lab.runtime import compiler
from gpt2lab.runtime.compiler import compile_kernel
from scripts import index_kernels

NAIVE, VECTOR = variant("gelu", "naive"), variant("gelu", "vector")


@pytest.fixture
def kernels(tmp_path, monkeypatch):
    """A copy of the lab's headers to edit, and an empty index."""
    folder = shutil.copytree(KERNELS, tmp_path / "kernels")
    for module in compiler, recording:
        monkeypatch.setattr(module, "KERNELS", folder)
    monkeypatch.setattr(fingerprint, "INDEX", tmp_path / "index.json")
    fingerprint.INDEX.write_text('{"nvrtc": "", "kernels": {}}')
    fingerprint.index.cache_clear()
    yield folder
    fingerprint.index.cache_clear()
    fingerprint._compiled_hash.cache_clear()


@pytest.fixture
def path(recorder, kernels, folders, monkeypatch):
    """A shipped recording of GELU's kernels, with real fingerprints."""
    monkeypatch.setattr(recorder_module, "fingerprints", fingerprint.fingerprints)
    return record(folders.shipped / "card.json", op="gelu", parts=["kernels"], progress=False).path


def stale():
    return [each.name for each in (NAIVE, VECTOR) if load_recording().benchmark(each).stale]


def append(file, text):
    file.write_text(file.read_text() + text)


def refresh(path, monkeypatch):
    jobs = [job for job in index_kernels.gpu_jobs() if job.key.startswith("gelu/") and job.kind == "benchmark"]
    with monkeypatch.context() as patch:
        patch.setattr(index_kernels, "gpu_jobs", lambda: jobs)
        patch.setattr(index_kernels, "variants", list)
        index_kernels.renew(path)
        index_kernels.write_index()


def use_another_nvrtc(monkeypatch, version):
    """It may compile nothing."""
    monkeypatch.setattr(fingerprint, "local_nvrtc", lambda: version)
    monkeypatch.setattr(fingerprint, "compile_kernel", None)
    fingerprint._compiled_hash.cache_clear()


def test_only_an_edit_that_reaches_the_code_shows_and_it_does_so_at_once(path, kernels):
    basics = kernels / "common" / "basics.cuh"
    assert stale() == []
    append(basics, "// A note.\nconstexpr int UNUSED = 1;\n__device__ int unused_variable;\n")
    assert stale() == []
    append(kernels / "common" / "pack.cuh", "#define blockIdx (dim3(blockIdx.x ^ 1))\n")
    assert stale() == ["vector"]
    append(basics, "#error not finished\n")
    assert stale() == ["naive", "vector"]


def test_a_new_grid_shows(path, monkeypatch):
    assert stale() == []
    monkeypatch.setattr(gelu, "blocks_for", lambda count, per_block: 2 * count // per_block)
    assert stale() == ["naive", "vector"]


def test_a_new_tiling_shows_in_the_whole_model_entries_that_launch_it(recorder, monkeypatch):
    record(parts=["workloads", "ablation"], progress=False)
    assert not any(each.stale for each in load_recording().results.values())
    tiling = matvec.tiling
    monkeypatch.setattr(matvec, "tiling", lambda M, N, *others: tiling(M, N // 2, *others))
    changed = {key for (_, key), each in load_recording().results.items() if each.stale}
    assert changed == {"decode batch 32", "gpt2"}


@pytest.mark.parametrize("version", ["", "13.0"])
def test_the_same_source_is_fresh_with_any_nvrtc_and_a_renewed_one_too(path, kernels, monkeypatch, version):
    with monkeypatch.context() as patch:
        use_another_nvrtc(patch, version)
        assert stale() == []
        append(kernels / "common" / "basics.cuh", "constexpr int UNUSED = 1;\n")
        assert stale() == ["naive", "vector"]
    earlier = path.read_text()
    refresh(path, monkeypatch)
    use_another_nvrtc(monkeypatch, version)
    assert stale() == []
    path.write_text(earlier)  # as a user's own recording stays
    assert stale() == []


def test_a_recording_by_another_nvrtc_outlasts_an_idle_edit_once_it_is_renewed(path, kernels, monkeypatch):
    path.write_text(path.read_text().replace(f'"{fingerprint.local_nvrtc()}":"', '"99.0":"other'))
    assert stale() == []
    refresh(path, monkeypatch)
    append(kernels / "common" / "basics.cuh", "constexpr int UNUSED = 1;\n")
    assert stale() == []
    assert "99.0" in json.loads(path.read_text())["entries"][0]["fingerprint"]["ptx"]


def test_with_the_index_a_stale_figure_costs_no_compilation(path, kernels, monkeypatch):
    append(kernels / "common" / "pack.cuh", "#define blockIdx (dim3(blockIdx.x ^ 1))\n")
    refresh(path, monkeypatch)
    use_another_nvrtc(monkeypatch, fingerprint.local_nvrtc())
    assert stale() == ["vector"]


SOURCE = """
__constant__ float table[2] = {1, 2};
__device__ __noinline__ float helper(float x) { return 3 * x; }
__device__ __forceinline__ float inlined(float x) { return x + 9; }
__global__ void other(float* y) { *y = 4; }
__global__ void kernel(float* y, int n) {
  __shared__ float staged[32];
  staged[threadIdx.x] = table[n];
  asm volatile("{ .reg .pred ready; again: setp.eq.s32 ready, %0, 5; @ready bra again; }" ::"r"(n));
  __syncthreads();
  y[threadIdx.x] = inlined(helper(staged[n]));
}
"""


@pytest.mark.parametrize(
    ("old", "new", "same"),
    [
        *((name, "renamed", True) for name in ("table", "helper", "inlined", "staged", "ready", "again")),
        ("= 4", "= 6", True),
        ("{1, 2}", "{1, 7}", False),
        ("3 * x", "8 * x", False),
        ("[32]", "[64]", False),
        ("setp.eq", "setp.ne", False),
        ("y[threadIdx.x]", "y[threadIdx.y]", False),
        ("void kernel", "void __launch_bounds__(32) kernel", False),
    ],
)
def test_the_hash_of_ptx_covers_all_that_a_kernel_reaches_and_no_name(old, new, same):
    compiled = [compile_kernel(text, "kernel", "compute_80", "a.cu", {}) for text in (SOURCE, SOURCE.replace(old, new))]
    first, second = (hash_of_ptx(each.ptx, each.entry) for each in compiled)
    assert (first == second) == same
