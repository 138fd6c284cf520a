"""A planted example of each fault, and beside it the sound kernels that must not be mistaken for one."""

import numpy as np
import pytest

from gpt2lab.emulator.faults import KernelFaultError
from gpt2lab.emulator.kernel import EmulatedKernel
from gpt2lab.errors import KernelError, NotEmulatedError, TooLargeError

PRELUDE = """
#define COPY(to, from) asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" \\
    :: "r"(unsigned(__cvta_generic_to_shared(&to))), "l"(&from) : "memory")
#define COMMIT() asm volatile("cp.async.commit_group;" ::: "memory")
#define WAIT(groups) asm volatile("cp.async.wait_group " #groups ";" ::: "memory")
KERNEL(int* y, const int* x, int n) {
  __shared__ int a[64], b[64];
  int t = threadIdx.x;
"""


@pytest.fixture
def run(launch):
    """Runs statements, each on its own line, in a block of 64 threads. x counts from 0 to 127, and n is 1."""

    def run(*statements, grid=1, **options):
        x, y = np.arange(128, dtype=np.int32), np.zeros(128, np.int32)
        x.flags.writeable = False
        launch(PRELUDE + "\n".join(statements) + "\n}", grid, 64, y, x, np.int32(1), **options)
        return y

    return run


FILL = "a[t] = b[t] = x[t]; __syncthreads();"
# The kind, the thread or None for any, words of the message, and statements of which "!" marks the one at fault.
FAULTS = {
    "past a global array": ("out of bounds", 63, "byte 512 of global array argument 1", ["!y[t] = x[t + 65];"]),
    "before a global array": ("out of bounds", 0, "writes 4 bytes at byte -4", ["!y[t - n] = 1;"]),
    "a null pointer": ("out of bounds", 0, "null", ["!y[t] = *(int*)(size_t)(n - 1);"]),
    "into the next shared array": ("out of bounds", 63, "shared array a,", [FILL, "!y[t] = a[t + n] + b[t];"]),
    "dynamic shared memory": ("out of bounds", 0, "has 0 bytes", ["extern __shared__ int c[];", "!c[t] = 1;"]),
    "a local array": ("out of bounds", 9, "local", ["int c[9] = {};", "c[n] = 1;", "!y[t] = c[t];"]),
    "a wide load": ("misaligned access", 0, "4 past a multiple of 8", ["!y[t] = ((long long*)(x + n))[t / 2] % 7;"]),
    "a read-only array": ("read-only write", 0, "argument 1", ["!const_cast<int*>(x)[t] = 1;"]),
    "read after write": ("shared-memory race", None, "reads", ["a[t] = x[t];", "!y[t] = a[63 - t];"]),
    "write after read": (
        "shared-memory race",
        None,
        "writes",
        [FILL, "int v = a[63 - t];", "!a[t] = v;", "y[t] = a[t];"],
    ),
    "two writers": ("shared-memory race", None, "writes", ["!a[t / 2] = t;", "__syncthreads();", "y[t] = a[t];"]),
    "within a warp": ("shared-memory race", None, "__syncwarp", ["a[t] = x[t];", "!y[t] = a[t ^ 1];"]),
    "across warps": ("shared-memory race", None, "array a", ["a[t] = x[t];", "__syncwarp();", "!y[t] = a[t ^ 32];"]),
    "with an atomic": ("shared-memory race", None, "array a", [FILL, "atomicAdd(a, 1);", "!y[t] = a[n - 1];"]),
    "half a word": ("shared-memory race", None, "array a", ["((short*)a)[t] = x[t];", "!y[t] = a[t / 2];"]),
    "no wait": (
        "missing cp.async wait",
        0,
        "array a",
        ["COPY(a[t], x[t]); COMMIT(); __syncthreads();", "!y[t] = a[t];"],
    ),
    "no commit": ("missing cp.async wait", 0, "array a", ["COPY(a[t], x[t]); WAIT(0);", "!y[t] = a[t];"]),
    "too short a wait": (
        "missing cp.async wait",
        0,
        "array b",
        ["COPY(a[t], x[t]); COMMIT(); COPY(b[t], x[t]); COMMIT(); WAIT(1);", "y[t] = a[t];", "!y[t] += b[t];"],
    ),
    "a wait after the barrier": (
        "shared-memory race",
        None,
        "array a",
        ["COPY(a[t], x[t]); COMMIT(); __syncthreads(); WAIT(0);", "!y[t] = a[63 - t];"],
    ),
    "a skipped barrier": (
        "divergent barrier",
        0,
        "thread (16, 0, 0)",
        ["if (t < 16)", "!__syncthreads();", "y[t] = 1;"],
    ),
    "two barriers": (
        "divergent barrier",
        0,
        "somewhere else",
        ["if (t < 32) { y[t] = 1;", "!__syncthreads();", "y[t + 64] = 1; } else __syncthreads_or(t);"],
    ),
    "half a shuffle": (
        "divergent barrier",
        0,
        "lane of its warp",
        ["if (t < 16)", "!y[t] = __shfl_down_sync(~0u, t, 1);", "__syncthreads();"],
    ),
    "a flag that nobody sets": ("deadlock", 0, "no running thread", ["!while (*(volatile int*)y == 0) {}"]),
    "a loop with no end": ("endless loop", 0, "laps", ["!for (int i = 0; i != n; i += 2) y[t] += x[i & 63];"]),
    "assert": ("trap", 7, "assertion failed", ["!assert(x[t] != 7);"]),
    "trap": ("trap", 5, "stopped itself", ["!if (x[t] == 5) __trap();"]),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_named_with_its_line_and_thread(run, name):
    kind, thread, words, statements = FAULTS[name]
    marked = next(index for index, statement in enumerate(statements) if statement[0] == "!")
    line = PRELUDE.count("\n") + 1 + marked
    with pytest.raises(KernelFaultError) as caught:
        run(*(statement.removeprefix("!") for statement in statements), patience=0.3)
    fault = caught.value
    assert (fault.kind, fault.location.file, fault.location.line) == (kind, "test.cu", line)
    assert thread is None or fault.thread == (thread, 0, 0)
    for part in words, f"test.cu:{line}: {statements[marked][1:]}", f"block {fault.block}, thread {fault.thread}":
        assert part in str(fault)


THREADS = np.arange(64)
SOUND = {
    "a barrier": (63 - THREADS, ["a[t] = x[t]; __syncthreads(); y[t] = a[63 - t];"]),
    "a warp barrier": (THREADS ^ 1, ["a[t] = x[t]; __syncwarp(); y[t] = a[t ^ 1];"]),
    "a thread's own slot": (3 * THREADS, ["volatile int* own = a + t; *own = x[t]; *own *= 3; y[t] = *own;"]),
    "equal values": (np.ones(64), ["a[t / 32] = n; __syncthreads(); y[t] = a[t % 2];"]),
    "an update after a warp barrier": (
        THREADS + (THREADS ^ 1),
        [FILL, "int v = a[t ^ 1]; __syncwarp(); a[t] += v; __syncthreads(); y[t] = a[t];"],
    ),
    "an early return that stores": (
        np.where(THREADS < 9, 8 - THREADS, -1),
        ["if (t >= 9) { y[t] = -1; return; }", "a[t] = x[t];", "__syncthreads();", "y[t] = a[8 - t];"],
    ),
    "a copy that has landed": (
        63 - THREADS,
        ["COPY(a[t], x[t]); COMMIT(); COPY(b[t], x[t]); COMMIT(); WAIT(1); __syncthreads(); y[t] = a[63 - t];"],
    ),
    "rereading a volatile": (
        np.full(64, 1500),
        ["int sum = 0; for (int i = 0; i < 500 * n; ++i) sum += ((volatile const int*)x)[3]; y[t] = sum;"],
    ),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_kernel_passes(run, name):
    expected, statements = SOUND[name]
    np.testing.assert_array_equal(run(*statements)[:64], expected)


def test_a_race_in_one_block_alone_names_that_block(run):
    with pytest.raises(KernelFaultError, match=r"Shared-memory race .* block \(1, 0, 0\)"):
        run("a[t] = x[t];", "y[blockIdx.x * 64 + t] = a[t ^ blockIdx.x];", grid=2)


def test_race_detection_can_be_turned_off(run):
    np.testing.assert_array_equal(run("a[t] = x[t]; y[t] = a[63 - t];", races=False)[:64], 63 - THREADS)


def test_printf(run, capsys):
    run(r'if (t < 2) printf("%s %d: %5.2f %lld%%\n", "thread", t, x[t] / 4.0f, -1ll << 40);', 'printf("");')
    assert capsys.readouterr().out == f"thread 0:  0.00 {-1 << 40}%\nthread 1:  0.25 {-1 << 40}%\n"


def test_a_fault_in_a_helper_names_its_caller_too(launch):
    source = """__device__ float fetch(const float* from) {
      return __ldg(from);
    }
    KERNEL(float* y) {
      y[0] = fetch(y + 1);
    }"""
    with pytest.raises(KernelFaultError, match=r"at test.cu:2, called from test.cu:5,"):
        launch(source, 1, 1, np.zeros(1, np.float32))


def test_an_oversized_launch_is_given_up_and_is_no_fault(run):
    with pytest.raises(TooLargeError, match="too large to emulate: its 2,000,000,000 blocks"):
        run("if (x[t] < 0) y[t] = 1;", grid=2_000_000_000, patience=0.3)


def test_a_loop_that_keeps_reaching_new_addresses_is_too_large_and_not_endless(launch):
    source = "KERNEL(int* y, const int* x, int n) { int sum = 0; for (int i = 0; i < n; ++i) sum += x[i]; *y = sum; }"
    with pytest.raises(TooLargeError, match="still at work"):
        launch(source, 1, 1, np.zeros(1, np.int32), np.zeros(2**24, np.int32), np.int32(2**24), patience=0.05)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("KERNEL(long long* y) { *y = clock64(); }", r"does not support %clock64 \(at test.cu:1\)"),
        ('KERNEL() { asm volatile("bar.red.popc.u32 _, 1, 64, 1;"); }', "does not support bar.red"),
        ('KERNEL() { asm volatile("wgmma.fence.sync.aligned;"); }', "wgmma.fence.sync.aligned.*needs a Hopper GPU"),
        (
            "__device__ int f(int n) { return n < 2 ? n : f(n - 1) + f(n - 2); } KERNEL(int* y) { *y = f(*y); }",
            "call.recursive",
        ),
    ],
)
def test_what_is_not_supported_is_refused_before_anything_runs(build, source, message):
    with pytest.raises(NotEmulatedError, match=message):
        build(source)


def test_a_missing_kernel_is_named():
    with pytest.raises(KernelError, match=r"no kernel named 'second'\. It has: first"):
        EmulatedKernel(".visible .entry first() { ret; }", "second", {})
