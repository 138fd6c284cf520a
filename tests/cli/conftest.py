import json
from typing import NamedTuple

import pytest
from safetensors.numpy import save_file

from gpt2lab.checkpoints.checkpoint import random_checkpoint
from gpt2lab.checkpoints.config import Config
from gpt2lab.checkpoints.tensors import saved_name
from gpt2lab.checkpoints.tokenizer import BYTE_OF_CHARACTER
from gpt2lab.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    """Runs a command in this process."""
    return lambda *words: Outcome(main([str(word) for word in words]), *capsys.readouterr())


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """A tiny random model whose tokens are the 256 bytes and the end of text."""
    folder = tmp_path_factory.mktemp("model")
    tensors = random_checkpoint(Config(layers=1, heads=1, width=64, context=64, vocabulary=257), seed=0).tensors
    save_file({saved_name(name): tensor for name, tensor in tensors.items()}, folder / "model.safetensors")
    settings = {"n_layer": 1, "n_head": 1, "n_embd": 64, "n_positions": 64, "vocab_size": 257}
    vocabulary = {chr(character): byte for character, byte in BYTE_OF_CHARACTER.items()} | {"<|endoftext|>": 256}
    (folder / "config.json").write_text(json.dumps(settings))
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    return folder
