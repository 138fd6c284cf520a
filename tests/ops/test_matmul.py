"""What each rung of the matmul ladder claims. test_variants.py checks that each is right at its defaults."""

import re

import numpy as np
import pytest

import gpt2lab
from gpt2lab.measure.kernel.case import Case
from gpt2lab.measure.kernel.check import checking_device
from gpt2lab.ops.call import why_not_on
from gpt2lab.ops.matmul import launches
from gpt2lab.ops.matmul.variants import MATMUL
from gpt2lab.runtime import toolkit
from gpt2lab.runtime.compiler import compile_kernel
from gpt2lab.runtime.detection import gpu
from gpt2lab.runtime.emulated import Emulator
from gpt2lab.runtime.program import Program


def rung(name, **settings):
    return gpt2lab.variant("matmul", name).replace(**settings)


def program_of(variant, device, shape, precision):
    program = Program(device)
    case = Case(variant, MATMUL.shape(shape), precision)
    return program, case.add_to(program)["y"], case


def counts(name, **settings):
    device = Emulator(count=True)
    program_of(rung(name, **settings), device, (128, 64, 64), "float32")[0].run()
    return device.counts


def compiled(variant, architecture):
    defines = {"Real": "float", "Out": "Real", "EPILOGUE": 0, **variant.settings}
    return compile_kernel(variant.source, "matmul", architecture, f"matmul/{variant.name}.cu", defines)


def test_restrict_makes_the_loads_read_only_and_touches_the_same_sectors():
    assert "ld.global.nc" not in compiled(rung("naive"), "compute_80").ptx
    assert "ld.global.nc" in compiled(rung("restrict"), "compute_80").ptx
    assert counts("restrict").global_load_sectors == counts("naive").global_load_sectors


def test_coalescing_and_each_kind_of_tile_cut_the_sectors():
    naive, coalesced, tiled, register = map(counts, ("naive", "coalesced", "tiled", "register"))
    assert naive.global_load_sectors > 4 * coalesced.global_load_sectors
    assert naive.global_store_sectors == 8 * coalesced.global_store_sectors
    assert coalesced.global_load_sectors > 16 * tiled.global_load_sectors
    assert tiled.global_load_sectors > 2 * register.global_load_sectors


def test_padding_and_swizzling_remove_the_conflicts_of_tiled():
    tiled = counts("tiled")
    assert tiled.bank_conflicts > tiled.shared_load_wavefronts / 2
    assert [counts("padded", PAD=width).bank_conflicts for width in (1, 2, 4)] == [0, 0, 0]
    assert 0 < counts("padded", PAD=8).bank_conflicts < counts("padded", PAD=16).bank_conflicts < tiled.bank_conflicts
    assert counts("swizzled").bank_conflicts == 0


def test_padding_costs_shared_memory_and_swizzling_does_not():
    tiled, padded, swizzled = (
        compiled(rung(name), "sm_90a").static_shared_bytes for name in ("tiled", "padded", "swizzled")
    )
    assert tiled == swizzled < padded


def test_unroll_reaches_the_compiler():
    rolled, unrolled = (compiled(rung("tiled", UNROLL=n), "compute_80").ptx.count("fma.rn") for n in (1, 32))
    assert (rolled, unrolled) == (1, 32)


def test_register_tiles_cut_shared_loads_without_conflicts_or_spills():
    register = counts("register")
    assert register.bank_conflicts == 0
    assert counts("padded").shared_load_wavefronts > 8 * register.shared_load_wavefronts
    assert re.findall(r"(\d+) bytes spill stores", compiled(rung("register"), "sm_90a").log) == ["0"]


@pytest.mark.parametrize(
    ("name", "settings", "shape"),
    [
        ("coalesced", {"WARPS": 4}, (7, 33, 35)),
        ("swizzled", {"TILE": 16, "UNROLL": 4}, (17, 33, 35)),
        ("register", {"BLOCK_N": 128, "THREAD_M": 4, "UNROLL": 1}, (130, 132, 20)),
        ("wmma_tf32", {"BLOCK_N": 128, "BLOCK_K": 16, "WARPS_M": 4}, (130, 131, 20)),
        ("rasterized", {"BLOCK_M": 64, "GROUP": 4}, (64 * 6 + 1, 200, 8)),  # the second group is short
    ],
)
def test_other_parameters_are_right_too(name, settings, shape):
    result = gpt2lab.check(rung(name, **settings), "emulator", shape=shape)
    assert result.passed, result.message


def test_split_k_gives_the_same_bits_on_every_run(kernel_device):
    variant, device = rung("split_k"), checking_device(kernel_device)
    if reason := why_not_on(variant, device):
        pytest.skip(reason)
    program, y, case = program_of(variant, device, {"M": 130, "N": 104, "K": 520, "logits": True}, "float16")
    results = []
    for _ in range(3):
        device.fill_bytes(y, 0xFF)
        program.run()
        results.append(device.download(y))
    np.testing.assert_allclose(results[0], case.expected["y"], atol=1e-4)
    assert all(np.array_equal(results[0], result) for result in results[1:])


def test_split_k_takes_a_large_output_in_bands(monkeypatch):
    monkeypatch.setattr(launches, "_MOST_PARTIAL_BYTES", 1)
    variant = rung("split_k")
    shape = {"M": 2 * variant.settings["BLOCK_M"] + 1, "N": 12, "K": 136, "epilogue": "residual"}
    assert len(program_of(variant, Emulator(), shape, "float16")[0].steps) == 3
    result = gpt2lab.check(variant, "emulator", shape=shape)
    assert result.passed, result.message


def test_fastest_holds_only_our_own_exact_kernels_and_ends_on_one_that_takes_anything():
    assert not {"wmma_tf32", "cutlass", "cublas"} & set(MATMUL.fastest)
    last = MATMUL.variant(MATMUL.fastest[-1])
    assert (last.constraints, last.alignment, last.min_arch) == ((), 1, 75)


def test_a_missing_cutlass_names_the_fix(monkeypatch):
    monkeypatch.setattr(toolkit, "wheel_folder", lambda distribution, inside: None)
    with pytest.raises(gpt2lab.LabError, match=r"CUTLASS.*pip install"):
        toolkit.cutlass_folder.__wrapped__()


def test_cublas_cannot_be_emulated():
    with pytest.raises(gpt2lab.LabError, match="needs a GPU"):
        gpt2lab.check(rung("cublas"), "emulator")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("precision", "logits", "tolerance"), [("float32", False, 2e-5), ("float16", False, 1e-2), ("float16", True, 1e-4)]
)
def test_cublas_runs_in_a_graph_and_sums_in_float32(precision, logits, tolerance):
    device = gpu()
    program, y, case = program_of(rung("cublas"), device, {"M": 65, "N": 192, "K": 768, "logits": logits}, precision)
    device.capture(program.run)()
    np.testing.assert_allclose(device.download(y), case.expected["y"], atol=tolerance)


@pytest.mark.parametrize(("op", "name"), [("matmul", "naive"), ("matvec", "warp")])
@pytest.mark.parametrize("size", ["M", "N", "K"])
def test_a_kernel_that_breaks_only_at_the_real_models_largest_size_fails(op, name, size):
    largest = {"M": 4096 if op == "matmul" else 64, "N": 50304, "K": 6400}[size]
    shipped = gpt2lab.variant(op, name)

    def launch(call):
        if getattr(call, size) < largest:
            shipped.launch(call)

    verdict = gpt2lab.check(shipped.replace(launch=launch), "emulator")
    assert not verdict and verdict.shape[size] >= largest
