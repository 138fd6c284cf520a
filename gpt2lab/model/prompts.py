"""Reads prompts into a KV cache."""

import numpy as np

from gpt2lab.model.forward import KVCache, Pass


def read_prompts(weights, planner, kept, prompts, cache, slots):
    for prompt, slot in zip(prompts, slots, strict=True):
        staging, work = KVCache(weights, planner.precision, 1, len(prompt)), Pass(weights, planner)
        work.layers(weights.device.upload(prompt[None]), weights.device.upload(np.zeros(1, np.int32)), len(prompt), staging)
        work.program.run()
        move_rows(weights.device, cache, staging, [(0, 0, slot, len(prompt))])


def prompt_program(weights, planner, batch, tokens):
    work, empty = Pass(weights, planner), weights.device.empty
    work.layers(empty((batch, tokens), np.int32), empty((batch,), np.int32), tokens, KVCache(weights, planner.precision, batch, tokens))
    return work.program


def prepare_prompts(weights, planner, kept):
    pass


def move_rows(device, target, source, moves):
    for row, offset, to, length in moves if device.has_values else ():
        target.keys[:, to, :, :length] = source.keys[:, row, :, offset : offset + length]
        target.values[:, to, :, :length] = source.values[:, row, :, offset : offset + length]
