"""What a model does when the driver refuses a cooperative launch, or cannot overlap launches in a graph."""

import dataclasses

import numpy as np
import pytest

import gpt2lab
from gpt2lab.errors import LaunchRefusedError
from gpt2lab.model.model import Model
from gpt2lab.model.settings import Settings
from gpt2lab.model.weights import Weights
from gpt2lab.runtime.detection import gpu
from gpt2lab.runtime.device import Device
from gpt2lab.runtime.emulated import Emulator
from gpt2lab.runtime.shapes import ShapeDevice

TINY = gpt2lab.Config(layers=1, heads=2, width=32, context=16, vocabulary=50)
SMALL = gpt2lab.Config(layers=1, heads=2, width=128, context=96, vocabulary=203)


def model_on(device, config):
    return Model(Weights(gpt2lab.random_model(config, device="cpu").checkpoint, device), Settings("float16"))


def refusing(launch):
    def run():
        raise LaunchRefusedError("The driver refused.", launch.kernel.name)

    return run


class RefusingEmulator(Emulator):
    has_graphs = True  # so that the planner takes the megakernel

    def prepare(self, launch):
        return refusing(launch) if launch.cooperative else super().prepare(launch)


class RefusingHopper(ShapeDevice):
    """Lists its launches, and computes nothing but that each row has a token."""

    def __init__(self):
        super().__init__("sm_90a", compiles=True)
        self.launched = []

    has_graphs = False
    write, read = Device.write, Device.read

    def empty(self, shape, dtype):
        return np.zeros(shape, dtype)

    def prepare(self, launch):
        return refusing(launch) if launch.cooperative else lambda: self._run(launch)

    def _run(self, launch):
        self.launched.append(launch)
        if launch.kernel.name == "collect":
            launch.arguments[0][:, 0] = 1


@pytest.mark.parametrize("streamed", [False, True])
def test_a_refused_megakernel_gives_way_to_the_graph_and_the_text_goes_on(streamed):
    model, options = model_on(RefusingEmulator(), TINY), {"max_new_tokens": 4, "seed": 3, "ignore_eos": True}
    wanted = model.using(decoder="graph").generate([1, 2], **options).tokens
    assert model.plan.decoder == "megakernel"
    with pytest.warns(UserWarning, match='refused.*now "graph"'):
        if streamed:
            list(stream := model.stream([1, 2], **options))
        got = stream.result if streamed else model.generate([1, 2], **options)
    assert got.tokens == wanted
    assert (model.plan.decoder, model.plan.decode) == ("graph", model.using(decoder="graph").plan.decode)
    assert "refused" in str(model.plan)


def test_a_megakernel_that_was_named_is_not_replaced():
    model = model_on(RefusingEmulator(), TINY).using(decoder="megakernel")
    with pytest.raises(gpt2lab.KernelError, match=r'refused.*decoder="graph"'):
        model.generate([1, 2], 3, ignore_eos=True)
    assert (model.plan.decoder, model.plan.notes) == ("megakernel", ())


@pytest.mark.parametrize("call", ["forward", "perplexity", "generate"])
def test_a_refused_epilogue_gives_way_to_a_layernorm_kernel(call):
    device = RefusingHopper()
    model = model_on(device, dataclasses.replace(SMALL, layers=2))
    with pytest.warns(UserWarning, match="refused.*LayerNorm runs as a kernel"):
        getattr(model, call)(list(range(64)), *([1] if call == "generate" else []))
    norms = 3 + 1 if call == "generate" else 5  # a prompt's pass ends at the last layer's keys, and a step has one
    assert [launch.kernel.name for launch in device.launched].count("layernorm") == 1 + norms  # the first try had one
    assert model.plan.prefill["matmul"] == "wgmma"
    assert len(model.plan.notes) == 1


def test_a_refusal_that_no_plan_mends_is_raised():
    device = RefusingHopper()
    device.prepare = refusing
    with pytest.warns(UserWarning, match="refused"), pytest.raises(LaunchRefusedError):
        model_on(device, SMALL).forward(list(range(64)))


def test_an_old_driver_gets_no_overlap_and_keeps_the_megakernel():
    device = RefusingHopper()
    device.why_no_overlap, device.has_graphs = "The driver is old.", True
    with pytest.warns(UserWarning, match="old.*one after another"):
        model = model_on(device, SMALL)
    assert (model.plan.overlap, model.plan.decoder) == (False, "megakernel")
    model.forward([1, 2])
    assert any(launch.kernel.waits_for_previous for launch in device.launched)
    assert not any(launch.overlaps for launch in device.launched)
    assert model.using(overlap=False).plan.notes == model.using("baseline").plan.notes == ()
    with pytest.raises(gpt2lab.LabError, match=r"overlap=True.*old"):
        model.using(overlap=True)


def overrated():
    """This GPU, taken for twice its size. A process that MPS gives half of a GPU sees the same."""
    from gpt2lab.runtime.cuda import Cuda

    device = Cuda()
    device.multiprocessors *= 2
    return device


@pytest.mark.gpu
def test_the_driver_really_refuses_the_megakernel():
    config = gpt2lab.Config(layers=2, heads=12, width=768, context=64, vocabulary=50257)
    model = model_on(overrated(), config)
    if model.plan.decoder != "megakernel":
        pytest.skip("this GPU has no megakernel")
    wanted = model.using(decoder="graph").generate([1, 2], 6, temperature=0).tokens
    with pytest.warns(UserWarning, match='now "graph"'):
        assert model.generate([1, 2], 6, temperature=0).tokens == wanted
    with pytest.raises(gpt2lab.KernelError, match="cannot run here"):
        model.using(decoder="megakernel").generate([1, 2], 6, temperature=0)


@pytest.mark.gpu
def test_the_driver_really_refuses_the_layernorm_epilogue():
    if gpu().capability != 90:
        pytest.skip("wgmma needs Hopper")
    config = gpt2lab.Config(layers=1, heads=12, width=768, context=1024, vocabulary=203)
    model, ids = model_on(overrated(), config), np.random.default_rng(0).integers(203, size=(4, 1024))
    wanted = model.using(layernorm="warp").logits(ids)
    with pytest.warns(UserWarning, match="LayerNorm runs as a kernel"):
        np.testing.assert_allclose(model.logits(ids), wanted, atol=1e-3, rtol=0)
