"""Time PyTorch on the lab's workloads, on the current GPU: the peers that every speed ratio is taken against.

`time_peers` runs this file in a process of its own, with the names of some PARTS. It prints one JSON line a figure.
The weights are random with GPT-2 124M's shapes, because a time does not depend on their values.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

LAYERS, HEADS, WIDTH, CONTEXT, VOCAB, PADDED_VOCAB = 12, 12, 768, 1024, 50257, 50304
PROMPT, NEW = 128, 256
DEVICE = "cuda"
HALF: dict[str, Any] = {"device": DEVICE, "dtype": torch.float16}

Cache = tuple[torch.Tensor, ...]  # one layer's keys and values


def report(name: str, us: float, **rates: float) -> None:
    machine = {"gpu": torch.cuda.get_device_name(), "pytorch": torch.__version__}
    print(json.dumps({"name": name, "microseconds": us, "rates": rates, **machine}), flush=True)


def median_us(run: Callable[[], object], repeats: int = 15, inner: int = 1) -> float:
    for _ in range(3):
        run()
    times = []
    for _ in range(repeats):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        for _ in range(inner):
            run()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / inner)
    return statistics.median(times)


def captured(run: Callable[[], object], times: int = 1) -> Callable[[], None]:
    """`run`, repeated `times` times, as one CUDA graph, so that Python's launch cost is left out."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            run()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(times):
            run()
    return graph.replay


def op_us(run: Callable[[], object]) -> float:
    return median_us(captured(run, 10)) / 10


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.ln1, self.ln2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.proj = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(
        self,
        x: torch.Tensor,
        cache: Cache | None = None,
        position: torch.Tensor | None = None,
        mask: torch.Tensor | None = None,
    ) -> torch.Tensor:
        batch, length, _ = x.shape
        q, k, v = self.qkv(self.ln1(x)).view(batch, length, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        if cache is None:
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            assert position is not None and mask is not None
            keys, values = cache
            keys[:, :, position], values[:, :, position] = k, v
            # Spelled out, so that Inductor turns it into reductions: faster than SDPA for one query.
            scores = (q.float() * keys).sum(-1).mul(q.shape[-1] ** -0.5).masked_fill(~mask, -torch.inf)
            y = (scores.softmax(-1)[..., None] * values).sum(-2).to(x.dtype)[:, :, None]
        x = x + self.proj(y.transpose(1, 2).reshape(batch, length, WIDTH))
        return x + self.down(F.gelu(self.up(self.ln2(x)), approximate="tanh"))


class Lean(nn.Module):
    """GPT-2 written the way gpt-fast writes Llama: static cache, padded vocabulary, no Python in the loop."""

    def __init__(self) -> None:
        super().__init__()
        self.wte, self.wpe = nn.Embedding(PADDED_VOCAB, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks, self.ln = nn.ModuleList(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH)
        nn.init.normal_(self.wte.weight, std=0.02)
        nn.init.normal_(self.wpe.weight, std=0.02)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.wte(tokens) + self.wpe.weight[: tokens.shape[1]]
        for block in self.blocks:
            x = block(x)
        return F.linear(self.ln(x), self.wte.weight)

    def step(self, token: torch.Tensor, position: torch.Tensor, caches: list[Cache]) -> torch.Tensor:
        mask = torch.arange(caches[0][0].shape[2], device=token.device) <= position
        x = self.wte(token) + self.wpe(position)
        for block, cache in zip(self.blocks, caches):  # noqa: B905  (torch.compile traces this loop)
            x = block(x, cache, position, mask)
        return F.linear(self.ln(x), self.wte.weight)[..., :VOCAB].argmax(-1)


def ceilings() -> None:
    a = torch.randn(2**30, **HALF)
    b = torch.empty_like(a)
    us = median_us(lambda: b.copy_(a))
    report("ceiling/copy", us, gb_s=2 * a.nbytes / us / 1e3)
    m = torch.randn(8192, 8192, **HALF)
    us = median_us(lambda: m @ m)
    report("ceiling/matmul fp16 8192", us, tflops=2 * 8192**3 / us / 1e6)


def ops() -> None:
    rows = 4 * CONTEXT
    layer = [("qkv", 2304, 768), ("proj", 768, 768), ("up", 3072, 768), ("down", 768, 3072)]
    for name, n, k in [*layer, ("head", PADDED_VOCAB, 768)]:
        x, w, b = torch.randn(rows, k, **HALF), torch.randn(n, k, **HALF) * 0.02, torch.randn(n, **HALF)
        us = op_us(partial(F.linear, x, w, None if name == "head" else b))
        report(f"cublas/{name} {rows}x{n}x{k}", us, tflops=2 * rows * n * k / us / 1e6)
    queries, keys, values = torch.randn(3, 4, HEADS, CONTEXT, 64, **HALF)
    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION):
        with sdpa_kernel(backend):
            us = op_us(lambda: F.scaled_dot_product_attention(queries, keys, values, is_causal=True))
        report(f"sdpa/{backend.name}", us, tflops=2 * 4 * HEADS * CONTEXT**2 * 64 / us / 1e6)
    logits, targets = torch.randn(rows, VOCAB, **HALF), torch.randint(VOCAB, (rows,), device=DEVICE)
    report("torch/cross_entropy", op_us(lambda: F.cross_entropy(logits, targets)))
    p = torch.randn(124_439_808, device=DEVICE, requires_grad=True)
    p.grad = torch.randn_like(p)
    us = median_us(torch.optim.AdamW([p], fused=True).step)
    report("torch/fused adamw", us, gb_s=7 * p.nbytes / us / 1e3)


@torch.no_grad()
def hf() -> None:
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config()).to(**HALF).eval()
    tokens = torch.randint(VOCAB, (4, CONTEXT), device=DEVICE)
    report("hf/prefill 4x1024", median_us(lambda: model(tokens, use_cache=False)))
    for batch in (1, 32):
        prompt = torch.randint(VOCAB, (batch, PROMPT), device=DEVICE)
        times = []
        for _ in range(3):
            start = time.perf_counter()
            model.generate(
                prompt,
                attention_mask=torch.ones_like(prompt),
                do_sample=False,
                min_new_tokens=NEW,
                max_new_tokens=NEW,
                pad_token_id=0,
            )
            torch.cuda.synchronize()
            times.append((time.perf_counter() - start) * 1e6 / NEW)
        report(f"hf/decode batch {batch}", min(times), tokens_s=batch * 1e6 / min(times))


@torch.no_grad()
def lean(label: str, prepare: Callable[[Callable], Callable]) -> None:
    model = Lean().to(**HALF).eval()
    forward, step = prepare(model.forward), prepare(model.step)
    tokens = torch.randint(VOCAB, (4, CONTEXT), device=DEVICE)
    report(f"{label}/prefill 4x1024", median_us(captured(lambda: forward(tokens))))
    for batch in (1, 32):
        us = decode_us(step, batch)
        report(f"{label}/decode batch {batch}", us, tokens_s=batch * 1e6 / us)


def decode_us(step: Callable, batch: int) -> float:
    caches = [tuple(torch.randn(batch, HEADS, PROMPT + NEW, 64, **HALF) for _ in "kv") for _ in range(LAYERS)]
    token = torch.randint(VOCAB, (batch, 1), device=DEVICE)
    position = torch.tensor([PROMPT], device=DEVICE)

    def advance() -> None:
        token.copy_(step(token, position, caches))
        position.add_(1)

    replay = captured(advance)

    def generate() -> None:
        position.fill_(PROMPT)
        for _ in range(NEW):
            replay()

    return median_us(generate, repeats=5) / NEW


def compiled() -> None:
    torch._inductor.config.coordinate_descent_tuning = True
    lean("compile+graph", lambda f: torch.compile(f, fullgraph=True, dynamic=False))


PARTS = {"ceilings": ceilings, "ops": ops, "hf": hf, "graph": lambda: lean("graph", lambda f: f), "compile": compiled}

if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit(f"PyTorch {torch.__version__} sees no GPU. Run on an NVIDIA GPU, with a CUDA build of PyTorch.")
    for part in sys.argv[1:]:
        PARTS[part]()
