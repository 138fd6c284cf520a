"""What holds for any input, tried by Hypothesis from fixed seeds."""

import json
import warnings
from contextlib import suppress
from itertools import pairwise

import numpy as np
import pytest

import gpt2lab
from gpt2lab.files import DATA, read_text
from gpt2lab.measure.kernel.check import checking_device
from gpt2lab.measure.recorded.recording import read_recording
from gpt2lab.model.forward import KVCache, Pass
from gpt2lab.ops.call import why_not_at, why_not_on
from gpt2lab.ops.catalogue import OPS
from tests.model.saved_models import VOCAB, write_llmc, write_model, write_shards

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies

CONFIG = gpt2lab.Config(layers=2, heads=2, width=32, context=96, vocabulary=203)
CPU_AND_KERNELS = [
    ("cpu", 20),
    pytest.param("emulator", 4, marks=pytest.mark.slow),
    pytest.param("cuda", 10, marks=pytest.mark.gpu),
]
ODD_VALUES = [None, True, -1, 0, 1.5, 10**30, 10**400, float("nan"), "", "x", [], [[]], {}, {"x": None}]


def for_examples(count, seed=0):
    """Run the decorated function at once, `count` times. It is given `draw`, which takes a value from a strategy."""

    def run(test):
        # Shrinking a failure takes hundreds of runs, so only the tests that are cheap enough to run often do it.
        phases = [hypothesis.Phase.generate, *([hypothesis.Phase.shrink] if count >= 20 else [])]

        @hypothesis.seed(seed)
        @hypothesis.settings(
            max_examples=count,
            derandomize=True,
            database=None,
            deadline=None,
            phases=phases,
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        @hypothesis.given(st.integers(0, 2**32), st.data())
        def examples(salt, data):
            # The first example is the least of every strategy. A test with few examples cannot spare one for that.
            hypothesis.assume(salt or count >= 20)
            test(data.draw)

        examples()

    return run


def between(least, most):
    """Evenly, where st.integers would favour the ends and small values."""
    return st.sampled_from(range(least, most + 1))


def random_ids(draw, shape, vocabulary=CONFIG.vocabulary):
    return np.random.default_rng(draw(st.integers(0, 2**32))).integers(vocabulary, size=shape, dtype=np.int32)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(("device", "trials"), CPU_AND_KERNELS)
def test_any_split_of_a_prompt_through_the_cache_gives_the_logits_of_the_whole(device, trials, masked):
    base, reference = gpt2lab.random_model(CONFIG, device=device), gpt2lab.random_model(CONFIG, device="cpu")

    @for_examples(trials // 2, seed=masked)
    def _(draw):
        mask = {"window": draw(between(0, 19)), "sinks": draw(between(0, 3))} if masked else {}
        model, length = base.using(**mask), draw(between(2, 96))
        ids, cuts = random_ids(draw, (2, length)), [draw(between(0, length - 1)) for _ in range(3)]
        weights, target = model.weights, model.weights.device
        tokens, cache, parts = target.upload(ids), KVCache(weights, model.planner.precision, 2, length), []
        for start, end in pairwise(sorted({0, length, *cuts})):
            work = Pass(weights, model.planner, decoding=start > 0)
            x = work.layers(tokens, target.upload(np.full(2, start, np.int32)), end - start, cache)
            logits = work.head(work.norm("final_norm", x))
            work.program.run()
            parts.append(target.download(logits)[:, :203].reshape(2, -1, 203))
        tolerance = 1e-4 if model.precision == "float32" else 3e-2
        np.testing.assert_allclose(np.concatenate(parts, 1), reference.using(**mask).logits(ids), atol=tolerance)


@pytest.mark.parametrize(("device", "trials"), CPU_AND_KERNELS)
def test_any_batch_gives_each_row_its_solo_run(device, trials):
    """In float32, where rounding is too small to tip any of these draws."""
    model = gpt2lab.random_model(CONFIG, device=device, precision="float32")

    @for_examples(trials)
    def _(draw):
        lengths = draw(st.lists(st.sampled_from([1, 2, 7, 33, 65, 94, 96]), min_size=2, max_size=5))
        prompts, seed = [random_ids(draw, length).tolist() for length in lengths], draw(st.integers(0, 2**64 - 6))
        options = {
            "max_new_tokens": draw(between(0, 6)),
            "temperature": draw(st.sampled_from([0, 0.7, 2])),
            "top_k": draw(st.sampled_from([None, 3, 500])),
            "top_p": draw(st.sampled_from([1, 0.5])),
        }
        together = model.generate(prompts, seed=seed, **options)
        alone = [model.generate(prompt, seed=seed + row, **options) for row, prompt in enumerate(prompts)]
        assert [(row.tokens, row.finish_reason) for row in together] == [(r.tokens, r.finish_reason) for r in alone]


@st.composite
def shapes(draw, op):
    """One of the op's awkward shapes, with other sizes. A size that is compiled in stays, to save compiling."""
    shape = op.shape(draw(st.sampled_from(op.awkward_shapes)))
    for size in sorted(set(op.sizes) - {"D"}):
        if size in "BH" and op.name != "softmax":
            shape[size] = draw(between(1, 3))
        else:
            step = draw(st.sampled_from([1, 1, 4, 8]))
            shape[size] = step * draw(between(1, (4 if size == "H" else 72) // step + 1))
    return shape


def suits(variant, shape):
    with suppress(gpt2lab.LabError):
        return not why_not_at(variant, OPS[variant.op].shape(shape))
    return False


@pytest.mark.slow
@pytest.mark.parametrize("variant", gpt2lab.variants(), ids=repr)
def test_every_kernel_is_right_on_random_shapes(variant, trials=8):
    if reason := why_not_on(variant, checking_device("emulator", variant)):
        pytest.skip(reason)

    @for_examples(trials, seed=f"{variant.op}/{variant.name} {trials}")
    def _(draw):
        shape = draw(shapes(OPS[variant.op]).filter(lambda shape: suits(variant, shape)))
        result = gpt2lab.check(variant, "emulator", shape=shape)
        assert result.passed, result.message


@pytest.mark.slow
@pytest.mark.parametrize("head_size", [1, 6, 16, 20, 32, 64, 128, 256])
def test_a_model_of_any_shape_runs_on_kernels(kernel_device, head_size):
    @for_examples(1, seed=head_size)
    def _(draw):
        heads = draw(between(1, 3))
        choices = {"context": [9, 70], "vocabulary": [2, 65, 1100], "hidden": [None, 5, 96], "epsilon": [1e-5, 0.3]}
        chosen = {name: draw(st.sampled_from(values)) for name, values in choices.items()}
        config = gpt2lab.Config(layers=1, heads=heads, width=heads * head_size, **chosen)
        model, reference = (gpt2lab.random_model(config, device=device) for device in (kernel_device, "cpu"))
        ids = random_ids(draw, config.context, config.vocabulary)
        np.testing.assert_allclose(model.logits(ids), reference.logits(ids), atol=3e-2)
        assert model.perplexity(ids) == pytest.approx(reference.perplexity(ids), rel=1e-2)
        for prompts in [ids[:4]], [ids[:1], ids[:5], ids[:2]]:
            for prompt, result in zip(prompts, model.generate(prompts, 3, temperature=0), strict=True):
                logits = reference.logits([*prompt, *result.tokens])[len(prompt) - 1 : -1]
                np.testing.assert_allclose(logits[range(3), result.tokens], logits.max(axis=1), atol=3e-2)


def test_any_text_in_a_unicode_encoding_is_read_exactly(tmp_path):
    @for_examples(50)
    def _(draw):
        text = "".join(draw(st.lists(st.sampled_from("a+/ \n\x1béÃ©猫🦊\uffff"))))
        encoding = draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]))
        (tmp_path / "text.txt").write_bytes(text.encode(encoding))
        assert read_text(tmp_path / "text.txt") == text


def damaged_bytes(content, draw):
    """Cut off, or with a few bytes changed, lost or added. Most damage goes to the start, where the headers are."""
    at = draw(between(0, min(len(content), draw(st.sampled_from([40, 2000, len(content)]))) - 1))
    noise = draw(st.binary(min_size=1, max_size=4))
    endings = [b"", noise + content[at + len(noise) :], content[at + 1 :], noise + content[at:]]
    return content[:at] + endings[draw(between(0, 3))]


def damaged_json(value, draw):
    """With one value, at any depth, missing or of another kind."""
    if not isinstance(value, dict | list) or not value or draw(between(1, 10)) == 10:
        return draw(st.sampled_from(ODD_VALUES))
    value, key = value.copy(), draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    if draw(between(1, 10)) == 10:
        del value[key]
    else:
        value[key] = damaged_json(value[key], draw)
    return value


def count_refusals(files, use, trials):
    """Damage one file at a time. Any error but a LabError fails the test."""
    refusals = []

    @for_examples(trials)
    def _(draw):
        file = draw(st.sampled_from(files))
        whole = file.read_bytes()
        if file.suffix == ".json" and draw(between(1, 10)) <= 7:
            file.write_text(json.dumps(damaged_json(json.loads(whole), draw)))
        else:
            file.write_bytes(damaged_bytes(whole, draw))
        try:
            with warnings.catch_warnings(action="ignore"):  # a damaged weight may be large enough to overflow
                use()
        except gpt2lab.LabError as error:
            refusals.append(error)
        finally:
            file.write_bytes(whole)

    return len(refusals)


def write_with_tokenizer_json(folder):
    content = {"model": {"vocab": VOCAB | {"ab": 257}, "merges": [["a", "b"]]}, "pre_tokenizer": {"type": "ByteLevel"}}
    (write_model(folder) / "tokenizer.json").write_text(
        json.dumps(content | {"added_tokens": [{"id": 258, "content": "<end>", "lstrip": True}]})
    )
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": {"content": "<end>"}, "pad_token": "!"}))


def write_with_vocab_json(folder):
    (write_shards(folder) / "vocab.json").write_text(json.dumps(VOCAB | {"ab": 257}))
    (folder / "merges.txt").write_text("#version: 0.2\na b\n")
    (folder / "added_tokens.json").write_text(json.dumps({"<end>": 258}))


@pytest.mark.parametrize(
    "write",
    [write_with_tokenizer_json, write_with_vocab_json, lambda folder: write_llmc(folder / "model.bin")],
    ids=["tokenizer.json", "shards", "llm.c"],
)
def test_a_damaged_checkpoint_works_or_gives_a_lab_error(tmp_path, write):
    def use():
        model = gpt2lab.load(tmp_path, "cpu")
        model.generate("ab<end>" if model.tokenizer else [1], 2, seed=0)

    write(tmp_path)
    use()
    assert count_refusals(sorted(tmp_path.iterdir()), use, trials=100) > 50


def test_a_damaged_recording_opens_or_gives_a_lab_error(tmp_path):
    content = json.loads(min((DATA / "recordings").glob("*.json")).read_text(encoding="utf-8"))
    content["entries"] = list({entry["kind"]: entry for entry in content["entries"]}.values())
    (file := tmp_path / "card.json").write_text(json.dumps(content))
    assert read_recording(file).benchmarks
    assert count_refusals([file], lambda: repr(read_recording(file)), trials=100) > 50
