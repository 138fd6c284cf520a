"""The forward pass over whole sequences, as a graph to replay, and the logits that it leaves on the device."""

import weakref
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from gpt2lab.model.forward import Pass, StoredLogits
from gpt2lab.model.guards import overflow_error
from gpt2lab.model.packing import Layout, batch_layout
from gpt2lab.model.planner import Planner
from gpt2lab.model.texts import Texts
from gpt2lab.model.weights import Weights
from gpt2lab.model.workspace import Workspace
from gpt2lab.ops.variant import Precision
from gpt2lab.runtime.device import Action, Device
from gpt2lab.runtime.kept import Kept
from gpt2lab.runtime.program import Program

_KEPT_GRAPHS = 2  # in a loop, the result of the last call is still held while the next is made
_KEPT_SHARE = 32  # logits that take more of the device's memory than one part in so many are not kept
_BAND_LOGITS = 1 << 20  # go to the host together, and stay in its cache while they are widened and looked at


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
        (T, V), (padded, offsets, width) = self.shape[-2:], self._stored
        offsets = None if offsets is None else self._device.download(offsets).T
        step = max(1, _BAND_LOGITS // V)
        for index, rows in enumerate(result.reshape((-1, T, V) if self._row_tokens > T else (1, -1, V))):
            for first in range(0, len(rows), step):
                band, start = rows[first : first + step], index * self._row_tokens + first
                band[...] = self._device.download(padded[start : start + len(band)])[:, :V]
                if offsets is not None:
                    with np.errstate(invalid="ignore"):
                        band += offsets[start : start + len(band)].repeat(width, axis=1)[:, :V]
                if not np.isfinite(band).all():
                    raise overflow_error(self._precision)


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
        self.texts.write(np.atleast_2d(ids))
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


def forward(workspace: Workspace, ids: np.ndarray) -> DeviceLogits:
    """Start the pass over one row of ids, or several."""
    layout = batch_layout(workspace.planner, *np.atleast_2d(ids).shape)

    def work(kept: Kept) -> DeviceLogits:
        make = partial(_ForwardPass, workspace.weights, workspace.planner, layout)
        with kept.borrowed(("forward", layout), make) as prepared:
            return prepared.logits(ids)

    return workspace.run(work)


def forward_program(weights: Weights, planner: Planner, ids: np.ndarray) -> Program:
    """The launches of `forward` on rows of ids, with no padding, yet to run."""
    prepared = _ForwardPass(weights, planner, Layout(*ids.shape))
    prepared.texts.write(ids)
    return prepared.program()
