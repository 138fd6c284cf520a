"""The plan says what runs, and the planner goes by what variants and decoders declare."""

import dataclasses

import pytest

import gpt2lab
from gpt2lab.model.decoders import CACHED
from gpt2lab.model.megakernel import MEGAKERNEL
from gpt2lab.model.model import shapes_only
from gpt2lab.model.settings import DECODERS
from gpt2lab.ops.catalogue import OPS
from gpt2lab.runtime.device import Device
from gpt2lab.runtime.program import Program
from gpt2lab.runtime.shapes import ShapeDevice

TINY = gpt2lab.Config(layers=2, heads=1, width=16, context=17, vocabulary=20)


def on(architecture):
    return shapes_only(gpt2lab.Config(layers=2), ShapeDevice(architecture))


def listed(phase):
    return {(op, name) for op, names in phase.items() for name in names.split(" or ")}


@pytest.mark.parametrize("settings", [{}, {"fuse": False}, {"preset": "baseline"}], ids=str)
def test_the_plan_lists_the_ops_that_real_calls_run(monkeypatch, settings):
    model, ran, run = gpt2lab.random_model(TINY, device="cpu").using(**settings), set(), Program.run
    monkeypatch.setattr(Program, "run", lambda program: (ran.update(use.op for use in program.uses), run(program)))
    text = list(range(17))
    model.logits([text] * 4)
    model.perplexity(text)
    assert ran <= set(model.plan.prefill)
    model.generate(text[:-1], 1)
    assert ran == {*model.plan.prefill, *model.plan.decode}

    stream = model.stream(text[:-2], 2, ignore_eos=True)
    next(stream)
    ran.clear()
    next(stream)
    assert ran == set(model.plan.decode)


@pytest.mark.parametrize("architecture", ["sm_75", "sm_86", "sm_90a"])
@pytest.mark.parametrize("settings", [{}, {"softmax": "naive"}, {"matmul": "naive"}, {"sample": "argmax"}], ids=str)
def test_the_plan_names_every_kernel_that_is_launched(architecture, settings):
    model = on(architecture).using(decoder="graph", **settings)
    plan = model.plan
    for phase, program in [
        (plan.prefill, model.prefill_program(4, 1024)),
        (plan.prefill, model.prompt_program(1, 500)),
        (plan.decode, model.step_program(1, 256)),
        (plan.batch_decode, model.step_program(32, 256)),
    ]:
        assert {(use.op, use.variant.name) for use in program.uses} <= listed(phase)


def test_an_op_that_an_epilogue_does_is_not_in_the_plan():
    fused = {"store_kv", "classifier", "gelu", "residual"}
    assert not fused & set(on("sm_90a").plan.prefill)
    assert fused & set(on("sm_80").plan.prefill) == {"store_kv", "classifier"}
    assert fused <= set(on("sm_90a").using(fuse=False).plan.prefill)
    assert on("sm_90a").using(store_kv="naive").plan.prefill["store_kv"] == "naive"


def test_the_plan_compiles_nothing_and_converts_no_weights(monkeypatch):
    model = gpt2lab.random_model(TINY, device="emulator")
    monkeypatch.setattr(Device, "compile", None)
    monkeypatch.setattr(model.weights, "in_precision", None)
    assert model.plan.decode["matvec"] == "warp"


@pytest.mark.parametrize("rows", [1, 2, 32])
def test_a_new_matvec_that_comes_first_is_taken_where_it_suits(monkeypatch, rows):
    op = OPS["matvec"]
    new = dataclasses.replace(op.variant("warp"), name="new", suits=lambda shape, device: shape["M"] <= 2)
    monkeypatch.setattr(op, "variants", [*op.variants, new])
    monkeypatch.setattr(op, "fastest", ("new", *op.fastest))
    uses = on("sm_90a").using(decoder="graph").step_program(rows, 8).uses
    assert {use.variant.name for use in uses if use.op == "matvec"} == {"new" if rows <= 2 else "staged"}


def test_a_decoder_under_another_name_behaves_the_same():
    model = gpt2lab.random_model(TINY, device="cpu")
    renamed = model.using(decoder=dataclasses.replace(CACHED, name="mine"))
    assert renamed.generate([1], 4, seed=0).tokens == model.generate([1], 4, seed=0).tokens
    assert renamed.plan.decode == model.plan.decode and "decoder mine" in str(renamed.plan)


@pytest.mark.parametrize("decoder", DECODERS.values(), ids=DECODERS)
def test_a_decoder_s_properties_are_true_of_its_launches(decoder):
    model = on("sm_90a").using(decoder=decoder.name)
    step = model.step_program(1, 200)
    assert (len(step.launches) == 1) == decoder.persistent
    assert not {use.op for use in step.uses} & {*decoder.replaces, *decoder.excludes} - {"matvec"}
    assert any(use.op == "attention" for use in step.uses) != decoder.keeps_cache


def test_a_changed_megakernel_is_the_one_that_is_launched():
    (launch,) = on("sm_90a").using(decoder=MEGAKERNEL.replace(KEYS=64)).step_program(1, 8).launches
    assert launch.kernel.defines["KEYS"] == 64 and launch.cooperative
    with pytest.raises(gpt2lab.LabError, match="no parameter 'KEY'"):
        MEGAKERNEL.replace(KEY=64)
