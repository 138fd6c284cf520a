import dataclasses
import json

import pytest

import gpt2lab
from gpt2lab import LabError
from gpt2lab.measure.kernel.case import dry_run, target_for, teaching_case
from gpt2lab.measure.kernel.resources import launch_resources, resources
from gpt2lab.ops.catalogue import OPS
from gpt2lab.runtime.cards import CARDS
from gpt2lab.runtime.detection import gpu
from gpt2lab.runtime.program import Program
from gpt2lab.runtime.shapes import ShapeDevice

TILED = gpt2lab.variant("matmul", "tiled")
PIPELINED = gpt2lab.variant("matmul", "pipelined")


def test_a_tiled_matmul_has_two_tiles_and_fills_a_multiprocessor():
    result = resources(TILED, architecture="sm_75", precision="float32")
    (launch,) = result.launches
    assert (launch.grid, launch.block) == ((96, 128, 1), (32, 32, 1))
    assert (launch.shared_bytes, launch.spill_store_bytes) == (2 * 32 * 32 * 4, 0)
    assert (launch.resident_blocks, launch.occupancy, launch.limited_by) == (1, 1.0, "warps")
    assert ".target sm_75" in launch.ptx
    assert json.loads(json.dumps(dataclasses.asdict(result)))["origin"] == "compiled"
    assert f"{launch.registers} registers, no spills" in str(result)


def test_unrolling_adds_instructions():
    rolled, unrolled = (resources(TILED.replace(UNROLL=each), architecture="sm_80").launches[0] for each in (1, 32))
    assert 20 < rolled.instructions < unrolled.instructions < 1000


def test_spills_are_reported():
    source = """extern "C" __global__ void __launch_bounds__(1024, 2) matmul(
        Real* y, const volatile Real* x, const Real* w, const float* bias, int M, int N, int K) {
      float kept[100];
      #pragma unroll
      for (int i = 0; i < 100; ++i) kept[i] = x[i];
      #pragma unroll
      for (int i = 0; i < 100; ++i) y[i] = kept[99 - i];
    }"""
    (launch,) = resources(TILED.replace(source=source), architecture="sm_80", precision="float32").launches
    assert launch.registers <= 32
    assert min(launch.spill_store_bytes, launch.spill_load_bytes, launch.local_bytes) > 200


def test_each_resource_has_its_own_limit():
    room = CARDS["sm_80"].resident_blocks(warps=8, registers=65, shared_bytes=41 * 1024)
    assert room == {"warps": 8, "blocks": 32, "registers": 3, "shared memory": 3}


@pytest.mark.parametrize("op", OPS)
def test_a_dry_run_has_the_launches_of_a_real_one(op):
    case, target = teaching_case(gpt2lab.variants(op)[0]), ShapeDevice("sm_80", compiles=True)
    program = Program(target)
    case.add_to(program)

    def outline(launch):
        return launch.kernel, launch.grid, launch.block, [(each.shape, each.dtype) for each in launch.arguments]

    assert list(map(outline, dry_run(case, target))) == [outline(step.launch) for step in program.steps]


@pytest.mark.parametrize(
    ("variant", "architecture", "words"),
    [
        (TILED, "sm_61", "Choose from"),
        (PIPELINED, "sm_75", "sm_80 or later"),
        (PIPELINED.replace(STAGES=5), "sm_86", "an A40 has 101,376"),
        (gpt2lab.variant("matmul", "cublas"), "sm_80", "no source"),
    ],
)
def test_what_cannot_be_built_is_explained(variant, architecture, words):
    with pytest.raises(LabError, match=words):
        resources(variant, architecture=architecture)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["tiled", "register", "mma"])
def test_the_driver_agrees_on_occupancy(name):
    from cuda.bindings import driver

    target = target_for(None)
    (launch,) = dry_run(teaching_case(gpt2lab.variant("matmul", name)), target)
    x, y, z = launch.block
    function = gpu().load(launch.kernel)[1]
    _, blocks = driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, x * y * z, launch.shared_bytes)
    assert launch_resources(launch, target.card).resident_blocks == blocks
