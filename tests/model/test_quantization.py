import dataclasses
from itertools import pairwise

import numpy as np
import pytest

import gpt2lab
from gpt2lab.model.decoders import at_position, start_decoder
from gpt2lab.model.megakernel import MEGAKERNEL
from gpt2lab.model.model import Model, shapes_only
from gpt2lab.model.weights import Weights
from gpt2lab.ops.catalogue import OPS
from gpt2lab.ops.quantized import Packing
from gpt2lab.runtime.cards import CARDS
from gpt2lab.runtime.shapes import ShapeDevice

KINDS = ["int8", "int4"]
IDS = np.random.default_rng(0).integers(203, size=(3, 70), dtype=np.int32)
WIDE = gpt2lab.Config(layers=1, heads=5, width=320, context=80, vocabulary=203)  # some warps have two chunks, some none


def error(got, wanted):
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


def with_tensors(model, **changes):
    checkpoint = dataclasses.replace(model.checkpoint, tensors={**model.checkpoint.tensors, **changes})
    return Model(Weights(checkpoint, model.weights.device), model.settings)


def assert_steps(model, reference, rows, steps=2):
    prompts = [IDS[b, : 3 + 4 * b] for b in range(rows)]
    decoder = start_decoder(model.weights, model.planner, prompts, 40)
    tokens, logits = decoder.advance(steps), decoder.slots.download_logits()
    for prompt, new, got in zip(prompts, tokens, logits, strict=True):
        assert error(got, reference.logits([*prompt, *new[:-1]])[-1]) < 3e-3


@pytest.mark.parametrize(("bits", "levels"), [(8, 254), (4, 15)])
@pytest.mark.parametrize(("K", "strips"), [(1, 1), (45, 1), (256, 4)])
def test_a_weight_is_off_by_at_most_half_a_step(bits, levels, K, strips):
    w = np.random.default_rng(0).standard_normal((5, K)) * [[1], [1e3], [1e-2], [0], [1]]
    w[4] = 3
    packing = Packing(bits, K, strips)
    packed, shape = (
        packing.pack(w),
        OPS["quantized_matvec"].shape({"M": 1, "N": 5, "K": K, "BITS": bits, "STRIPS": strips}),
    )
    assert packed.shape == OPS["quantized_matvec"].arrays_at(shape)["w"].shape_at(shape)
    assert (np.abs(packing.unpack(packed) - w) <= 1.01 * np.abs(w).max(axis=1, keepdims=True) / levels).all()


def test_a_fit_spares_the_columns_that_matter():
    w, importance = np.random.default_rng(0).standard_normal((200, 64)), np.where(np.arange(64) % 32, 1, 1000)
    packing = Packing(4, 64)
    plain, fitted = (np.square(packing.unpack(packing.pack(w, each)) - w) @ importance for each in (None, importance))
    assert fitted.mean() < plain.mean() / 5


def test_fewer_bits_cost_more_and_nothing_is_quantized_unasked(tiny):
    eight, four = (gpt2lab.compare(tiny, tiny.using(weights=each)) for each in KINDS)
    assert 0 < eight.mean_kl < 1e-4 < four.mean_kl < 1e-2
    assert four.weights == ("float32", "int4")
    model = tiny.using(weights="int4")
    assert "int4 weights" in repr(model) and "int4 weights" in str(model.plan)
    for plain in tiny, model.using(weights=None), model.using("fastest"):
        assert plain.plan.weights is None
        np.testing.assert_array_equal(plain.logits(IDS[0]), tiny.logits(IDS[0]))


def test_the_head_is_prepared_for_inputs_of_very_different_sizes():
    tiny = gpt2lab.random_model(WIDE, device="cpu")
    gain, bias = (tiny.checkpoint.tensors[f"final_norm.{name}"].copy() for name in ("gain", "bias"))
    gain[3], bias[70], gain[70] = 400, 300, 0
    # With the layers' matrices at zero, only the head's rounding counts.
    silent = {name: 0 * w for name, w in tiny.checkpoint.tensors.items() if name.endswith(".weight")}
    model = with_tensors(tiny, **silent, **{"final_norm.gain": gain, "final_norm.bias": bias})
    wte, packing = model.checkpoint.tensors["wte"], Packing(8, WIDE.width)
    plain = with_tensors(model, head=packing.unpack(packing.pack(wte)))
    off = [error(each.logits(IDS[0]), model.logits(IDS[0])) for each in (model.using(weights="int8"), plain)]
    assert off[0] < off[1] / 2


@pytest.mark.parametrize("weights", ["int8", pytest.param("int4", marks=pytest.mark.slow)])
def test_kernels_compute_with_the_weights_that_cpu_has(tiny, tiny_on, kernel_device, weights):
    model, reference = (each.using(weights=weights) for each in (tiny_on(kernel_device), tiny))
    assert error(model.logits(IDS[0]), reference.logits(IDS[0])) < 3e-3  # too long for a matvec
    assert_steps(model, reference, 1)
    assert_steps(model, reference, 3, steps=1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("emulator", marks=pytest.mark.slow)])
@pytest.mark.parametrize("precision", ["float16", "float32"])
def test_any_shape_and_any_chosen_kernel_serve(device, precision):
    config = gpt2lab.Config(layers=1, heads=3, width=21, context=20, vocabulary=203, hidden=50)
    reference = gpt2lab.random_model(config, device="cpu").using(weights="int4")
    model = gpt2lab.random_model(config, device=device, precision=precision).using(weights="int4")
    assert error(model.using(matmul="naive").logits(IDS[0, :9]), reference.logits(IDS[0, :9])) < 3e-3
    assert_steps(model, reference, 1)


@pytest.mark.parametrize(
    ("weights", "rows"),
    [("int4", 1), *(pytest.param(*each, marks=pytest.mark.slow) for each in [("int4", 3), ("int8", 1), ("int8", 3)])],
)
def test_the_megakernel_converts_them(kernel_device, weights, rows, monkeypatch):
    decoder = MEGAKERNEL.replace(MOST_BLOCKS=10) if kernel_device == "emulator" else MEGAKERNEL
    model = gpt2lab.random_model(WIDE, device=kernel_device).using(weights=weights, decoder=decoder)
    monkeypatch.setattr(model.weights.device, "_races", True, raising=False)
    assert_steps(model, gpt2lab.random_model(WIDE, device="cpu").using(weights=weights), rows, steps=1)


@pytest.mark.parametrize(("weights", "early_words"), [("int8", 0), ("int8", 12), ("int4", 24)])
def test_it_multiplies_bare_codes_in_whole_and_ragged_bands(kernel_device, weights, early_words):
    """A block has 8, 3 and 11 tiles of the matrices, and takes none, 2 or 6 early. The ring holds fewer than a band."""
    decoder = MEGAKERNEL.replace(MOST_BLOCKS=15, EARLY_CHUNKS=0, EARLY_WORDS=early_words, MOST_SLOTS=3)
    model = gpt2lab.random_model(WIDE, device=kernel_device).using(weights=weights, decoder=decoder)
    assert_steps(model, gpt2lab.random_model(WIDE, device="cpu").using(weights=weights), 1, steps=1)


@pytest.mark.slow
@pytest.mark.parametrize("weights", [None, "int8", "int4"])
def test_so_does_the_widest_model_over_many_tiles_of_keys(kernel_device, weights):
    config = gpt2lab.Config(layers=1, heads=25, width=1600, context=200, vocabulary=203)
    decoder, ids = MEGAKERNEL.replace(KEYS=32), np.arange(170)
    reference = gpt2lab.random_model(config, device="cpu").using(weights=weights)
    model = gpt2lab.random_model(config, device=kernel_device).using(weights=weights, decoder=decoder)
    running = at_position(model.weights, model.planner, 1, len(ids))
    read = start_decoder(reference.weights, reference.planner, [ids], len(ids) + 1).slots
    for name in "keys", "values":
        filled = getattr(read.cache, name)
        filled[..., len(ids) - 1 :, :] = 0
        running.device.write(getattr(running.slots.cache, name), filled.astype(np.float16))
    running.device.write(running.slots.tokens, read.tokens)
    running.advance(1)
    assert error(running.slots.download_logits()[0], reference.logits(ids)[-1]) < 3e-3


@pytest.mark.slow
@pytest.mark.parametrize(("weights", "rows"), [("int4", 1), ("int8", 3)])
def test_so_does_its_form_for_hopper(weights, rows):
    model = gpt2lab.random_model(WIDE, device="emulator:H100")
    model.weights.device._races = True
    model = model.using(weights=weights, decoder=MEGAKERNEL.replace(MOST_BLOCKS=10))
    assert_steps(model, gpt2lab.random_model(WIDE, device="cpu").using(weights=weights), rows, steps=1)


@pytest.mark.slow
def test_its_quantized_tiles_spread_over_the_banks():
    """A strip of this width is an odd multiple of 16 bytes, as the 1.5B shape's are."""
    config = gpt2lab.Config(layers=1, heads=1, width=64, context=8, vocabulary=64)

    def conflicts(weights):
        model = gpt2lab.random_model(config, device="emulator")
        model.weights.device._count = True
        model.using(weights=weights, decoder=MEGAKERNEL.replace(MOST_BLOCKS=2)).generate([1], 1, temperature=0)
        return model.weights.device.counts.bank_conflicts

    assert max(map(conflicts, KINDS)) <= conflicts(None)


def test_a_long_prompt_converts_one_matrix_at_a_time_and_no_product_starts_before_that():
    plain = shapes_only(gpt2lab.Config(layers=2), ShapeDevice("sm_90a"))
    program = plain.using(weights="int8").prompt_program(1, 256)
    assert program.buffer_bytes - plain.prompt_program(1, 256).buffer_bytes == 2 * 768 * 3072
    assert sum(step.label.startswith("unpack") for step in program.steps) == 5


@pytest.mark.slow
def test_a_product_does_not_overlap_the_kernel_that_converts_its_weights():
    config = gpt2lab.Config(layers=1, heads=2, width=128, vocabulary=256)
    model = shapes_only(config, ShapeDevice("sm_90a", compiles=True)).using(weights="int8", matvec="staged")
    launches = model.step_program(4, 10).launches
    after = [second for first, second in pairwise(launches) if first.kernel.name == "unpack"]
    assert len(after) == 5 and all(each.kernel.waits_for_previous and not each.overlaps for each in after)
    assert any(each.overlaps for each in launches)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", CARDS)
def test_a_step_compiles_for_every_card(architecture):
    model = shapes_only(gpt2lab.Config(layers=2), ShapeDevice(architecture, compiles=True)).using(weights="int4")
    assert any(launch.kernel.defines.get("BITS") == 4 for launch in model.step_program(1, 100).launches)


def test_a_step_reads_about_half_or_a_third_of_the_bytes():
    model = shapes_only(gpt2lab.Config.named("gpt2-xl"), ShapeDevice("sm_75"))
    precisions = [model.using(weights=weights).planner.precision for weights in (None, *KINDS)]
    sizes = [model.weights.in_precision(each)["layers"].nbytes for each in precisions]
    assert [size / sizes[0] for size in sizes] == pytest.approx([1, 8.5 / 16, 5 / 16], abs=0.005)
    assert model.using(weights="int8").plan.decode["quantized_matvec"] == "spliced"
    assert model.using(weights="int8").plan.batch_decode["quantized_matvec"] == "batched"


def test_mistakes_are_named(tiny):
    with pytest.raises(gpt2lab.LabError, match="weights must be one of 'int8', 'int4'"):
        tiny.using(weights="int3")
    with pytest.raises(gpt2lab.LabError, match="conflicts with quantized_matvec"):
        tiny.using(matvec="warp", quantized_matvec="naive")
    huge = with_tensors(tiny, **{"1.proj.weight": tiny.checkpoint.tensors["1.proj.weight"] * 1e6})
    for weights in KINDS:
        with pytest.raises(gpt2lab.LabError, match=r"1\.proj has values too large to quantize"):
            huge.using(weights=weights).logits([1])
