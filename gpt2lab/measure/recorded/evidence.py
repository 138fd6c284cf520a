"""What a recording holds: every op's ladder, and the cases that show what each optimization does."""

from dataclasses import dataclass

from gpt2lab.measure.kernel.case import Case, ShapeLike, case_for
from gpt2lab.measure.results import Grid
from gpt2lab.ops.call import why_not_at
from gpt2lab.ops.catalogue import OPS, variant
from gpt2lab.ops.op import Op
from gpt2lab.ops.variant import Variant

# (preset, phase, batch, tokens). The baseline takes seconds for 4 x 1024, and a timeline runs it many times.
TIMELINES = (
    ("baseline", "prefill", 1, 256),
    ("fastest", "prefill", 1, 256),
    ("fastest", "prefill", 4, 1024),
    ("unfused", "prefill", 4, 1024),
    ("mma.sync", "prefill", 4, 1024),
    ("fastest", "decode", 1, 256),
    ("graph", "decode", 1, 256),
)
MASKS = ((None, 0), (512, 0), (512, 4), (128, 0), (128, 1), (128, 4), (32, 0), (32, 4))  # window and sinks
PERPLEXITY_TOKENS = 4096

_ON_THE_HEAD = ("pipelined", "rasterized", "wgmma", "cublas")  # a check of its 200 million logits takes a second


@dataclass(frozen=True)
class Exhibit:
    """One table of evidence. Every case is timed; `counters` and `code` name what else is recorded and shown."""

    title: str
    cases: tuple[Case, ...]
    speed: tuple[str, ...] = ()
    counters: tuple[str, ...] = ()
    code: tuple[str, ...] = ()
    sums: tuple[tuple[Case, ...], ...] = ()  # rows that add up several cases


def ladder(op: Op) -> list[Case]:
    """Each variant at each real shape in its default precision, and at the first shape in float32 too."""
    cases = []
    for index, name in enumerate(op.real_shapes):
        head = op.name == "matmul" and name == "head"
        for each in op.variants:
            if why_not_at(each, op.shape(name)) or (head and each.name not in _ON_THE_HEAD):
                continue
            cases.append(case_for(each, name))
            if index == 0 and len(each.precisions) > 1 and op.name != "classifier":  # which has the head's logits
                cases.append(case_for(each, name, "float32"))
    return cases


def rungs(op: Op) -> list[Case]:
    """One case a variant, which is counted as well as timed. Banks are 4 bytes wide, so matmul's are in float32."""
    wide = op.name == "matmul"
    return [case_for(each, None, "float32" if wide and _is_plain(each) else None) for each in op.variants]


def exhibits() -> list[Exhibit]:
    return [
        *_memory_exhibits(),
        *_matmul_exhibits(),
        *_wgmma_exhibits(),
        *_attention_exhibits(),
        *_bandwidth_exhibits(),
    ]


def sweeps() -> list[tuple[Case, Grid]]:
    """A few dozen configurations at most in each."""
    return [
        (_case("layernorm/block"), {"THREADS": (32, 64, 128, 256, 512, 1024)}),
        (_case("layernorm/warp"), {"WARPS": (1, 2, 4, 8)}),
        (_case("softmax/online"), {"WARPS": (1, 2, 4, 8, 16)}),
        (_case("adamw/naive"), {"THREADS": (128, 256, 512, 1024)}),
        (_case("adamw/vector"), {"THREADS": (128, 256, 512, 1024)}),
        (_case("gelu/vector"), {"THREADS": (128, 256, 512, 1024), "PACKS": (1, 2, 4)}),
        (_case("classifier/block"), {"THREADS": (128, 256, 512, 1024)}),
        (_case("matmul/padded", precision="float32"), {"TILE": (16, 32), "UNROLL": (1, 2, 4, 8, 32)}),
        (_case("matmul/register", precision="float32"), {"UNROLL": (1, 4, 8, 16)}),
        (
            _case("matmul/register", precision="float32"),
            {"BLOCK_M": (64, 128), "BLOCK_N": (64, 128), "THREAD_M": (4, 8)},
        ),
        (_case("matmul/pipelined"), {"BLOCK_M": (64, 128, 256), "BLOCK_N": (64, 96, 128, 192), "STAGES": (2, 3)}),
        (_case("matmul/cutlass"), {"BLOCK_N": (64, 128), "WARP_M": (32, 64), "INSTRUCTION_K": (8, 16)}),
        (_case("matmul/wgmma"), {"BLOCK_M": (64, 128), "BLOCK_N": (64, 128, 192, 256)}),
        (_case("attention/flash"), {"WARPS": (4, 8), "ROW_TILES": (1, 2), "KEYS": (32, 64, 128)}),
        (_case("matvec/batched", "up, batch 32"), {"WARPS": (4, 8, 12), "COLUMN_TILES": (1, 2, 4)}),
        (_case("decode_attention/split"), {"KEYS": (128, 256, 512), "THREADS": (128, 256, 512)}),
    ]


def _is_plain(each: Variant) -> bool:
    return "float32" in each.precisions and each.source is not None


def _case(
    name: str,
    shape: ShapeLike | None = None,
    precision: str | None = None,
    alignment: int | None = None,
    **settings: int,
) -> Case:
    return case_for(variant(*name.split("/")), shape, precision, alignment).with_settings(settings)


def _memory_exhibits() -> list[Exhibit]:
    def wide(name: str, **settings: int) -> Case:
        return _case(name, None, "float32", None, **settings)

    return [
        Exhibit(
            "Padding and swizzling",
            (
                wide("matmul/tiled"),
                *(wide("matmul/padded", PAD=pad) for pad in (1, 2, 4, 8, 16)),
                wide("matmul/swizzled"),
            ),
            counters=("shared load wavefronts", "bank conflicts", "achieved occupancy"),
            code=("shared bytes", "occupancy", "instructions"),
        ),
        Exhibit(
            "`__restrict__` and constant memory",
            (wide("matmul/naive"), wide("matmul/restrict"), _case("layernorm/warp"), _case("layernorm/constant")),
            counters=("load sectors",),
            code=("loads in the PTX", "instructions", "registers"),
        ),
        Exhibit(
            "Alignment",
            tuple(
                _case(name, None, "float32", alignment)
                for name in ("residual/naive", "layernorm/block")
                for alignment in (4, 32, 128, 256)
            ),
            speed=("GB/s",),
            counters=("load sectors", "store sectors"),
        ),
    ]


def _matmul_exhibits() -> list[Exhibit]:
    fused = {**OPS["matmul"].real_shapes["up"], "epilogue": "gelu"}
    unfused = [(_case(name), _case("gelu/vector")) for name in ("matmul/cutlass", "matmul/pipelined")]
    narrow = [(128, 768, 12288), (128, 768, 3072), (1024, 768, 3072), (4096, 768, 3072)]
    return [
        Exhibit(
            "cp.async, by stages",
            (_case("matmul/mma"), *(_case("matmul/pipelined", STAGES=stages) for stages in (2, 3, 4, 5))),
            speed=("TFLOP/s",),
            counters=("waits for memory", "waits at barriers"),
            code=("registers", "shared bytes", "occupancy"),
        ),
        Exhibit(
            "Split-K",
            tuple(_case(name, shape) for shape in narrow for name in ("matmul/pipelined", "matmul/split_k")),
            speed=("TFLOP/s",),
            code=("waves",),
        ),
        Exhibit(
            "Split-K by the number of parts, and the yardstick at its shapes",
            (
                *(_case("matmul/split_k", narrow[0], SPLITS=splits) for splits in (2, 4, 8, 16)),
                *(_case("matmul/cublas", shape) for shape in narrow),
            ),
            speed=("TFLOP/s",),
        ),
        Exhibit(
            "Block rasterization, where W outgrows L2",
            (_case("matmul/pipelined", "head"), *(_case("matmul/rasterized", "head", GROUP=n) for n in (4, 16, 32))),
            speed=("TFLOP/s",),
            counters=("L2 hit rate", "DRAM MB read", "DRAM MB written"),
        ),
        Exhibit(
            "GELU in the epilogue, against a kernel of its own",
            (_case("matmul/cutlass", fused), _case("matmul/pipelined", fused)),
            counters=("launches", "DRAM MB read", "DRAM MB written"),
            sums=tuple(unfused),
        ),
    ]


def _wgmma_exhibits() -> list[Exhibit]:
    settings = {"BLOCK_N": 128, "STAGES": 1, "CONSUMERS": 1, "PERSISTENT": 0, "PINGPONG": 0, "CLUSTER": 1}
    steps = [_case("matmul/wgmma").with_settings(settings)]
    for step in {"STAGES": 0}, {"CONSUMERS": 2, "BLOCK_N": 0}, {"PERSISTENT": 1}, {"PINGPONG": 1}, {"CLUSTER": 2}:
        steps.append(steps[-1].with_settings(step))

    shapes = OPS["matmul"].real_shapes
    epilogues = {"up": "gelu", "proj": "residual", "down": "residual"}
    return [
        Exhibit("wgmma, step by step", (*steps, _case("matmul/cublas")), speed=("TFLOP/s",), code=("registers",)),
        Exhibit(
            "Multicast, where W outgrows L2",
            (_case("matmul/wgmma", "head", CLUSTER=1), _case("matmul/wgmma", "head")),
            speed=("TFLOP/s",),
        ),
        Exhibit(
            "wgmma's epilogues, against cuBLAS and a kernel of their own",
            tuple(_case("matmul/wgmma", {**shapes[name], "epilogue": then}) for name, then in epilogues.items()),
            sums=tuple(
                (_case("matmul/cublas", name), _case(f"{then}/vector", (shapes[name]["M"] * shapes[name]["N"],)))
                for name, then in epilogues.items()
            ),
        ),
    ]


def _attention_exhibits() -> list[Exhibit]:
    window = {"B": 1, "H": 12, "D": 64, "window": 128, "sinks": 4}
    return [
        Exhibit(
            "Flash attention, as T grows",
            tuple(
                _case(f"attention/{name}", (1, T, 2, 64))
                for T in (512, 1024, 2048, 4096, 8192)
                for name in ("naive", "flash_simt", "flash")
            ),
            speed=("TFLOP/s", "scratch MB"),
        ),
        Exhibit(
            "Windowed attention, as T grows",
            tuple(
                _case(f"attention/{name}", {**window, "T": T})
                for name in ("flash_simt", "flash")
                for T in (512, 1024, 2048, 4096)
            ),
            speed=("us for 1,000 tokens",),
        ),
        Exhibit(
            "The same heads with no window",
            tuple(_case("attention/flash", (1, T, 12, 64)) for T in (512, 1024, 2048, 4096)),
            speed=("us for 1,000 tokens",),
        ),
        Exhibit(
            "The loads that a window saves",
            tuple(_case(f"attention/{name}", at) for name in ("flash_simt", "flash") for at in ("prefill", "windowed")),
            counters=("load sectors",),
        ),
        Exhibit(
            "Attention on Hopper, with each idea undone",
            tuple(
                _case("attention/flash_hopper").with_settings(undone)
                for undone in ({}, {"OVERLAP": 0}, {"SLACK": 0}, {"BLOCKS": 2}, {"BLOCKS": 1})
            ),
            speed=("TFLOP/s",),
        ),
        Exhibit(
            "Attention on Hopper, for one short or ragged prompt",
            tuple(
                _case(f"attention/{name}", (1, T, 12, 64))
                for T in (1, 17, 128, 1000)
                for name in ("flash", "flash_hopper")
            ),
        ),
        Exhibit(
            "What the sinks cost",
            tuple(_case("attention/flash", {**window, "B": 4, "T": 1024, "sinks": sinks}) for sinks in (0, 4)),
        ),
    ]


def _bandwidth_exhibits() -> list[Exhibit]:
    tail = {"N": OPS["adamw"].real_shapes["beyond L2"]["N"] + 3}
    return [
        Exhibit(
            "The fused classifier, with gradients",
            (
                _case("classifier/unfused", "gradients"),
                _case("classifier/warp", "gradients"),
                *(_case("classifier/block", "gradients", THREADS=threads) for threads in (128, 256, 512, 1024)),
            ),
            speed=("% of copy",),
            counters=("DRAM MB read", "DRAM MB written", "L2 hit rate"),
        ),
        Exhibit(
            "AdamW",
            (*(_case(f"adamw/{name}") for name in ("naive", "lerp", "vector")), _case("adamw/vector", tail)),
            speed=("GB/s", "% of copy", "% of theory"),
            code=("instructions", "registers", "loads in the PTX"),
        ),
        Exhibit(
            "AdamW, where its arrays fit in L2",
            tuple(_case(f"adamw/{name}", (1 << 20,)) for name in ("naive", "lerp", "vector")),
            speed=("GB/s", "% of copy"),
            counters=("DRAM MB read", "DRAM MB written", "achieved occupancy"),
        ),
    ]
