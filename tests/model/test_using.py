import numpy as np
import pytest

import gpt2lab
from gpt2lab.model.model import shapes_only
from gpt2lab.runtime.shapes import ShapeDevice


@pytest.fixture(scope="module")
def model(tiny_on):
    return tiny_on("emulator")


def test_fastest_is_the_default(model):
    plan = model.plan
    assert (plan.precision, plan.fuse) == ("float16", True)
    assert (plan.prefill["attention"], plan.decode["matvec"], plan.batch_decode["matvec"]) == (
        "flash",
        "warp",
        "batched",
    )
    assert "flash" in str(plan)


def test_baseline_is_naive_float32_and_uncached_and_fastest_comes_back(model):
    baseline = model.using("baseline")
    plan = baseline.plan
    assert (plan.precision, plan.fuse, plan.decoder) == ("float32", False, "recompute")
    assert {name for op, name in plan.decode.items() if op != "sample"} == {"naive"}
    assert baseline.using("fastest").plan == model.plan
    assert baseline.weights is model.weights


def test_what_is_unsaid_yields_to_a_chosen_variant(model):
    baseline = model.using("baseline")
    assert not model.using(gelu="naive").plan.fuse
    assert model.using(softmax="naive").plan.prefill["attention"] == "naive"
    assert baseline.using(matmul="mma").precision == "float16"
    assert baseline.using(matvec="warp").plan.decoder == "cached"
    assert model.using(precision="float32").using(attention="flash").precision == "float16"
    assert model.using(gelu="naive").using(gelu=None).plan == model.plan


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gelu": "naive", "fuse": True}, "conflicts with fuse"),
        ({"softmax": "naive", "attention": "flash"}, "conflicts with attention"),
        ({"matvec": "warp", "decoder": "recompute"}, "conflicts with decoder"),
        ({"matmul": "mma", "precision": "float32"}, "one precision"),
        ({"matmul": "mma", "alignment": 4}, "conflicts with alignment"),
        ({"matmul": "fast"}, "no variant named 'fast'"),
        ({"matmul": gpt2lab.variant("gelu", "naive")}, "variant of matmul"),
        ({"preset": "best"}, "no preset"),
        ({"colour": "red"}, "no setting 'colour'"),
        ({"window": -1}, "window must be"),
        ({"alignment": 3}, "alignment must be"),
        ({"alignment": 32.0}, "alignment must be"),
        ({"decoder": "beam"}, "decoder must be"),
    ],
)
def test_conflicts_and_mistakes_are_named(model, settings, message):
    with pytest.raises(gpt2lab.LabError, match=message):
        model.using(**settings)


def test_cpu_leaves_a_chosen_kernel_to_the_emulator(tiny):
    chosen = tiny.using(layernorm="warp")
    assert (chosen.plan.prefill["layernorm"], chosen.plan.prefill["matmul"]) == ("warp", "numpy")
    assert chosen.logits([1, 2, 3]) == pytest.approx(tiny.logits([1, 2, 3]), abs=1e-4)
    with pytest.raises(gpt2lab.LabError, match="needs a GPU"):
        tiny.using(matmul="cublas")


def test_a_graph_with_no_gpu_says_what_it_does(tiny):
    assert "one by one" in str(tiny.using(decoder="graph").plan)


def test_a_t4_still_gets_tensor_cores_and_is_told_what_it_cannot_run(model):
    t4 = ShapeDevice("sm_75")
    plan = shapes_only(model.config, t4).plan
    assert (plan.prefill["matmul"], plan.prefill["attention"]) == ("mma", "flash")
    with pytest.raises(gpt2lab.LabError, match="sm_80 or later"):
        shapes_only(model.config, t4).using(matmul="pipelined")


def test_a_numpy_integer_serves_as_a_setting(tiny):
    drafted = tiny.using(draft=tiny, draft_tokens=np.int8(7), window=np.uint8(9))
    assert drafted.generate([1], 20, seed=0).tokens == tiny.using(window=9).generate([1], 20, seed=0).tokens
