"""The default shapes and their data show the faults that only the real models' sizes bring out."""

import pytest

import gpt2lab
from gpt2lab.errors import TooLargeError
from gpt2lab.measure.kernel import check
from gpt2lab.ops.call import why_not_at
from gpt2lab.ops.catalogue import op_of
from gpt2lab.runtime.emulated import Emulator

# What some default shape of every variant must reach.
REACHED = {
    "embed": [{"C": 1600}, {"V": 50257}, {"T": 1024}, {"B": 256, "S": 1024}],
    "layernorm": [{"C": 1600}, {"M": 4096}],
    "softmax": [{"T": 1024}, {"H": 100}, {"window": 129, "sinks": 129}],
    "attention": [{"T": 1024}, {"H": 25, "D": 64}, {"B": 2, "H": 2, "D": 64}, {"D": 64, "window": 1, "sinks": 65}],
    "decode_attention": [{"S": 1024}, {"H": 25, "D": 64}, {"B": 256}, {"D": 64, "H": 2, "window": 1, "sinks": 129}],
    "store_kv": [{"T": 1024}, {"H": 25, "D": 64}, {"B": 256}],
    "classifier": [{"V": 50257}, {"V": 50257, "gradients": True}, {"M": 256}],
    "sample": [{"V": 50257, "S": 1024}, {"B": 32}],
}


@pytest.mark.parametrize("variant", [each for op in REACHED for each in gpt2lab.variants(op)], ids=repr)
def test_no_constraint_filters_a_real_size_away(variant):
    op = op_of(variant)
    real = op.real_shapes.values() if variant.min_arch > Emulator.capability else ()
    shapes = [shape for shape in map(op.shape, [*op.large_shapes, *real]) if not why_not_at(variant, shape)]
    for wanted in REACHED[op.name]:
        assert any(all((shape[name] or 0) >= least for name, least in wanted.items()) for shape in shapes), wanted


def edited(name, *edits):
    variant = gpt2lab.variant(*name.split("/"))
    source = variant.source
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert old in source
        source = source.replace(old, new)
    return variant.replace(name="mine", source=source)


@pytest.mark.parametrize(
    ("name", "edits", "at"),
    [
        ("embed/naive", ["size_t(token)", "size_t(token & 0x7fff)"], "V=50257"),
        ("embed/naive", ["size_t(position) * C", "size_t(position % 512) * C"], "S=1024"),
        ("layernorm/block", ["c < C;", "c < min(C, 1536);"], "C=1600"),
        ("softmax/block", ["i < keys.count;", "i < min(keys.count, 512);"], "T=1024"),
        ("softmax/block", ["maximum = fmaxf(", "if (i < 256) maximum = fmaxf("], "data=peaks"),
        ("attention/flash_simt", ["3 * C + h * D;", "3 * C + h % 16 * D;"], "H=25"),
        (
            "decode_attention/split",
            ["visible(head.position, window, sinks)", "visible(head.position, window, min(sinks, 64))"],
            "sinks=133",
        ),
        (
            "sample/spread",
            [
                "  int token;\n",
                "  short token;\n",
                "0.0f, token}",
                "0.0f, short(token)}",
                "__shfl_xor_sync(ALL_LANES, best.token, distance)",
                "short(__shfl_xor_sync(ALL_LANES, int(best.token), distance))",
            ],
            "V=50257",
        ),
        ("residual/naive", ["size_t index", "unsigned short index"], "N=300003"),
    ],
)
def test_a_fault_at_a_real_size_fails(name, edits, at):
    result = gpt2lab.check(edited(name, *edits), "emulator")
    assert not result
    assert at in result.message.partition(": ")[0]


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_a_variance_from_the_mean_of_the_squares_fails(precision):
    edits = "(x[c] - mean) * (x[c] - mean)", "x[c] * x[c]", "/ C + epsilon", "/ C - mean * mean + epsilon"
    result = gpt2lab.check(edited("layernorm/block", *edits), "emulator", precision=precision)
    assert not result
    assert result.shape["data"] == "offset"


def test_a_weight_of_zero_on_the_unused_end_of_the_cache_fails():
    unused = "head.position + T < S ? float(values[((blockIdx.x / T * H + blockIdx.y + 1) * S - 1) * D]) : 0.0f"
    edits = "Real(merged.x / merged.z)", f"Real(merged.x / merged.z + 0.0f * ({unused}))"
    assert "is nan" in gpt2lab.check(edited("decode_attention/split", *edits), "emulator").message


@pytest.mark.parametrize(
    ("op", "shape"),
    [
        ("gelu", (10**30,)),
        ("matmul", (4096, 4096, 4096)),
        ("embed", (1, 1, 1, 1600, 10**9)),
        ("attention", {"B": 1, "T": 10**6, "H": 1, "D": 1, "window": 0}),
    ],
)
@pytest.mark.parametrize("instrument", [gpt2lab.check, gpt2lab.traffic])
def test_an_absurd_shape_is_refused_before_its_arrays_are_made(monkeypatch, instrument, op, shape):
    naive = gpt2lab.variant(op, "naive")
    monkeypatch.setattr(op_of(naive), "arguments", None)
    with pytest.raises(TooLargeError, match="too large to emulate"):
        instrument(naive, "emulator", shape=shape)


def test_a_launch_that_the_emulator_gives_up_on_is_no_failed_kernel():
    def give_up(program):
        raise TooLargeError("It would take an hour.")

    case = check.case_for(gpt2lab.variant("gelu", "naive"), (7,))
    with pytest.raises(TooLargeError, match="N=7 has no verdict"):
        check.run_case(check.checking_device("emulator"), case, give_up)
