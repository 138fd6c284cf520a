"""GPT-2's forward pass, written once over ops: for prefill and decode, on every device."""

from typing import Any, NamedTuple

import numpy as np

from gpt2lab.model._kv_cache import KVCache
from gpt2lab.model._overflow import guard_keys
from gpt2lab.model._own_kernels import is_own, require_exact_gelu
from gpt2lab.model._planner import Planner
from gpt2lab.model._weights import Weights
from gpt2lab.ops import _matmul_fusions as fusions
from gpt2lab.ops._call import add_op, blocks_for
from gpt2lab.ops._catalogue import OPS
from gpt2lab.ops._variant import Variant
from gpt2lab.runtime._device import Array
from gpt2lab.runtime._program import Program
from gpt2lab.runtime._target import Target


class StoredLogits(NamedTuple):
    """float32 logits, or float16 ones that lack an offset: one for each `width` columns of each row."""

    padded: Array
    offsets: Array | None = None  # (tiles across, rows)
    width: int = 0


class _PendingNorm(NamedTuple):
    """A LayerNorm of x that the product after it will do."""

    name: str
    x: Array


class Pass:
    """Adds ops to its `program`; nothing runs until that does. When `decoding`, tokens follow those in a cache."""

    def __init__(self, weights: Weights, planner: Planner, decoding: bool = False) -> None:
        self.program = Program(weights.device, planner.alignment, planner.overlap)
        self._weights = weights.in_precision(planner.precision)
        self._config = weights.checkpoint.config
        self._planner, self._decoding = planner, decoding
        self._guarded_layers = weights.layers_with_large_keys if planner.precision == "float16" else set()

    def layers(self, tokens: Array, starts: Array, T: int, cache: KVCache | None = None) -> Array:
        """The residual stream, (B T, C), of the T tokens from each row's start. Both stay on the device."""
        config, (B, S) = self._config, tokens.shape
        x = self.program.buffer("x", (B * T, config.width), np.float32)
        arrays = {"x": x, "tokens": tokens, "starts": starts, "wte": self._weights["wte"], "wpe": self._weights["wpe"]}
        self.op("embed", "embed", arrays, B=B, T=T, S=S, C=config.width, V=config.vocabulary)

        normed = self._norm_for_product("0.norm1", x)
        for layer in range(config.layers):
            cached = cache.layers[layer] if cache else {}
            qkv = self._qkv(f"{layer}.qkv", normed, cached, B, T, S)
            if layer in self._guarded_layers:
                guard_keys(self.program, qkv)
            mixed = self._attend(qkv, starts, cached, B, T, S)
            normed = self._add_and_norm(f"{layer}.proj", mixed, x, f"{layer}.norm2")
            hidden = self._linear(f"{layer}.up", normed, gelu=True)
            if layer + 1 < config.layers:
                normed = self._add_and_norm(f"{layer}.down", hidden, x, f"{layer + 1}.norm1")
            else:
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

    def stored_logits(self, normed: Array) -> StoredLogits:
        """The logits of each row, in the fewest bytes that the matmul can write them in."""
        M, V = len(normed), self._config.vocabulary
        if not (matmul := self._absorbing(None, M)):
            return StoredLogits(self.head(normed))
        width = fusions.logit_tile_columns(matmul, M, V, self.program.device.multiprocessors)
        y = self._buffer("logits", M, self._config.padded_vocabulary)
        offsets = self.program.buffer("offsets", (blocks_for(V, width), M), np.float32)
        self._fusion("head", matmul, fusions.centred_logits, {"y": y, "offsets": offsets, "x": normed}, V=V)
        return StoredLogits(y, offsets, width)

    def losses(self, normed: Array, targets: Array) -> Array:
        """The cross-entropy of each row's target."""
        M, V, P = len(normed), self._config.vocabulary, self._config.padded_vocabulary
        arrays = {"losses": self.program.buffer("losses", (M,), np.float32), "targets": targets}
        if matmul := self._absorbing("classifier", M):
            self._fusion("head", matmul, fusions.losses, {**arrays, "x": normed}, V=V)
        else:
            self.op("loss", "classifier", {**arrays, "logits": self.head(normed)}, M=M, V=V, P=P, wide=True)
        return arrays["losses"]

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

    def _qkv(self, name: str, normed: Array | _PendingNorm, cached: dict[str, Array], B: int, T: int, S: int) -> Array:
        """A prompt's keys and values also go to the cache. A decode step's attention stores its own."""
        if self._decoding or not cached:
            return self._linear(name, normed)
        H, D = self._config.heads, self._config.head_size
        if D % 8 == 0 and (matmul := self._absorbing("store_kv", B * T)):  # it moves 8 halves at a time
            qkv = self._buffer("qkv", B * T, 3 * H * D)
            self._fusion(name, matmul, fusions.qkv_and_cache, {"y": qkv, **cached, "x": normed}, T=T)
            return qkv
        qkv = self._linear(name, normed)
        self.op("cache", "store_kv", {**cached, "qkv": qkv}, B=B, T=T, S=S, H=H, D=D)
        return qkv

    def _attend(self, qkv: Array, starts: Array, cached: dict[str, Array], B: int, T: int, S: int) -> Array:
        y = self._buffer("mixed", B * T, self._config.width)
        sizes = {"B": B, "T": T, "H": self._config.heads, "D": self._config.head_size}
        mask = {"window": self._planner.window, "sinks": self._planner.sinks}
        if self._decoding:
            arrays = {"y": y, **cached, "qkv": qkv, "starts": starts}
            self.op("attention", "decode_attention", arrays, S=S, **sizes, **mask)
            return y
        self.op("attention", "attention", {"y": y, "qkv": qkv}, **sizes, **mask)
        return y

    def _add_and_norm(self, name: str, branch: Array, x: Array, norm: str) -> Array | _PendingNorm:
        """Add a linear layer of `branch` to the residual stream x, and return the LayerNorm of the sum."""
        matmul = self._absorbing("layernorm", len(x))
        if not (matmul and fusions.can_normalize(matmul, len(x), x.shape[1], self.program.device.multiprocessors)):
            return self._norm_for_product(norm, self._linear(name, branch, residual=x))
        arrays = {"normed": self._buffer("normed", *x.shape), "y": x, "x": branch}
        arrays |= {"gain": self._weights[f"{norm}.gain"], "shift": self._weights[f"{norm}.bias"]}
        self._fusion(name, matmul, fusions.residual_and_norm, arrays, epsilon=self._config.epsilon)
        return arrays["normed"]

    def _norm_for_product(self, name: str, x: Array) -> Array | _PendingNorm:
        return _PendingNorm(name, x) if self._planner.folds_norm(len(x), self._decoding) else self.norm(name, x)

    def _linear(self, name: str, x: Array | _PendingNorm, gelu: bool = False, residual: Array | None = None) -> Array:
        """x W^T + bias, then GELU or an add to `residual`: in the product's epilogue if it can, else as a kernel."""
        M, N = len(x.x if isinstance(x, _PendingNorm) else x), len(self._weights[f"{name}.bias"])
        planner, role = self._planner, name.rpartition(".")[2]
        product, exact = planner.kernel(planner.linear_op(M, self._decoding), {"M": M}), self._config.exact_gelu
        if gelu and exact:
            self._require_exact_gelu(product if planner.fuses(product) else planner.kernel("gelu", {}))
        if planner.fuses(product):
            y = self._buffer(role, M, N) if residual is None else residual
            activation = "exact_gelu" if exact else "gelu"
            self._product(name, y, x, epilogue=activation if gelu else "none" if residual is None else "residual")
            return y

        y = self._buffer(role, M, N)
        self._product(name, y, x)
        if gelu:
            activated = self._buffer("activated", M, N)
            self.op("gelu", "gelu", {"y": activated, "x": y}, N=M * N, exact=exact)
            return activated
        if residual is not None:
            self.op("residual", "residual", {"x": residual, "branch": y}, N=M * N)
            return residual
        return y

    def _require_exact_gelu(self, variant: Variant | None) -> None:
        device, config = self.program.device, self._config
        if variant and is_own(variant) and not isinstance(device, Target):  # which only compiles
            require_exact_gelu(variant, device, self._planner.precision, config.mlp_width, config.width)

    def _product(self, name: str, y: Array, x: Array | _PendingNorm, **options: Any) -> None:
        arrays = {"y": y, "x": x, "w": self._weights[f"{name}.weight"], "bias": self._weights[f"{name}.bias"]}
        if isinstance(x, _PendingNorm):
            gain, shift = self._weights[f"{x.name}.gain"], self._weights[f"{x.name}.bias"]
            arrays |= {"x": x.x, "gain": gain, "shift": shift, "epsilon": self._config.epsilon}
        (M, K), N = arrays["x"].shape, y.shape[1]
        self.op(name, self._planner.linear_op(M, self._decoding), arrays, M=M, N=N, K=K, **options)

    def _absorbing(self, op: str | None, rows: int) -> Variant | None:
        return self._planner.absorbing(op, rows, self._decoding)

    def _fusion(
        self, name: str, matmul: Variant, fusion: fusions.Fusion, arrays: dict[str, Array], **sizes: float
    ) -> None:
        layer = {"w": self._weights[f"{name}.weight"], "bias": self._weights[f"{name}.bias"]}
        fusions.add_fusion(self.program, matmul, fusion, name.rpartition(".")[2], arrays | layer, **sizes)

    def _buffer(self, name: str, *shape: int) -> Array:
        return self.program.buffer(name, shape, self._planner.precision)
