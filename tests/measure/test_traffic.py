import dataclasses
import json

import pytest

import gpt2lab
from gpt2lab import LabError
from gpt2lab.measure import sources
from gpt2lab.measure.instruments import traffic
from gpt2lab.measure.kernel.trace import trace

NAIVE = gpt2lab.variant("matmul", "naive")
RESIDUAL = gpt2lab.variant("residual", "naive")
SMALL = (32, 32, 32)


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(sources, "why_no_gpu", lambda: "there is none.")


def test_the_counts_of_a_naive_matmul_follow_from_its_indexing():
    result = traffic(NAIVE, "emulator", shape=SMALL, precision="float32")
    # In each of 32 warps and 32 steps, the lanes read 32 rows of x and one element of w. Then comes the bias.
    assert result.global_load_sectors == 32 * (32 * (32 + 1) + 1)
    assert result.global_store_sectors == 32 * 32
    assert result.global_load_sectors == sum(line.global_load_sectors for line in result.lines)
    assert (result.origin, result.launches, result.bank_conflicts, result.dram_read_bytes) == ("emulated", 1, 0, None)
    assert json.loads(json.dumps(dataclasses.asdict(result)))["shape"]["K"] == 32
    assert "33,824 sectors loaded" in str(result)


def test_padding_removes_the_conflicts():
    tiled, padded = (gpt2lab.variant("matmul", name) for name in ("tiled", "padded"))
    assert traffic(tiled, "emulator", shape=SMALL, precision="float32").bank_conflicts > 0
    assert traffic(padded, "emulator", shape=SMALL, precision="float32").bank_conflicts == 0


def test_excess_sectors_come_with_alignment_below_a_sector():
    sectors = {each: traffic(RESIDUAL, "emulator", alignment=each).global_store_sectors for each in (4, 32, 256)}
    assert sectors[4] > sectors[32] == sectors[256]


def test_with_no_gpu_the_teaching_shape_is_emulated(no_gpu, recwarn):
    assert traffic(RESIDUAL) == traffic(RESIDUAL, "emulator")
    assert not recwarn


def test_a_real_shape_that_no_recording_has_is_estimated(no_gpu, monkeypatch, recwarn):
    monkeypatch.setattr(sources, "recordings", list)
    result = traffic(gpt2lab.variant("matmul", "tiled"), shape="up")
    assert (result.origin, result.global_store_sectors) == ("estimated", 4096 * 3072 * 2 // 32) and not recwarn


def test_a_library_s_traffic_is_modelled(no_gpu, monkeypatch):
    monkeypatch.setattr(sources, "recordings", list)
    with pytest.warns(UserWarning, match="cannot be emulated, so the traffic is modelled"):
        result = traffic(gpt2lab.variant("matmul", "cublas"), shape="up")
    assert (result.origin, result.global_load_sectors) == ("modelled", None)
    assert result.least_bytes == 2 * (4096 * 768 + 3072 * 768 + 4096 * 3072) + 4 * 3072


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: traffic("naive"), "Expected a Variant"),
        (lambda: traffic(NAIVE, "cpu"), "emulator"),
        (lambda: traffic(NAIVE, "tpu"), "no device"),
        (lambda: traffic(NAIVE, alignment=24), "power of two"),
        (lambda: traffic(gpt2lab.variant("matmul", "mma"), alignment=4), "16 bytes"),
        (lambda: traffic(gpt2lab.variant("matmul", "cublas"), "emulator"), "needs a GPU"),
        (lambda: trace(NAIVE, block=99), "no warp 0 of block"),
        (lambda: trace(NAIVE, warp=-1), "0 or more"),
        (lambda: trace(NAIVE, file="other.cu"), "matmul/naive.cu"),
        (lambda: trace(NAIVE, line="3"), "line must be"),
    ],
)
def test_bad_input_is_explained(call, words):
    with pytest.raises(LabError, match=words):
        call()


def test_a_trace_names_arrays_as_the_op_does():
    accesses = trace(NAIVE, shape=SMALL, precision="float32", warp=1).accesses
    first = {access.array: access for access in reversed(accesses)}
    assert set(first) == {"x", "w", "bias", "y"}
    assert first["x"].offsets == tuple(range(0, 32 * 128, 128))
    assert first["w"].offsets == (128,) * 32
    stores = trace(NAIVE, shape=SMALL, file=first["y"].file, line=first["y"].line).accesses
    assert {access.line for access in stores} == {first["y"].line}


def test_a_trace_follows_every_launch():
    accesses = trace(gpt2lab.variant("attention", "naive"), shape=(1, 8, 1, 64)).accesses
    assert {"qkv", "scores", "probabilities", "y"} <= {access.array for access in accesses}


def test_a_trace_has_the_shared_memory_of_the_card_that_it_is_compiled_for():
    assert trace(gpt2lab.variant("matmul", "wgmma")).tiles
