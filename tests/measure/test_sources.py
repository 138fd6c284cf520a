"""A whole model's times from the shipped recording: measured ones win, and modelled ones are near the truth."""

import pytest

import gpt2lab
from gpt2lab import Config, measure
from gpt2lab.measure import sources
from gpt2lab.measure.modelled import RecordedModels, Workload, weightless_model


@pytest.fixture(scope="module")
def source():
    return sources.RecordedSource(measure.load_recording("H100", own=False))


@pytest.fixture(scope="module")
def gpt2(source):
    return source.model()


def test_a_modelled_time_is_within_a_quarter_of_the_recorded_one(source):
    models, compared = RecordedModels(source.recording), []
    for model, workload, time in models.all_measured():
        if modelled := models.modelled(model, workload).microseconds:
            assert modelled == pytest.approx(time.microseconds, rel=0.25), (workload, model.plan)
            compared.append(workload.phase)
    assert compared.count("prefill") >= 3 and compared.count("decode") >= 3


def test_a_kernel_that_spares_l2_is_not_exchanged_for_one_that_does_not(source, gpt2):
    models, step = RecordedModels(source.recording), Workload("decode", 1, 256)
    assert models.modelled(gpt2.using(matvec="batched"), step).microseconds
    assert models.modelled(gpt2.using(matvec="staged"), step).microseconds is None
    for matvec in "batched", "staged":
        measured = gpt2.using("baseline", matvec=matvec)
        modelled = models.modelled(measured.using(decode_attention="split"), step).microseconds
        assert 0 < models.measured(measured, step).microseconds - modelled < 12 * 41  # naive attention's whole time


def test_every_model_of_the_ablation_shows_its_measured_decode(source, gpt2):
    result = source.recording.ablation
    groups = {"baseline": (result.baseline, *result.alone), "fastest": (result.fastest, *result.removed)}
    for preset, effects in groups.items():
        for effect in effects:
            decode = source.time_model(gpt2.using(preset, **effect.changes)).decode
            assert decode.origin == "recorded", (preset, effect.changes)
            assert decode.microseconds == pytest.approx(effect.decode_microseconds, rel=0.05), (preset, effect.changes)


def test_a_change_to_one_phase_keeps_the_measured_time_of_the_other(source, gpt2):
    for decoder in "cached", "graph", "megakernel":
        model = gpt2.using(decoder=decoder)
        changed = source.time_model(model.using(attention="flash"))
        assert (changed.prefill.origin, changed.decode.origin) == ("modelled", "recorded")
        assert changed.decode_microseconds == pytest.approx(source.time_model(model).decode_microseconds, rel=0.05)
        assert source.time_model(model).prefill.origin == "recorded"


def test_other_parameters_or_an_edit_do_not_get_the_measured_time(source, gpt2):
    wgmma = gpt2lab.variant("matmul", "wgmma")
    assert source.time_model(gpt2.using(matmul=wgmma.replace(CLUSTER=1))).prefill.origin == "modelled"
    edited = gpt2lab.variant("matvec", "warp").replace(name="mine")
    decode = source.time_model(gpt2.using("baseline", matvec=edited)).decode
    assert decode.microseconds is None and "not a shipped kernel" in decode.why_none


def test_float16_does_not_seem_to_slow_decode_down(source, gpt2):
    wide = gpt2.using("baseline", matvec="warp")
    estimated = sources.EstimatedSource()
    before, after = (estimated.time_model(each, 1, 1).decode for each in (wide, wide.using(precision="float16")))
    assert after.origin == "estimated" and after.microseconds < 1.05 * before.microseconds


def test_a_kernel_is_exchanged_at_its_own_shape(source, gpt2):
    model = gpt2.using(decoder="graph", fuse=False)
    naive, usual = (source.time_model(each).decode for each in (model.using(layernorm="naive"), model))
    assert naive.origin == "modelled" and naive.microseconds > 3 * usual.microseconds


@pytest.mark.parametrize(
    ("settings", "sizes", "phase", "reason"),
    [
        ({}, (1, 8), "prefill", "was not recorded in float16"),
        ({"window": 32}, (4, 1024), "prefill", "window=32"),
        ({"window": 32}, (4, 1024), "decode", "no sum of kernels"),
        ({"decoder": "cached", "decode_attention": "split"}, (4, 1024), "decode", "Python's launches"),
        ({"decoder": "recompute", "fuse": False}, (4, 1024), "decode", "was not recorded"),
    ],
)
def test_where_a_sum_would_mislead_there_is_a_reason_and_no_time(source, gpt2, settings, sizes, phase, reason):
    time = getattr(source.time_model(gpt2.using(**settings), *sizes), phase)
    assert time.microseconds is None and reason in time.why_none


@pytest.mark.slow
def test_an_estimated_model_is_near_the_recorded_one(source, gpt2):
    fast, plain = gpt2.using(decoder="graph", overlap=False), gpt2.using("baseline", decoder="graph", matvec="warp")
    for model, *sizes in (fast, 4, 1024), (plain, 1, 256):
        measured, guess = source.time_model(model, *sizes), sources.EstimatedSource().time_model(model, *sizes)
        pairs = [(measured.prefill, guess.prefill), (measured.decode, guess.decode)]
        assert any(known.microseconds for known, _ in pairs)
        for known, guessed in pairs:
            assert not known.microseconds or guessed.microseconds == pytest.approx(known.microseconds, rel=0.25)


def test_models_that_no_recording_has_are_all_estimated(source, monkeypatch):
    monkeypatch.setattr(sources, "recordings", lambda: [source.recording])
    small = weightless_model(Config(layers=1, width=64, heads=1, vocabulary=256), "sm_80").using("baseline")
    times = sources.comparable_times([small, small.using(matmul="coalesced")], 1, 64, 8)
    assert times.keys() == {"prefill", "decode"}
    assert {each.origin for pair in times.values() for each in pair} == {"estimated"}
    assert times["prefill"][0].microseconds > times["prefill"][1].microseconds


def test_a_card_with_no_table_plans_without_hopper_s_kernels():
    assert weightless_model(Config(layers=1), "sm_90a").plan.prefill["matmul"] == "wgmma"
    assert weightless_model(Config(layers=1), "sm_100").plan.prefill["matmul"] != "wgmma"


def test_recorded_counts_win_over_an_estimate(source, monkeypatch):
    monkeypatch.setattr(sources, "recordings", lambda: [source.recording])
    monkeypatch.setattr(sources, "why_no_gpu", lambda: "there is none.")
    mma = gpt2lab.variant("matmul", "mma")
    assert [gpt2lab.traffic(mma, shape=shape).origin for shape in ("up", "down")] == ["recorded", "estimated"]
