"""An edited header is compiled again, however it was reached, and fingerprints follow it."""

import os
from pathlib import Path

import numpy as np
import pytest

import gpt2lab
from gpt2lab.ops.stored.fingerprint import source_hash
from gpt2lab.runtime import compiler, headers
from gpt2lab.runtime.program import Program
from gpt2lab.runtime.shapes import ShapeDevice

KERNEL = "\n__global__ void put(int* out) { *out = VALUE; }\n"
QUOTE = "#define QUOTE(name) #name\n#define NAME(name) QUOTE(name)\n"
GELU = gpt2lab.variant("gelu", "naive")


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("GPT2LAB_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def lab(tmp_path, monkeypatch):
    monkeypatch.setattr(compiler, "KERNELS", tmp_path / "lab")
    return tmp_path / "lab"


def save(path, text, encoding="utf-8"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes((f"#define VALUE {text}\n" if isinstance(text, int) else text).encode(encoding))


def value(includes):
    out = np.zeros(1, np.int32)
    gpt2lab.emulate(includes + KERNEL, "put", 1, 1, [out])
    return out[0]


@pytest.mark.parametrize(
    ("includes", "edited"),
    [
        ('#include "value.h"', "value.h"),
        ("#include <value.h>", "value.h"),
        ('/* a */ # /* b */ include \\\n "value.h" // c', "value.h"),
        ('#include "../value.h"', "../value.h"),
        ('#include "ROOT/far away/välue.h"', "../far away/välue.h"),
        ("#include <ROOT/value.h>", "../value.h"),
        ('#include "deep/outer.h"', "deep/value.h"),
        ('#include "deep/up.h"', "value.h"),
        ('#include "common/value.cuh"', "../lab/common/value.cuh"),
        ("#include <common/value.cuh>", "../lab/common/value.cuh"),
        ('#include "common/outer.cuh"', "../lab/common/value.cuh"),
        ('#include "common/outer.cuh"', "common/value.cuh"),
        ('#define HEADER "value.h"\n#include HEADER', "value.h"),
        ("#define HEADER <common/value.cuh>\n#include HEADER", "../lab/common/value.cuh"),
        (QUOTE + "#define STEM value\n#include NAME(STEM.h)", "value.h"),
        (QUOTE + "#define STEM value\n#include NAME(ROOT/STEM.h)", "../value.h"),
        ('#define FIRST "deep/macro.h"\n#include FIRST', "deep/value.h"),
        ('#define HEADER "value.h"\n#if __has_include(HEADER)\n#include HEADER\n#endif', "value.h"),
    ],
)
def test_an_edit_is_compiled_and_changes_the_fingerprint(tmp_path, lab, includes, edited):
    includes = includes.replace("ROOT", tmp_path.as_posix())
    save("deep/outer.h", '#include "value.h"\n')
    save("deep/up.h", '#include "../value.h"\n')
    save("deep/macro.h", QUOTE + "#include NAME(value.h)\n")
    save(lab / "common/outer.cuh", '#include "value.cuh"\n')
    variant, fingerprints = GELU.replace(source=includes + KERNEL), []
    for number in 2, 3, 2:
        save(edited, number)
        assert value(includes) == number
        fingerprints.append(source_hash(variant))
    assert fingerprints[0] == fingerprints[2] != fingerprints[1]


@pytest.mark.parametrize("clock", ["too coarse to tell", "long after the last write"])
def test_an_edit_may_keep_the_size_and_the_time(monkeypatch, clock):
    if clock == "too coarse to tell":
        monkeypatch.setattr(headers, "_status", lambda path: ((1,) if Path(path).is_file() else None, False))
    else:
        monkeypatch.setattr(headers, "_TICK_NANOSECONDS", -(10**9))
    for number in 2, 3:
        save("value.h", number)
        os.utime("value.h", (1, 1))
        assert value('#include "value.h"') == number


def test_each_working_folder_has_its_own_headers(tmp_path, monkeypatch):
    for number in 2, 3:
        save(tmp_path / str(number) / "outer.h", '#include "value.h"\n')
        save(tmp_path / str(number) / "value.h", number)
    for number in 2, 3, 2:
        monkeypatch.chdir(tmp_path / str(number))
        assert value('#include "outer.h"') == number


def test_a_header_may_appear_shadow_another_and_go(lab):
    includes = '#include "deep/outer.h"'
    save("deep/outer.h", '#if __has_include("value.h")\n#include "value.h"\n#else\n#define VALUE 1\n#endif\n')
    places = [Path("value.h"), lab / "value.h", Path("deep/value.h")]
    for number, place in enumerate(places, 1):
        assert value(includes) == number
        save(place, number + 1)
    for number in 4, 3, 2:
        assert value(includes) == number
        places.pop().unlink()
    assert value(includes) == 1
    with pytest.raises(gpt2lab.KernelError, match=r"value\.h"):
        value('#include "value.h"')


def test_the_working_folder_never_replaces_a_header_of_the_lab_or_the_toolkit():
    before = source_hash(GELU)
    for name in "common/gelu.cuh", "gelu/common/gelu.cuh", "cuda_fp16.h":
        save(name, "#error not this one\n")
    assert source_hash(GELU) == before
    assert value("#include <cuda_fp16.h>\n#define VALUE sizeof(__half)") == 2


def test_the_toolkits_headers_find_their_own():
    for name in "mma.hpp", "cuda_fp16.h", "crt/mma.h":
        save(name, "#error not this one\n")
    assert value("#include <mma.h>\n#define VALUE 1") == 1


def test_one_spelling_may_mean_two_files_and_two_spellings_one():
    for number, folder in enumerate("ab", 1):
        save(f"{folder}/outer.h", '#include "inner.h"\n')
        save(f"{folder}/inner.h", f"#pragma once\nconstexpr int {folder} = {number};\n")
    assert (
        value('#include "a/outer.h"\n#include "b/outer.h"\n#include "b/../a/inner.h"\n#define VALUE 10 * a + b') == 12
    )


def test_a_macro_that_spells_two_files_alike_is_refused():
    for folder in "ab":
        save(f"{folder}/outer.h", "#include INNER\n")
        save(f"{folder}/inner.h", 1)
    with pytest.raises(gpt2lab.KernelError, match=r"both \./a/inner\.h and \./b/inner\.h"):
        value('#define INNER "inner.h"\n#include "a/outer.h"\n#include "b/outer.h"')


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_header_saved_on_windows_is_the_same_header(encoding):
    variant = GELU.replace(source='#include "outer.h"' + KERNEL)
    save("value.h", 5)
    save("outer.h", '#include \\\n"value.h" // é\n')
    clean = source_hash(variant)
    save("outer.h", '#include \\\r\n"value.h" // é\r\n', encoding)
    assert (value('#include "outer.h"'), source_hash(variant)) == (5, clean)


def test_a_header_that_is_no_text_is_named_only_where_it_is_included():
    save("value.h", "\0\1")
    assert value('#if 0\n#include "value.h"\n#endif\n#define VALUE 4') == 4
    with pytest.raises(gpt2lab.KernelError, match=r"value\.h"):
        value('#include "value.h"')


def test_a_fault_in_the_users_header_is_shown_with_its_line():
    save("deep/peek.h", "__device__ int peek(int* at) {\n  return at[9];\n}\n")
    with pytest.raises(gpt2lab.KernelError, match=r"(?s)deep/peek\.h.*return at\[9\]"):
        value('#include "deep/peek.h"\n#define VALUE peek(out)')


def test_the_fingerprint_covers_what_another_card_would_include():
    choice = '#if __CUDA_ARCH__ >= 900\n#define HEADER "new.h"\n#else\n#define HEADER "old.h"\n#endif\n#include HEADER'
    variant = GELU.replace(source=choice + KERNEL)
    save("old.h", 1)
    save("new.h", 2)
    before = source_hash(variant)
    save("new.h", 3)
    assert source_hash(variant) != before != source_hash(variant.replace(THREADS=128))


def test_unchanged_headers_are_not_read_again(monkeypatch):
    monkeypatch.setattr(headers, "_TICK_NANOSECONDS", -(10**9))
    save("value.h", 1)
    request = '#include "value.h"' + KERNEL, "put", "compute_80", "put.cu", {}
    first = compiler.compile_kernel(*request)
    monkeypatch.setattr(headers, "read_text", None)
    assert compiler.compile_kernel(*request) is first


def test_a_model_that_has_run_follows_an_edit(kernel_device):
    config = gpt2lab.Config(layers=1, heads=1, width=32, context=8, vocabulary=16)
    source = GELU.source.replace("Real(0.5f", "Real(VALUE * 0.5f")
    assert source != GELU.source
    plain = gpt2lab.random_model(config, device=kernel_device).using("baseline")
    model = plain.using(gelu=GELU.replace(source='#include "value.h"\n' + source))
    save("value.h", 50)
    assert not np.array_equal(model.logits([1, 2]), plain.logits([1, 2]))
    save("value.h", 1)
    np.testing.assert_array_equal(model.logits([1, 2]), plain.logits([1, 2]))


def test_a_program_looks_at_each_header_once_and_the_next_program_sees_an_edit(monkeypatch):
    def compiled():
        program, source = Program(ShapeDevice("sm_80", compiles=True)), '#include "value.h"' + KERNEL
        return [program.kernel(source + end, "put", "put.cu", {"N": N}) for end in ("", "\n") for N in (1, 2)]

    save("value.h", 1234)
    compiled()
    looked_at, status = [], headers._status
    monkeypatch.setattr(headers, "_status", lambda path: looked_at.append(path) or status(path))
    compiled()
    assert looked_at.count("value.h") == 1
    save("value.h", 4321)
    assert all("4321" in kernel.ptx for kernel in compiled())


def test_defines_may_choose_the_header():
    source = QUOTE + "#include NAME(STEM.h)" + KERNEL
    for stem, number in ("one", 1234), ("other", 4321):
        save(f"{stem}.h", number)
        kernel = compiler.compile_kernel(source, "put", "compute_80", "put.cu", {"STEM": stem})
        assert str(number) in kernel.ptx and f"{stem}.h" in kernel.sources
