"""The process that Nsight Compute watches. Its argument is a file of pickled cases."""

import pickle
import sys
from pathlib import Path
from typing import Any

from gpt2lab.errors import LabError
from gpt2lab.measure.kernel.case import Case
from gpt2lab.runtime.detection import gpu
from gpt2lab.runtime.program import Program


def main(job: Path) -> int:
    """An error of the lab's own is left beside the job, so that it is not taken for the profiler's."""
    device = gpu()
    import cupy

    cases = pickle.loads(job.read_bytes())
    # The profiler reports each kernel's stream, so a stream for each case tells whose kernel it is.
    streams = [cupy.cuda.Stream() for _ in cases]
    for case, stream in zip(cases, streams, strict=True):
        try:
            _run_twice(case, stream)
        except LabError as error:
            job.with_suffix(".error").write_text(f"{case}: {error}", encoding="utf-8")
            return 1
        device.synchronize()
        cupy.get_default_memory_pool().free_all_blocks()  # the profiler saves all memory in use before each kernel
    return 0


def _run_twice(case: Case, stream: Any) -> None:
    """Once to load the kernels, then from the same inputs for the profiler."""
    from cuda.bindings import driver

    device = gpu()
    with stream:
        program = Program(device, case.alignment)
        arrays = case.add_to(program)
        program.run()
        device.synchronize()
        for name in case.outputs:
            device.write(arrays[name], case.arrays[name])
        device.synchronize()
        driver.cuProfilerStart()
        program.run()
        device.synchronize()
        driver.cuProfilerStop()


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
