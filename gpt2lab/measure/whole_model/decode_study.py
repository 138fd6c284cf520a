"""How near its floor does decode come at batch 1, and what is each of the megakernel's ideas worth?"""

import dataclasses
import statistics
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from gpt2lab.checkpoints.config import Config
from gpt2lab.errors import KernelError, LabError
from gpt2lab.files import KERNELS
from gpt2lab.measure.kernel.benchmark import live_ceilings
from gpt2lab.measure.model_results import DecodeStudy, Form
from gpt2lab.measure.whole_model.phases import (
    NEW_TOKENS,
    PROMPT,
    compile_models,
    decode_program,
    random_ids,
    time_decode,
)
from gpt2lab.measure.whole_model.timeline import read_stopwatch, with_parameters
from gpt2lab.model.decoders import start_decoder
from gpt2lab.model.megakernel import MEGAKERNEL
from gpt2lab.model.megakernel_sizing import Sizing, has_tma
from gpt2lab.model.model import Model
from gpt2lab.ops.variant import FLOAT16
from gpt2lab.runtime.detection import gpu
from gpt2lab.runtime.device import Array, Device
from gpt2lab.runtime.launch import checked_launch
from gpt2lab.runtime.program import Program

_FILE = "megakernel/handoffs.cu"
SOURCE = (KERNELS / _FILE).read_text(encoding="utf-8")
SETTINGS = {"LENGTH": 768, "PAUSE": 300}
_RELAY_ROUNDS, _CLUSTER = 500, 8


def time_handoffs() -> dict[str, float]:
    """The median microseconds of one hand-off on an idle GPU, by its means."""
    device, times = gpu(), {}
    for name, (program, result) in _relays(device):
        run = device.capture(program.run) if "graph" in name else program.run
        times[name] = statistics.median(device.microseconds(run) for _ in range(7)) / _RELAY_ROUNDS
        if not (device.download(result) == _RELAY_ROUNDS).all():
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
            yield name, relay(device, kernel, blocks, _RELAY_ROUNDS, overlap)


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


_DECODERS: dict[str, dict[str, Any]] = {
    "cached": {"decoder": "cached"},
    "graph, no overlap": {"decoder": "graph", "overlap": False},
    "graph": {"decoder": "graph"},
    "megakernel": {"decoder": "megakernel"},
}
_SAMPLING: dict[str, dict[str, Any]] = {
    "temperature 0.8": {"temperature": 0.8},
    "with top-k 50": {"temperature": 0.8, "top_k": 50},
    "with top-k 50 and top-p 0.9": {"temperature": 0.8, "top_k": 50, "top_p": 0.9},
}
_ROUNDS = 3
_TOLERANCE = 1e-2  # of the spread of the graph's logits. Each decoder rounds to float16 in other places


def why_no_study(device: Device) -> str | None:
    return MEGAKERNEL.why_not(Config(), device)


def study_models(model: Model) -> list[Model]:
    """Those that `study` times."""
    decoders, _, forms = _models(model)
    return [*decoders.values(), *forms.values()]


def study(model: Model, *, progress: bool) -> DecodeStudy:
    decoders, changes, forms = _models(model)
    graph, megakernel = decoders["graph"], decoders["megakernel"]
    compile_models([*decoders.values(), *forms.values()], PROMPT, progress=progress)

    expected = _logits(graph)
    if failure := _why_wrong(megakernel, expected):
        raise KernelError(f"The megakernel gets no time. {failure}")
    failures = {name: _why_wrong(form, expected) for name, form in forms.items()}
    timers = {name: _timer(each) for name, each in (decoders | forms).items() if not failures.get(name)}
    times = _in_turns(timers | {name: _timer(megakernel, **options) for name, options in _SAMPLING.items()})
    middle = PROMPT + NEW_TOKENS // 2
    size = least_bytes(model.config, middle)
    return DecodeStudy(
        config=model.config,
        prompt=PROMPT,
        new_tokens=NEW_TOKENS,
        decoders={name: times[name] for name in decoders},
        launches=len(decode_program(graph, 1, PROMPT).steps),
        least_bytes=size,
        floor_microseconds=size / live_ceilings().gigabytes_per_second / 1e3,
        handoffs=time_handoffs(),
        forms=tuple(
            Form(name=name, settings=settings, microseconds=times.get(name), failure=failures[name])
            for name, settings in changes.items()
        ),
        sampling={"greedy": times["megakernel"]} | {name: times[name] for name in _SAMPLING},
        stopwatch=read_stopwatch(megakernel, middle),
        gpu=gpu().description,
    )


def changes_to_try(sizing: Sizing) -> dict[str, dict[str, int]]:
    """Those that make a difference to the kernel as it is sized for this card."""
    changes = {
        "a ring of 2 slots": {"MOST_SLOTS": 2},
        "a ring of 4 slots": {"MOST_SLOTS": 4},
        "no early weights in registers": {"EARLY_CHUNKS": 0},
        "one slot in flight": {"IN_FLIGHT": 1},
        "no limit on copies in flight": {"IN_FLIGHT": 256},
        "tiles of 64 keys": {"KEYS": 64},
        "half the SMs": {"MOST_BLOCKS": sizing.blocks // 2},
        "the stopwatch on": {"STOPWATCH": 1},
    }
    if sizing.uses_tma:  # the portable form never pauses
        pauses = [name for name in sizing.decoder.settings if name.startswith("PAUSE")]
        changes |= {"no pause before reading mail": dict.fromkeys(pauses, 0), "the portable form": {"PORTABLE": 1}}
        changes["no pace for the loader"] = {"PACE": 0}
    return {name: each for name, each in changes.items() if not each.items() <= sizing.decoder.settings.items()}


def least_bytes(config: Config, tokens: int) -> int:
    """The float16 matrices, and the keys and values of that many tokens."""
    C = config.width
    return 2 * (config.layers * (4 * C * C + 2 * C * config.mlp_width + 2 * C * tokens) + config.vocabulary * C)


def _models(model: Model) -> tuple[dict[str, Model], dict[str, dict[str, int]], dict[str, Model]]:
    """A model for each decoder, the changes to the megakernel, and a model for each of those."""
    decoders = {name: model.using("fastest", precision=FLOAT16.name, **each) for name, each in _DECODERS.items()}
    changes = changes_to_try(Sizing(MEGAKERNEL, model.config, model.weights.device))
    forms = {name: with_parameters(decoders["megakernel"], **settings) for name, settings in changes.items()}
    return decoders, changes, forms


def _timer(model: Model, **sampling: Any) -> Callable[[], float]:
    return partial(time_decode, model, 1, PROMPT, NEW_TOKENS - 1, **sampling)


def _in_turns(timers: Mapping[str, Callable[[], float]]) -> dict[str, float]:
    """Each one's median. They take turns, so a clock that drifts moves them all."""
    rounds = [{name: timer() for name, timer in timers.items()} for _ in range(_ROUNDS)]
    return {name: statistics.median(times[name] for times in rounds) for name in timers}


def _logits(model: Model) -> np.ndarray:
    """Of the first step after the prompt's pass, which all these models make alike."""
    decoder = start_decoder(model.weights, model.planner, list(random_ids(model, 1, PROMPT)), PROMPT + 2)
    decoder.advance(2)
    return decoder.slots.download_logits()[0]


def _why_wrong(model: Model, expected: np.ndarray) -> str | None:
    try:
        error = np.std(_logits(model) - expected) / np.std(expected)
    except LabError as failure:
        return str(failure)
    return None if error < _TOLERANCE else f"Its logits differ from the graph's by {error:.1e} of their spread."
