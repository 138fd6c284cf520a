"""`score` and the buckets of `forward`, held to the logits of each text alone."""

import dataclasses

import numpy as np
import pytest

import gpt2lab
from gpt2lab import LabError, Score
from tests.model.test_prompts import keeping, random_texts


def alone(model, ids):
    """The log-probability of each token but the first, and how far it lies below the best."""
    logits = model.logits(ids[:-1]).astype(np.float64)
    logprobs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    own = logprobs[np.arange(len(logits)), ids[1:]]
    return own, logprobs.max(axis=1) - own


def assert_scores_as_alone(model, on_cpu, lengths, scored=None):
    wholes, tolerance = random_texts(model, lengths), 2e-2 if model.precision == "float16" else 1e-4
    if scored is None:
        scores = model.score(wholes)
    else:
        scores = model.score([ids[-scored:] for ids in wholes], [ids[:-scored].tolist() for ids in wholes])
    for score, ids in zip(scores, wholes, strict=True):
        logprobs, gaps = (each[-(scored or len(ids)) :] for each in alone(on_cpu, ids))
        assert score.logprobs == pytest.approx(logprobs.tolist(), abs=tolerance)
        assert score.total == pytest.approx(sum(score.logprobs))
        assert not (score.greedy and gaps.max() > 2 * tolerance)


@pytest.mark.parametrize("scored", [None, 1], ids=["whole", "last"])
def test_ragged_texts_score_as_each_would_alone(tiny, tiny_on, device, scored):
    assert_scores_as_alone(tiny_on(device), tiny, [2, 70, 17, 5], scored)


def test_a_kept_pass_scores_other_texts(tiny, tiny_on, device):
    model = keeping(tiny_on(device))
    for lengths in [66, 4, 9], [5, 67], [14], [6]:
        assert_scores_as_alone(model, tiny, lengths, scored=3)


def test_more_texts_than_one_pass_holds_come_back_in_order(tiny):
    assert_scores_as_alone(tiny, tiny, np.random.default_rng(0).integers(2, 97, 60))


@pytest.mark.parametrize("settings", [{"preset": "baseline"}, {"window": 5, "sinks": 1}], ids=str)
def test_other_plans_score_alike(tiny, tiny_on, device, settings):
    on_cpu = tiny.using(window=settings.get("window"), sinks=settings.get("sinks"))
    assert_scores_as_alone(tiny_on(device).using(**settings), on_cpu, [12, 3])


def test_a_greedy_continuation_is_greedy_until_a_token_is_changed(tiny_on, device):
    model = tiny_on(device)
    result = model.generate([5, 6, 7], 3, temperature=0, logprobs=True)
    worst = int(model.logits([5, 6, 7])[-1].argmin())
    best, other = model.score([result.tokens, [worst, *result.tokens[1:]]], [[5, 6, 7]] * 2)
    assert best.greedy and not other.greedy
    assert best.logprobs == pytest.approx(result.logprobs, abs=2e-2)


def test_texts_with_nothing_to_score(tiny):
    assert tiny.score([]) == []
    empty, single, last = tiny.score([[], [3], [3]], [[1], None, [1]])
    assert empty == single == Score([], 0.0, True) and len(last.logprobs) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["A text"], "texts must be a list"),
        ([[1, 2, 3]], r"pass \[ids\]"),
        ([[[1]], "A context"], "contexts must be a list"),
        ([[[1], [2]], [[1]]], "2 texts and 1 contexts"),
        ([[[1, 2], [1, 203]]], "Text 1 of the list: 203 is not a token id"),
        ([[[1] * 50], [[1] * 47]], "97 tokens"),
        ([["A text"]], "needs a tokenizer"),
    ],
)
def test_bad_input_names_its_cause(tiny, arguments, message):
    with pytest.raises(LabError, match=message):
        tiny.score(*arguments)


def test_a_row_and_a_batch_of_one_get_the_same_logits_whatever_came_before(tiny, tiny_on, device):
    model, ids = keeping(tiny_on(device)), np.arange(32).reshape(2, 16)
    for given in ids, ids[0], ids[1:], ids[:, ::2], ids[1], ids[::-1]:
        got = model.forward(given).numpy()
        assert got.shape[:-1] == given.shape
        np.testing.assert_allclose(got, tiny.logits(given), atol=0.05)


def test_lengths_of_one_bucket_share_a_pass_and_keep_their_own_logits(tiny, tiny_on, device):
    model, rows = keeping(tiny_on(device)), np.stack(random_texts(tiny, [16] * 3))
    results = [model.forward(rows[:, :length]) for length in (15, 2, 16, 9)]
    for result in results:
        np.testing.assert_allclose(result.numpy(), tiny.logits(rows[:, : result.shape[1]]), atol=2e-2)
    assert len(model.workspace.kept._entries) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{}, {"fuse": False}, {"precision": "float32"}], ids=str)
def test_full_passes_of_the_real_width_are_right(settings):
    config = dataclasses.replace(gpt2lab.Config(), layers=2, vocabulary=2003)
    model, on_cpu = (gpt2lab.random_model(config, device=each) for each in ("cuda", "cpu"))
    for scored in None, 2:
        assert_scores_as_alone(model.using(**settings), on_cpu, [1024, 3, 64, 65, 700, 1000, 333, 41, 900, 800], scored)
