"""What holds for any input, tried on seeded random ones. tests/model/test_tokenizer.py has the round trips of text."""

import json
import random
import warnings
from contextlib import suppress
from itertools import pairwise, product

import numpy as np
import pytest

import gpt2lab
from gpt2lab._files import DATA
from gpt2lab.measure._check import checking_device
from gpt2lab.measure._recording import read_recording
from gpt2lab.model._forward import Pass
from gpt2lab.model._kv_cache import KVCache
from gpt2lab.ops._call import why_not_at, why_not_on
from gpt2lab.ops._catalogue import OPS
from gpt2lab.runtime import _disk_cache
from tests.model.saved_models import VOCAB, write_llmc, write_model, write_shards

CONFIG = gpt2lab.Config(layers=2, heads=2, width=32, context=96, vocabulary=203)
CPU_AND_KERNELS = [
    ("cpu", 20),
    pytest.param("emulator", 4, marks=pytest.mark.slow),
    pytest.param("cuda", 10, marks=pytest.mark.gpu),
]
ODD_VALUES = [None, True, -1, 0, 1.5, 10**30, 10**400, float("nan"), "", "x", [], [[]], {}, {"x": None}]


@pytest.mark.parametrize(("device", "trials"), CPU_AND_KERNELS)
def test_any_split_of_a_prompt_through_the_cache_gives_the_logits_of_the_whole(device, trials):
    generator, reference = np.random.default_rng(0), gpt2lab.random_model(CONFIG, device="cpu")
    base = gpt2lab.random_model(CONFIG, device=device)
    for trial in range(trials):
        mask = {"window": int(generator.integers(20)), "sinks": int(generator.integers(4))} if trial % 2 else {}
        model, length = base.using(**mask), int(generator.integers(2, 97))
        weights, target = model._weights, model._weights.device
        ids = generator.integers(203, size=(2, length), dtype=np.int32)
        tokens, cache, parts = target.upload(ids), KVCache(weights, model.precision, 2, length), []
        for start, end in pairwise(sorted({0, length, *generator.integers(length, size=3).tolist()})):
            work = Pass(weights, model._planner, decoding=start > 0)
            x = work.layers(tokens, target.upload(np.full(2, start, np.int32)), end - start, cache)
            logits = work.head(work.norm("final_norm", x))
            work.program.run()
            parts.append(target.download(logits)[:, :203].reshape(2, -1, 203))
        tolerance = 1e-4 if model.precision == "float32" else 3e-2
        np.testing.assert_allclose(np.concatenate(parts, 1), reference.using(**mask).logits(ids), atol=tolerance)


@pytest.mark.parametrize(("device", "trials"), CPU_AND_KERNELS)
def test_any_batch_gives_each_row_its_solo_run(device, trials):
    """In float32, where rounding is too small to tip any of these draws."""
    generator, model = random.Random(0), gpt2lab.random_model(CONFIG, device=device, precision="float32")
    for _ in range(trials):
        lengths = generator.choices([1, 2, 7, 33, 65, 94, 96], k=generator.randint(2, 5))
        prompts, seed = [generator.choices(range(203), k=length) for length in lengths], generator.getrandbits(64)
        options = {
            "max_new_tokens": generator.randint(0, 6),
            "temperature": generator.choice([0, 0.7, 2]),
            "top_k": generator.choice([None, 3, 500]),
            "top_p": generator.choice([1, 0.5]),
        }
        together = model.generate(prompts, seed=seed, **options)
        alone = [model.generate(prompt, seed=seed + row, **options) for row, prompt in enumerate(prompts)]
        assert [(row.tokens, row.finish_reason) for row in together] == [(r.tokens, r.finish_reason) for r in alone]


def random_shape(variant, generator):
    """One of the op's awkward shapes, with other sizes. A size that is compiled in stays, to save compiling."""
    op = OPS[variant.op]
    for _ in range(1000):
        shape = op.shape(generator.choice(op.awkward_shapes))
        for size in sorted(set(op.sizes) - {"D"}):
            step = generator.choice([1, 1, 4, 8])
            shape[size] = generator.randint(1, 3) if size in "BH" and variant.op != "softmax" else 0
            shape[size] = shape[size] or step * generator.randint(1, (4 if size == "H" else 72) // step + 1)
        with suppress(gpt2lab.LabError):
            if not why_not_at(variant, op.shape(shape)):
                return shape
    pytest.fail(f"No random shape suits {variant}.")


@pytest.mark.parametrize("trials", [1, pytest.param(8, marks=pytest.mark.slow)])
@pytest.mark.parametrize("variant", gpt2lab.variants(), ids=repr)
def test_every_kernel_is_right_on_random_shapes(variant, trials):
    if reason := why_not_on(variant, checking_device("emulator")):
        pytest.skip(reason)
    generator = random.Random(f"{variant.op}/{variant.name} {trials}")
    for _ in range(trials):
        result = gpt2lab.check(variant, "emulator", shape=random_shape(variant, generator))
        assert result.passed, result.message


@pytest.mark.parametrize(
    "device", [pytest.param("emulator", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("variant", [*gpt2lab.variants("matmul"), *gpt2lab.variants("matvec")], ids=repr)
def test_a_product_as_wide_as_the_unpadded_vocabulary_is_right_or_refused(variant, device):
    if reason := why_not_on(variant, checking_device(device)):
        pytest.skip(reason)
    for shape in product([1, 129] if device == "cuda" else [1], [50257], [7, 8]):
        if reason := why_not_at(variant, OPS[variant.op].shape(shape)):
            with pytest.raises(gpt2lab.LabError, match="needs"):
                gpt2lab.check(variant, device, shape=shape)
        else:
            assert (result := gpt2lab.check(variant, device, shape=shape)), result.message


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_a_model_of_any_shape_runs_on_kernels(kernel_device, seed):
    pick = random.Random(seed).choice
    heads, head_size = pick([1, 2, 3]), [1, 6, 16, 20, 32, 64, 128, 256][seed]
    sizes = {"context": pick([9, 70]), "vocabulary": pick([2, 65, 1100]), "hidden": pick([None, 5, 96])}
    config = gpt2lab.Config(layers=1, heads=heads, width=heads * head_size, epsilon=pick([1e-5, 0.3]), **sizes)
    model, reference = (gpt2lab.random_model(config, device=device) for device in (kernel_device, "cpu"))
    ids = np.random.default_rng(seed).integers(config.vocabulary, size=config.context)
    np.testing.assert_allclose(model.logits(ids), reference.logits(ids), atol=3e-2)
    assert model.perplexity(ids) == pytest.approx(reference.perplexity(ids), rel=1e-2)
    for prompts in [ids[:4]], [ids[:1], ids[:5], ids[:2]]:
        for prompt, result in zip(prompts, model.generate(prompts, 3, temperature=0), strict=True):
            logits = reference.logits([*prompt, *result.tokens])[len(prompt) - 1 : -1]
            np.testing.assert_allclose(logits[range(3), result.tokens], logits.max(axis=1), atol=3e-2)


def damaged_bytes(content, generator):
    """Cut off, or with a few bytes changed, lost or added. Most damage goes to the start, where the headers are."""
    at = generator.randrange(min(len(content), generator.choice([40, 2000, len(content)])))
    noise = generator.randbytes(generator.randint(1, 4))
    after = generator.choice([b"", noise + content[at + len(noise) :], content[at + 1 :], noise + content[at:]])
    return content[:at] + after


def damaged_json(value, generator):
    """With one value, at any depth, missing or of another kind."""
    if not isinstance(value, dict | list) or not value or generator.random() < 0.1:
        return generator.choice(ODD_VALUES)
    value, key = value.copy(), generator.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if generator.random() < 0.1:
        del value[key]
    else:
        value[key] = damaged_json(value[key], generator)
    return value


def count_refusals(files, use, trials):
    """Damage one file at a time. Any error but a LabError fails the test."""
    generator, refusals = random.Random(0), 0
    for _ in range(trials):
        file = generator.choice(files)
        whole = file.read_bytes()
        if file.suffix == ".json" and generator.random() < 0.7:
            file.write_text(json.dumps(damaged_json(json.loads(whole), generator)))
        else:
            file.write_bytes(damaged_bytes(whole, generator))
        try:
            with warnings.catch_warnings(action="ignore"):  # a damaged weight may be large enough to overflow
                use()
        except gpt2lab.LabError:
            refusals += 1
        file.write_bytes(whole)
    return refusals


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


def test_a_damaged_entry_of_the_compile_cache_is_whole_or_missing(tmp_path, monkeypatch):
    monkeypatch.setenv("GPT2LAB_CACHE", str(tmp_path))
    outputs = {member: member.encode() * 3 for member in _disk_cache._MEMBERS}
    _disk_cache.write("key", outputs)
    (file,) = tmp_path.rglob("*.zip")
    whole, results = file.read_bytes(), []
    for at in range(len(whole)):
        file.write_bytes(whole[:at] + bytes([whole[at] ^ 8]) + whole[at + 1 :])
        results.append(_disk_cache.read("key"))
    assert None in results
    assert all(result in (None, outputs) for result in results)
