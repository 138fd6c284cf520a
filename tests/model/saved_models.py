"""A tiny model, saved in the ways that people save one."""

import json
import struct
from dataclasses import replace

import numpy as np
from safetensors.numpy import save_file

from gpt2lab.checkpoints.checkpoint import random_checkpoint
from gpt2lab.checkpoints.config import Config
from gpt2lab.checkpoints.tokenizer import BYTE_OF_CHARACTER

CONFIG = Config(layers=2, heads=2, width=8, context=6, vocabulary=260, hidden=12)
SETTINGS = {"n_layer": 2, "n_head": 2, "n_embd": 8, "n_positions": 6, "vocab_size": 260, "n_inner": 12}
TENSORS = random_checkpoint(CONFIG, seed=0).tensors
VOCAB = {chr(character): byte for character, byte in BYTE_OF_CHARACTER.items()} | {"<|endoftext|>": 256}


def as_saved(in_out=True):
    """TENSORS, as transformers names them and lays them out."""
    saved = {"wte.weight": TENSORS["wte"], "wpe.weight": TENSORS["wpe"]}
    saved |= {"ln_f.weight": TENSORS["final_norm.gain"], "ln_f.bias": TENSORS["final_norm.bias"]}
    matrices = {"qkv": "attn.c_attn", "proj": "attn.c_proj", "up": "mlp.c_fc", "down": "mlp.c_proj"}
    for layer in range(CONFIG.layers):
        for norm in "12":
            saved[f"h.{layer}.ln_{norm}.weight"] = TENSORS[f"{layer}.norm{norm}.gain"]
            saved[f"h.{layer}.ln_{norm}.bias"] = TENSORS[f"{layer}.norm{norm}.bias"]
        for ours, theirs in matrices.items():
            weight = TENSORS[f"{layer}.{ours}.weight"]
            saved[f"h.{layer}.{theirs}.weight"] = weight.T.copy() if in_out else weight
            saved[f"h.{layer}.{theirs}.bias"] = TENSORS[f"{layer}.{ours}.bias"]
    return saved


def write_model(folder, saved=None, **settings):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(SETTINGS | settings))
    save_file(as_saved() if saved is None else saved, folder / "model.safetensors")
    return folder


def write_shards(folder):
    (write_model(folder) / "model.safetensors").unlink()
    saved = as_saved()
    weight_map = {name: f"model-{index % 2 + 1}-of-2.safetensors" for index, name in enumerate(saved)}
    for shard in set(weight_map.values()):
        save_file({name: saved[name] for name in saved if weight_map[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


def assert_tensors(checkpoint, expected=TENSORS):
    np.testing.assert_equal(dict(checkpoint.tensors), dict(expected))


LLMC = random_checkpoint(replace(CONFIG, hidden=None), seed=0)  # llm.c's MLP is always four times the width


def write_llmc(file, dtype=np.float32, version=3, padded=384):
    config, tensors = LLMC.config, LLMC.tensors
    header = [20240326, version, config.context, config.vocabulary, config.layers, config.heads, config.width, padded]
    order = "norm1.gain norm1.bias qkv.weight qkv.bias proj.weight proj.bias norm2.gain norm2.bias"
    order += " up.weight up.bias down.weight down.bias"
    blocks = [np.pad(tensors["wte"], ((0, padded - config.vocabulary), (0, 0))), tensors["wpe"]]
    blocks += [tensors[f"{layer}.{name}"] for name in order.split() for layer in range(config.layers)]
    blocks += [tensors["final_norm.gain"], tensors["final_norm.bias"]]
    file.write_bytes(struct.pack("<8i992x", *header) + b"".join(block.astype(dtype).tobytes() for block in blocks))
    return file
