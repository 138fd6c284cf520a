import pytest

from gpt2lab.measure.kernel import check
from gpt2lab.measure.kernel.isolated import Outcome
from gpt2lab.runtime.shapes import ShapeDevice


@pytest.fixture
def sent_to_gpu(monkeypatch):
    """Gives `check` a Hopper card on which every edited kernel passes, and lists the kernels that reach it."""
    card, sent = ShapeDevice("sm_90a", compiles=True), []
    card.name = "cuda"

    def run_isolated(cases, device):
        sent.append(cases[0].variant)
        return [Outcome(0.0) for _ in cases]

    monkeypatch.setattr(check, "why_no_gpu", lambda: None)
    monkeypatch.setattr(check, "open_device", lambda name: card)
    monkeypatch.setattr(check, "run_isolated", run_isolated)
    monkeypatch.setattr(check, "_emulated", {})
    return sent
