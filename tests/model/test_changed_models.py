"""A model that is GPT-2 with a change must not load as if it had none."""

import json

import numpy as np
import pytest

import gpt2lab
from gpt2lab.checkpoints.checkpoint import read_checkpoint
from tests.model.saved_models import TENSORS, VOCAB, as_saved, assert_tensors, write_model

BODY = {f"transformer.{name}": tensor for name, tensor in as_saved().items()}


@pytest.mark.parametrize(
    ("name", "shape"),
    [("transformer.emb_norm.weight", (8,)), ("head.weight", (260, 8)), ("soft_prompt.weight", (3, 8))],
)
def test_a_tensor_that_would_change_the_logits_is_not_dropped(tmp_path, name, shape):
    with pytest.raises(gpt2lab.LabError, match=name):
        read_checkpoint(write_model(tmp_path, BODY | {name: np.ones(shape, np.float32)}))


def test_a_tied_head_under_another_name_is_dropped(tmp_path):
    extra = {"head.weight": TENSORS["wte"].copy(), "score.weight": np.ones((2, 8), np.float32)}
    assert_tensors(read_checkpoint(write_model(tmp_path, BODY | extra)))


def test_the_embeddings_do_not_stand_for_an_untied_head(tmp_path):
    with pytest.raises(gpt2lab.LabError, match=r"no lm_head\.weight"):
        read_checkpoint(write_model(tmp_path, tie_word_embeddings=False))


@pytest.mark.parametrize("name", ["my.tokenizer.json", "tokenizer.pkl", "de_vocab.json", "tokenizer/spiece.model"])
@pytest.mark.parametrize("content", ["piece " * 10_000, "version https://git-lfs.github.com"], ids=["whole", "LFS"])
def test_a_tokenizer_under_another_name_is_noticed(tmp_path, name, content):
    (write_model(tmp_path) / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(content)
    with pytest.warns(UserWarning, match=name.rpartition("/")[2]):
        assert read_checkpoint(tmp_path).tokenizer is None


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_file_too_small_for_a_vocabulary_is_no_tokenizer(tmp_path):
    for name in "vocab_stats.json", "tokenizer_args.json", "._vocab.json", "notes.model":
        (write_model(tmp_path) / name).write_text("{}")
    assert_tensors(read_checkpoint(tmp_path))


def test_a_tokenizer_that_lacks_some_bytes_leaves_the_model_usable(tmp_path):
    (write_model(tmp_path) / "vocab.json").write_text(json.dumps({"a": 0, "b": 1}))
    with pytest.warns(UserWarning, match="256 bytes.*token ids"):
        assert_tensors(read_checkpoint(tmp_path))


@pytest.mark.parametrize("settings", [{"is_causal": False}, {"auto_map": {"AutoModelForCausalLM": "rotary.Model"}}])
def test_settings_that_change_the_model_are_refused(tmp_path, settings):
    with pytest.raises(gpt2lab.LabError, match=next(iter(settings))):
        read_checkpoint(write_model(tmp_path, **settings))


def test_code_for_another_task_changes_nothing(tmp_path):
    assert_tensors(read_checkpoint(write_model(tmp_path, auto_map={"AutoModelForSequenceClassification": "own.Judge"})))


def test_of_two_numbers_of_heads_the_one_that_transformers_takes(tmp_path):
    assert read_checkpoint(write_model(tmp_path, num_attention_heads=4)).config.heads == 4


def test_a_layer_that_peft_has_wrapped_is_called_an_adapter(tmp_path):
    saved = {name.replace("c_attn", "c_attn.base_layer"): tensor for name, tensor in BODY.items()}
    with pytest.raises(gpt2lab.LabError, match="belongs to an adapter"):
        read_checkpoint(write_model(tmp_path, saved))


def test_a_tokenizer_in_its_own_folder(tmp_path):
    (write_model(tmp_path) / "tokenizer").mkdir()
    (tmp_path / "tokenizer" / "vocab.json").write_text(json.dumps(VOCAB))
    assert len(read_checkpoint(tmp_path).tokenizer) == 257


def test_a_vocabulary_with_no_end_of_text(tmp_path):
    vocabulary = {token: at for token, at in VOCAB.items() if at < 256} | {f"</s{n}>": 256 + n for n in range(4)}
    (write_model(tmp_path, eos_token_id=258) / "vocab.json").write_text(json.dumps(vocabulary))
    model = gpt2lab.load(tmp_path, "cpu")
    assert (model.config.vocabulary, model.checkpoint.end_tokens) == (260, {258})
    assert len(model.generate("a", 2, ignore_eos=True).tokens) == 2
    with pytest.raises(gpt2lab.LabError, match="which this model lacks"):
        model.generate("")
