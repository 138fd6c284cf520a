"""The live path of `benchmark`, with the emulator standing in for the GPU and a made-up clock."""

import pytest

from gpt2lab import KernelError, LabError, benchmark, variant
from gpt2lab.measure import sources
from gpt2lab.measure.kernel import benchmark as benchmark_module
from gpt2lab.measure.kernel.check import check_case
from gpt2lab.runtime.emulated import Emulator

GELU = variant("gelu", "naive")


@pytest.fixture(autouse=True)
def emulated_gpu(monkeypatch):
    device = Emulator()
    device.l2_bytes = 4096
    monkeypatch.setattr(sources, "why_no_gpu", lambda: None)
    for module in benchmark_module, sources:
        monkeypatch.setattr(module, "gpu", lambda: device)
    monkeypatch.setattr(benchmark_module, "check_case", lambda case: check_case(case, "emulator"))
    monkeypatch.setattr(benchmark_module, "time_graph", lambda run: (12.0, 0.6))


def test_a_cold_time_is_shared_among_the_copies():
    warm, cold = (benchmark(GELU, shape=(1024,), l2=l2) for l2 in ("warm", "cold"))
    assert (warm.microseconds, cold.microseconds) == (12, 4)
    assert cold.gigabytes_per_second == pytest.approx(4096 / 4e3)


def test_scratch_memory_is_counted():
    assert benchmark(variant("attention", "naive"), shape=(1, 8, 2, 16)).scratch_bytes == 2 * 8 * 8 * (4 + 2)


def test_a_kernel_that_is_wrong_only_when_misaligned_gets_no_time():
    source = GELU.source.replace("{\n", "{\n  if ((unsigned long long)x % 8) return;\n", 1)
    picky = GELU.replace(source=source)
    assert benchmark(picky, shape=(100,), alignment=8).alignment == 8
    with pytest.raises(KernelError, match="A wrong kernel gets no time"):
        benchmark(picky, shape=(100,), alignment=4)
    with pytest.raises(LabError, match="alignment of 16"):
        benchmark(variant("gelu", "vector"), shape=(128,), alignment=4)
