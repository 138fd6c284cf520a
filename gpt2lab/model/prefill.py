"""The forward pass over whole sequences, as a graph to replay, and the logits that it leaves on the device."""

import weakref
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from gpt2lab.model.ahead import compile_ahead
from gpt2lab.model.forward import Pass, StoredLogits
from gpt2lab.model.guards import overflow_error
from gpt2lab.model.packing import Layout, single_layouts
from gpt2lab.model.planner import Planner
from gpt2lab.model.routines import add_routine
from gpt2lab.model.texts import Texts
from gpt2lab.model.weights import Weights
from gpt2lab.model.workspace import Workspace
from gpt2lab.ops.variant import Precision
from gpt2lab.runtime.device import Action, Device
from gpt2lab.runtime.kept import Kept
from gpt2lab.runtime.program import Program

_KEPT_GRAPHS = 2  # in a loop, the result of the last call is still held while the next is made
_KEPT_SHARE = 32  # logits that take more of the device's memory than one part in so many are not kept
_BAND_LOGITS = 1 << 22  # go to the host together


class DeviceLogits:
    """Logits that are still on the device, where their work may still be running."""

    def __init__(
        self, device: Device, stored: StoredLogits, shape: tuple[int, ...], precision: Precision, row_tokens: int
    ) -> None:
        self._device, self._stored, self._precision = device, stored, precision
        self._row_tokens = row_tokens  # with the padding
        self.shape = shape

    def __repr__(self) -> str:
        return f"<DeviceLogits {self.shape} on {self._device.name}>"

    def numpy(self) -> np.ndarray:
        """Wait for them, and copy them to the host as float32. Logits that are not finite raise a LabError."""
        result = np.empty(self.shape, np.float32)
        self._copy_to(result)
        return result

    def _copy_to(self, result: np.ndarray) -> None:
        """The device widens them, a band at a time, since the host would take many times as long."""
        device, (T, V), (padded, offsets, width) = self._device, self.shape[-2:], self._stored
        result, overflowed = result.reshape(-1, V), device.upload(np.zeros(1, np.int32))
        rows = device.upload((np.arange(len(result) // T)[:, None] * self._row_tokens + np.arange(T)).astype(np.int32))
        room = device.empty((min(len(result), max(1, _BAND_LOGITS // V)), V), np.float32)
        arrays = overflowed, padded, room if offsets is None else offsets
        stored = "float" if padded.dtype == np.float32 else "half"
        for first in range(0, len(result), len(room)):
            band, program = room[: len(result) - first], Program(device)
            arguments = band, *arrays, rows.reshape(-1)[first:], len(padded), V, padded.shape[1], width
            add_routine(program, "texts/widen_logits", _widen, len(band), 1024, *arguments, Stored=stored)
            program.run()
            device.read(result[first : first + len(band)], band)
        if device.download(overflowed)[0]:
            raise overflow_error(self._precision)


def _widen(logits: np.ndarray, overflowed: np.ndarray, padded: np.ndarray, *others: Any) -> None:
    offsets, rows, _M, V, _P, width = others
    logits[...] = padded[rows[: len(logits)], :V]
    if padded.dtype == np.float16:  # a chosen kernel has centred them
        logits += offsets[np.arange(V) // width][:, rows[: len(logits)]].T
    overflowed |= not np.isfinite(logits).all()


@dataclass
class _Graph:
    """The whole pass. A graph holds addresses, so it may run again only once its last result has been dropped."""

    replay: Action
    logits: StoredLogits
    result: weakref.ref[DeviceLogits]


class _ForwardPass:
    """The pass for one layout, recorded once and replayed."""

    def __init__(self, weights: Weights, planner: Planner, layout: Layout) -> None:
        self._weights, self._planner, self._device = weights, planner, weights.device
        self.texts, body = Texts(planner, layout), Pass(weights, planner)
        self._normed = body.norm("final_norm", body.whole_texts(self.texts))
        self._body = body.program
        self._graphs: list[_Graph] = []

    @property
    def nbytes(self) -> int:
        return self._body.buffer_bytes + sum(graph.logits.padded.nbytes for graph in self._graphs)

    def logits(self, ids: np.ndarray) -> DeviceLogits:
        """Start the pass. No later call overwrites the result."""
        self.texts.write_rows(ids)
        for graph in self._graphs:
            if graph.result() is None:
                graph.replay()
                result = self._result(graph.logits, ids)
                graph.result = weakref.ref(result)
                return result

        device, head = self._device, Pass(self._weights, self._planner)
        stored = head.stored_logits(self._normed)
        result, small = self._result(stored, ids), stored.padded.nbytes * _KEPT_SHARE <= device.memory_bytes
        if device.has_graphs and small and len(self._graphs) < _KEPT_GRAPHS:
            self._graphs.append(_Graph(device.capture(self._with(head).run), stored, weakref.ref(result)))
            self._graphs[-1].replay()
        else:
            self._replay_body()
            head.program.run()
        return result

    def program(self) -> Program:
        head = Pass(self._weights, self._planner)
        head.stored_logits(self._normed)
        return self._with(head)

    @cached_property
    def _replay_body(self) -> Action:
        return self._device.capture(self._body.run)

    def _result(self, stored: StoredLogits, ids: np.ndarray) -> DeviceLogits:
        shape = *ids.shape, self._planner.config.vocabulary
        return DeviceLogits(self._device, stored, shape, self._planner.precision, self.texts.layout.tokens)

    def _with(self, head: Pass) -> Program:
        head.program.steps[:0] = self._body.steps
        return head.program


def forward(workspace: Workspace, ids: np.ndarray, layout: Layout) -> DeviceLogits:
    """Start the pass over one row of ids, or several.

    Ids that happen to fill a kept pass with padding take that one, so that a bucket's memory is not spent twice.
    """

    def work(kept: Kept) -> DeviceLogits:
        key = "forward", layout
        if key not in kept and (padded := ("forward", layout._replace(kind="padded"))) in kept:
            key = padded
        with kept.borrowed(key, partial(_new_pass, workspace, key[1])) as prepared:
            return prepared.logits(ids)

    return workspace.run(work)


def _new_pass(workspace: Workspace, layout: Layout) -> _ForwardPass:
    weights, planner = workspace.weights, workspace.planner
    if workspace.device.has_graphs and workspace.is_first_use(("forward", layout.rows)):
        layouts = [layout, *(single_layouts(planner) if layout.rows == 1 else ())]
        compile_ahead(weights, planner, [partial(_program_of, each) for each in layouts])
    return _ForwardPass(weights, planner, layout)


def _program_of(layout: Layout, weights: Weights, planner: Planner) -> Program:
    return _ForwardPass(weights, planner, layout).program()


def forward_program(weights: Weights, planner: Planner, ids: np.ndarray) -> Program:
    """The launches of `forward` on rows of ids, with no padding, yet to run."""
    prepared = _ForwardPass(weights, planner, Layout(*ids.shape))
    prepared.texts.write(ids)
    return prepared.program()
