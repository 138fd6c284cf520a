import dataclasses

import pytest

from gpt2lab import Benchmark, LabError
from gpt2lab.measure.instruments import ceilings, roofline
from gpt2lab.measure.results import Ceilings
from gpt2lab.runtime.cards import theoretical_teraflops

CARD = Ceilings(
    gpu="a card",
    gigabytes_per_second=1000,
    teraflops={"float32": 10, "float16": 100},
    theoretical_gigabytes_per_second=1200,
    theoretical_teraflops={},
)


def timed(gigabytes_per_second, teraflops, variant="naive", precision="float32"):
    return Benchmark(
        op="matmul",
        variant=variant,
        shape={},
        precision=precision,
        l2="warm",
        microseconds=1,
        spread=0,
        gigabytes_per_second=gigabytes_per_second,
        teraflops=teraflops,
        gpu="a card",
        origin="recorded",
    )


@pytest.mark.parametrize(
    ("benchmark", "expected"),
    [
        (timed(500, 1), (2, 2, 0.5, "memory")),
        (timed(500, 0), (0, 0, 0.5, "memory")),
        (timed(10, 8), (800, 10, 0.8, "compute")),
        (timed(10, 8, precision="float16"), (800, 100, 0.08, "compute")),
        (timed(10, 8, "wmma_tf32"), (800, 50, 0.16, "compute")),
    ],
)
def test_a_kernel_is_placed_under_the_lower_roof(benchmark, expected):
    place = roofline(benchmark, CARD)
    assert (place.intensity, place.attainable_teraflops, place.share, place.bound) == expected
    assert place.origin == "recorded"


def test_two_gpus_are_never_mixed():
    with pytest.raises(LabError, match="one GPU"):
        roofline(timed(1, 1), dataclasses.replace(CARD, gpu="another"))


def test_the_theory_gives_the_rates_on_an_a100s_data_sheet():
    rates = theoretical_teraflops("NVIDIA A100", 80, 108, 1_410_000)
    assert rates == pytest.approx({"float32": 19.5, "float16": 312}, rel=0.005)
    assert theoretical_teraflops("a later card", 990, 1, 1) == {}


@pytest.mark.gpu
def test_measured_ceilings_are_below_the_theory_but_near_it():
    card = ceilings()
    assert 0.5 < card.gigabytes_per_second / card.theoretical_gigabytes_per_second < 1, card
    for precision, peak in card.theoretical_teraflops.items():
        assert 0.2 < card.teraflops[precision] / peak < 1.1, card
