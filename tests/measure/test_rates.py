"""The small kernels that measure a card's rates, and which rates an estimate takes."""

import pytest

import gpt2lab
from gpt2lab.measure import sources
from gpt2lab.measure.estimate.probes import Probes, live_rates, measured_rates
from gpt2lab.measure.estimate.rates import PUBLISHED, published_for
from gpt2lab.measure.recorded.recorder import record
from gpt2lab.runtime.emulated import Emulator
from tests.measure.fake_gpu import NAME


def probes_that_count(field):
    """On two multiprocessors of the emulator, where a launch takes a microsecond for each thing that it counts."""
    device = Emulator(races=True, count=True)
    device.multiprocessors = 2

    def counted(run):
        before = getattr(device.counts, field)
        run()
        return getattr(device.counts, field) - before

    return Probes(device, counted, laps=16)


def test_each_probe_does_the_work_that_it_divides_by():
    assert probes_that_count("global_load_sectors").l2_byte(1 << 16) == 1 / 32
    assert probes_that_count("global_load_sectors").load("chase_past_l1", 1 << 12) == 1
    assert probes_that_count("global_load_sectors").load("chase_in_l1", 1 << 12) == 1
    assert probes_that_count("shared_load_wavefronts").load("chase_in_shared", 1 << 10) == 1
    assert probes_that_count("atomics").atomic() == 1


def test_every_probe_runs_without_a_fault():
    device, launches = Emulator(races=True), []
    device.multiprocessors = 1

    def later_each_time(run):
        run()
        launches.append(run)
        return len(launches)

    rates = measured_rates(Probes(device, later_each_time, laps=4), 1.0, 1 << 14)
    assert rates.keys() < vars(PUBLISHED["H100"]).keys() and all(rate > 0 for rate in rates.values())


def test_recorded_rates_take_the_place_of_published_ones(recorder, fake_gpu):
    record(parts=["kernels"], progress=False)
    fake_gpu.plug(False)
    assert (sources.rates_for("h100").gpu, sources.rates_for("Fake").origin) == (NAME, "recorded")
    assert sources.rates_for("T4") is PUBLISHED["T4"] and sources.cards() == list(PUBLISHED)
    assert gpt2lab.estimate(gpt2lab.variant("gelu", "vector")).gpu == NAME


def test_only_a_card_with_no_figures_is_measured_on_the_spot(fake_gpu):
    assert published_for(NAME) is sources.rates_for("H100") is PUBLISHED["H100"]
    assert sources.rates_for("Fake").origin == "live"


@pytest.mark.gpu
def test_measured_rates_are_near_the_published_ones():
    live = live_rates()
    known = published_for(live.gpu)
    if known is None:
        pytest.skip(f"The lab has no published rates of {live.gpu}.")
    for name, value in vars(known).items():
        if isinstance(value, int | float) and value:
            assert 1 / 2 < getattr(live, name) / value < 2, name
