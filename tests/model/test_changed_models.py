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
def test_a_tokenizer_under_another_name_is_noticed(tmp_path, name):
    (write_model(tmp_path) / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("{}")
    with pytest.warns(UserWarning, match=name.rpartition("/")[2]):
        assert read_checkpoint(tmp_path).tokenizer is None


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
