import json
import re
import struct
import sys
import zipfile
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import save_file

from gpt2lab.checkpoints import hub
from gpt2lab.checkpoints.checkpoint import random_checkpoint, read_checkpoint
from gpt2lab.checkpoints.config import Config
from gpt2lab.checkpoints.tensors import bfloat16, saved_name
from gpt2lab.errors import LabError
from tests.model.saved_models import (
    CONFIG,
    LLMC,
    TENSORS,
    VOCAB,
    as_saved,
    assert_tensors,
    write_llmc,
    write_model,
    write_shards,
)


def test_a_folder_or_its_file(tmp_path):
    write_model(tmp_path)
    for source in (tmp_path, str(tmp_path), tmp_path / "model.safetensors"):
        checkpoint = read_checkpoint(source)
        assert (checkpoint.config, checkpoint.tokenizer) == (CONFIG, None)
        assert_tensors(checkpoint)


@pytest.mark.parametrize("prefix", ["transformer.", "_orig_mod.transformer.", "module.model.transformer."])
def test_prefixes(tmp_path, prefix):
    saved = {prefix + name.replace("h.1.", "h.1._orig_mod."): tensor for name, tensor in as_saved().items()}
    assert_tensors(read_checkpoint(write_model(tmp_path, saved)))


def test_masks_and_other_tasks_heads_are_dropped(tmp_path):
    extra = {"h.0.attn.bias": np.ones((1, 1, 6, 6), np.float32), "h.1.attn.bias": np.ones((1, 1, 6, 6), bool)}
    extra |= {"h.0.attn.masked_bias": np.array(-1e4, np.float32), "score.weight": np.ones((2, 8), np.float32)}
    assert_tensors(read_checkpoint(write_model(tmp_path, as_saved() | extra)))


@pytest.mark.parametrize("gain_and_bias", [("g", "b"), ("gamma", "beta")])
def test_the_names_of_the_first_ports(tmp_path, gain_and_bias):
    def old(name):
        module, kind = name.rsplit(".", 1)
        return f"{module}.{gain_and_bias[kind == 'bias']}" if "ln_" in name else name

    assert_tensors(read_checkpoint(write_model(tmp_path, {old(name): each for name, each in as_saved().items()})))


@pytest.mark.parametrize("separator", "/.")
def test_openais_names_and_shapes(tmp_path, separator):
    saved = {}
    for name, tensor in as_saved().items():
        name = re.sub(r"(ln_.)\.weight", r"\1.g", re.sub(r"(wte|wpe)\.weight", r"\1", name))
        name = "model." + name.replace("h.", "h").replace(".weight", ".w").replace(".bias", ".b")
        saved[name.replace(".", separator)] = tensor[None] if name.endswith(".w") else tensor
    assert_tensors(read_checkpoint(write_model(tmp_path, saved)))


@pytest.mark.parametrize("names", [["lm_head.decoder.weight"], ["lm_head.decoder.weight", "lm_head.weight"]])
def test_dialogpts_head(tmp_path, names):
    head = TENSORS["wte"] + 1
    checkpoint = read_checkpoint(write_model(tmp_path, as_saved() | dict.fromkeys(names, head)))
    assert_tensors(checkpoint, TENSORS | {"head": head})


@pytest.mark.parametrize("adapter", ["adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"])
def test_an_adapter_beside_its_base_is_refused_however_the_model_is_named(tmp_path, adapter):
    (write_shards(tmp_path) / adapter).write_text("{}")
    for name in ("", "config.json", "model.safetensors.index.json", "model-1-of-2.safetensors", adapter):
        with pytest.raises(LabError, match=f"{adapter}.*merge_and_unload"):
            read_checkpoint(tmp_path / name)


def test_matrices_saved_out_in(tmp_path):
    assert_tensors(read_checkpoint(write_model(tmp_path, as_saved(in_out=False))))


def test_a_tied_head_is_dropped_or_stands_in(tmp_path):
    saved = as_saved() | {"lm_head.weight": TENSORS["wte"].copy()}
    assert_tensors(read_checkpoint(write_model(tmp_path, saved)))
    del saved["wte.weight"]
    assert_tensors(read_checkpoint(write_model(tmp_path, saved)))


def test_a_distinct_head_is_kept(tmp_path):
    head = TENSORS["wte"] + 1
    checkpoint = read_checkpoint(write_model(tmp_path, as_saved() | {"lm_head.weight": head}))
    assert_tensors(checkpoint, TENSORS | {"head": head})


def test_no_biases_at_all_means_zeros(tmp_path):
    saved = {name: tensor for name, tensor in as_saved().items() if not name.endswith(".bias")}
    zeros = {name: 0 * tensor for name, tensor in TENSORS.items() if name.endswith(".bias")}
    assert_tensors(read_checkpoint(write_model(tmp_path, saved)), TENSORS | zeros)


def test_each_tensor_keeps_its_dtype(tmp_path):
    narrow = {"wte": TENSORS["wte"].astype(bfloat16()), "wpe": TENSORS["wpe"].astype(np.float16)}
    saved = as_saved() | {f"{name}.weight": tensor for name, tensor in narrow.items()}
    tensors = read_checkpoint(write_model(tmp_path, saved)).tensors
    assert [tensors[name].dtype for name in ("wte", "wpe", "0.up.bias")] == [bfloat16(), np.float16, np.float32]
    assert tensors["wte"].tobytes() == narrow["wte"].tobytes()


def test_rows_that_the_tokenizer_lacks_are_cut(tmp_path):
    write_model(tmp_path, as_saved() | {"lm_head.weight": -TENSORS["wte"]})
    (tmp_path / "vocab.json").write_text(json.dumps(VOCAB))
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<pad>": 257}))
    checkpoint = read_checkpoint(tmp_path)
    assert checkpoint.config == replace(CONFIG, vocabulary=258)
    assert_tensors(checkpoint, TENSORS | {"wte": TENSORS["wte"][:258], "head": -TENSORS["wte"][:258]})


def write_rows(folder, rows, **settings):
    return write_model(folder, as_saved() | {"wte.weight": np.ones((rows, 8), np.float32)}, vocab_size=rows, **settings)


@pytest.fixture
def gpt2s_tokenizer():
    try:
        hub.fetch_tokenizer(hub.GPT2)
    except LabError as error:
        pytest.skip(str(error))


@pytest.mark.filterwarnings("error::UserWarning")
def test_gpt2s_tokenizer_stands_in_where_the_vocabulary_fits(tmp_path, gpt2s_tokenizer):
    checkpoint = read_checkpoint(write_rows(tmp_path, 50304, eos_token_id=50256, tokenizer_class="GPT2TokenizerFast"))
    assert checkpoint.tokenizer.encode("##") == [2235]
    assert checkpoint.config.vocabulary == len(checkpoint.tensors["wte"]) == 50257


@pytest.mark.parametrize(("rows", "settings"), [(50258, {}), (52000, {}), (50257, {"bos_token_id": 0})])
def test_gpt2s_tokenizer_never_stands_in_silently_where_it_may_not_fit(tmp_path, gpt2s_tokenizer, rows, settings):
    with pytest.warns(UserWarning, match="English"):
        assert len(read_checkpoint(write_rows(tmp_path, rows, **settings)).tokenizer) == 50257


@pytest.mark.parametrize(
    ("settings", "files", "cause"),
    [
        ({}, {"spiece.model": ""}, "spiece.model"),
        ({}, {"korean.model": "piece" * 10_000}, "korean.model"),
        ({}, {"vocab.txt": ""}, "vocab.txt"),
        ({}, {"tokenizer.json": {"model": {"type": "Unigram", "vocab": []}}}, "Unigram"),
        ({}, {"tokenizer.json": {"model": {"type": "WordPiece", "vocab": {}}}}, "WordPiece"),
        ({}, {"tokenizer.json": {"model": {"type": "BPE"}, "pre_tokenizer": {"type": "Metaspace"}}}, "pre_tokenizer"),
        ({}, {"tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast"}}, "PreTrainedTokenizerFast"),
        ({"tokenizer_class": "BertTokenizer"}, {}, "BertTokenizer"),
        ({"tokenizer_class": "T5Tokenizer"}, {"vocab.json": VOCAB}, "T5Tokenizer"),
        ({"bos_token_id": 1, "eos_token_id": 2}, {}, r"\[1, 2\]"),
        ({"eos_token_id": [50256, 50300]}, {}, "50300"),
    ],
)
def test_a_model_with_another_tokenizer_keeps_its_rows_and_takes_ids(tmp_path, settings, files, cause):
    write_rows(tmp_path, 50304, **settings)
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    with pytest.warns(UserWarning, match=f"{cause}.*token ids"):
        checkpoint = read_checkpoint(tmp_path)
    assert (checkpoint.tokenizer, checkpoint.config.vocabulary, len(checkpoint.tensors["wte"])) == (None, 50304, 50304)


@pytest.mark.parametrize(
    ("config", "generation_config", "ends"),
    [
        ({}, {}, None),
        ({"eos_token_id": 7}, {"top_k": 5}, {7}),
        ({"eos_token_id": 7}, {"eos_token_id": [8, 9]}, {8, 9}),
        ({"eos_token_id": 7}, {"eos_token_id": None}, set()),
        ({"eos_token_id": 50256}, {}, {VOCAB["<|endoftext|>"]}),
    ],
)
def test_the_tokens_that_end_a_generation(tmp_path, config, generation_config, ends):
    (write_model(tmp_path, **config) / "generation_config.json").write_text(json.dumps(generation_config))
    (tmp_path / "vocab.json").write_text(json.dumps(VOCAB))
    assert read_checkpoint(tmp_path).end_tokens == ends


@pytest.mark.parametrize("value", ["</s>", True, 2.0, [[2]]])
def test_an_end_token_that_is_no_id_is_named(tmp_path, value):
    with pytest.raises(LabError, match=r"config\.json: eos_token_id"):
        read_checkpoint(write_model(tmp_path, eos_token_id=value))


def test_shards_load_and_a_missing_one_is_named(tmp_path):
    assert_tensors(read_checkpoint(write_shards(tmp_path)))
    (tmp_path / "model-2-of-2.safetensors").unlink()
    with pytest.raises(LabError, match=r"model-2-of-2\.safetensors"):
        read_checkpoint(tmp_path)


@pytest.mark.parametrize("name", ["wte.weight", "h.0.attn.c_attn.bias", "h.1.mlp.c_fc.weight"])
def test_a_missing_tensor_is_named(tmp_path, name):
    saved = as_saved()
    del saved[name]
    with pytest.raises(LabError, match=name):
        read_checkpoint(write_model(tmp_path, saved))


@pytest.mark.parametrize(
    "name", ["lm_head.bias", "h.0.attn.c_attn.lora_A.weight", "ema.wte.weight", "prompt_encoder.weight"]
)
def test_a_tensor_that_would_be_ignored_is_named(tmp_path, name):
    with pytest.raises(LabError, match=name.removeprefix("ema.")):
        read_checkpoint(write_model(tmp_path, as_saved() | {name: np.ones(8, np.float32)}))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"n_layer": 1}, "h.1."),
        ({"n_layer": 10**12}, "h.2."),
        ({"n_positions": 10**12}, "wpe.weight has shape"),
        ({"model_type": "bert"}, "bert"),
    ],
)
def test_a_config_that_does_not_fit_the_weights(tmp_path, settings, cause):
    with pytest.raises(LabError, match=cause):
        read_checkpoint(write_model(tmp_path, **settings))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda content: content[:-10], "cut off"),
        (lambda content: b"", "cut off"),
        (lambda content: struct.pack("<Q", 2**60) + content[8:], "damaged"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_damaged_file(tmp_path, damage, cause):
    file = write_model(tmp_path) / "model.safetensors"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(LabError, match=cause):
        read_checkpoint(tmp_path)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_weights_that_are_not_finite_are_named(tmp_path, value):
    with pytest.raises(LabError, match=r"ln_f\.bias holds NaN"):
        read_checkpoint(write_model(tmp_path, as_saved() | {"ln_f.bias": np.full(8, value, np.float16)}))


@pytest.mark.parametrize(("dtype", "version"), [("float32", 3), ("bfloat16", 5)])
def test_llmc(tmp_path, dtype, version):
    dtype = bfloat16() if dtype == "bfloat16" else dtype
    file = write_llmc(tmp_path / "gpt2_124M.bin", dtype, version)
    (tmp_path / "gpt2_tokenizer.bin").write_bytes(struct.pack("<i1020x", 20240328))
    (tmp_path / "config.json").write_text('{"model_type": "another model\'s"}')
    for source in (file, tmp_path):
        checkpoint = read_checkpoint(source)
        assert checkpoint.config == LLMC.config
        assert_tensors(checkpoint, {name: tensor.astype(dtype) for name, tensor in LLMC.tensors.items()})


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        (0, 20240327, "debug state"),
        (0, 7, "not a safetensors, PyTorch or llm.c"),
        (1, 1, "version 1"),
        (1, 5, "header implies"),
        (4, 2**31 - 1, "header implies"),
        (5, 3, "damaged header.*heads"),
        (6, -8, "damaged header.*width"),
        (7, 1, "damaged header.*padded"),
    ],
)
def test_an_llmc_header_that_does_not_fit(tmp_path, field, value, cause):
    content = bytearray((file := write_llmc(tmp_path / "model.bin")).read_bytes())
    struct.pack_into("<i", content, 4 * field, value)
    file.write_bytes(content)
    with pytest.raises(LabError, match=cause):
        read_checkpoint(file)


@pytest.mark.parametrize(
    "torch", [None, *(SimpleNamespace(__version__=v) for v in ("2.9.1+cu128", "2.10.0a0+b4e4ee8"))]
)
@pytest.mark.parametrize("name", ["pytorch_model.bin", "ckpt.pt"])
def test_pytorchs_files_say_what_they_need(tmp_path, monkeypatch, name, torch):
    monkeypatch.setitem(sys.modules, "torch", torch)
    with zipfile.ZipFile(tmp_path / name, "w") as archive:
        archive.writestr("archive/data.pkl", b"")
    for source in (tmp_path, tmp_path / name):
        with pytest.raises(LabError, match=r"PyTorch 2\.10.*save_pretrained.*pip install"):
            read_checkpoint(source)


def test_any_file_of_a_sharded_model_names_it(tmp_path):
    for name in ("config.json", "model.safetensors.index.json", "model-2-of-2.safetensors"):
        assert_tensors(read_checkpoint(write_shards(tmp_path) / name))


def test_the_one_checkpoint_of_a_folder_is_found_under_any_name(tmp_path):
    file = (write_model(tmp_path) / "model.safetensors").rename(tmp_path / "model.fp16.safetensors")
    for name in ("optimizer.safetensors", "training_args.bin", "._model.fp16.safetensors"):
        (tmp_path / name).write_bytes(b"other")
    assert_tensors(read_checkpoint(tmp_path))
    assert_tensors(read_checkpoint(file.rename(tmp_path / "no ending")))


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["a.pt", "b.pt"], r"several checkpoints \(a.pt, b.pt\)"),
        (["adapter_config.json", "adapter_model.safetensors"], "merge_and_unload"),
        (["model.ckpt.index", "hparams.json"], "TensorFlow.*save_pretrained"),
        (["gpt2.gguf"], "GGUF"),
        (["checkpoint-500/config.json"], "such as .*checkpoint-500"),
    ],
)
def test_a_folder_with_no_one_model_says_what_it_has(tmp_path, names, cause):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("{}")
    with pytest.raises(LabError, match=cause):
        read_checkpoint(tmp_path)


def test_with_no_config_the_message_gives_one_that_works(tmp_path):
    (write_model(tmp_path) / "config.json").unlink()
    with pytest.raises(LabError, match=r"config\.json is missing") as caught:
        read_checkpoint(tmp_path)
    (tmp_path / "config.json").write_text(str(caught.value).partition("write one: ")[2].replace("HEADS", "2"))
    assert read_checkpoint(tmp_path).config == CONFIG


def test_with_no_config_a_published_width_tells_the_heads(tmp_path):
    config = Config(layers=1, context=4, vocabulary=9, hidden=16)
    tensors = random_checkpoint(config, seed=0).tensors
    save_file({saved_name(name): tensor for name, tensor in tensors.items()}, tmp_path / "mine.safetensors")
    with pytest.warns(UserWarning, match="12 heads"):
        assert read_checkpoint(tmp_path / "mine.safetensors").config == config


def test_sources_that_hold_no_model(tmp_path):
    with pytest.raises(LabError, match=r"holds no model\.safetensors"):
        read_checkpoint(tmp_path)
    for source, cause in [("gtp2", "gpt2-xl"), ("", "no model"), ("a\0", "no model"), ("a" * 999, "long"), (7, "int")]:
        with pytest.raises(LabError, match=cause):
            read_checkpoint(source)


def test_random_weights_follow_the_seed_and_hide_no_mistake():
    assert_tensors(random_checkpoint(CONFIG, seed=0))
    assert not np.array_equal(random_checkpoint(CONFIG, seed=1).tensors["wte"], TENSORS["wte"])
    assert all(tensor.dtype == np.float32 and tensor.std() > 0.01 for tensor in TENSORS.values())
    assert TENSORS["0.norm1.gain"].mean() == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(("config", "seed", "cause"), [("gpt2", 0, "Config"), (CONFIG, -1, "seed")])
def test_bad_arguments_for_random_weights(config, seed, cause):
    with pytest.raises(LabError, match=cause):
        random_checkpoint(config, seed)
