"""Every mistake that is planted in a shipped kernel is caught, or has been read and found to change nothing."""

import shutil
import tomllib
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import gpt2lab
from gpt2lab.emulator.kernel import EmulatedKernel
from gpt2lab.files import KERNELS
from gpt2lab.ops.call import add_op
from gpt2lab.ops.catalogue import OPS
from gpt2lab.runtime import compiler
from gpt2lab.runtime.emulated import Emulator
from gpt2lab.runtime.program import Program
from tests.mutation.mutants import mutants_of

pytestmark = pytest.mark.slow

EQUIVALENT = tomllib.loads(Path(__file__).with_name("equivalent.toml").read_text())  # by file, and then by change
VARIANTS = {
    f"{each.op}/{each.name}.cu": each
    for each in gpt2lab.variants()
    if each.source and each.min_arch <= 80 and each.name != "cutlass"
}
FILES = {name: [name, *compiler.project_headers(variant.source)] for name, variant in VARIANTS.items()}
MUTATED = sorted({file for files in FILES.values() for file in files})
USERS_TRIED = 3  # of the kernels that run a header's line


def failure_of(name):
    """The message of the kernel's failure, or None."""
    edited = VARIANTS[name].replace(source=(compiler.KERNELS / name).read_text())
    if not (result := gpt2lab.check(edited, "emulator")):
        return result.message
    return failure_after_overflow(edited) if edited.op == "sample" else None


def failure_after_overflow(sampler):
    """A model asks more of the shipped samplers than `check` does: a row that has overflowed stays where it is."""
    tokens, positions = np.full((3, 4), -1, np.int32), np.array([0, 1, 3], np.int32)
    arrays = {"tokens": tokens, "positions": positions, "logits": np.full((3, 128), np.nan, np.float32)}
    program = Program(Emulator(races=True))
    add_op(program, OPS["sample"], sampler, "float32", arrays, OPS["sample"].shape((3, 4, 65, 128)))
    try:
        program.run()
    except gpt2lab.KernelError as error:
        return str(error)
    return None if (positions.tolist(), np.flatnonzero(tokens >= 0).tolist()) == ([0, 1, 3], [1, 6]) else "it moved on"


@cache
def lines_run_by(name):
    """The lines that the check of this kernel has instructions of. The others are for other cards or settings."""
    lines, run = set(), EmulatedKernel.run

    def noting(kernel, *arguments, **options):
        lines.update((place.file, place.line) for each in kernel._code for place in each.locations)
        return run(kernel, *arguments, **options)

    with mock.patch.object(EmulatedKernel, "run", noting):
        assert failure_of(name) is None
    return lines


def mutants_that_run(file):
    """Each with the kernels that run its line."""
    users = [name for name in reversed(VARIANTS) if file in FILES[name]]
    for mutant in mutants_of(file, (KERNELS / file).read_text()):
        if running := [name for name in users if (file, mutant.line) in lines_run_by(name)]:
            yield mutant, running[:USERS_TRIED]


@pytest.mark.parametrize("file", MUTATED)
def test_each_mutant_is_caught_or_is_known_to_be_equivalent(file, tmp_path, record_property):
    text, copy = (KERNELS / file).read_text(), shutil.copytree(KERNELS, tmp_path / "kernels")
    tried, survivors = 0, set()
    for mutant, users in list(mutants_that_run(file)):
        (copy / file).write_text(mutant.applied_to(text))
        with mock.patch.object(compiler, "KERNELS", copy):
            failure = next(filter(None, map(failure_of, users)), None)
        if "does not compile" not in (failure or ""):
            tried += 1
            survivors |= set() if failure else {mutant.change}
    record_property("mutants", tried)
    assert sorted(survivors) == sorted(EQUIVALENT.get(file, {}))


def test_there_are_enough_mutants():
    assert sum(1 for file in MUTATED for _ in mutants_that_run(file)) >= 300
