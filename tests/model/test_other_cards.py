"""`fastest` on cards that are not at hand: what it chooses under their limits, and whether their code is right."""

import dataclasses

import numpy as np
import pytest

import gpt2lab
from gpt2lab.model.model import Model, shapes_only
from gpt2lab.model.settings import Settings
from gpt2lab.model.weights import Weights
from gpt2lab.runtime.cards import CARDS
from gpt2lab.runtime.detection import gpu
from gpt2lab.runtime.shapes import ShapeDevice

SMALL = gpt2lab.Config(layers=2, heads=2, width=128, context=96, vocabulary=203)
IDS = np.random.default_rng(0).integers(203, size=(2, 90))


@pytest.mark.parametrize(
    ("architecture", "matmul", "attention"),
    [
        ("sm_75", "mma", "flash"),  # a T4 still gets its tensor cores
        ("sm_80", "rasterized", "flash"),
        ("sm_86", "rasterized", "flash"),
        ("sm_89", "rasterized", "flash"),
        ("sm_90a", "wgmma", "flash_hopper"),
        ("sm_120", "rasterized", "flash"),
    ],
)
def test_fastest_takes_the_best_rungs_that_a_card_has(architecture, matmul, attention):
    plan = shapes_only(gpt2lab.Config(), ShapeDevice(architecture)).plan
    assert (plan.prefill["matmul"], plan.prefill["attention"]) == (matmul, attention)
    assert plan.batch_decode["matvec"] in ("batched", "staged")  # both use tensor cores


@pytest.mark.parametrize(("architecture", "message"), [("sm_89", "sm_90 or later"), ("sm_120", "no GPU after sm_90")])
def test_choosing_wgmma_for_another_card_says_why_not(architecture, message):
    with pytest.raises(gpt2lab.LabError, match=message):
        shapes_only(gpt2lab.Config(), ShapeDevice(architecture)).using(matmul="wgmma")


def named(architecture, name, **changes):
    return ShapeDevice(dataclasses.replace(CARDS[architecture], name=name, **changes))


def test_a_b200_gets_the_kernels_for_roomy_multiprocessors():
    b200 = named("sm_90a", "NVIDIA B200", capability=100, multiprocessors=148)
    plan = shapes_only(gpt2lab.Config(), b200).using(decoder="graph").plan
    assert (plan.prefill["matmul"], plan.prefill["attention"]) == ("rasterized", "flash")
    assert (plan.decode["matvec"], plan.batch_decode["matvec"]) == ("normed", "staged")
    assert plan.decode["decode_attention"] == "staged"


def test_turing_cards_without_tensor_cores_are_known_by_name():
    without = [
        "NVIDIA GeForce GTX 1660 Ti",
        "GeForce GTX 1650 SUPER",
        "GeForce MX450",
        "Quadro T2000",
        "NVIDIA T400 4GB",
    ]
    others = ["Tesla T4", "NVIDIA T4G", "NVIDIA GeForce RTX 2060", "Quadro RTX 4000", "NVIDIA TITAN RTX"]
    assert [name for name in without + others if named("sm_75", name).has_tensor_cores] == others


def test_a_gtx_1660_runs_no_tensor_core_instruction_unless_asked():
    model = shapes_only(SMALL, named("sm_75", "GeForce GTX 1660"))
    launches = model.without_weights(compiles=True).prefill_program(2, 90).launches
    assert launches and not any("mma." in launch.kernel.ptx for launch in launches)
    plan = model.plan
    assert (plan.prefill["matmul"], plan.prefill["attention"]) == ("register", "flash_simt")
    assert plan.batch_decode["matvec"] == "warp"
    assert model.using(matmul="mma").plan.prefill["matmul"] == "mma"


def posing_as(target):
    """This GPU with the target's limits. Kernels are compiled for the target, and the driver translates their PTX."""
    from gpt2lab.runtime.cuda import Cuda

    device = Cuda()
    device.runs_ptx = True
    device.description, device.capability = target.description, target.capability
    device.architecture, device.shared_bytes = target.architecture, min(target.shared_bytes, device.shared_bytes)
    device.multiprocessors = min(target.multiprocessors, device.multiprocessors)
    return device


@pytest.mark.gpu
@pytest.mark.parametrize("target", [*map(ShapeDevice, ["sm_75", "sm_86", "sm_89"]), named("sm_75", "GeForce GTX 1660")])
def test_another_cards_whole_plan_is_right_on_this_one(target):
    if gpu().capability < target.capability:
        pytest.skip(f"this GPU cannot run the PTX of {target.description}")
    expected = gpt2lab.random_model(SMALL, device="cpu")
    model = Model(Weights(expected.checkpoint, posing_as(target)), Settings("float16"))
    np.testing.assert_allclose(model.logits(IDS), expected.logits(IDS), atol=3e-2, rtol=0)
    assert model.perplexity(IDS[0]) == pytest.approx(expected.perplexity(IDS[0]), rel=1e-3)
    for prompts in [IDS[0]], [[1, 2], [3], [4, 5, 6]]:
        got, wanted = ([row.tokens for row in each.generate(prompts, 4, temperature=0)] for each in (model, expected))
        assert got == wanted


@pytest.mark.parametrize(("architecture", "longest"), [("sm_80", 64), ("sm_90a", 40)])
def test_only_a_short_prompt_goes_through_matvec(architecture, longest):
    model = shapes_only(gpt2lab.Config(layers=1), ShapeDevice(architecture))
    programs = model.prefill_program(1, longest), model.prefill_program(1, longest + 1), model.step_program(64, 8)
    assert [next(use.op for use in each.uses if use.role == "qkv") for each in programs] == [
        "matvec",
        "matmul",
        "matvec",
    ]
