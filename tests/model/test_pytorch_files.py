"""Files that the real PyTorch and transformers write. These tests need the `peers` extra."""

import argparse
import json
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path

import numpy as np
import pytest

import gpt2lab
from gpt2lab.checkpoints.checkpoint import read_checkpoint
from gpt2lab.files import DATA
from tests.model.saved_models import CONFIG, TENSORS, VOCAB, as_saved, assert_tensors, write_model

torch = pytest.importorskip("torch")

MODEL_ARGS = {"n_layer": 2, "n_head": 2, "n_embd": 8, "block_size": 6, "bias": True, "vocab_size": 260, "dropout": 0.0}


@dataclass
class GPTConfig:
    n_head: int = 2


def state_dict(prefix="", in_out=True, dtype=torch.float32):
    """With a head that shares the embedding's storage, and a mask, as a real one has."""
    state = {f"{prefix}transformer.{name}": torch.tensor(each).to(dtype) for name, each in as_saved(in_out).items()}
    state[f"{prefix}transformer.h.0.attn.bias"] = torch.ones(1, 1, 6, 6)
    return state | {f"{prefix}lm_head.weight": state[f"{prefix}transformer.wte.weight"]}


def write_config(folder):
    (write_model(folder) / "model.safetensors").unlink()


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "before 1.6"])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_pytorch_model_bin(tmp_path, zipped, dtype):
    write_config(tmp_path)
    state = state_dict(dtype=getattr(torch, dtype))
    torch.save(state, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    torch.save(argparse.Namespace(), tmp_path / "training_args.bin")
    checkpoint = read_checkpoint(tmp_path)
    (tmp_path / "pytorch_model.bin").write_bytes(b"")  # as a training run does when it saves again
    assert_tensors(checkpoint, {name: tensor.astype(dtype) for name, tensor in TENSORS.items()})


def test_shards(tmp_path):
    write_config(tmp_path)
    state = state_dict()
    weight_map = {name: f"pytorch_model-{index % 2 + 1}-of-2.bin" for index, name in enumerate(state)}
    for shard in set(weight_map.values()):
        torch.save({name: state[name] for name in state if weight_map[name] == shard}, tmp_path / shard)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert_tensors(read_checkpoint(tmp_path))


@pytest.mark.parametrize(
    ("key", "settings"),
    [
        ("model", {"model_args": MODEL_ARGS, "config": {"n_head": 12}, "best_val_loss": torch.tensor(3.0)}),
        ("model", {"config": GPTConfig()}),
        ("state_dict", {"hyper_parameters": MODEL_ARGS}),
        ("net", {"args": argparse.Namespace(n_head=2)}),
        ("state_dict", {"hyper_parameters": {"config": GPTConfig(), "data": Path("texts"), "day": date(2020, 1, 1)}}),
        ("model", {"config": GPTConfig(), "best": np.float64(3), "generator": np.random.RandomState(0).get_state()}),
    ],
    ids=["nanoGPT", "a dataclass", "Lightning", "argparse", "Lightning with a config", "NumPy's values"],
)
def test_a_training_checkpoint_brings_its_own_shape(tmp_path, key, settings):
    weight = torch.nn.Parameter(torch.ones(2))
    weight.grad = torch.ones(2)
    optimizer = {"state": {0: {"exp_avg": weight}}, "param_groups": [{"lr": 1e-3, "betas": (0.9, 0.95)}]}
    content = {"optimizer": optimizer, key: state_dict("_orig_mod.", in_out=False), "iter_num": 5, **settings}
    torch.save(content, tmp_path / "ckpt.pt")
    checkpoint = read_checkpoint(tmp_path)
    is_nanogpts = MODEL_ARGS in [each for each in settings.values() if isinstance(each, dict)]
    assert checkpoint.config == replace(CONFIG, exact_gelu=is_nanogpts)
    assert_tensors(checkpoint)


@pytest.mark.parametrize(("heads", "is_its_own"), [(2, True), (4, False)])
def test_a_config_of_the_same_shape_tells_what_a_checkpoint_leaves_out(tmp_path, heads, is_its_own):
    write_model(tmp_path, n_head=heads, activation_function="gelu", eos_token_id=7)
    torch.save({"state_dict": state_dict(), "hyper_parameters": {"n_head": 2}}, tmp_path / "last.ckpt")
    checkpoint = read_checkpoint(tmp_path / "last.ckpt")
    assert checkpoint.config == replace(CONFIG, exact_gelu=is_its_own)
    assert checkpoint.end_tokens == ({7} if is_its_own else None)


def test_a_tensor_of_ids_is_decoded(tmp_path):
    (write_model(tmp_path) / "vocab.json").write_text(json.dumps(VOCAB))
    assert read_checkpoint(tmp_path).tokenizer.decode(torch.tensor([97, 98])) == "ab"


def test_dialogpts_release(tmp_path):
    write_config(tmp_path)
    state = state_dict()
    state["lm_head.decoder.weight"] = state.pop("lm_head.weight")
    torch.save(state, tmp_path / "small_ft.pkl", _use_new_zipfile_serialization=False)
    assert_tensors(read_checkpoint(tmp_path))


@pytest.mark.parametrize("zipped", [True, False])
def test_code_in_a_file_is_never_run(tmp_path, zipped):
    class Touches:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    torch.save({"model": state_dict(), "more": Touches()}, tmp_path / "ckpt.pt", _use_new_zipfile_serialization=zipped)
    with pytest.raises(gpt2lab.LabError, match="could run any code"):
        read_checkpoint(tmp_path)
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize(
    ("content", "cause"),
    [(torch.nn.Linear(1, 1), "state_dict"), (torch.ones(2), "no model's weights"), ({"fc.w": torch.ones(2)}, "wte")],
    ids=["a whole module", "a tensor", "another network"],
)
def test_a_file_that_holds_something_else(tmp_path, content, cause):
    torch.save(content, tmp_path / "model.pth")
    with pytest.raises(gpt2lab.LabError, match=cause):
        read_checkpoint(tmp_path / "model.pth")


def test_a_file_cut_anywhere_is_refused(tmp_path):
    torch.save({"model": state_dict(), "model_args": MODEL_ARGS}, file := tmp_path / "ckpt.pt")
    content = file.read_bytes()
    for length in range(0, len(content), 997):
        file.write_bytes(content[:length])
        with pytest.raises(gpt2lab.LabError, match="damaged"):
            read_checkpoint(file)


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


@pytest.mark.parametrize(
    ("dtype", "shard", "settings"),
    [
        ("float32", "1GB", {}),
        ("float16", "20KB", {"n_inner": 40, "layer_norm_epsilon": 1e-2}),
        ("bfloat16", "20KB", {"tie_word_embeddings": False}),
        ("float32", "1GB", {"activation_function": "gelu"}),
    ],
)
def test_what_transformers_saves_gives_its_logits(transformers, tmp_path, dtype, shard, settings):
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_layer=2, n_head=2, n_embd=32, n_positions=16, vocab_size=203, **settings)
    peer = transformers.GPT2LMHeadModel(config).eval().requires_grad_(False)
    for parameter in peer.parameters():
        parameter += 0.2 * torch.randn_like(parameter)
    peer.to(getattr(torch, dtype)).save_pretrained(tmp_path, max_shard_size=shard)
    ids = torch.randint(203, (2, 16))
    assert (tmp_path / "model.safetensors.index.json").exists() == (shard == "20KB")
    np.testing.assert_allclose(gpt2lab.load(tmp_path, "cpu").logits(ids), peer.float()(ids).logits, atol=1e-4)


@pytest.mark.parametrize("places", [None, 3, [5, 2]])
def test_a_generation_ends_where_it_does_in_transformers(transformers, tmp_path, places):
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=16, vocab_size=203, initializer_range=1.0)
    peer = transformers.GPT2LMHeadModel(config).eval()

    def written():
        return peer.generate(torch.tensor([[1, 2]]), max_new_tokens=8, do_sample=False, pad_token_id=0)[0, 2:].tolist()

    peer.generation_config.eos_token_id = places and np.array(written())[places].tolist()
    peer.save_pretrained(tmp_path)
    result = gpt2lab.load(tmp_path, "cpu").generate([1, 2], 8, temperature=0)
    assert (result.tokens, result.finish_reason) == ((written()[:-1], "eos") if places else (written(), "length"))


def test_a_fine_tuned_model_with_added_tokens(transformers, tmp_path):
    tokenizer, Added = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2"), transformers.AddedToken
    tokenizer.add_special_tokens({"pad_token": "<pad>", "eos_token": "<end>"})
    tokenizer.add_tokens([Added("<l>", lstrip=True), Added("<r>", rstrip=True), Added("cat", single_word=True), "é"])
    peer = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8)).eval()
    peer.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=64, mean_resizing=False)
    for each in peer, tokenizer:
        each.save_pretrained(tmp_path)
    model, text = gpt2lab.load(tmp_path, "cpu"), "A cat <l> bobcat <r>  café 門<pad><end><|endoftext|>"
    ids = tokenizer(text)["input_ids"]
    assert (model.tokenizer.encode(text), model.tokenizer.end_of_text) == (ids, tokenizer.eos_token_id)
    expected = peer(torch.tensor([ids])).logits[0, :, : len(tokenizer)].detach()
    np.testing.assert_allclose(model.logits(ids), expected, atol=1e-5)


@pytest.mark.slow
def test_distilgpt2_has_the_logits_of_transformers(transformers):
    model = gpt2lab.load("distilgpt2", "cpu")
    ids = model.tokenizer.encode((DATA / "prose.txt").read_text(encoding="utf-8"))[:256]
    peer = transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2").float().eval()
    np.testing.assert_allclose(model.logits(ids), peer(torch.tensor([ids])).logits[0].detach(), atol=2e-3)
