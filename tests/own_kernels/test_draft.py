"""The first line of a kernel, its launch shape, and the text that it starts as."""

import re
from types import SimpleNamespace

import pytest

import gpt2lab
from gpt2lab.course.declarations import declarations
from gpt2lab.course.inherited import Inherited
from gpt2lab.course.kernel_files import MARK, read_draft
from gpt2lab.course.templates import template

GELU = gpt2lab.variant("gelu", "naive")


def draft(line, source=GELU.source):
    return read_draft(f"{MARK} {line}\n{source}")


def launched(**formulas):
    seen = []
    call = SimpleNamespace(N=100, TILE=32, launch=lambda *given, **options: seen.append((*given[1:3], options)))
    call.value_of = vars(call).get
    Inherited(lambda call: call.launch("kernel", 1, 2), **formulas)(call)
    return seen[0]


def test_formulas_replace_only_what_they_name():
    assert launched(grid="ceil(N / TILE), N // TILE, max(N % 7, 1)") == ((4, 3, 2), 2, {})
    assert launched(block=" min(TILE, 8) * 2 - 1", shared_bytes="4 * (N + 1)") == (1, (15,), {"shared_bytes": 404})


@pytest.mark.parametrize(
    "text", ["", "N.real", "abs(N)", "2 ** 8", "'8'", "1.5", "1, 1, 1, 1", "ceil", "ceil(N", "[N]"]
)
def test_anything_but_arithmetic_is_refused(text):
    with pytest.raises(gpt2lab.LabError, match="Cannot read the formula"):
        Inherited(GELU.launch, grid=text)


@pytest.mark.parametrize(("grid", "words"), [("N / 2", "Round up"), ("N // 0", "by zero"), ("0", "is not between")])
def test_a_bad_value_fails_the_check(grid, words):
    assert words in gpt2lab.check(draft(f'gelu --like naive --grid "{grid}"').variant, "emulator").message


def test_a_new_parameter_reaches_the_source_and_the_launch():
    source = GELU.source.replace("thread_in_grid()", "blockIdx.x * SPAN + threadIdx.x")
    variant = draft('gelu --like naive --set SPAN=48 --grid "ceil(N / SPAN)" --block SPAN', source).variant
    assert variant.settings["SPAN"] == 48
    assert gpt2lab.check(variant, "emulator")


def test_one_shape_cannot_serve_two_kernels():
    variant = draft("attention --like naive --block 256", gpt2lab.variant("attention", "naive").source).variant
    assert "Give each a `launch` line" in gpt2lab.check(variant, "emulator").message


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "names no op"),
        ("gelu", "one of: naive, vector"),
        ("jelly --like naive", "no op named"),
        ("matmul --like cublas", "no source"),
        ("gelu --like naive --name vector", "shipped"),
        ("gelu --like naive --name a-b", "no Python name"),
        ("gelu --like naive --set THREADS=many", "Write it like"),
        ("gelu --like naive --set N=4", "is a size"),
        ("gelu --like naive --grid ROWS", "It may use: N, THREADS"),
        ('gelu --like naive --grid "N', "closing quotation"),
        ("gelu --like naive --fast", "unrecognized"),
        ("matmul --like mma --precision float32", "float16 only"),
        ("gelu --exercise 01_baseline", "its own op"),
    ],
)
def test_a_mistake_in_the_first_line_is_named(line, words):
    with pytest.raises(gpt2lab.LabError, match=re.escape(words)):
        draft(line)


def test_every_kernel_and_exercise_has_a_template():
    lines = [f"{each.op} --like {each.name}" for each in gpt2lab.variants() if each.source]
    for line in [*lines, *(f"--exercise {name}" for name, each in declarations().items() if each.like)]:
        start = draft(line)
        header, _, source = template(line).partition("\n\n")
        assert source == start.parent.source
        assert "<<<" in header
        assert all(each.startswith("//") and len(each) <= 120 for each in header.splitlines()), line
