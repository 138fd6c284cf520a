"""Prompts that are packed, or padded to a bucket, fill a cache as each would alone."""

import copy
import dataclasses

import numpy as np
import pytest

import gpt2lab
from gpt2lab.errors import OutOfMemoryError
from gpt2lab.model.forward import KVCache, Pass
from gpt2lab.model.model import Model, shapes_only
from gpt2lab.model.packing import in_passes
from gpt2lab.model.prompts import move_rows, prepare_prompts, read_prompts
from gpt2lab.model.weights import Weights
from gpt2lab.runtime.emulated import Emulator
from gpt2lab.runtime.shapes import ShapeDevice
from tests.model.test_numerics import SPIKE, a_key_overflows, edited, spike

UNTOUCHED = 7


def keeping(model):
    """The model on a device that keeps its passes, as a GPU does."""
    if model.weights.device.has_graphs:
        return model
    device = Emulator(races=True) if model.device == "emulator" else copy.copy(model.weights.device)
    device.has_graphs = True
    return Model(Weights(model.checkpoint, device), model.settings)


def random_texts(model, lengths):
    generator = np.random.default_rng(0)
    return [generator.integers(model.config.vocabulary, size=length, dtype=np.int32) for length in lengths]


def filled(model, prompts, slots):
    """The keys and values, (2, L, R, H, S, D)."""
    device, cache = (
        model.weights.device,
        KVCache(model.weights, model.planner.precision, max(slots) + 2, model.config.context),
    )
    for array in cache.keys, cache.values:
        device.write(array, np.full(array.shape, UNTOUCHED, array.dtype))
    read_prompts(model.weights, model.planner, model.workspace.kept, prompts, cache, slots)
    return np.stack([device.download(cache.keys), device.download(cache.values)])


def assert_fills_as_alone(model, on_cpu, lengths):
    prompts, slots = random_texts(model, lengths), list(range(len(lengths), 0, -1))
    got = filled(model, prompts, slots)
    expected = np.full(got.shape, UNTOUCHED, np.float32)
    for prompt, slot in zip(prompts, slots, strict=True):
        work, cache = (
            Pass(on_cpu.weights, on_cpu.planner),
            KVCache(on_cpu.weights, on_cpu.planner.precision, 1, len(prompt)),
        )
        work.layers(prompt[None], np.zeros(1, np.int32), len(prompt), cache)
        work.program.run()
        expected[:, :, slot, :, : len(prompt)] = cache.keys[:, 0], cache.values[:, 0]
    np.testing.assert_allclose(got, expected, atol=2e-2 if model.precision == "float16" else 1e-4, rtol=0)


@pytest.mark.parametrize("settings", [{}, {"window": 9, "sinks": 2}, {"embed": "naive"}], ids=str)
def test_ragged_prompts_fill_their_own_rows_and_nothing_else(tiny, tiny_on, device, settings):
    if device == "cpu" and "embed" in settings:
        settings = {"preset": "baseline"}
    on_cpu = tiny.using(window=settings.get("window"), sinks=settings.get("sinks"))
    assert_fills_as_alone(tiny_on(device).using(**settings), on_cpu, [1, 70, 17])


def test_a_kept_pass_serves_other_lengths(tiny, tiny_on, device):
    model = keeping(tiny_on(device))
    for lengths in [65, 3, 64, 1, 2], [9, 66, 2], [13], [5]:
        assert_fills_as_alone(model, tiny, lengths)
    assert len(model.workspace.kept._entries) == 2


def test_any_head_size_can_be_moved(kernel_device):
    config = gpt2lab.Config(layers=2, heads=3, width=21, context=16, vocabulary=50, hidden=35)
    model, on_cpu = (gpt2lab.random_model(config, device=each) for each in (kernel_device, "cpu"))
    assert_fills_as_alone(model, on_cpu, [3, 16, 1])


def test_rows_move_within_one_cache(tiny_on, device):
    model = tiny_on(device)
    there, cache = model.weights.device, KVCache(model.weights, model.planner.precision, 4, 9)
    expected = np.random.default_rng(0).standard_normal((2, *cache.keys.shape)).astype(cache.keys.dtype)
    there.write(cache.keys, expected[0])
    there.write(cache.values, expected[1])
    move_rows(there, cache, cache, [(3, 2, 0, 5), (2, 0, 1, 0)])
    expected[:, :, 0, :, :5] = expected[:, :, 3, :, 2:7]
    np.testing.assert_array_equal([there.download(cache.keys), there.download(cache.values)], expected)


def a_value_overflows(tensors):
    spike(tensors, "0.norm1")
    tensors["0.qkv.weight"][-1, 0] = 1000


@pytest.mark.parametrize("lengths", [[SPIKE], [SPIKE, 40, 2]], ids=str)
def test_an_overflow_in_the_padding_or_in_another_prompt_stays_there(device, lengths):
    model = keeping(edited(device, a_value_overflows))
    cache = filled(model, random_texts(model, lengths), list(range(len(lengths))))
    assert [bool(np.isfinite(cache[:, :, row]).all()) for row in range(len(lengths))] == [n <= SPIKE for n in lengths]


def test_a_key_that_overflows_in_the_last_layer_is_nan_in_the_cache(device):
    model = edited(device, a_key_overflows)
    assert np.isnan(filled(model, random_texts(model, [70]), [0])[0, -1, 0, 0, SPIKE, 0])


def h100(**settings):
    return shapes_only(gpt2lab.Config(layers=2), ShapeDevice("sm_90a")).using(**settings)


def passes_of(model, lengths, room=10**9):
    passes = []

    def note(layout, taken):
        if layout.size > room:
            raise OutOfMemoryError("The GPU is out of memory.")
        passes.append((layout, taken))

    in_passes(model.planner, lengths, note)
    assert sorted(index for _, taken in passes for index in taken) == list(range(len(lengths)))
    return [layout for layout, _ in passes]


def test_many_prompts_are_packed_with_little_padding_unless_attention_is_chosen():
    lengths = np.random.default_rng(0).integers(8, 512, size=512).tolist()
    assert sum(layout.size for layout in passes_of(h100(), lengths)) < 1.02 * sum(lengths)
    assert {layout.kind for layout in passes_of(h100(attention="flash"), lengths)} == {"padded"}


def test_passes_shrink_to_the_memory_that_is_free():
    assert (1, 300, "full") in passes_of(h100(), [300, 200, 100, 50], room=300)
    with pytest.raises(OutOfMemoryError):
        passes_of(h100(), [301], room=300)


def test_every_single_prompt_finds_its_pass_prepared():
    model = h100()
    prepare_prompts(model.weights, model.planner, model.workspace.kept)
    assert all(("prompts", passes_of(model, [length])[0]) in model.workspace.kept for length in range(1, 1025))


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{}, {"window": 70, "sinks": 3}, {"precision": "float32"}], ids=str)
def test_full_passes_of_real_heads_are_right(settings):
    config = dataclasses.replace(gpt2lab.Config(), layers=2, vocabulary=203)
    model, on_cpu = (gpt2lab.random_model(config, device=each).using(**settings) for each in ("cuda", "cpu"))
    for lengths in [1024, 1, 63, 64, 65, 127, 128, 129, 511, 700, 1000, 333, 2, 41, 257], [40], [400], [128] * 3:
        assert_fills_as_alone(model, on_cpu, lengths)
