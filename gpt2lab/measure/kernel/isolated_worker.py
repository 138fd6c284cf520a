"""The process that checks an edited kernel. Its arguments are the files of a pickled job, and of its reply."""

import math
import os
import pickle
import sys
import threading
from pathlib import Path
from typing import NoReturn

from gpt2lab.errors import KernelError, LabError
from gpt2lab.measure.kernel.check import checking_device, run_case
from gpt2lab.measure.kernel.isolated import Outcome
from gpt2lab.runtime.program import Program


def main(job: Path, reply: Path) -> NoReturn:
    cases, device, seconds = pickle.loads(job.read_bytes())
    outcomes: list[Outcome] = []
    replying = threading.Lock()

    def finish(result: list[Outcome] | LabError) -> NoReturn:
        """Leaves at once: an orderly exit would wait for a kernel that never ends."""
        with replying:
            reply.write_bytes(pickle.dumps(result))
            os._exit(0)

    def run_watched(program: Program) -> None:
        endless = Outcome(math.nan, f"it was still running after {seconds:g} s. Look for a loop that never ends.")
        watchdog = threading.Timer(seconds, finish, [[*outcomes, endless]])
        watchdog.daemon = True
        watchdog.start()
        program.run()
        try:
            program.device.synchronize()
        except KernelError as error:
            raise KernelError(
                f"it faulted on the GPU ({error.__context__}). That was in another process, so the GPU is still "
                'usable. Check it with device="emulator" to find the line.'
            ) from None
        watchdog.cancel()

    try:
        target = checking_device(device)
        for case in cases:
            outcomes.append(run_case(target, case, run_watched))
            if outcomes[-1].failure is not None:
                break
    except LabError as error:
        finish(LabError(str(error)))
    finish(outcomes)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
