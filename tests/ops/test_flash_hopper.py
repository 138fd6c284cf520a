import pytest

import gpt2lab
from gpt2lab.measure import resources
from gpt2lab.ops import attention
from gpt2lab.ops.call import why_not_on
from gpt2lab.runtime.detection import gpu

HOPPER = gpt2lab.variant("attention", "flash_hopper")
SHAPES = [
    {"B": 1, "T": 1, "H": 12},
    {"B": 3, "T": 17, "H": 2, "data": "negative"},
    {"B": 1, "T": 128, "H": 12},
    {"B": 1, "T": 1000, "H": 12, "data": "outliers"},
    {"B": 2, "T": 193, "H": 3, "window": 0},
    {"B": 2, "T": 333, "H": 3, "window": 5, "sinks": 70},
    {"B": 1, "T": 700, "H": 2, "window": 200, "data": "negative"},
    {"B": 25, "T": 257, "H": 12, "window": 130, "sinks": 4},  # many jobs a block, so that both rings go round
    {"B": 71, "T": 65, "H": 25},  # two bands, one of them a sequence short
]


SETTINGS = [{}, *({name: value} for name, values in HOPPER.parameters.items() for value in values[1:])]


@pytest.mark.parametrize("settings", SETTINGS[1:], ids=str)
def test_each_setting_passes_in_the_emulator(settings):
    result = gpt2lab.check(HOPPER.replace(**settings), "emulator")
    assert result.passed, result.message


@pytest.mark.gpu
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_it_is_right_at_ragged_lengths_and_with_every_mask(settings):
    if reason := why_not_on(HOPPER, gpu()):
        pytest.skip(reason)
    for shape in SHAPES:
        result = gpt2lab.check(HOPPER.replace(**settings), "cuda", shape=shape | {"D": 64})
        assert result.passed, result.message


def test_its_sums_stay_in_registers():
    """With them in local memory, ptxas waits after every wgmma. The kernel is still right, so no check tells."""
    (launch,) = resources(HOPPER, architecture="sm_90a").launches
    assert (launch.local_bytes, launch.resident_blocks, launch.grid) == (0, 3, (12, 33, 1))


def test_bands_of_unequal_length_pass_in_the_emulator(monkeypatch):
    monkeypatch.setattr(attention, "_CACHED_BYTES", 30_000)
    assert resources(HOPPER, shape=(3, 70, 1, 64)).launches[0].grid[2] == 2
    result = gpt2lab.check(HOPPER, "emulator", shape=(3, 70, 1, 64))
    assert result.passed, result.message


def test_a_batch_that_overflows_l2_goes_in_bands():
    (launch,) = resources(HOPPER, architecture="sm_90a", shape=(32, 1024, 12, 64)).launches
    assert launch.grid == (12, 33, 4)
