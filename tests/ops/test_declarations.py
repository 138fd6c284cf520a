"""What a variant says of itself: where it suits, and what it fuses."""

import dataclasses

import numpy as np
import pytest

import gpt2lab
from gpt2lab.course.kernel_files import MARK, read_draft
from gpt2lab.measure.kernel.case import Case, case_for
from gpt2lab.measure.kernel.check import check_case, checking_device, default_cases
from gpt2lab.ops.call import first_suited, fused_shape, lay_out, why_not_on
from gpt2lab.ops.catalogue import OPS, op_of
from gpt2lab.runtime.shapes import ShapeDevice

H100 = ShapeDevice("sm_90a")
WGMMA, NORMED = gpt2lab.variant("matmul", "wgmma"), gpt2lab.variant("matvec", "normed")
FUSING = [variant for variant in gpt2lab.variants() if variant.all_fusions]


def forms_checked(variant, device=H100):
    cases = default_cases(variant, variant.precisions[-1], device)
    return {form.name for case in cases for form in case.op.forms_at(case.shape)}


@pytest.mark.parametrize(
    ("card", "width", "precision", "expected"),
    [
        ("sm_90a", 768, "float16", ["normed", "staged", "staged"]),
        ("sm_90a", 768, "float32", ["normed", "warp", "normed"]),
        ("sm_90a", 1024, "float16", ["warp", "warp", "batched"]),
        ("sm_80", 768, "float16", ["warp", "warp", "batched"]),
    ],
)
def test_the_matvec_that_suits_one_two_and_three_rows(card, width, precision, expected):
    op = OPS["matvec"]
    candidates = [each for each in map(op.variant, op.fastest) if precision in each.precisions]
    for N, K in (3 * width, width), (width, 4 * width):
        chosen = [first_suited(candidates, op.shape((M, N, K)), ShapeDevice(card)).name for M in (1, 2, 3)]
        assert chosen == expected


@pytest.mark.parametrize("variant", FUSING, ids=repr)
def test_a_check_runs_every_form_that_a_variant_declares(variant):
    assert forms_checked(variant) == variant.all_fusions.keys()


@pytest.mark.parametrize("variant", [WGMMA, NORMED], ids=repr)
def test_a_wrapped_launch_function_keeps_the_fusions_and_runs_for_them(variant):
    calls = []
    wrapped = variant.replace(name="mine", launch=lambda call: calls.append(call) or variant.launch(call))
    assert forms_checked(wrapped) == variant.all_fusions.keys()
    for case in default_cases(variant, "float16", H100):
        calls.clear()
        own, shipped = (lay_out(case.op, each, case.shape, "float16", H100).launches for each in (wrapped, variant))
        assert len(calls) == 1
        assert [(each.kernel.name, each.kernel.defines, each.grid) for each in own] == [
            (each.kernel.name, each.kernel.defines, each.grid) for each in shipped
        ]


def launches_only_the_plain_form(call):
    arrays = call.y, call.x, call.w, call.bias, call.bias, call.bias
    defines = {"DEPTH": call.K, "OUTPUTS": 1, "NORMALIZES": 0}
    call.launch("matvec", (call.N, call.M), (32, call.WARPS), *arrays, call.N, 0.0, defines=defines)


@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize(
    ("variant", "keeps"),
    [
        (NORMED.replace(source=NORMED.source + "// mine\n"), True),
        (NORMED.replace(source=NORMED.source.replace("NORMALIZES", "0")), False),
        (NORMED.replace(launch=launches_only_the_plain_form), False),
        (read_draft(f"{MARK} matvec --like normed --grid 'N, M'\n{NORMED.source}").variant, False),
    ],
    ids=["a comment", "a source without it", "a launch without it", "formulas"],
)
def test_an_edited_variant_keeps_a_fusion_only_if_it_still_does_the_work(variant, keeps, precision):
    shape = {"M": 1, "N": 25, "K": 768, "prologue": "layernorm"}
    assert bool(fused_shape(op_of(variant), variant, shape, precision, checking_device("emulator"))) == keeps


def test_a_wgmma_is_given_no_form_whose_kernel_was_cut_from_its_source():
    shape = {"M": 70, "N": 128, "K": 128, "epilogue": "residual_layernorm"}
    for source, keeps in (WGMMA.source + "// mine\n", True), ("#undef FUSION\n" + WGMMA.source, False):
        assert bool(fused_shape(OPS["matmul"], WGMMA.replace(source=source), shape, "float16", H100)) == keeps


def test_a_kernel_with_only_the_tanh_gelu_is_not_held_to_the_exact_one():
    warp, emulator = gpt2lab.variant("matvec", "warp"), checking_device("emulator")
    assert "exact_gelu" in forms_checked(warp.replace(source=warp.source + "// mine\n"), emulator)
    assert forms_checked(warp.replace(source="#undef EXACT_GELU\n" + warp.source), emulator) == {"gelu", "residual"}


def test_a_wrong_fused_layernorm_fails_the_default_check():
    wrong = NORMED.replace(name="mine", source=NORMED.source.replace("+ epsilon)", "+ 0 * epsilon)"))
    assert "prologue=layernorm" in gpt2lab.check(wrong, "emulator").message


def test_a_form_that_does_not_fit_is_refused():
    with pytest.raises(gpt2lab.LabError, match="cannot fuse layernorm at M=2"):
        gpt2lab.check(NORMED, "emulator", shape={"M": 2, "N": 8, "K": 8, "prologue": "layernorm"})
    with pytest.raises(gpt2lab.LabError, match="no such epilogue"):
        case_for(gpt2lab.variant("matmul", "mma"), {"M": 2, "N": 8, "K": 8, "epilogue": "loss", "V": 8})
    with pytest.raises(gpt2lab.LabError, match="V must be a whole number"):
        case_for(WGMMA, {"M": 2, "N": 8, "K": 8, "epilogue": "loss"})


def test_fuses_means_the_three_elementwise_forms():
    assert WGMMA.fuses is True
    assert dataclasses.replace(gpt2lab.variant("matmul", "naive"), fuses=True).all_fusions.keys() == {
        "gelu",
        "exact_gelu",
        "residual",
    }


def test_the_references_of_the_prompt_forms_agree_with_the_plain_product():
    def outputs(**options):
        case = Case(WGMMA, OPS["matmul"].shape({"M": 6, "N": 96, "K": 8, **options}), "float16")
        given = {name: array.astype(np.float64) for name, array in case.arrays.items()}
        return given, given["x"] @ given["w"].T + given["bias"], case.expected

    _, product, got = outputs(epilogue="kv_cache", T=3, S=5, D=16)
    np.testing.assert_allclose(got["values"][1, 1, 2], product[5, 80:])
    assert np.isnan(got["keys"][:, :, 3:]).all()
    _, product, got = outputs(epilogue="centred_logits", V=70, G=64)
    np.testing.assert_allclose(got["y"][:, :70] + got["offsets"].T.repeat(64, axis=1)[:, :70], product[:, :70])
    given, product, got = outputs(epilogue="loss", V=70)
    picked = product[range(6), given["targets"].astype(int)]
    np.testing.assert_allclose(got["losses"], np.logaddexp.reduce(product[:, :70], axis=1) - picked)
    np.testing.assert_allclose(got["gaps"], product[:, :70].max(axis=1) - picked)
    given, product, got = outputs(epilogue="residual_layernorm")
    np.testing.assert_allclose(got["y"], given["y"] + product)
    np.testing.assert_allclose(((got["normed"] - given["shift"]) / given["gain"]).std(axis=1), 1, rtol=1e-4)


def test_a_case_is_checked_at_its_own_alignment():
    careless = dataclasses.replace(gpt2lab.variant("gelu", "vector"), alignment=1)
    assert check_case(case_for(careless, (64,), alignment=16), "emulator")
    assert not check_case(case_for(careless, (64,), alignment=4), "emulator")


@pytest.mark.gpu
@pytest.mark.parametrize("form", [each.form for each in WGMMA.fusions])
def test_each_form_of_wgmma_is_right(form):
    if reason := why_not_on(WGMMA, device := checking_device("cuda")):
        pytest.skip(reason)
    cases = [case for case in default_cases(WGMMA, "float16", device) if case.shape["epilogue"] == form]
    assert cases
    assert [verdict.message for verdict in map(check_case, cases) if not verdict] == []
