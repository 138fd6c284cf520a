"""A contributor's edits, made to a copy of the lab as docs/adding-a-variant.md tells them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import gpt2lab
from gpt2lab.ops import catalogue, matvec

ROOT = Path(gpt2lab.__file__).parents[1]

MATVECS_OF_A_STEP = """
import gpt2lab
from gpt2lab.model.model import shapes_only
from gpt2lab.runtime.shapes import ShapeDevice

model = shapes_only(gpt2lab.Config(layers=1), ShapeDevice("sm_90a")).using(decoder="graph")
for rows in 1, 2, 8:
    print(*{use.variant.name for use in model.step_program(rows, 5).uses if use.op == "matvec"})
"""
NEW_OP = """
import numpy as np

from gpt2lab.ops.op import ArraySpec
from gpt2lab.ops.call import blocks_for
from gpt2lab.ops.op import Op
from gpt2lab.ops.variant import Variant

SCALE = Op(
    name="scale",
    summary="Multiply each of M rows by its own factor.",
    sizes=("M", "C"),
    arrays=[
        ArraySpec("y", "out", "M, C"),
        ArraySpec("x", "in", "M, C"),
        ArraySpec("factors", "in", "M", "float32", "one for each row"),
    ],
    reference=lambda y, x, factors, **_: np.multiply(x, factors[:, None], out=y),
    flops=lambda shape: shape["M"] * shape["C"],
    least_bytes=lambda shape, real: shape["M"] * (2 * real * shape["C"] + 4),
    teaching_shape={"M": 4, "C": 64},
    awkward_shapes=[{"M": 3, "C": 35}],
    real_shapes={"prefill": {"M": 4096, "C": 768}},
    variants=[
        Variant(
            name="naive",
            idea="A thread scales one element.",
            launch=lambda call: call.launch(
                "scale", (blocks_for(call.C, 32), call.M), 32, call.y, call.x, call.factors, call.C
            ),
        )
    ],
    fastest=("naive",),
)
"""
NEW_KERNEL = """#include "common/basics.cuh"
extern "C" __global__ void scale(Real* y, const Real* x, const float* factors, int C) {
  int c = blockIdx.x * 32 + threadIdx.x;
  if (c < C) {
    y[blockIdx.y * C + c] = Real(float(x[blockIdx.y * C + c]) * factors[blockIdx.y]);
  }
}
"""


@pytest.fixture
def lab(tmp_path):
    for folder in "gpt2lab", "kernels", "data", "scripts", "docs":
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "README.md", tmp_path)
    return tmp_path


def edit(lab, module, old, new):
    path = lab / Path(module.__file__).relative_to(ROOT)
    text = path.read_text(encoding="utf-8")
    assert text.count(old) == 1
    path.write_text(text.replace(old, new), encoding="utf-8")


def python(lab, *arguments):
    environment = os.environ | {"PYTHONPATH": str(lab)}
    done = subprocess.run([sys.executable, *arguments], cwd=lab, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("suits", "expected"),
    [
        ("", ["fresh", "fresh", "fresh"]),
        ('suits=lambda shape, device: shape["M"] == 2,', ["normed", "fresh", "staged"]),
    ],
    ids=["anywhere", "two rows"],
)
def test_a_new_variant_is_one_file_and_one_declaration(lab, suits, expected):
    shutil.copy(lab / "kernels/matvec/warp.cu", lab / "kernels/matvec/fresh.cu")
    declaration = f"""Variant(
        name="fresh", idea="New.", parameters={{"WARPS": (4,)}}, constraints=(multiple_of("K", 8),), alignment=16,
        fuses=True, {suits} launch=one_warp_per_output,
    )"""
    edit(lab, matvec, "    ],\n    fastest=(", f'{declaration}],\n    fastest=("fresh", ')
    assert python(lab, "-c", MATVECS_OF_A_STEP).splitlines() == expected


def test_a_new_op_is_its_module_its_kernels_and_its_entry_in_the_catalogue(lab):
    folder = lab / Path(catalogue.__file__).parent.relative_to(ROOT)
    (folder / "scale.py").write_text(NEW_OP, encoding="utf-8")
    (lab / "kernels/scale").mkdir()
    (lab / "kernels/scale/naive.cu").write_text(NEW_KERNEL, encoding="utf-8")
    edit(lab, catalogue, "_ALL = (", "from gpt2lab.ops.scale import SCALE\n_ALL = (SCALE,")

    assert python(lab, "-m", "gpt2lab", "check", "scale", "--device", "emulator").count("ok  ") == 2
    python(lab, "-m", "gpt2lab", "new", "scale", "--like", "naive")
    assert "in  float factors[M]: one for each row" in (lab / "my_naive.cu").read_text(encoding="utf-8")
    python(lab, "scripts/kernels_doc.py")
    page = (lab / "docs/kernels.md").read_text(encoding="utf-8")
    assert "A thread scales one element." in page and "one for each row" in page
    tiny = "gpt2lab.Config(layers=1, heads=1, width=8, context=8, vocabulary=8)"
    python(lab, "-c", f"import gpt2lab; gpt2lab.random_model({tiny}, device='cpu').logits([1])")
