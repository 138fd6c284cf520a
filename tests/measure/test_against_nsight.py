"""The emulator's counts beside Nsight Compute's, on the same launches."""

import pytest

import gpt2lab
from gpt2lab.measure.kernel.case import compile_ahead, teaching_case
from gpt2lab.measure.kernel.nsight import NoCountersError
from gpt2lab.measure.kernel.traffic import emulated_traffic, traffic_many
from gpt2lab.ops.call import why_not_on
from gpt2lab.runtime.detection import gpu
from gpt2lab.runtime.emulated import Emulator

pytestmark = pytest.mark.gpu

EMULATED = {f"{each.op}/{each.name}": each for each in gpt2lab.variants() if not why_not_on(each, Emulator())}
TEXTBOOK = {"with conflicts": "matmul/tiled", "without conflicts": "matmul/padded"}


@pytest.fixture(scope="module")
def counted():
    """Each case and its counters, by name, from one process of the profiler."""
    cases = {name: teaching_case(each) for name, each in EMULATED.items() if not why_not_on(each, gpu())}
    for name, variant in TEXTBOOK.items():
        cases[name] = teaching_case(EMULATED[variant].replace(TILE=32), precision="float32")
    compile_ahead(list(cases.values()))
    try:
        results = traffic_many(list(cases.values()))
    except NoCountersError as error:
        pytest.skip(str(error))
    return {name: (case, result) for (name, case), result in zip(cases.items(), results, strict=True)}


@pytest.mark.parametrize("name", [*EMULATED, *TEXTBOOK])
def test_sectors_are_exact_and_wavefronts_within_a_tenth(counted, name):
    if name not in counted:
        pytest.skip(why_not_on(EMULATED[name], gpu()))
    case, real = counted[name]
    emulated = emulated_traffic(case, gpu().card)
    both = f"\n{emulated}\n{real}"
    assert emulated.launches == real.launches, both
    assert emulated.global_load_sectors == real.global_load_sectors, both
    assert emulated.global_store_sectors == real.global_store_sectors, both
    assert emulated.global_atomic_sectors == real.global_atomic_sectors, both
    assert emulated.shared_load_wavefronts == pytest.approx(real.shared_load_wavefronts, rel=0.1), both
    assert emulated.shared_store_wavefronts == pytest.approx(real.shared_store_wavefronts, rel=0.1), both


def test_padding_removes_the_textbook_conflicts(counted):
    case, real = counted["with conflicts"]
    assert real.bank_conflicts > 0
    assert emulated_traffic(case).bank_conflicts == pytest.approx(real.bank_conflicts, rel=0.1)
    assert counted["without conflicts"][1].bank_conflicts == 0


def test_every_figure_is_counted(counted):
    real = counted["with conflicts"][1]
    assert real.origin == "counted"
    assert real.dram_read_bytes > 0
    assert real.dram_write_bytes >= 0
    assert 0 < real.l2_hit_rate <= 1
    assert 0 < real.occupancy <= 1
    assert 0.3 < sum(real.stalls.values()) < 1.2


def test_a_profile_has_rates_and_the_hot_loop(counted):
    _, real = counted["with conflicts"]
    assert 0 <= real.l1_hit_rate <= 1 and all(0 <= share <= 1 for share in real.speed_of_light.values())
    assert 0 < real.issued_warps <= min(1, real.eligible_warps + 0.01) and 0 < real.ipc <= 4
    assert {"LDS", "FFMA"} <= {word.partition(".")[0] for line in real.hot_loop for word in line.text.split()}
