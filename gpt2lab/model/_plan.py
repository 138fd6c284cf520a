"""What a model will run, in a form to read."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True, repr=False)
class Plan:
    """The settings in force, and for each phase the variant of each op that it uses."""

    device: str
    precision: str
    decoder: str  # for one row
    fuse: bool
    window: int | None
    sinks: int
    alignment: int | None
    prefill: Mapping[str, str]
    decode: Mapping[str, str]  # at batch 1
    batch_decode: Mapping[str, str]
    batch_decoder: str
    overlap: bool
    notes: tuple[str, ...] = ()  # what the driver could not do, and what runs in its place

    def __repr__(self) -> str:
        from tabulate import tabulate

        decoder = self.decoder
        if decoder == "graph" and self.device != "cuda":
            decoder += " (CUDA graphs need a GPU, so its steps run one by one)"
        if self.batch_decoder != self.decoder:
            decoder += f" ({self.batch_decoder} for batches)"
        settings = [self.device, self.precision, f"decoder {decoder}", "fused" if self.fuse else "unfused"]
        if self.window is not None:
            settings.append(f"window {self.window} with {self.sinks} sinks")
        if self.alignment is not None:
            settings.append(f"activations aligned to {self.alignment} bytes")
        phases = self.prefill, self.decode, self.batch_decode
        ops = dict.fromkeys(op for phase in phases for op in phase)
        rows = [[op, *(phase.get(op, "-") for phase in phases)] for op in ops]
        table = tabulate(rows, ["op", "prefill", "decode", "batch decode"], disable_numparse=True)
        return "\n".join([", ".join(settings), table, *self.notes])
