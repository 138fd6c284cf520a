"""The decode step as an H100 runs it: overlapping launches, staged weights and keys, and folded LayerNorms."""

import numpy as np
import pytest

import gpt2lab
from gpt2lab.measure.whole_model.phases import decode_program, random_ids
from gpt2lab.model.forward import KVCache, Pass
from gpt2lab.model.model import Model
from gpt2lab.model.weights import Weights
from gpt2lab.ops.matvec import tiling
from gpt2lab.runtime.cards import CARDS
from gpt2lab.runtime.shapes import ShapeDevice
from gpt2lab.views import decode_logits


def step_on(architecture, model, B):
    """The launches of a decode step, as compiled for a card."""
    there = Model(Weights(model.checkpoint, ShapeDevice(architecture, compiles=True)), model.settings)
    work = Pass(there.weights, there.planner, decoding=True)
    tokens, starts = np.zeros((B, 8), np.int32), np.zeros(B, np.int32)
    work.layers(tokens, starts, 1, KVCache(there.weights, there.planner.precision, B, 8))
    return work.program.steps


@pytest.mark.parametrize(("B", "matvec"), [(1, "normed"), (5, "staged")])
def test_on_hopper_every_kernel_overlaps_and_none_has_loads_that_may_pass_its_wait(tiny_on, B, matvec):
    steps = step_on("sm_90a", tiny_on("emulator"), B)
    assert {f"up: matvec/{matvec}", "attention: decode_attention/staged"} <= {step.label for step in steps}
    for step in steps:
        assert step.launch.overlaps, step.label
        assert "ld.global.nc" not in step.launch.kernel.ptx, step.label
    embed = steps[0].launch.kernel.ptx  # attention reads the cache early, and counts on this order
    assert embed.index("griddepcontrol.wait") < embed.index("griddepcontrol.launch_dependents")


def test_a_folded_layernorm_and_staged_keys_give_the_logits_of_a_whole_pass(tiny, tiny_on, kernel_device):
    model = tiny_on(kernel_device).using(matvec="normed", decode_attention="staged", window=2, sinks=1)
    stepwise = decode_logits(model, [5, 6, 7], steps=3)
    whole = tiny.using(window=2, sinks=1).logits([5, 6, 7, *stepwise.argmax(axis=1).tolist()])
    np.testing.assert_allclose(stepwise, whole[2:-1], atol=0.02)


@pytest.mark.parametrize(("settings", "kernels"), [({}, 1), ({"layernorm": "warp"}, 5), ({"fuse": False}, 5)])
def test_layernorm_is_folded_unless_it_is_chosen_or_fusion_is_off(tiny_on, settings, kernels):
    steps = decode_program(tiny_on("emulator").using(matvec="normed", **settings), position=2).steps
    assert sum("layernorm/" in step.label for step in steps) == kernels


@pytest.mark.parametrize("architecture", CARDS)
def test_staged_blocks_fit_each_card(architecture):
    card = ShapeDevice(architecture)
    for M in (1, 17, 64):
        for N, K in (2304, 768), (768, 3072), (50304, 768), (4096, 1024), (50304, 1600):
            tiles = tiling(M, N, K, 12, card)
            assert tiles.shared_bytes < card.shared_bytes
            assert card.card.resident_blocks(tiles.warps, tiles.registers, tiles.shared_bytes)["registers"] >= 1


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 32])
def test_overlap_changes_no_token(batch):
    model = gpt2lab.random_model(gpt2lab.Config(layers=3), device="cuda")
    prompts = random_ids(model, batch, 16)
    texts = [
        [row.tokens for row in model.using(**settings).generate(prompts, 600, seed=3, ignore_eos=True)]
        for settings in ({"decoder": "graph", "overlap": False}, {"decoder": "graph"}, {"decoder": "cached"})
    ]
    assert texts[0] == texts[1] == texts[2]
    assert len(set(texts[0][0])) > 100
