import numpy as np
import pytest

from gpt2lab.checkpoints.config import Config, config_from_transformers
from gpt2lab.errors import LabError


def test_the_default_is_gpt2_124m():
    config = Config()
    assert config == Config.named("gpt2") == config_from_transformers({})
    assert (config.head_size, config.mlp_width, config.padded_vocabulary) == (64, 3072, 50304)


@pytest.mark.parametrize(("name", "layers", "width"), [("medium", 24, 1024), ("large", 36, 1280), ("xl", 48, 1600)])
def test_named_sizes(name, layers, width):
    config = Config.named(f"gpt2-{name}")
    assert (config.layers, config.width, config.head_size) == (layers, width, 64)


def test_an_unknown_size_lists_the_known_ones():
    with pytest.raises(LabError, match="gpt2-medium"):
        Config.named("gpt3")


@pytest.mark.parametrize(("vocabulary", "padded"), [(1, 128), (128, 128), (129, 256)])
def test_padded_vocabulary(vocabulary, padded):
    assert Config(vocabulary=vocabulary).padded_vocabulary == padded


def test_numpy_sizes_become_plain_integers():
    assert type(Config(width=np.int32(768)).width) is int


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("layers", 0),
        ("layers", True),
        ("heads", 5),
        ("width", 768.0),
        ("context", None),
        ("vocabulary", "50257"),
        ("hidden", -1),
        ("epsilon", 0),
        ("exact_gelu", "no"),
        ("exact_gelu", None),
        ("epsilon", float("nan")),
    ],
)
def test_a_bad_field_is_named(field, value):
    with pytest.raises(LabError, match=field):
        Config(**{field: value})


def test_a_transformers_config_is_obeyed():
    settings = {"n_layer": 2, "n_head": 3, "n_embd": 24, "n_positions": 16, "n_ctx": 8, "vocab_size": 99}
    settings |= {"n_inner": 40, "layer_norm_epsilon": 1e-3, "activation_function": "gelu_pytorch_tanh"}
    config = config_from_transformers(settings)
    assert config == Config(layers=2, heads=3, width=24, context=16, vocabulary=99, hidden=40, epsilon=1e-3)
    assert config.mlp_width == 40


@pytest.mark.parametrize(
    ("settings", "exact"),
    [
        ({"activation_function": "gelu"}, True),
        ({"activation_function": "gelu_python"}, True),
        ({"activation_function": "gelu_new"}, False),
        ({"block_size": 8, "bias": False}, True),
        ({"block_size": 8, "bias": False, "activation_function": "gelu_new"}, False),
        ({"block_size": 8}, False),
    ],
)
def test_the_form_of_gelu_is_the_one_that_the_model_was_trained_with(settings, exact):
    assert config_from_transformers(settings).exact_gelu is exact


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model_type", "llama"),
        ("activation_function", "relu"),
        ("activation_function", "gelu_10"),
        ("activation_function", "quick_gelu"),
        ("scale_attn_weights", False),
        ("scale_attn_by_inverse_layer_idx", True),
        ("add_cross_attention", True),
        ("pruned_heads", {"0": [1]}),
        ("quantization_config", {"bits": 4}),
    ],
)
def test_a_setting_that_is_not_obeyed_is_refused_by_name(key, value):
    with pytest.raises(LabError, match=key):
        config_from_transformers({key: value})
