"""Races in global memory and missing fences, and the sound hand-offs that must not be mistaken for them."""

import numpy as np
import pytest

from gpt2lab.emulator.faults import KernelFaultError

PRELUDE = r"""
#define RELEASE(to, value) asm volatile("st.release.gpu.u32 [%0], %1;" :: "l"(&to), "r"(value) : "memory")
__device__ int acquire(int& from) {
  int value; asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(value) : "l"(&from) : "memory"); return value;
}
KERNEL(int* y, int* data, int* flags, int n) {
  __shared__ int a[1024];
  __shared__ volatile int ready;
  volatile int* flag = flags;
  int t = threadIdx.x, b = blockIdx.x, i = b * blockDim.x + t, last = gridDim.x - 1;
"""
SUM = "{ int sum = 0; for (int k = 0; k <= last; ++k) sum += data[k * blockDim.x + t]; y[t] = sum; }"
COUNTED = "__syncthreads_or(t == 0 && atomicAdd(flags, 1) == last)"


@pytest.fixture(params=[(3, 64), (40, 1024)], ids=["one batch", "two batches"])
def run(launch, request):
    """Runs statements, each on its own line. data counts from 0, and n is 1."""

    def run(statements):
        grid, block = request.param
        y, data = np.zeros(grid * block, np.int32), np.arange(grid * block + 1, dtype=np.int32)
        source = PRELUDE + "\n".join(statement.lstrip("!?") for statement in statements) + "\n}"
        launch(source, grid, block, y, data, np.zeros(grid, np.int32), np.int32(1), count=False)

    return run


RACE, FENCE = "global-memory race", "missing fence"
# The kind, words of the message, and statements. "!" marks the later access, and "?" the earlier.
FAULTS = {
    "a lost update": (RACE, "atomicAdd", ["!y[t % 2] += n;"]),
    "every block does all the work": (RACE, "another block", ["!data[t] += n;"]),
    "different values": (RACE, "one owner", ["!y[0] = b;"]),
    "different values from two lines": (
        RACE,
        "another block",
        ["?if (i == 0) *y = 1;", "__syncthreads();", "!if (b == last && t == 0) *y = 2;"],
    ),
    "a neighbour in place": (
        RACE,
        "Blocks run in any order",
        ["?int v = data[i + n];", "__syncthreads();", "!data[i] = v;"],
    ),
    "within a block": (RACE, "Put __syncthreads()", ["?data[i] = n;", "!y[i] = data[i ^ 32 * n];"]),
    "within a warp": (RACE, "Put __syncwarp() or", ["?data[i] = n;", "!y[i] = data[i ^ n];"]),
    "a warp barrier across warps": (
        RACE,
        "Put __syncthreads()",
        ["?data[i] = n;", "__syncwarp();", "!y[i] = data[i ^ 32 * n];"],
    ),
    "a block barrier across blocks": (
        RACE,
        "another block",
        ["?data[i] = n;", "__syncthreads();", f"!if (b == last) {SUM}"],
    ),
    "volatile data": (RACE, "__syncthreads()", ["volatile int* v = data;", "?v[i] = n;", "!y[i] = v[i ^ 32];"]),
    "a read beside atomics": (RACE, "updates", ["?atomicAdd(data, 1);", "!y[i] = data[n - 1];"]),
    "clearing beside atomics": (
        RACE,
        "another block",
        ["?if (i == 0) *y = 0;", "__syncthreads();", "!atomicAdd(y, 1);"],
    ),
    "an atomic of block scope": (RACE, "block scope", ["!atomicAdd_block(y, 1);"]),
    "half a word": (RACE, "argument 1", ["?((short*)data)[2 * i + 1] = n;", "!y[i] = data[i ^ 32 * n];"]),
    "no fence": (FENCE, "Put __threadfence()", ["?data[i] = n;", "__syncthreads();", f"!if ({COUNTED}) {SUM}"]),
    "a fence too early": (
        FENCE,
        "Put __threadfence()",
        ["__threadfence();", "?data[i] = n;", "__syncthreads();", f"!if ({COUNTED}) {SUM}"],
    ),
    "a block's fence": (
        FENCE,
        "only its own block",
        ["?data[i] = n;", "__threadfence_block(); __syncthreads();", f"!if ({COUNTED}) {SUM}"],
    ),
    "no barrier before the count": (
        RACE,
        "before the flag is set",
        ["?data[i] = n;", "__threadfence();", f"!if ({COUNTED}) {SUM}"],
    ),
    "the last block but one": (
        RACE,
        "another block",
        ["?data[i] = n;", "__threadfence(); __syncthreads();", f"!if ({COUNTED.replace('last', 'last - 1')}) {SUM}"],
    ),
    "a volatile flag with no fence": (
        FENCE,
        "release",
        ["?if (i == 0) { data[5] = n; *flag = 1; }", "!if (b == last) { while (!*flag); y[i] = data[5]; }"],
    ),
    "a lock with no fence": (
        FENCE,
        "__threadfence()",
        ["if (t == 0) { while (atomicCAS(flags, 0, 1));", "!*y += 1;", "atomicExch(flags, 0); }"],
    ),
    "a ticket that is only stored": (
        RACE,
        "another block",
        [
            "?if (t == 0) { data[b] = n; __threadfence(); y[1 + b] = atomicAdd(flags, 1); }",
            "!if (t == 0 && b == last) { __threadfence(); *y = data[0]; }",
        ],
    ),
    "a lock that is taken with no fence": (
        FENCE,
        "L1 may have kept",
        ["!if (t == 0) { while (atomicCAS(flags, 0, 1)); *y += 1; __threadfence(); atomicExch(flags, 0); }"],
    ),
    "no fence before a second read": (
        FENCE,
        "L1 may have kept",
        [
            "if (b == last) y[i] = data[t];",
            "__syncthreads(); if (b == last && t == 0) RELEASE(flags[1], 1);",
            "?if (i == 0) { while (!acquire(flags[1])); data[5] = n; RELEASE(*flags, 1); }",
            "if (b == last && t == 0) while (!*flag);",
            "!__syncthreads(); if (b == last) y[i] += data[5];",
        ],
    ),
    "the read-only cache": (
        "stale read",
        "plain pointer",
        ["?data[i] = n;", "__syncthreads();", "!y[i] = __ldg(data + (i ^ 32));"],
    ),
    "a shared flag with no fence": (
        FENCE,
        "__threadfence_block()",
        [
            "if (t == 0) ready = 0; __syncthreads();",
            "?if (t == 0) { a[n] = n; ready = 1; }",
            "!if (t >= 32) { while (!ready); y[i] = a[n]; }",
        ],
    ),
    "half a warp's barrier": (
        "shared-memory race",
        "__syncwarp()",
        ["?a[t] = n;", "__syncwarp(t & 16 ? 0xffff0000 : 0xffff);", "!y[i] = a[t ^ 16];"],
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_race_is_named_with_both_lines_and_fitting_advice(run, name):
    kind, words, statements = FAULTS[name]
    with pytest.raises(KernelFaultError) as caught:
        run(statements)
    message = str(caught.value)
    assert caught.value.kind == kind
    assert words in message and "The other is thread" in message
    for statement in statements:
        assert statement[0] not in "!?" or statement[1:] in message


SOUND = {
    "atomics": ["atomicAdd(y + t % 3, 1); atomicMax(y, t);"],
    "equal values": ["y[t] = n;", "if (b == last) y[t ^ 32] = n;"],
    "a barrier": ["data[i] = n; __syncthreads(); y[i] = data[i ^ 32 * n]; __syncthreads(); data[i] = t;"],
    "a warp barrier": ["data[i] = n; __syncwarp(); y[i] = data[i ^ n];"],
    "a half-warp's barrier": ["a[t] = n; __syncwarp(t & 16 ? 0xffff0000 : 0xffff); y[i] = a[t ^ 8];"],
    "a read whose value is dropped": [
        "int v = data[i ^ 32 * n], w = data[i];",
        'asm volatile("" :: "r"(v));',
        "data[i] = t < 2000 * n ? w + 1 : v;",
    ],
    "a volatile read that nothing uses": ["*flag; if (t == 0) atomicAdd(flags, 1); *flag;"],
    "every thread fences": [
        "data[i] = n; __threadfence(); __syncthreads();",
        f"if ({COUNTED}) {{ __threadfence(); {SUM} }}",
    ],
    "one thread fences for all": [
        "data[i] = n; __syncthreads(); if (t == 0) __threadfence();",
        f"if ({COUNTED}) {SUM}",
    ],
    "the last block clears the count": [
        "data[i] = n; __threadfence(); __syncthreads();",
        f"if ({COUNTED}) {{ {SUM} if (t == 0) *flags = 0; }}",
    ],
    "a ticket by shuffle": [
        "if (t >= 32) return; data[i] = n; __threadfence(); __syncwarp();",
        "int ticket = t == 0 ? atomicAdd(flags, 1) : 0;",
        f"if (__shfl_sync(~0u, ticket, 0) == last) {SUM}",
    ],
    "a volatile flag": [
        "if (b == last && t == 0) { data[5] = n; __threadfence(); *flag = 1; }",
        "if (b == 0) { while (!*flag); y[i] = data[5]; }",
    ],
    "loads that pass L1 by": [
        "if (i == 0) { data[5] = n; __threadfence(); *flag = 1; }",
        "if (b == last) { while (!*flag); y[i] = __ldcg(data + 5) + ((volatile int*)data)[5]; }",
    ],
    "a ticket by way of global memory": [
        "data[i] = n; __threadfence(); __syncthreads();",
        "if (t == 0) y[i + 1] = atomicAdd(flags, 1);",
        "__syncthreads(); if (t == 2 && y[i - 1] == last) y[i] = data[0] + data[last * blockDim.x];",
    ],
    "release and acquire": [
        "if (i == 0) { data[5] = n; RELEASE(*flags, 1); }",
        "if (b > 0) { while (!acquire(*flags)); y[i] = data[5]; }",
    ],
    "a chain of blocks": [
        "if (t == 0) { if (b) while (!flag[b - 1]);",
        "data[b + 1] = data[b] + data[1] * !!b; __threadfence(); flag[b] = 1; }",
    ],
    "a lock": [
        "if (t == 0) { while (atomicCAS(flags, 0, 1)); __threadfence();",
        "*y += 1; __threadfence(); atomicExch(flags, 0); }",
    ],
    "a loop around atomicCAS": [
        "if (t < 2) { int old = *y, seen;",
        "do { seen = old; old = atomicCAS(y, seen, seen + 2); } while (old != seen); }",
    ],
    "a barrier for the grid": [
        "for (int round = 1; round < 3 * n; ++round) {",
        "int* to = round & 1 ? y : data;",
        "to[i] = (round & 1 ? data : y)[(i + blockDim.x) % (gridDim.x * blockDim.x)];",
        "__syncthreads();",
        "if (t == 0) { __threadfence(); atomicAdd(flags, 1); while (*flag < round * gridDim.x); __threadfence(); }",
        "__syncthreads(); }",
    ],
    "a shared flag": [
        "if (t == 0) ready = 0; __syncthreads();",
        "if (t == 0) { a[n] = n; __threadfence_block(); ready = 1; }",
        "if (t >= 32) { while (!ready); y[i] = a[n]; }",
    ],
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_kernel_is_not_reported(run, name):
    assert run(SOUND[name]) is None


def test_syncwarp_is_not_offered_where_a_later_round_crosses_warps(run):
    tree = "for (int d = n; d < blockDim.x; d *= 2) if (t % (2 * d) == 0) a[t] += a[t + d];"
    with pytest.raises(KernelFaultError, match=r"Put __syncthreads\(\)"):
        run(["a[t] = data[i]; __syncthreads();", tree, "if (t == 0) y[b] = a[0];"])


def test_views_of_one_array_race_with_each_other(launch):
    x = np.arange(65, dtype=np.int32)
    with pytest.raises(KernelFaultError, match="Global-memory race"):
        launch("KERNEL(int* y, const int* x) { y[threadIdx.x] = x[threadIdx.x]; }", 1, 64, x[:-1], x[1:])


def test_a_harmless_race_leaves_one_result_and_prints_once(launch, capsys):
    source = """KERNEL(int* y, int n) {
      int t = threadIdx.x, old = ((volatile int*)y)[min(t, n - 1)];
      if (t < n) y[t] = old + 1;
      if (t == 0) printf("once");
    }"""
    y = np.zeros(40, np.int32)
    launch(source, 1, 64, y, np.int32(40))
    assert y.tolist() == [1] * 40 and capsys.readouterr().out == "once"
