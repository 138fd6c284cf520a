"""A tiny model runs what `fastest` runs on an H100, in the emulator, with the search for races on."""

import dataclasses

import numpy as np
import pytest

import gpt2lab
from gpt2lab.model import model as models
from gpt2lab.model.decoders import start_decoder
from gpt2lab.runtime.cards import card_named
from gpt2lab.runtime.emulated import Emulator

TINY = gpt2lab.Config(layers=2, heads=2, width=128, context=128, vocabulary=256)
PROMPT = np.random.default_rng(0).integers(256, size=70).tolist()
REFERENCE = gpt2lab.random_model(TINY, device="cpu")


class SmallH100(Emulator):
    """It has four multiprocessors, and lists the kernels that it is given."""

    has_graphs = True  # `fastest` takes the megakernel only where there are graphs

    def __init__(self):
        super().__init__(dataclasses.replace(card_named("H100"), multiprocessors=4), races=True)
        self.kernels = {}

    def prepare(self, launch):
        self.kernels[launch.kernel.file, launch.kernel.name] = launch.kernel.ptx
        return super().prepare(launch)


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr(models, "open_device", lambda name: SmallH100())
    return gpt2lab.random_model(TINY, device="emulator").using("fastest")


def assert_close(got, expected):
    assert np.linalg.norm(got - expected) < 3e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("lengths", "file"), [([70], "megakernel/decode.cu"), ([45, 3], "megakernel/batch/decode.cu")], ids=["one", "two"]
)
def test_prefill_and_the_megakernel_give_the_references_logits(model, lengths, file):
    prompts, device = [PROMPT[:length] for length in lengths], model.weights.device
    decoder = start_decoder(model.weights, model.planner, [np.array(each, np.int32) for each in prompts], 80)
    for prompt, tokens, logits in zip(prompts, decoder.advance(2), decoder.slots.download_logits(), strict=True):
        assert_close(logits, REFERENCE.logits([*prompt, *tokens[:-1]])[-1])
    assert "cp.async.bulk" in device.kernels[file, "decode"]
    assert ("matmul/wgmma.cu", "qkv_and_cache") in device.kernels


def test_a_whole_pass_and_its_loss_are_the_references(model):
    assert_close(model.logits(PROMPT), REFERENCE.logits(PROMPT))
    assert float(model.perplexity(PROMPT)) == pytest.approx(float(REFERENCE.perplexity(PROMPT)), rel=1e-3)
    wanted = {("matmul/wgmma.cu", name) for name in ("matmul", "residual_and_norm", "summed_logits")}
    assert wanted | {("attention/flash_hopper.cu", "attention")} <= model.weights.device.kernels.keys()


def test_a_hopper_kernel_can_be_chosen_on_the_cpu():
    own = REFERENCE.using(precision="float16", matmul="wgmma", attention="flash_hopper")
    assert_close(own.logits(PROMPT[:9]), REFERENCE.logits(PROMPT[:9]))
    assert float(own.perplexity(PROMPT[:9])) == pytest.approx(float(REFERENCE.perplexity(PROMPT[:9])), rel=1e-3)
    assert own.generate(PROMPT[:9], 2, 0).tokens == REFERENCE.generate(PROMPT[:9], 2, 0).tokens


def test_the_hopper_form_of_staged_passes_its_check():
    result = gpt2lab.check(gpt2lab.variant("matvec", "staged"), "emulator:H100")
    assert result.passed and "the emulator of an H100" in result.message, result.message
