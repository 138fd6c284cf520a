"""The forward pass over whole sequences, as a graph to replay, and the logits that it leaves on the device."""

import weakref
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpt2lab.model.forward import Pass, StoredLogits
from gpt2lab.model.guards import overflow_error
from gpt2lab.model.planner import Planner
from gpt2lab.model.weights import Weights
from gpt2lab.ops.variant import Precision
from gpt2lab.runtime.device import Action, Array, Device
from gpt2lab.runtime.program import Program

_KEPT_GRAPHS = 2  # in a loop, the result of the last call is still held while the next is made
_KEPT_SHARE = 32  # logits that take more of the device's memory than one part in so many are not kept
_BAND_LOGITS = 1 << 20  # go to the host together, and stay in its cache while they are widened and looked at


class DeviceLogits:
    """Logits that are still on the device, where their work may still be running."""

    def __init__(self, device: Device, stored: StoredLogits, shape: tuple[int, ...], precision: Precision) -> None:
        self._device, self._stored, self._precision = device, stored, precision
        self.shape = shape

    def __repr__(self) -> str:
        return f"<DeviceLogits {self.shape} on {self._device.name}>"

    def numpy(self) -> np.ndarray:
        """Wait for them, and copy them to the host as float32. Logits that are not finite raise a LabError."""
        result = np.empty(self.shape, np.float32)
        self._copy_to(result)
        return result

    def _copy_to(self, result: np.ndarray) -> None:
        V, (padded, offsets, width) = self.shape[-1], self._stored
        rows = result.reshape(-1, V)
        offsets = None if offsets is None else self._device.download(offsets).T
        step = max(1, _BAND_LOGITS // V)
        for first in range(0, len(rows), step):
            band = rows[first : first + step]
            band[...] = self._device.download(padded[first : first + step])[:, :V]
            if offsets is not None:
                with np.errstate(invalid="ignore"):
                    band += offsets[first : first + step].repeat(width, axis=1)[:, :V]
            if not np.isfinite(band).all():
                raise overflow_error(self._precision)


@dataclass
class _Graph:
    """The whole pass. A graph holds addresses, so it may run again only once its last result has been dropped."""

    replay: Action
    logits: StoredLogits
    result: weakref.ref[DeviceLogits]


class Prefill:
    """The forward pass for one shape of ids, recorded once and replayed."""

    def __init__(self, weights: Weights, planner: Planner, shape: tuple[int, ...]) -> None:
        self.shape = shape
        self._weights, self._planner, self._device = weights, planner, weights.device
        self._tokens = self._device.upload(np.zeros(shape, np.int32))
        body = Pass(weights, planner)
        x = body.layers(self._tokens, self._device.upload(np.zeros(shape[0], np.int32)), shape[1])
        self._normed = body.norm("final_norm", x)
        self._body = body.program
        self._graphs: list[_Graph] = []

    def logits(self, ids: np.ndarray) -> DeviceLogits:
        """Start the pass. No later call overwrites the result."""
        device, shape = self._device, (*ids.shape, self._weights.checkpoint.config.vocabulary)
        device.write(self._tokens, ids.reshape(self.shape))
        for graph in self._graphs:
            if graph.result() is None:
                graph.replay()
                result = DeviceLogits(device, graph.logits, shape, self._planner.precision)
                graph.result = weakref.ref(result)
                return result

        head = Pass(self._weights, self._planner)
        stored = head.stored_logits(self._normed)
        result = DeviceLogits(device, stored, shape, self._planner.precision)
        small = stored.padded.nbytes * _KEPT_SHARE <= device.memory_bytes
        if device.has_graphs and small and len(self._graphs) < _KEPT_GRAPHS:
            self._graphs.append(_Graph(device.capture(self._with(head).run), stored, weakref.ref(result)))
            self._graphs[-1].replay()
        else:
            self._replay_body()
            head.program.run()
        return result

    def losses(self, ids: np.ndarray) -> np.ndarray:
        """Column t is the loss of token t + 1. The last column has no next token, and means nothing."""
        replay, targets, losses = self._scoring
        self._device.write(self._tokens, ids)
        self._device.write(targets, np.roll(ids, -1, axis=1).reshape(-1))
        replay()
        return self._device.download(losses).reshape(self.shape)

    def program(self, ids: np.ndarray) -> Program:
        """The launches of `logits`, yet to run."""
        self._device.write(self._tokens, ids)
        head = Pass(self._weights, self._planner)
        head.stored_logits(self._normed)
        return self._with(head)

    def scoring_program(self) -> tuple[Program, Array, Array]:
        """The launches of `losses`, with the targets that they read and the losses that they write."""
        head = Pass(self._weights, self._planner)
        targets = self._device.upload(np.zeros(self._tokens.size, np.int32))
        losses = head.losses(self._normed, targets)
        return self._with(head), targets, losses

    @cached_property
    def _replay_body(self) -> Action:
        return self._device.capture(self._body.run)

    @cached_property
    def _scoring(self) -> tuple[Action, Array, Array]:
        program, targets, losses = self.scoring_program()
        return self._device.capture(program.run), targets, losses

    def _with(self, head: Pass) -> Program:
        head.program.steps[:0] = self._body.steps
        return head.program
