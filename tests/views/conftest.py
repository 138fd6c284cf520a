import dataclasses

import pytest

from gpt2lab import Config, Model
from gpt2lab.checkpoints.checkpoint import random_checkpoint
from gpt2lab.checkpoints.hub import GPT2, fetch_tokenizer
from gpt2lab.checkpoints.tokenizer import read_tokenizer
from gpt2lab.model.settings import Settings
from gpt2lab.model.weights import Weights
from gpt2lab.runtime.detection import open_device

pytest.importorskip("plotly")  # a bare GPU host may run the kernels' tests without the notebook libraries


@pytest.fixture(scope="session")
def tiny():
    """Random weights with GPT-2's own tokenizer, on the CPU."""
    checkpoint = random_checkpoint(Config(layers=1, heads=1, width=64, context=128), 0)
    checkpoint = dataclasses.replace(checkpoint, tokenizer=read_tokenizer(fetch_tokenizer(GPT2)))
    return Model(Weights(checkpoint, open_device("cpu")), Settings("float32"))
