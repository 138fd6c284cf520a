"""Compiles, side by side, the kernels that a model's later passes will ask for, so that none of them has to wait."""

import copy
import dataclasses
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from gpt2lab.errors import LabError
from gpt2lab.model.planner import Planner
from gpt2lab.model.weights import Weights
from gpt2lab.runtime.compiler import Defines, Kernel, project_headers
from gpt2lab.runtime.shapes import ShapeDevice
from gpt2lab.runtime.threads import in_threads

LayOut = Callable[[Weights, Planner], object]

_LAYERS = 2  # every layer launches the same kernels, but that the last has no LayerNorm of a next one to fuse


class _Listener(ShapeDevice):
    """It notes each kernel that it is asked for."""

    asked: dict[tuple[object, ...], Kernel]

    def compile(self, source: str, name: str, file: str, defines: Defines) -> Kernel:
        kernel = super().compile(source, name, file, defines)
        return self.asked.setdefault((source, name, file, *defines.items()), kernel)


def compile_ahead(
    weights: Weights, planner: Planner, lay_out: Iterable[LayOut], at_full_depth: Iterable[LayOut] = ()
) -> list[Kernel]:
    """Compile the kernels that these functions would launch. An error is left for the real run to report.

    Each function is called on a twin of the model that has only shapes, and two layers. Those `at_full_depth` get
    all the layers, for kernels that are compiled for their number.
    """
    device, layers = weights.device, planner.config.layers
    if not device.runs_kernels:
        return []
    listener = _Listener.like(device)
    listener.asked = {}
    for functions, depth in (lay_out, min(layers, _LAYERS)), (at_full_depth, layers):
        twin = _twin(weights, planner, listener, depth)
        for function in functions:
            with suppress(LabError):
                function(*twin)

    slowest_first = sorted(listener.asked.values(), key=_code_length, reverse=True)
    jobs = (
        partial(device.compile, each.sources[each.file], each.name, each.file, each.defines) for each in slowest_first
    )
    return [kernel for kernel in in_threads(jobs) if isinstance(kernel, Kernel)]


def _twin(weights: Weights, planner: Planner, device: ShapeDevice, layers: int) -> tuple[Weights, Planner]:
    """It has the planner's choices, and guards its keys if any layer of the model does."""
    config = dataclasses.replace(planner.config, layers=layers)
    shapes, twin = Weights.of_shape(config, device), copy.copy(planner)
    shapes.layers_with_large_keys = {0} if weights.layers_with_large_keys else set()
    twin.config, twin.device, twin.kernel_device, twin.notes = config, device, device, dict(planner.notes)
    return shapes, twin


def _code_length(kernel: Kernel) -> int:
    """With its headers. It tells roughly how long the compiler will take."""
    source = kernel.sources[kernel.file]
    with suppress(LabError):
        return len(source) + sum(map(len, project_headers(source, kernel.file).values()))
    return 0
