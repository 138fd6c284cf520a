"""What the kernels that memory bounds claim: their traffic, their instructions, their tails and their sweeps."""

import re

import pytest

import gpt2lab
from gpt2lab.measure.kernel.case import Case, precision_for
from gpt2lab.ops.catalogue import op_named, op_of
from gpt2lab.runtime.emulated import Emulator
from gpt2lab.runtime.program import Program


class Compiler(Emulator):
    """Compiles for an H100, and keeps the kernels without running them."""

    architecture = "sm_90a"

    def __init__(self):
        super().__init__()
        self.kernels = []

    def prepare(self, launch):
        self.kernels.append(launch.kernel)
        return lambda: None


def named(name):
    return gpt2lab.variant(*name.split("/"))


def run(device, name, shape=None):
    variant, program = named(name), Program(device)
    op = op_of(variant)
    Case(variant, op.shape(shape or op.teaching_shape), precision_for(variant, None)).add_to(program)
    program.run()
    return device


def counts(name, shape=None):
    return run(Emulator(count=True), name, shape).counts


def assert_passes(variant, **options):
    result = gpt2lab.check(variant, "emulator", **options)
    assert result.passed, result.message


@pytest.mark.parametrize(
    "name",
    [
        "embed/vector",
        "gelu/vector",
        "residual/vector",
        "adamw/vector",
        "layernorm/constant",
        "softmax/online_unrolled",
        "classifier/block",
    ],
)
def test_wide_kernels_load_128_bits_and_keep_everything_in_registers(name):
    (kernel,) = run(Compiler(), name).kernels
    assert re.search(r"ld\.global\.v4\.[fub]32", kernel.ptx)
    assert ".local" not in kernel.ptx
    assert " 0 bytes spill stores" in kernel.log


@pytest.mark.parametrize("name", ["gelu/vector", "residual/vector", "adamw/naive", "adamw/lerp", "adamw/vector"])
def test_elementwise_kernels_move_the_fewest_bytes_there_are(name):
    op, traffic = op_of(named(name)), counts(name)
    moved = 32 * (traffic.global_load_sectors + traffic.global_store_sectors)
    assert moved == op.least_bytes(op.shape(op.teaching_shape), 2)


@pytest.mark.parametrize("name", ["gelu/vector", "residual/vector", "adamw/vector"])
def test_every_length_of_tail(name):
    for length in range(4096, 4104):
        assert_passes(named(name), shape=(length,))


@pytest.mark.parametrize("op", ["gelu", "residual", "layernorm", "adamw"])
def test_beyond_l2_moves_at_least_200_megabytes(op):
    assert op_named(op).least_bytes(op_named(op).shape("beyond L2"), 2) >= 200e6


@pytest.mark.parametrize("term", [" + weight_decay * parameter", " + epsilon", " / correction1", " / correction2"])
def test_the_adamw_check_notices_a_missing_term(term):
    naive = named("adamw/naive")
    result = gpt2lab.check(naive.replace(source=naive.source.replace(term, "")), "emulator", shape=(1000,))
    assert not result.passed
    assert "parameters" in result.message


def test_each_layernorm_rung_loads_fewer_sectors():
    naive, block, warp, constant = (
        counts(f"layernorm/{name}").global_load_sectors for name in ("naive", "block", "warp", "constant")
    )
    assert naive > 4 * block
    assert block > warp > constant
    assert constant == 32 * 256 * 4 // 32  # x alone, once


def test_layernorm_constant_refuses_rows_that_outgrow_constant_memory():
    with pytest.raises(gpt2lab.LabError, match="constant memory"):
        gpt2lab.check(named("layernorm/constant"), "emulator", shape=(1, 8196))


def test_online_softmax_saves_one_pass_of_three():
    naive, block, online = (counts(f"softmax/{name}").global_load_sectors for name in ("naive", "block", "online"))
    assert naive > 4 * block
    assert 3 * online == 2 * block


@pytest.mark.parametrize("length", [2, 3, 4, 5, 6, 7, 135])
def test_the_four_wide_softmax_takes_rows_that_start_inside_a_pack(length):
    assert_passes(named("softmax/online_unrolled"), shape={"H": 3, "T": length, "window": 2, "sinks": 1})


def test_flash_simt_stores_only_its_output_and_has_no_bank_conflicts():
    traffic = counts("attention/flash_simt")
    assert traffic.global_store_sectors < counts("attention/naive").global_store_sectors / 2
    assert traffic.bank_conflicts == 0


def test_flash_simt_skips_the_tiles_that_a_window_hides():
    shape = {"B": 1, "T": 512, "H": 1, "D": 16}
    whole, windowed = (counts("attention/flash_simt", shape | mask) for mask in ({}, {"window": 16}))
    assert windowed.global_load_sectors < whole.global_load_sectors / 2


@pytest.mark.parametrize(
    ("name", "settings", "shape"),
    [
        ("gelu/vector", {"THREADS": 128, "PACKS": 4}, (5003,)),
        ("layernorm/block", {"THREADS": 1024}, (3, 100)),
        ("softmax/block", {"THREADS": 32}, (1, 70)),
        ("attention/flash_simt", {"WARPS": 8, "ROWS": 2, "KEYS": 16}, (1, 70, 1, 32)),
        ("attention/flash_simt", {"WARPS": 2, "ROWS": 8, "KEYS": 64}, (1, 70, 1, 32)),
    ],
    ids=str,
)
def test_other_parameters_pass_too(name, settings, shape):
    assert_passes(named(name).replace(**settings), shape=shape)
