import pytest

from gpt2lab.measure.whole_model.decode_study import relay, time_handoffs
from gpt2lab.runtime.emulated import Emulator


@pytest.mark.parametrize("kernel", ["by_launch", "by_barrier", "by_mailbox"])
def test_every_round_reaches_every_value(kernel):
    program, counts = relay(Emulator(races=True), kernel, blocks=5, rounds=7)
    program.run()
    assert (counts == 7).all()


@pytest.mark.gpu
def test_mail_beats_a_launch():
    times = time_handoffs()
    assert 0 < times["mail"] < times["a kernel in a graph"] < times["a launch from Python"]
