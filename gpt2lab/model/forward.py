"""GPT-2's forward pass, written once over ops: for prefill and decode, on every device.

Wherever a product could do a neighbouring op's work too, the pass offers it that fused form first. If the planner
declines, the op runs as a kernel of its own.
"""

import copy
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from gpt2lab.model.guards import guard_keys, require_exact_gelu
from gpt2lab.model.planner import Planner, kernel_device
from gpt2lab.model.quantization import packing_of
from gpt2lab.model.routines import add_routine
from gpt2lab.model.texts import Texts
from gpt2lab.model.unpacking import add_unpacking
from gpt2lab.model.weights import Weights
from gpt2lab.ops.call import add_op, blocks_for
from gpt2lab.ops.catalogue import OPS
from gpt2lab.ops.linear import find_gaps
from gpt2lab.ops.quantized import Packing
from gpt2lab.ops.variant import Precision, Shape, Variant
from gpt2lab.runtime.device import Action, Array
from gpt2lab.runtime.program import Program


class KVCache:
    """Room for the keys and values of S tokens a row, in every layer. It never grows or moves."""

    def __init__(self, weights: Weights, precision: Precision, B: int, S: int) -> None:
        config = weights.checkpoint.config
        shape = config.layers, B, config.heads, S, config.head_size
        self.keys, self.values = (weights.device.empty(shape, precision.activations) for _ in range(2))
        self.layers = [{"keys": self.keys[layer], "values": self.values[layer]} for layer in range(config.layers)]
        self.movers: WeakKeyDictionary[KVCache, tuple[Array, Action]] = WeakKeyDictionary()  # of `move_rows`, by source

    def first_rows(self, rows: int) -> "KVCache":
        """A view whose `layers` have only so many rows."""
        view = copy.copy(self)
        view.layers = [{name: array[:rows] for name, array in layer.items()} for layer in self.layers]
        return view


class StoredLogits(NamedTuple):
    """float32 logits, or float16 ones that lack an offset: one for each `width` columns of each row."""

    padded: Array
    offsets: Array | None = None  # (tiles across, rows)
    width: int = 0


class _Product(NamedTuple):
    """A linear layer, with the kernel that the planner has picked for it."""

    name: str  # such as "3.qkv"
    op: str
    variant: Variant | None
    shape: Shape


class Pass:
    """Adds ops to its `program`; nothing runs until that does. When `decoding`, tokens follow those in a cache."""

    def __init__(self, weights: Weights, planner: Planner, decoding: bool = False) -> None:
        self.program = Program(weights.device, planner.alignment, planner.overlap)
        self._weights, self._config = weights.in_precision(planner.precision), weights.checkpoint.config
        self._planner, self._decoding, self._widened = planner, decoding, weights.widened
        self._kernels = self.program  # where a variant's launches are prepared
        if not weights.device.runs_kernels:
            self._kernels = Program(kernel_device(weights.device, *planner.chosen.values()))
            self._kernels.steps = self.program.steps
        self._guarded_layers = weights.layers_with_large_keys if planner.precision.activations == np.float16 else set()
        self._products: dict[tuple[object, ...], tuple[str, Variant | None, Shape | None]] = {}
        self._ops: dict[tuple[object, ...], tuple[Variant | None, Shape]] = {}

    def layers(self, tokens: Array, starts: Array, T: int, cache: KVCache | None = None) -> Array:
        """The residual stream, (B T, C), of the T tokens from each row's start. Both stay on the device."""
        return self._layers(tokens, starts, T, cache, None)

    def whole_texts(self, texts: Texts, cache: KVCache | None = None) -> Array:
        """`layers`, for texts that may be padded or packed. With a cache, the pass ends as soon as that is filled."""
        return self._layers(texts.tokens, texts.starts, texts.layout.tokens, cache, texts)

    def _layers(self, tokens: Array, starts: Array, T: int, cache: KVCache | None, texts: Texts | None) -> Array:
        config, (B, S), wte, wpe = self._config, tokens.shape, self._weights["wte"], self._weights["wpe"]
        x = self.program.buffer("x", (B * T, config.width), np.float32)
        if texts and texts.layout.kind == "packed":
            texts.add_packed_embed(self.program, x, wte, wpe)
        else:
            arrays = {"x": x, "tokens": tokens, "starts": starts, "wte": wte, "wpe": wpe}
            self.op("embed", "embed", arrays, B=B, T=T, S=S, C=config.width, V=config.vocabulary)

        inputs = self._normalize("0.norm1", x, "0.qkv")
        for layer in range(config.layers):
            cached, is_last = cache.layers[layer] if cache else {}, layer + 1 == config.layers
            qkv = self._qkv(layer, inputs, cached, B, T, S)
            if is_last and texts and cache:
                break
            mixed = self._attend(qkv, starts, cached, texts, B, T, S)
            inputs = self._add_and_normalize(f"{layer}.proj", mixed, x, f"{layer}.norm2", f"{layer}.up")
            hidden = self._activate(f"{layer}.up", inputs)
            if is_last:
                self._add(f"{layer}.down", hidden, x)
            else:
                inputs = self._add_and_normalize(f"{layer}.down", hidden, x, f"{layer + 1}.norm1", f"{layer + 1}.qkv")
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
        return self._linear("head", {"x": normed}, logits, logits=True)

    def stored_logits(self, normed: Array) -> StoredLogits:
        """The logits of each row, in the fewest bytes that the matmul can write them in."""
        M, V, inputs = len(normed), self._config.vocabulary, {"x": normed}
        if not (product := self._product("head", inputs, epilogue="centred_logits", V=V)):
            return StoredLogits(self.head(normed))
        y, width = self._buffer("logits", M, self._config.padded_vocabulary), product.shape["G"]
        offsets = self.program.buffer("offsets", (blocks_for(V, width), M), np.float32)
        self._multiply(product, inputs, y=y, offsets=offsets)
        return StoredLogits(y, offsets, width)

    def scores(self, normed: Array, targets: Array, with_gaps: bool) -> tuple[Array, Array]:
        """The cross-entropy of each row's target and, if asked for, how far its logit lies below the best."""
        M, V, P = len(normed), self._config.vocabulary, self._config.padded_vocabulary
        losses, gaps = (self.program.buffer(name, (M,), np.float32) for name in ("losses", "gaps"))
        if product := self._product("head", {"x": normed}, epilogue="loss", V=V):
            self._multiply(product, {"x": normed}, losses=losses, gaps=gaps, targets=targets)
            return losses, gaps
        logits = self.head(normed)
        arrays = {"losses": losses, "targets": targets, "logits": logits}
        self.op("loss", "classifier", arrays, M=M, V=V, P=P, wide=True)
        if with_gaps:
            add_routine(self.program, "texts/find_gaps", find_gaps, M, 256, gaps, logits, targets, V, P)
        return losses, gaps

    def gather_rows(self, x: Array, rows: Array) -> Array:
        """The rows of x that an array on the device names."""
        picked = self.program.buffer("picked", (len(rows), x.shape[1]), x.dtype)
        add_routine(self.program, "texts/gather_rows", _gather_rows, len(rows), 256, picked, x, rows, x.shape[1])
        return picked

    def pick_rows(self, x: Array, rows: list[int]) -> Array:
        device = self.program.device
        picked = self.program.buffer("picked", (len(rows), x.shape[1]), x.dtype)

        def copy_rows() -> None:
            for index, row in enumerate(rows):
                device.copy(picked[index], x[row])

        self.program.add("last tokens: copy", copy_rows)
        return picked

    def op(self, name: str, op: str, arrays: dict[str, Array], **sizes: Any) -> None:
        """Add an op, as the kernel that the planner picks for these sizes."""
        key = op, *sizes.items()
        if key not in self._ops:  # every layer asks the same
            filled: Shape = OPS[op].shape(sizes)
            self._ops[key] = self._planner.kernel(op, filled), filled
        variant, shape = self._ops[key]
        self._add_op(name, op, variant, arrays, shape)

    # The parts of a layer. A product's `inputs` are its x, and a LayerNorm's gain and shift if its prologue does that.

    def _normalize(self, norm: str, x: Array, reader: str) -> dict[str, Array]:
        """The inputs of the product `reader`, which multiplies the LayerNorm of x."""
        inputs = {"x": x, **self._gain_and_shift(norm)}
        return inputs if self._decoding and self._product(reader, inputs) else {"x": self.norm(norm, x)}

    def _qkv(self, layer: int, inputs: dict[str, Array], cached: dict[str, Array], B: int, T: int, S: int) -> Array:
        """A prompt's keys and values also go to the cache, after any guard. In a decode step, attention stores them."""
        name, H, D = f"{layer}.qkv", self._config.heads, self._config.head_size
        qkv = self._buffer("qkv", B * T, 3 * H * D)
        stores, is_guarded = bool(cached) and not self._decoding, layer in self._guarded_layers
        if stores and not is_guarded and (product := self._product(name, inputs, epilogue="kv_cache", T=T, S=S, D=D)):
            self._multiply(product, inputs, y=qkv, **cached)
            return qkv
        self._linear(name, inputs, qkv)
        if is_guarded:
            guard_keys(self.program, qkv)
        if stores:
            self.op("cache", "store_kv", {**cached, "qkv": qkv}, B=B, T=T, S=S, H=H, D=D)
        return qkv

    def _attend(
        self, qkv: Array, starts: Array, cached: dict[str, Array], texts: Texts | None, B: int, T: int, S: int
    ) -> Array:
        y = self._buffer("mixed", B * T, self._config.width)
        sizes = {"B": B, "T": T, "H": self._config.heads, "D": self._config.head_size}
        mask = {"window": self._planner.window, "sinks": self._planner.sinks}
        if self._decoding:
            arrays = {"y": y, **cached, "qkv": qkv, "starts": starts}
            self.op("attention", "decode_attention", arrays, S=S, **sizes, **mask)
        elif texts and texts.layout.kind == "packed":
            texts.add_packed_attention(self.program, y, qkv)
        else:
            if texts and texts.layout.kind == "padded":
                texts.add_padding_guard(self.program, qkv)
            self.op("attention", "attention", {"y": y, "qkv": qkv}, **sizes, **mask)
        return y

    def _activate(self, name: str, inputs: dict[str, Array]) -> Array:
        """The GELU of a linear layer."""
        config, exact = self._config, self._config.exact_gelu
        y = self._buffer("up", len(inputs["x"]), config.mlp_width)
        product = self._product(name, inputs, epilogue="exact_gelu" if exact else "gelu")
        if exact:
            variant = product.variant if product else self._planner.kernel("gelu")
            require_exact_gelu(variant, self._kernels.device, self._planner.precision, config.mlp_width, config.width)
        if product:
            self._multiply(product, inputs, y=y)
            return y
        activated = self._buffer("activated", *y.shape)
        self.op("gelu", "gelu", {"y": activated, "x": self._linear(name, inputs, y)}, N=y.size, exact=exact)
        return activated

    def _add(self, name: str, branch: Array, x: Array) -> None:
        """Add a linear layer of `branch` to the residual stream x."""
        if product := self._product(name, {"x": branch}, epilogue="residual"):
            self._multiply(product, {"x": branch}, y=x)
        else:
            y = self._linear(name, {"x": branch}, self._buffer(_role(name), *x.shape))
            self.op("residual", "residual", {"x": x, "branch": y}, N=x.size)

    def _add_and_normalize(self, name: str, branch: Array, x: Array, norm: str, reader: str) -> dict[str, Array]:
        """`_add` and then `_normalize`, in one kernel if the product can do both. A decode step is quicker with two."""
        form = {"epilogue": "residual_layernorm", "epsilon": self._config.epsilon}
        if not self._decoding and (product := self._product(name, {"x": branch}, logits=False, **form)):
            normed = self._buffer("normed", *x.shape)
            self._multiply(product, {"x": branch}, y=x, normed=normed, **self._gain_and_shift(norm))
            return {"x": normed}
        self._add(name, branch, x)
        return self._normalize(norm, x, reader)

    # Products, and the way into the program.

    def _linear(self, name: str, inputs: dict[str, Array], y: Array, logits: bool = False) -> Array:
        """y = x W^T + bias, with no epilogue."""
        product = self._product(name, inputs, logits=logits)
        assert product is not None
        self._multiply(product, inputs, y=y)
        return y

    def _product(self, name: str, inputs: dict[str, Array], logits: bool = False, **form: Any) -> _Product | None:
        """Ask the planner for a product's kernel. None means that it would not do this prologue or epilogue."""
        if "gain" in inputs:
            form |= {"prologue": "layernorm", "epsilon": self._config.epsilon}
        (M, K), N = inputs["x"].shape, len(self._weights[f"{name}.bias"])
        packing = self._packing(name)
        key = M, N, K, logits, packing, *form.items()
        if key not in self._products:  # every layer asks the same
            sizes = {"M": M, "N": N, "K": K, "logits": logits}
            op = self._planner.linear_op(OPS["matmul"].shape(sizes), self._decoding)
            if packing and op == "quantized_matvec":
                sizes |= {"BITS": packing.bits, "STRIPS": packing.strips}
            plain = OPS[op].shape(sizes)
            variant = self._planner.kernel(op, plain)
            self._products[key] = op, variant, self._planner.fused(op, variant, sizes | form) if form else plain
        op, variant, shape = self._products[key]
        return _Product(name, op, variant, shape) if shape else None

    def _multiply(self, product: _Product, inputs: dict[str, Array], **others: Array) -> None:
        (name, op, variant, shape), packing, overlap = product, self._packing(product.name), self._kernels.overlap
        w = self._weights[f"{name}.weight"]
        if variant is None:
            w = self._widened(w, packing)
        elif packing and op != "quantized_matvec":
            w = add_unpacking(self.program, self._config, self._planner.precision, w, packing)
            self._kernels.overlap = False  # a kernel that starts early loads its weights before it waits
        self._add_op(name, op, variant, inputs | {"w": w, "bias": self._weights[f"{name}.bias"]} | others, shape)
        self._kernels.overlap = overlap

    def _packing(self, name: str) -> Packing | None:
        bits = self._planner.precision.bits
        return packing_of(self._config, name, bits) if bits else None

    def _add_op(self, name: str, op: str, variant: Variant | None, arrays: dict[str, Array], shape: Shape) -> None:
        inner = {each: kernel for each in (variant.uses if variant else ()) if (kernel := self._planner.kernel(each))}
        if variant is None and "wte" in arrays:
            arrays = arrays | {"wte": self._widened(arrays["wte"])}
        add_op(
            self._kernels if variant else self.program,
            OPS[op],
            variant,
            self._planner.precision.name,
            arrays,
            shape,
            _role(name),
            inner,
        )

    def _gain_and_shift(self, norm: str) -> dict[str, Array]:
        return {"gain": self._weights[f"{norm}.gain"], "shift": self._weights[f"{norm}.bias"]}

    def _buffer(self, name: str, *shape: int) -> Array:
        return self.program.buffer(name, shape, self._planner.precision.activations)


def _gather_rows(picked: np.ndarray, x: np.ndarray, rows: np.ndarray, C: int) -> None:
    picked[...] = x[rows]


def _role(name: str) -> str:
    """The name without its layer's number."""
    return name.rpartition(".")[2]
