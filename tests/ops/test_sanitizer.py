"""NVIDIA's own checkers, on every variant at its awkward shapes."""

import shutil
import subprocess
import sys

import pytest

from gpt2lab.files import KERNELS

# With no pool, each array is an allocation of its own, so memcheck knows where it ends.
RUN_EVERY_VARIANT = """
import sys
import cupy
import gpt2lab
from gpt2lab.measure.kernel.case import Case, compile_ahead
from gpt2lab.model.speculation.tuner import Tuner
from gpt2lab.ops.call import why_not_at, why_not_on
from gpt2lab.ops.catalogue import OPS
from gpt2lab.runtime.detection import gpu
from gpt2lab.runtime.program import Program

cupy.cuda.set_allocator(None)
cases = [
    Case(variant, shape, precision)
    for variant in gpt2lab.variants()
    for shape in map(OPS[variant.op].shape, OPS[variant.op].awkward_shapes)
    if variant.source and not (why_not_on(variant, gpu()) or why_not_at(variant, shape))
    for precision in variant.precisions
]
compile_ahead(cases)
for case in cases:
    program = Program(gpu())
    case.add_to(program)
    program.run()
    gpu().synchronize()

# wgmma's blocks with several tiles each, and the epilogues that only a model uses.
wgmma = gpt2lab.variant("matmul", "wgmma")
if not why_not_on(wgmma, gpu()):
    program = Program(gpu())
    Case(wgmma, OPS["matmul"].shape((250, 26000, 72)), "float16").add_to(program)
    program.run()
    model = gpt2lab.random_model(gpt2lab.Config(layers=1, heads=2, width=128, vocabulary=203), device="cuda")
    model.logits([list(range(70))] * 3)
    model.perplexity(list(range(70)))
    model.using(decoder="cached").generate(list(range(70)), 1)

# Whole decode steps. The emulator looks for the megakernel's races.
if sys.argv[1] == "memcheck":
    model = gpt2lab.random_model(gpt2lab.Config(layers=2, heads=3, width=192, vocabulary=203), device="cuda")
    for decoder in model.plan.decoder, "graph":
        model.using(decoder=decoder).generate(list(range(94)), 4, top_k=9, top_p=0.8)
        for weights in "int8", "int4":
            small = model.using(decoder=decoder, weights=weights)
            small.generate([list(range(94))] * 3, 2)
            small.using(draft=small, draft_tokens=3).generate(list(range(94)), 12)
    Tuner.count = lambda self: int(self.has_timed(0))  # with runners-up, where there is a megakernel
    model.using(draft=model.using(weights="int4")).generate(list(range(94)), 60, seed=0)
print("ran them all")
"""


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(("tool", "clean"), [("memcheck", "0 errors"), ("racecheck", "0 hazards displayed")])
def test_compute_sanitizer_finds_nothing(tool, clean):
    if not (sanitizer := shutil.which("compute-sanitizer")):
        pytest.skip("compute-sanitizer is not on the PATH")
    command = [sanitizer, "--tool", tool, "--report-api-errors", "no", sys.executable, "-c", RUN_EVERY_VARIANT]
    command.append(tool)
    output = subprocess.run(command, cwd=KERNELS.parent, capture_output=True, text=True)
    assert "ran them all" in output.stdout, output.stdout[-3000:] + output.stderr[-3000:]
    assert f"SUMMARY: {clean}" in output.stdout, output.stdout[:3000]
