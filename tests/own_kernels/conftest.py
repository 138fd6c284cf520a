import pytest

from gpt2lab.measure import _check
from gpt2lab.measure._isolated import Outcome
from gpt2lab.runtime._shape_device import ShapeDevice


@pytest.fixture
def sent_to_gpu(monkeypatch):
    """Gives `check` a Hopper card on which every edited kernel passes, and lists the kernels that reach it."""
    card, sent = ShapeDevice("sm_90a", compiles=True), []
    card.name = "cuda"

    def run_isolated(cases, device):
        sent.append(cases[0].variant)
        return [Outcome(0.0) for _ in cases]

    monkeypatch.setattr(_check, "why_no_gpu", lambda: None)
    monkeypatch.setattr(_check, "open_device", lambda name: card)
    monkeypatch.setattr(_check, "run_isolated", run_isolated)
    monkeypatch.setattr(_check, "_emulated", {})
    return sent
