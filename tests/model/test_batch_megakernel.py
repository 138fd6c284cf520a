import numpy as np
import pytest

import gpt2lab
from gpt2lab.model.decoders import start_decoder
from gpt2lab.model.megakernel import MEGAKERNEL, BatchSteps, PersistentRuns, add_batch_step
from gpt2lab.model.model import shapes_only
from gpt2lab.runtime.program import Program
from gpt2lab.runtime.shapes import ShapeDevice

ODD = gpt2lab.Config(layers=2, heads=2, width=128, context=160, vocabulary=403)
IDS = np.random.default_rng(0).integers(403, size=(19, 140), dtype=np.int32)
FORMS = [
    pytest.param(("emulator", {"MOST_BLOCKS": 5}), id="emulator"),
    pytest.param(("cuda", {}), id="cuda", marks=pytest.mark.gpu),
    pytest.param(("cuda", {"MOST_BLOCKS": 5, "PORTABLE": 1}), id="cuda-portable", marks=pytest.mark.gpu),
]
DEAR_FORMS = [pytest.param(*FORMS[0].values, id="emulator", marks=pytest.mark.slow), *FORMS[1:]]


def decoder_of(form, lengths, **mask):
    device, parameters = form
    model = gpt2lab.random_model(ODD, device=device).using(decoder=MEGAKERNEL.replace(**parameters), **mask)
    return start_decoder(model.weights, model.planner, [IDS[b, :size] for b, size in enumerate(lengths)], 140)


def assert_logits(got, ids, **mask):
    wanted = gpt2lab.random_model(ODD, device="cpu").using(**mask).logits(ids)[-len(got) :]
    assert (np.linalg.norm(got[:, :403] - wanted, axis=1) < 4e-3 * np.linalg.norm(wanted, axis=1)).all()


def assert_steps(decoder, lengths, steps, **mask):
    assert isinstance(decoder, BatchSteps)
    tokens, logits = decoder.advance(steps), decoder.slots.download_logits()
    for b, size in enumerate(lengths):
        assert_logits(logits[b : b + 1], [*IDS[b, :size], *tokens[b][:-1]], **mask)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.slow
def test_rows_of_any_length_get_their_own_logits_with_no_race(form, monkeypatch):
    lengths = [1, 127, 131]  # the second enters a new tile of keys
    decoder = decoder_of(form, lengths)
    monkeypatch.setattr(decoder.device, "_races", True, raising=False)
    assert_steps(decoder, lengths, 3)


@pytest.mark.parametrize("form", DEAR_FORMS)
def test_more_rows_than_a_launch_takes_go_in_groups_and_heed_the_window(form):
    lengths = [1 + 2 * b for b in range(19)]
    assert_steps(decoder_of(form, lengths, window=20, sinks=3), lengths, 2, window=20, sinks=3)


@pytest.mark.parametrize("form", DEAR_FORMS)
def test_a_row_takes_several_new_tokens_in_one_step(form):
    lengths, new = [1, 6, 127], 4
    decoder = decoder_of(form, lengths)
    slots, program = decoder.slots, Program(decoder.device)
    logits = program.allocate((3 * new, ODD.padded_vocabulary), np.float32)
    slots.device.write(slots.tokens, IDS[:3])
    slots.send_table()
    add_batch_step(program, decoder.decoder, slots, range(3), logits)
    program.run()
    for b, got in enumerate(slots.device.download(logits).reshape(3, new, -1)):
        assert_logits(got, IDS[b, : lengths[b] - 1 + new])


def test_fastest_takes_it_for_a_few_rows_on_hopper():
    hopper, ampere = (shapes_only(gpt2lab.Config(), ShapeDevice(card)) for card in ("sm_90a", "sm_80"))
    assert [hopper.decoder(rows).name for rows in (1, 2, 16, 17)] == ["megakernel"] * 3 + ["graph"]
    assert (hopper.plan.batch_from, ampere.plan.batch_from) == (17, 2)
    assert "graph from 17 rows on" in str(hopper.plan)


def test_an_edited_source_runs_for_every_row():
    edited = MEGAKERNEL.replace(source=MEGAKERNEL.source + "// edited\n")
    model = shapes_only(ODD, ShapeDevice("sm_90a")).using(decoder=edited)
    assert isinstance(start_decoder(model.weights, model.planner, IDS[:2, :1], 4), PersistentRuns)
