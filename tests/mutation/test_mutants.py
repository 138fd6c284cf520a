"""Every mistake that is planted in a shipped kernel is caught, or has been read and found to change nothing."""

import shutil
import tomllib
from functools import cache, partial
from pathlib import Path
from unittest import mock

import pytest

import gpt2lab
from gpt2lab._paths import KERNELS
from gpt2lab.emulator._kernel import EmulatedKernel
from gpt2lab.runtime import _compiler
from gpt2lab.runtime._compiler import project_headers
from tests.mutation.mutants import mutants_of

pytestmark = pytest.mark.slow

EQUIVALENT = tomllib.loads(Path(__file__).with_name("equivalent.toml").read_text())
VARIANTS = [each for each in gpt2lab.variants() if each.source and each.min_arch <= 80 and each.name != "cutlass"]
USERS_TRIED = 3  # of the kernels that run a header's line


def check(variant):
    """The message of its failure, or None."""
    file = KERNELS / variant.op / f"{variant.name}.cu"
    edited = (_compiler.KERNELS / file.relative_to(KERNELS)).read_text()
    result = gpt2lab.check(variant.replace(source=edited), "emulator")
    return None if result else result.message


CHECKS = {f"{each.op}/{each.name}.cu": partial(check, each) for each in VARIANTS}
FILES = {name: [name, *project_headers((KERNELS / name).read_text())] for name in CHECKS}


@cache
def lines_run_by(name):
    """The lines that the check of this kernel has instructions of. The others are for other cards or settings."""
    lines, run = set(), EmulatedKernel.run

    def noting(kernel, *arguments, **options):
        lines.update((place.file, place.line) for each in kernel._code for place in each.locations)
        return run(kernel, *arguments, **options)

    with mock.patch.object(EmulatedKernel, "run", noting):
        assert CHECKS[name]() is None
    return lines


@pytest.mark.parametrize("file", sorted({file for files in FILES.values() for file in files}))
def test_each_mutant_is_caught_or_is_known_to_be_equivalent(file, tmp_path, record_property):
    text, copy = (KERNELS / file).read_text(), shutil.copytree(KERNELS, tmp_path / "kernels")
    users = [name for name in reversed(CHECKS) if file in FILES[name]]
    tried, survivors = 0, set()
    for mutant in mutants_of(file, text):
        checks = [CHECKS[name] for name in users if (file, mutant.line) in lines_run_by(name)][:USERS_TRIED]
        (copy / file).write_text(mutant.applied_to(text))
        with mock.patch.object(_compiler, "KERNELS", copy):
            failure = next(filter(None, (each() for each in checks)), None)
        if checks and "does not compile" not in (failure or ""):
            tried += 1
            survivors |= set() if failure else {mutant.name}
    record_property("mutants", tried)
    print("TRIED", file, tried, *(f"\nSURVIVOR {each}" for each in sorted(survivors)))
    assert survivors == {name for name in EQUIVALENT if name.startswith(f"{file}:")}
