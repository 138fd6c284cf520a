"""Every mistake that is planted in a shipped kernel is caught, or has been read and found to change nothing."""

import dataclasses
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
from gpt2lab.measure.kernel.check import checking_device, default_cases, run_case
from gpt2lab.ops.call import add_op
from gpt2lab.ops.catalogue import OPS
from gpt2lab.runtime import compiler
from gpt2lab.runtime.emulated import Emulator
from gpt2lab.runtime.program import Program
from tests.mutation.mutants import mutants_of

pytestmark = pytest.mark.slow

EQUIVALENT = tomllib.loads(Path(__file__).with_name("equivalent.toml").read_text())  # by file, and then by change
VARIANTS = {each.file: each for each in gpt2lab.variants() if each.source and each.name != "cutlass"}
H100 = checking_device("emulator:H100")


def small_cases(variant):
    """Those of its check on an H100 but the widest, which would take most of the time. The crowded one goes first."""
    cases = [case for case in default_cases(variant, "float16", H100) if case.shape.get("N", 0) < 50_000]
    return sorted(cases, key=lambda case: case.multiprocessors is None)


# A user is a kernel's file with its whole check, or on Hopper with the number of one of its small cases.
USUAL = [(name, None) for name, each in reversed(VARIANTS.items()) if each.min_arch <= 80]
CASES = {name: small_cases(each) for name, each in VARIANTS.items() if each.min_arch > 80 or name == "matvec/staged.cu"}
HOPPER = [(name, number) for name, cases in CASES.items() for number in range(len(cases))]
FILES = {name: [name, *compiler.project_headers(variant.source)] for name, variant in VARIANTS.items()}
MUTATED = sorted({file for files in FILES.values() for file in files})
USERS_TRIED = 3  # of the kernels that run a header's line


def failure_of(user):
    """The message of the kernel's failure, or None."""
    name, number = user
    edited = VARIANTS[name].replace(source=(compiler.KERNELS / name).read_text())
    if number is not None:
        return run_case(H100, dataclasses.replace(CASES[name][number], variant=edited)).failure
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
def lines_run_by(user):
    """The lines that the check of this kernel has instructions of. The others are for other cards or settings."""
    lines, run = set(), EmulatedKernel.run

    def noting(kernel, *arguments, **options):
        lines.update((place.file, place.line) for each in kernel._code for place in each.locations)
        return run(kernel, *arguments, **options)

    with mock.patch.object(EmulatedKernel, "run", noting):
        assert failure_of(user) is None
    return lines


def mutants_that_run(file):
    """Each with the kernels that run its line: Hopper's, which take longer, only if no other does."""
    usual, hopper = ([user for user in users if file in FILES[user[0]]] for users in (USUAL, HOPPER))
    for mutant in mutants_of(file, (KERNELS / file).read_text()):
        for users in usual, hopper:
            if running := [user for user in users if (file, mutant.line) in lines_run_by(user)]:
                yield mutant, running[:USERS_TRIED] if users is usual else running
                break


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
