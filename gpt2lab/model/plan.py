"""What a model will run, in a form to read. It is read off the model's own passes, laid out on shapes alone."""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpt2lab.model.decoders import at_position
from gpt2lab.model.packing import Layout
from gpt2lab.model.planner import Planner
from gpt2lab.model.prefill import forward_program
from gpt2lab.model.prompts import prompt_program
from gpt2lab.model.scoring import score_program
from gpt2lab.model.weights import Weights
from gpt2lab.ops.call import why_not_at
from gpt2lab.ops.catalogue import OPS
from gpt2lab.ops.variant import MATVEC_ROWS
from gpt2lab.runtime.program import Program
from gpt2lab.runtime.shapes import ShapeDevice

_BATCH = 32
_SAMPLINGS: tuple[dict[str, Any], ...] = ({}, {"temperature": 1.0}, {"temperature": 1.0, "top_k": 1})


@dataclass(frozen=True, kw_only=True, repr=False)
class Plan:
    """The settings in force, and for each phase the variant of each op that it uses."""

    device: str
    precision: str
    weights: str | None = None  # "int8" or "int4", if they are quantized
    decoder: str  # for one row
    fuse: bool
    window: int | None
    sinks: int
    alignment: int | None
    prefill: Mapping[str, str]  # of long texts, in `forward`, `score`, `perplexity` and `generate`
    decode: Mapping[str, str]  # at batch 1
    batch_decode: Mapping[str, str]  # at batch 32
    batch_decoder: str
    batch_from: int  # the fewest rows that get the batch's decoder
    overlap: bool
    draft: str | None = None  # the name of the model that proposes tokens for a single prompt
    notes: tuple[str, ...] = ()  # what the driver could not do, and what runs in its place
    lacks_graphs: bool = False  # the decoder would replay a CUDA graph, and the device has none

    def __repr__(self) -> str:
        from tabulate import tabulate

        decoder = self.decoder
        if self.lacks_graphs:
            decoder += " (CUDA graphs need a GPU, so its steps run one by one)"
        if self.batch_decoder != self.decoder:
            decoder += f" ({self.batch_decoder} from {self.batch_from} rows on)"
        settings = [self.device, self.precision, f"decoder {decoder}", "fused" if self.fuse else "unfused"]
        if self.weights:
            settings.insert(2, f"{self.weights} weights")
        if self.draft:
            settings.append(f"a single prompt is drafted by {self.draft}")
        if self.window is not None:
            settings.append(f"window {self.window} with {self.sinks} sinks")
        if self.alignment is not None:
            settings.append(f"activations aligned to {self.alignment} bytes")
        phases = self.prefill, self.decode, self.batch_decode
        ops = dict.fromkeys(op for phase in phases for op in phase)
        rows = [[op, *(phase.get(op, "-") for phase in phases)] for op in ops]
        table = tabulate(rows, ["op", "prefill", "decode", "batch decode"], disable_numparse=True)
        return "\n".join([", ".join(settings), table, *self.notes])


def read_plan(planner: Planner, draft: str | None) -> Plan:
    """Every layer launches the same kernels, so only one is laid out."""
    config = dataclasses.replace(planner.config, layers=1)
    weights = Weights.of_shape(config, ShapeDevice.like(planner.device))
    position, samplings = max(1, config.context - 1), [each for each in _SAMPLINGS if _can_sample(planner, each)]

    def step(rows: int) -> dict[str, str]:
        if (decoder := planner.decoder(rows)).persistent:
            return dict.fromkeys(decoder.replaces, decoder.name)
        return _kernels(at_position(weights, planner, rows, position, **each).step_program() for each in samplings)

    ids = np.zeros((max(4, MATVEC_ROWS // config.context + 1), config.context), np.int32)  # too many for a matvec
    whole = forward_program(weights, planner, ids), score_program(weights, planner, Layout(*ids.shape), ids.size)
    prompts = [prompt_program(weights, planner, 1, position)] if planner.decoder(1).keeps_cache else []
    return Plan(
        device=planner.device.name,
        precision=planner.precision.name,
        weights=planner.precision.quantization,
        decoder=planner.decoder(1).name,
        batch_decoder=planner.decoder(_BATCH).name,
        batch_from=next(rows for rows in range(1, _BATCH + 1) if planner.decoder(rows) is planner.decoder(_BATCH)),
        fuse=planner.fuse,
        overlap=planner.overlap,
        window=planner.window,
        sinks=planner.sinks,
        alignment=planner.alignment,
        prefill=_kernels([*whole, *prompts]),
        decode=step(1),
        batch_decode=step(_BATCH),
        draft=draft,
        notes=tuple(planner.notes.values()),
        lacks_graphs=planner.decoder(1).replays_graph and not planner.device.has_graphs,
    )


def _can_sample(planner: Planner, sampling: Mapping[str, Any]) -> bool:
    """A sampler that the user has chosen may serve only some ways of sampling."""
    sizes = {"B": 1, "S": 1, "V": planner.config.vocabulary, "P": planner.config.padded_vocabulary}
    sampler = planner.chosen.get("sample")
    return sampler is None or not why_not_at(sampler, OPS["sample"].shape({**sizes, **sampling}))


def _kernels(programs: Iterable[Program]) -> dict[str, str]:
    """The variant of each op that the programs use. Where an op has several, their names are joined by "or"."""
    names: dict[str, dict[str, None]] = {}
    for use in (use for program in programs for use in program.uses):
        names.setdefault(use.op, {})[use.variant.name if use.variant else "numpy"] = None
    return {op: " or ".join(variants) for op, variants in names.items()}
