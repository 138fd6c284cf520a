"""What it costs to pass a vector from all blocks to all blocks, by each means that a GPU offers."""

import dataclasses
import statistics
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpt2lab._errors import KernelError
from gpt2lab._files import KERNELS
from gpt2lab.model._megakernel import MEGAKERNEL, has_tma
from gpt2lab.ops._precision import FLOAT16
from gpt2lab.runtime._device import Array, Device
from gpt2lab.runtime._devices import gpu
from gpt2lab.runtime._launch import checked_launch
from gpt2lab.runtime._program import Program

_FILE = "megakernel/handoffs.cu"
SOURCE = (KERNELS / _FILE).read_text(encoding="utf-8")
SETTINGS = {"LENGTH": 768, "PAUSE": 300}
_ROUNDS, _CLUSTER = 500, 8


def time_handoffs() -> dict[str, float]:
    """The median microseconds of one hand-off on an idle GPU, by its means."""
    device, times = gpu(), {}
    for name, (program, result) in _relays(device):
        run = device.capture(program.run) if "graph" in name else program.run
        times[name] = statistics.median(device.microseconds(run) for _ in range(7)) / _ROUNDS
        if not (device.download(result) == _ROUNDS).all():
            raise KernelError(f"The hand-off by {name} lost a value, so it has no time.")
    return times


def handoff_programs(device: Device) -> dict[str, Program]:
    """The programs that `time_handoffs` would run on the device."""
    return {name: program for name, (program, _) in _relays(device)}


def _relays(device: Device) -> Iterator[tuple[str, tuple[Program, Array]]]:
    everywhere = min(device.multiprocessors, SETTINGS["LENGTH"])
    cases = {
        "a launch from Python": ("by_launch", everywhere, False),
        "a kernel in a graph": ("by_launch", everywhere, False),
        "an overlapped kernel in a graph": ("by_launch", everywhere, True),
        "a barrier, then a load": ("by_barrier", everywhere, False),
        "mail": ("by_mailbox", everywhere, False),
        f"mail among {_CLUSTER} blocks": ("by_mailbox", _CLUSTER, False),
        f"a cluster of {_CLUSTER} blocks": ("in_cluster", _CLUSTER, False),
    }
    for name, (kernel, blocks, overlap) in cases.items():
        if device.capability >= 90 or not (overlap or kernel == "in_cluster"):
            yield name, relay(device, kernel, blocks, _ROUNDS, overlap)


def relay(device: Device, name: str, blocks: int, rounds: int, overlap: bool = False) -> tuple[Program, Array]:
    """A program of that many hand-offs, and the vector in which it leaves their count."""
    words = SETTINGS["LENGTH"]
    sizes = {"BLOCKS": blocks, "BULK": int(has_tma(device)), "MOST_LAPS": MEGAKERNEL.settings["MOST_LAPS"]}
    defines: dict[str, Any] = {"Real": FLOAT16.c_type, **SETTINGS, **sizes}
    kernel = device.compile(SOURCE, name, _FILE, defines)
    program = Program(device, overlap=overlap)
    memory = device.empty((4, words), np.float32)
    program.add("clear", lambda: device.fill_bytes(memory, 0))

    def add(*arguments: Any) -> None:
        launch = checked_launch(device, kernel, blocks, words // 4, arguments)
        program.add_launch(name, dataclasses.replace(launch, cooperative=name in ("by_barrier", "by_mailbox")))

    if name == "by_launch":
        for turn in range(rounds):
            add(memory[(rounds - turn - 1) % 2], memory[(rounds - turn) % 2])
    else:
        between = {"by_barrier": (memory[1:3], memory[3].view(np.uint32)), "by_mailbox": (memory[1:3],)}
        add(memory[0], *between.get(name, ()), rounds)
    return program, memory[0]
