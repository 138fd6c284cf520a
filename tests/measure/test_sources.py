"""A whole model's times from the shipped recording: measured ones win, and modelled ones are near the truth."""

import pytest

import gpt2lab
from gpt2lab import Config, measure
from gpt2lab.measure import sources
from gpt2lab.measure.modelled import RecordedModels, weightless_model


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
    assert compared.count("prefill") >= 3 and compared.count("decode") >= 8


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
    assert decode.microseconds is None and "needs a GPU" in decode.why_none


def test_float16_does_not_seem_to_slow_decode_down(source, gpt2):
    wide = gpt2.using("baseline", matvec="warp")
    before, after = (source.time_model(each).decode_microseconds for each in (wide, wide.using(precision="float16")))
    assert after < 1.05 * before


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_a_time_for_many_rows_is_not_scaled_down_to_one(source, gpt2, precision):
    model = gpt2.using(decoder="graph", precision=precision)
    naive, usual = (source.time_model(each).decode for each in (model.using(layernorm="naive"), model))
    assert "layernorm/naive" in naive.why_none if naive.why_none else naive.microseconds > 3 * usual.microseconds


@pytest.mark.parametrize(
    ("settings", "sizes", "phase", "reason"),
    [
        ({}, (1, 8), "prefill", "was not recorded in float16"),
        ({"window": 32}, (4, 1024), "prefill", "window=32"),
        ({"window": 32}, (4, 1024), "decode", "no sum of kernels"),
        ({"decoder": "cached", "fuse": False}, (4, 1024), "decode", "Python's launches"),
        ({"decoder": "recompute", "fuse": False}, (4, 1024), "decode", "Choose a matvec"),
    ],
)
def test_where_a_sum_would_mislead_there_is_a_reason_and_no_time(source, gpt2, settings, sizes, phase, reason):
    time = getattr(source.time_model(gpt2.using(**settings), *sizes), phase)
    assert time.microseconds is None and reason in time.why_none


def test_a_wider_model_is_modelled_and_a_toy_is_not(source, gpt2):
    def prefill(config):
        return source.time_model(weightless_model(config, "sm_90a")).prefill

    wider = prefill(Config(width=1024, heads=16))
    assert wider.origin == "modelled" and 1.3 < wider.microseconds / prefill(Config()).microseconds < 2.2
    assert prefill(Config(width=64, heads=1)).microseconds is None


def test_a_card_with_no_table_plans_without_hopper_s_kernels():
    assert weightless_model(Config(layers=1), "sm_90a").plan.prefill["matmul"] == "wgmma"
    assert weightless_model(Config(layers=1), "sm_100").plan.prefill["matmul"] != "wgmma"


def test_recorded_counts_win_over_the_formula(source, monkeypatch):
    monkeypatch.setattr(sources, "recordings", lambda: [source.recording])
    monkeypatch.setattr(sources, "why_no_gpu", lambda: "there is none.")
    with pytest.warns(UserWarning, match="so the traffic is recorded"):
        assert gpt2lab.traffic(gpt2lab.variant("matmul", "wgmma")).dram_read_bytes > 0
