"""GPT-2's forward pass, written once over ops: for prefill and decode, on every device."""

from typing import Any

import numpy as np

from gpt2lab.model._kv_cache import KVCache
from gpt2lab.model._planner import Planner
from gpt2lab.model._weights import Weights
from gpt2lab.ops._call import add_op
from gpt2lab.ops._catalogue import OPS
from gpt2lab.runtime._device import Array
from gpt2lab.runtime._program import Program


class Pass:
    """Adds ops to its `program`; nothing runs until that does. When `decoding`, tokens follow those in a cache."""

    def __init__(self, weights: Weights, planner: Planner, decoding: bool = False) -> None:
        self.program = Program(weights.device, planner.alignment, planner.overlap)
        self._weights = weights.in_precision(planner.precision)
        self._config = weights.checkpoint.config
        self._planner, self._decoding = planner, decoding

    def layers(self, tokens: Array, starts: Array, T: int, cache: KVCache | None = None) -> Array:
        """The residual stream, (B T, C), of the T tokens from each row's start. Both stay on the device."""
        config, (B, S) = self._config, tokens.shape
        x = self.program.buffer("x", (B * T, config.width), np.float32)
        arrays = {"x": x, "tokens": tokens, "starts": starts, "wte": self._weights["wte"], "wpe": self._weights["wpe"]}
        self.op("embed", "embed", arrays, B=B, T=T, S=S, C=config.width, V=config.vocabulary)

        for layer in range(config.layers):
            qkv = self._linear(f"{layer}.qkv", self.norm(f"{layer}.norm1", x))
            mixed = self._attend(qkv, starts, cache.layers[layer] if cache else {}, B, T, S)
            self._linear(f"{layer}.proj", mixed, residual=x)
            hidden = self._linear(f"{layer}.up", self.norm(f"{layer}.norm2", x), gelu=True)
            self._linear(f"{layer}.down", hidden, residual=x)
        return x

    def norm(self, name: str, x: Array) -> Array:
        y = self._buffer("normed", *x.shape)
        arrays = {"y": y, "x": x, "gain": self._weights[f"{name}.gain"], "bias": self._weights[f"{name}.bias"]}
        self.op(name, "layernorm", arrays, M=len(x), C=x.shape[1], epsilon=self._config.epsilon)
        return y

    def head(self, normed: Array, logits: Array | None = None) -> Array:
        """The float32 logits of each row, with the padding columns: in `logits` if that is given."""
        if logits is None:
            logits = self.program.buffer("logits", (len(normed), self._config.padded_vocabulary), np.float32)
        self._product("head", logits, normed, logits=True)
        return logits

    def pick_rows(self, x: Array, rows: list[int]) -> Array:
        device = self.program.device
        picked = self.program.buffer("picked", (len(rows), x.shape[1]), x.dtype)

        def copy_rows() -> None:
            for index, row in enumerate(rows):
                device.copy(picked[index], x[row])

        self.program.add("last tokens: copy", copy_rows)
        return picked

    def op(self, label: str, name: str, arrays: dict[str, Array], **sizes: Any) -> None:
        planner, op = self._planner, OPS[name]
        shape = op.shape(sizes)
        softmax = planner.kernel("softmax", shape) if name == "attention" else None
        helpers = {"softmax": softmax} if softmax else {}
        label = label.rpartition(".")[2]  # without the layer's number
        add_op(self.program, op, planner.kernel(name, shape), planner.precision, arrays, shape, label, helpers)

    def _attend(self, qkv: Array, starts: Array, cached: dict[str, Array], B: int, T: int, S: int) -> Array:
        y = self._buffer("mixed", B * T, self._config.width)
        sizes = {"B": B, "T": T, "H": self._config.heads, "D": self._config.head_size}
        mask = {"window": self._planner.window, "sinks": self._planner.sinks}
        if self._decoding:
            arrays = {"y": y, **cached, "qkv": qkv, "starts": starts}
            self.op("attention", "decode_attention", arrays, S=S, **sizes, **mask)
            return y
        if cached:
            self.op("cache", "store_kv", {**cached, "qkv": qkv}, S=S, **sizes)
        self.op("attention", "attention", {"y": y, "qkv": qkv}, **sizes, **mask)
        return y

    def _linear(self, name: str, x: Array, gelu: bool = False, residual: Array | None = None) -> Array:
        """x W^T + bias, then GELU or an add to `residual`: in the product's epilogue if it can, else as a kernel."""
        M, N = len(x), len(self._weights[f"{name}.bias"])
        planner, role = self._planner, name.rpartition(".")[2]
        if planner.fuses(planner.kernel(planner.linear_op(M, self._decoding), {"M": M})):
            y = self._buffer(role, M, N) if residual is None else residual
            self._product(name, y, x, epilogue="gelu" if gelu else "none" if residual is None else "residual")
            return y

        y = self._buffer(role, M, N)
        self._product(name, y, x)
        if gelu:
            activated = self._buffer("activated", M, N)
            self.op("gelu", "gelu", {"y": activated, "x": y}, N=M * N)
            return activated
        if residual is not None:
            self.op("residual", "residual", {"x": residual, "branch": y}, N=M * N)
            return residual
        return y

    def _product(self, name: str, y: Array, x: Array, **options: Any) -> None:
        (M, K), N = x.shape, y.shape[1]
        arrays = {"y": y, "x": x, "w": self._weights[f"{name}.weight"], "bias": self._weights[f"{name}.bias"]}
        self.op(name, self._planner.linear_op(M, self._decoding), arrays, M=M, N=N, K=K, **options)

    def _buffer(self, name: str, *shape: int) -> Array:
        return self.program.buffer(name, shape, self._planner.precision)
