import dataclasses

import numpy as np
import pytest

from gpt2lab import Config, LabError, random_model
from gpt2lab.measure import comparison
from gpt2lab.measure.comparison import compare, divergence
from gpt2lab.measure.instruments import ablation
from gpt2lab.measure.model_results import PhaseTime
from gpt2lab.measure.whole_model import ablation as ablation_module
from gpt2lab.measure.whole_model import phases
from gpt2lab.measure.whole_model.ablation import ablate
from gpt2lab.measure.whole_model.phases import compile_models
from gpt2lab.model.scheduler import Clock
from gpt2lab.runtime import compiler
from tests.measure.fake_gpu import NAME, TINY, model_microseconds, outline


@pytest.fixture(scope="module")
def emulated():
    return random_model(TINY, device="emulator")


def test_kl_and_top1_by_hand():
    first, second = np.log([[0.5, 0.25, 0.25], [0.1, 0.2, 0.7]]), np.log([[0.25, 0.5, 0.25], [0.1, 0.2, 0.7]])
    assert divergence(first - 90, second) == pytest.approx((np.log(2) / 8, 0.5))


def test_the_cpu_gives_agreement_and_no_times():
    model = random_model(TINY, device="cpu")
    same, windowed = compare(model, model), compare(model, model.using(window=2))
    assert (same.mean_kl, same.top1_agreement, same.scored, same.tokens) == (0, 1, "64 random ids", 64)
    assert windowed.mean_kl > 1e-3 and windowed.top1_agreement < 1
    assert same.prefill is same.decode is same.origin is None and "no times" in str(same)


@pytest.mark.parametrize(
    ("first", "second", "scored"),
    [
        ({}, {"window": 300}, "256 random ids, after the 301 "),
        ({"window": 300}, {}, "256 random ids, after the 301 "),
        ({}, {"window": 8, "sinks": 400}, "191 random ids, after the 409 "),
        ({"window": 300}, {"window": 400}, "299 random ids, after the 301 "),
        ({}, {"window": 598}, "1 random ids, after the 599 "),
    ],
)
def test_predictions_are_compared_past_the_window(first, second, scored):
    model = random_model(Config(layers=1, heads=1, width=8, context=600, vocabulary=16), device="cpu")
    result = compare(model.using(**first), model.using(**second))
    assert result.mean_kl > 0 and result.scored.startswith(scored)


def test_a_window_as_long_as_the_context_changes_nothing():
    model = random_model(TINY, device="cpu")
    result = compare(model, model.using(window=TINY.context - 1))
    assert (result.mean_kl, result.scored) == (0, "64 random ids")


def test_the_emulator_scores_past_a_window_or_gives_no_kl(emulated, monkeypatch):
    assert compare(emulated, emulated.using(window=8)).mean_kl > 1e-4
    monkeypatch.setattr(comparison, "_MOST_EMULATED", 1)
    result = compare(emulated, emulated.using(window=8))
    assert result.mean_kl is result.top1_agreement is None and "no KL" in str(result) and "cpu" in result.scored


def test_a_window_past_the_other_models_context_gives_no_kl():
    short, long = (random_model(Config(1, 1, 8, context, 8), device="cpu") for context in (8, 32))
    result = compare(short, long.using(window=16))
    assert result.mean_kl is None and "shorter context" in str(result)


def test_bad_comparisons():
    model = random_model(TINY, device="cpu")
    with pytest.raises(LabError, match="two models"):
        compare(model, "baseline")
    with pytest.raises(LabError, match="vocabularies"):
        compare(model, random_model(Config(1, 1, 8, 8, 8), device="cpu"))
    with pytest.raises(LabError, match="whole numbers"):
        compare(model, model, batch=0)


def test_turns_cancel_a_drifting_clock():
    calls = []

    def microseconds(model):
        calls.append(model)
        return model * 1.01 ** len(calls)

    result = comparison._in_turns(30, 10, microseconds)
    assert calls[2:6] == [30, 10, 10, 30]
    assert result.ratio == pytest.approx(3, rel=0.011) and 0 < result.spread < 0.1


@pytest.mark.parametrize(
    ("origins", "shown"),
    [(["recorded"] * 2, "recorded"), (["recorded", "modelled"], "modelled"), (["estimated"] * 2, "estimated")],
)
def test_the_emulator_is_given_times_with_their_origin(emulated, monkeypatch, origins, shown):
    pair = [PhaseTime(time, origin, NAME) for time, origin in zip((30, 20), origins, strict=True)]
    monkeypatch.setattr(comparison, "comparable_times", lambda *_: {"prefill": pair, "decode": pair})
    monkeypatch.setattr(comparison, "_predictions", lambda *_: (0.01, 0.9, "prose"))
    result = compare(emulated, emulated.using(weights="int8"))
    assert (result.origin, result.gpu, result.decode.ratio, result.decode.spread) == (shown, NAME, 1.5, None)
    assert "float16 to int8 weights: 30 us to 20 us" in str(result) and "mean KL 1.0e-02" in str(result)
    assert compare(emulated, emulated.using(draft=emulated)).decode is None


def test_times_in_two_precisions_say_so(emulated):
    result = compare(emulated.using("baseline"), emulated)
    speedup = comparison.Speedup(model_microseconds=2, other_microseconds=1, ratio=2, spread=None)
    assert "float32 to float16: 2 us" in str(dataclasses.replace(result, prefill=speedup))


def test_ablation_reads_effects_and_synergies_off_the_times(recorder, emulated):
    result = ablate(emulated.using(window=3, matmul="naive"), progress=False)
    alone, removed = ({str(effect.changes): effect for effect in group} for group in (result.alone, result.removed))
    assert result.tokens == 47 and result.fastest.prefill_speedup == 99
    assert not [
        each.failure
        for each in (*result.alone, *result.removed, *result.pairs)
        if each.failure and "needs a GPU" not in each.failure and "Emulate an H100" not in each.failure
    ]
    assert alone["{'attention': 'flash'}"].prefill_speedup == 990 / 905
    assert alone["{'attention': 'flash'}"].precision == "float16"
    assert alone["{'matvec': 'warp'}"].decoder == "cached"
    assert "needs a GPU" in alone["{'matmul': 'cublas'}"].failure
    assert removed["{'matmul': 'naive'}"].decode_speedup == 90.5
    assert result.pairs[0].prefill_synergy == pytest.approx(99 / (990 / 95 * 990 / 905))


def test_a_kernel_that_brings_the_graph_back_is_not_charged_with_the_megakernel(recorder, monkeypatch):
    steps_of = {}

    def time_decode(model, batch, position, steps):
        plan = model.plan
        steps_of[plan.decoder, plan.prefill["matmul"] == "naive"] = steps
        return (100 if plan.decoder == "megakernel" else 300) * (2 if plan.decode["layernorm"] == "naive" else 1)

    monkeypatch.setattr(ablation_module, "time_decode", time_decode)
    monkeypatch.setattr(ablation_module, "time_prefill", lambda model, *_: 100 * model_microseconds(model))
    removed = {str(each.changes): each for each in ablate(outline(Config()), progress=False).removed}
    worth = {name: (each.decode_speedup, each.decode_against) for name, each in removed.items()}
    assert worth["{'layernorm': 'naive'}"] == (2, "graph")
    assert worth["{'overlap': False}"] == (1, "graph")
    assert worth["{'decoder': 'graph'}"] == (3, None)
    assert worth["{'matmul': 'naive'}"] == (1, None)
    assert (steps_of["megakernel", True], steps_of["recompute", True]) == (32, 3)


@pytest.mark.parametrize(("decoder", "microseconds"), [("recompute", 1000), ("cached", 2000)])
def test_a_pause_of_python_is_left_out_where_steps_are_timed_one_by_one(monkeypatch, decoder, microseconds):
    model = random_model(Config(layers=1, heads=1, width=8, context=8, vocabulary=16), device="cpu")
    laps = iter([0.5, 0.001, 0.004, 0.001])
    monkeypatch.setattr(phases, "need_gpu", lambda model: None)
    monkeypatch.setattr(Clock, "lap", lambda clock: next(laps))
    assert phases.time_decode(model.using(decoder=decoder), 1, 4, 3) == pytest.approx(microseconds)


def test_a_model_that_fails_costs_only_its_own_rows(recorder, emulated, monkeypatch):
    def time_prefill(model, *_):
        if model.plan.prefill["matmul"] == "mma":
            raise LabError("out of memory")
        return model_microseconds(model)

    monkeypatch.setattr(ablation_module, "time_prefill", time_prefill)
    result = ablate(emulated, progress=False)
    assert result.pairs[0].failure == "out of memory" and result.pairs[2].failure is None


def test_ablation_needs_a_model_on_the_gpu(fake_gpu, emulated):
    for model in emulated, "gpt2":
        with pytest.raises(LabError, match="model"):
            ablation(model)


def test_models_are_compiled_for_the_gpu_ahead_of_time(emulated, monkeypatch):
    compiled, compile_one = set(), compiler._compile

    def spy(source, name, architecture, file, *others):
        compiled.add(file)
        return compile_one(source, name, architecture, file, *others)

    monkeypatch.setattr(compiler, "_compile", spy)
    compile_models([emulated.using("baseline", decoder="cached")], 8)
    assert compiled >= {"matmul/naive.cu", "decode_attention/naive.cu", "sample/argmax.cu"}


@pytest.mark.gpu
def test_a_real_comparison():
    model = random_model(Config(layers=1, heads=4, width=256, context=512, vocabulary=1024), device="cuda")
    result = compare(model.using("baseline"), model)
    assert result.origin == "live" and result.prefill.ratio > 2 and result.decode.ratio > 2
    assert result.mean_kl < 1e-4
