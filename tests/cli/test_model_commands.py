import pytest

import gpt2lab
from gpt2lab.cli.models import parse_use
from gpt2lab.measure.comparison import agreement

TEXT = "The kettle is on.\nCafé, 猫.\n" * 5


@pytest.fixture
def model(model_folder):
    return gpt2lab.load(model_folder, device="cpu")


@pytest.fixture
def run(cli, model_folder):
    return lambda *words: cli(*words, "--model", model_folder, "--device", "cpu")


def test_generate_prints_the_prompt_and_its_continuation(run, model):
    outcome = run("generate", "Hi", "--temperature", 0, "--max-new-tokens", 5)
    assert outcome.out == "Hi" + model.generate("Hi", temperature=0, max_new_tokens=5).text + "\n"
    assert "Tokens: 5" in outcome.err


def test_generate_passes_every_sampling_flag_on(run, model):
    result = run("generate", "Hi", "--json", "--temperature", 2, "--top-k", 40, "--top-p", 0.7, "--seed", 3).json
    expected = model.generate("Hi", temperature=2, top_k=40, top_p=0.7, seed=3)
    assert (result["text"], result["tokens"]) == (expected.text, list(expected.tokens))


def test_generate_gives_logprobs_and_takes_a_penalty(run, model):
    flags = "generate", "Hi", "--temperature", 0, "--max-new-tokens", 6, "--repetition-penalty", 9, "--logprobs"
    expected = model.generate("Hi", 6, temperature=0, repetition_penalty=9, logprobs=True)
    assert expected.tokens != model.generate("Hi", 6, temperature=0).tokens
    result = run(*flags, "--json").json
    assert (result["tokens"], result["logprobs"]) == (expected.tokens, pytest.approx(expected.logprobs))
    assert all(f"{logprob:.4f}" in run(*flags).out for logprob in expected.logprobs)


def test_no_prompt_is_the_default_and_an_empty_one_is_empty(run):
    assert run("generate", "--max-new-tokens", 0).out.startswith("The fastest way")
    assert run("generate", "", "--max-new-tokens", 0).out == "\n"


def test_a_prompt_from_a_file(run, tmp_path):
    (tmp_path / "prompt.txt").write_bytes("One\r\n猫".encode("utf-16"))
    assert run("generate", "--file", tmp_path / "prompt.txt", "--max-new-tokens", 0).out == "One\n猫\n"


@pytest.mark.parametrize("words", [("x" * 65,), ("Hi", "--temperature", "-1"), ("Hi", "--use", "matmul=cublas")])
def test_a_refused_generation_prints_no_result(run, words):
    outcome = run("generate", *words)
    assert (outcome.status, outcome.out, len(outcome.err.splitlines())) == (2, "", 1)


def test_use_reads_presets_kernels_numbers_and_switches():
    preset, settings = parse_use(["matmul=naive", "baseline", "window=8", "fuse=False", "decoder=none"])
    assert (preset, settings) == ("baseline", {"matmul": "naive", "window": 8, "fuse": False, "decoder": None})


def test_perplexity(run, model, tmp_path):
    file = tmp_path / "text.txt"
    file.write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    assert run("perplexity", file).out == f"{model.perplexity(TEXT):.3f}\n"
    assert run("perplexity", file, "--json", "--stride", 16, "--window", 4, "--sinks", 1).json == {
        "perplexity": pytest.approx(model.using(window=4, sinks=1).perplexity(TEXT, stride=16)),
        "tokens": len(TEXT.encode()),
    }


def test_generate_takes_a_draft_and_quantized_weights(run, model, model_folder):
    flags = "generate", "Hi", "--seed", 0, "--max-new-tokens", 7, "--use", "weights=int4"
    result = run(*flags, "--draft", model_folder, "--use", "draft_tokens=2", "--json").json
    assert result["tokens"] == model.using(weights="int4").generate("Hi", 7, seed=0).tokens
    assert 0 < result["accepted"] <= result["proposed"]
    assert "--draft" in run(*flags, "--use", "draft=distilgpt2").err


@pytest.mark.gpu
def test_the_presets_agree_on_the_gpu(model_folder):
    result = agreement(gpt2lab.load(model_folder, "cuda"), "Hello")
    assert result.comparison.mean_kl < 5e-5 and result.comparison.origin == "live"
    assert list(result.texts) == ["baseline", "fastest"]
