"""Compiling ahead: a twin with few layers asks for the very kernels that the whole model will."""

from functools import partial

import numpy as np
import pytest

from gpt2lab import Config, KernelError, LabError, random_model
from gpt2lab.model.ahead import compile_ahead
from gpt2lab.model.forward import KVCache, Pass
from gpt2lab.model.model import shapes_only
from gpt2lab.runtime.shapes import ShapeDevice


@pytest.fixture
def model():
    return shapes_only(Config(layers=4), ShapeDevice("sm_90a"))


def lay_out(B, T, weights, planner):
    device, work = weights.device, Pass(weights, planner, decoding=T == 1)
    cache = KVCache(weights, planner.precision, B, 256)
    work.layers(device.empty((B, 256), np.int32), device.empty((B,), np.int32), T, cache)
    return work.program


def names(kernels):
    return sorted((each.file, each.name, str(sorted(each.defines.items()))) for each in kernels)


@pytest.mark.parametrize("guarded", [set(), {3}])
def test_it_compiles_each_kernel_of_the_whole_model_once(model, guarded):
    model.weights.layers_with_large_keys = guarded
    passes = [partial(lay_out, B, T) for B, T in [(1, 1), (32, 1), (256, 1), (1, 8), (1, 128), (2, 64)]]
    launches = [launch for each in passes for launch in each(model.weights, model.planner).launches]
    compiled = names(compile_ahead(model.weights, model.planner, passes))
    assert compiled == sorted(set(names(launch.kernel for launch in launches)))
    assert compile_ahead(model.weights, model.planner, passes)[0].file == "matmul/wgmma.cu"  # the slowest is first


def test_only_those_who_ask_get_every_layer(model):
    depths = []

    def note(weights, planner):
        depths.append((weights.checkpoint.config.layers, planner.config.layers))

    compile_ahead(model.weights, model.planner, [note], at_full_depth=[note])
    assert depths == [(2, 2), (4, 4)] and model.planner.config.layers == 4


def test_errors_are_left_for_the_real_run(model, monkeypatch):
    compile_one = model.weights.device.compile

    def refuse(weights, planner):
        raise LabError("no such pass")

    def compile_most(source, name, file, defines):
        if name == "embed":
            raise KernelError("does not compile")
        return compile_one(source, name, file, defines)

    monkeypatch.setattr(model.weights.device, "compile", compile_most)
    compiled = {each.name for each in compile_ahead(model.weights, model.planner, [refuse, partial(lay_out, 4, 1)])}
    assert "matvec" in compiled and "embed" not in compiled


def test_the_cpu_has_nothing_to_compile():
    model = random_model(Config(layers=1, heads=1, width=8, context=8, vocabulary=8), device="cpu")
    assert compile_ahead(model.weights, model.planner, [pytest.fail]) == []
