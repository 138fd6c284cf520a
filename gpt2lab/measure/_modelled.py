"""A model's time with no GPU: the sum of its kernels' recorded times. The host's share is not in it."""

import math
from typing import Any

import numpy as np

from gpt2lab.measure._benchmark import Benchmark
from gpt2lab.measure._recording import Recording
from gpt2lab.measure._trial import shipped
from gpt2lab.model._forward import KVCache, Pass
from gpt2lab.model._model import Model
from gpt2lab.ops._catalogue import OPS
from gpt2lab.ops._variant import Shape, Variant
from gpt2lab.runtime._device import Array

Use = tuple[Variant | None, Shape]


class _Inventory(Pass):
    """Notes each op's kernel and shape, and launches nothing."""

    def __init__(self, model: Model, decoding: bool) -> None:
        super().__init__(model._weights, model._planner, decoding)
        self.uses: list[Use] = []

    def op(self, label: str, name: str, arrays: dict[str, Array], **sizes: Any) -> None:
        shape = OPS[name].shape(sizes)
        self.uses.append((self._planner.kernel(name, shape), shape))

    def _absorbing(self, op: str | None, rows: int) -> Variant | None:
        """No benchmark stands for the epilogues that absorb a whole op, so that op counts as a kernel of its own."""
        return None


def modelled_times(
    model: Model, recording: Recording, batch: int, tokens: int, position: int
) -> tuple[float, float | None, bool] | None:
    """Microseconds of a prefill and of a decode step, and whether a time in them is stale.

    None if the model runs NumPy, an edited or unrecorded kernel, or a setting that no benchmark stands for.
    The megakernel's step is no sum of kernels, so it has no time.
    """
    plan = model.plan
    if plan.alignment is not None or plan.prefill.get("softmax", "naive") != "naive":
        return None
    cached = plan.decoder != "recompute"
    benchmarks = recording.benchmarks
    totals, stale = [], False
    for uses in _uses(model, batch, tokens, tokens), _uses(model, 1, 1 if cached else position, position + 1, cached):
        nearest = [_nearest(benchmarks, variant, shape, model.precision) for variant, shape in uses]
        found = [each for each in nearest if each is not None]
        if len(found) < len(uses):
            return None
        shortest = min(each.microseconds for each in benchmarks)  # what any launch costs, however little it does
        totals.append(sum(shortest + (each.microseconds - shortest) * scale for each, scale in found))
        stale |= any(each.stale for each, _ in found)
    return totals[0], None if plan.decoder == "megakernel" else totals[1], stale


def _uses(model: Model, B: int, T: int, S: int, cached: bool = False) -> list[Use]:
    """With room for a token more (S > T), it is a decode step, whose head takes the last row alone."""
    work = _Inventory(model, cached)
    cache = KVCache(model._weights, model.precision, B, S) if cached else None
    x = work.layers(np.empty((B, S), np.int32), np.empty(B, np.int32), T, cache)
    work.head(work.norm("final_norm", x[-1:] if S > T else x))
    if S > T:
        work.op("sample", "sample", {}, B=B, S=S, V=model.config.vocabulary, P=model.config.padded_vocabulary)
    return work.uses


def _nearest(
    benchmarks: tuple[Benchmark, ...], variant: Variant | None, shape: Shape, precision: str
) -> tuple[Benchmark, float] | None:
    """The variant's benchmark that is nearest in work, and how many times its work the shape is."""
    if variant is None or shipped(variant) is None:
        return None
    op, real = OPS[variant.op], np.dtype(precision).itemsize

    def work(of: Shape) -> int:
        return op.flops(of) if op.name in ("matmul", "attention") else op.least_bytes(of, real)

    def distance(each: Benchmark) -> float:
        """A small benchmark is mostly latency, which does not grow with the work, so scaling up counts against it."""
        growth = math.log(work(shape) / work(each.shape))
        return sum(abs(math.log(shape[size] / each.shape[size])) for size in op.sizes) + max(3 * growth, -growth)

    wanted = op.name, variant.name, variant.settings, precision, None
    own = [
        each for each in benchmarks if (each.op, each.variant, each.settings, each.precision, each.alignment) == wanted
    ]
    best = min(own, key=distance, default=None)
    return None if best is None else (best, work(shape) / work(best.shape))
