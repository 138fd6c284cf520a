"""Sectors and wavefronts against their textbook values."""

import numpy as np
import pytest

from gpt2lab.emulator.analysis.traffic import Counts, LineCounts, Trace
from gpt2lab.errors import KernelError

GATHER = """KERNEL(float* y, const float* x, int stride) {
  float value = x[threadIdx.x * stride];
  y[threadIdx.x] = value;
}"""
TILED = """KERNEL(float* y, const float* x, const float* w, int K) {
  __shared__ float x_tile[32][32], w_tile[32][32 + PAD];
  int row = blockIdx.y * 32 + threadIdx.y, column = blockIdx.x * 32 + threadIdx.x;
  float sum = 0;
  for (int start = 0; start < K; start += 32) {
    x_tile[threadIdx.y][threadIdx.x] = x[row * K + start + threadIdx.x];
    w_tile[threadIdx.y][threadIdx.x] = w[(blockIdx.x * 32 + threadIdx.y) * K + start + threadIdx.x];
    __syncthreads();
    for (int k = 0; k < 32; ++k) sum += x_tile[threadIdx.y][k] * w_tile[threadIdx.x][k];
    __syncthreads();
  }
  y[row * K + column] = sum;
}"""


def floats(count=4096):
    return np.zeros(count, np.float32)


@pytest.mark.parametrize(
    ("stride", "start", "threads", "sectors"),
    [(1, 0, 32, 4), (1, 1, 32, 5), (0, 0, 32, 1), (2, 0, 32, 8), (8, 0, 32, 32), (1, 0, 41, 6)],
)
def test_global_sectors(launch, stride, start, threads, sectors):
    counts = launch(GATHER, 3, threads, floats(), floats()[start:], np.int32(stride))
    assert (counts.global_load_sectors, counts.global_store_sectors) == (3 * sectors, 3 * -(-threads // 8))


def test_lanes_that_part_ways_share_their_sectors_once_they_meet_again(launch):
    source = """KERNEL(float* y, const float* x) {
      float value = threadIdx.x;
      for (int i = 0; i < threadIdx.x; ++i) value = __builtin_expect(value > 20, 0) ? sinf(value * 1e6f) : value + 3;
      y[threadIdx.x] = value + x[threadIdx.x];
    }"""
    assert launch(source, 1, 32, floats(), floats()).global_store_sectors == 4


@pytest.mark.parametrize(
    ("kind", "index", "wavefronts", "conflicts"),
    [
        ("float", "t", 1, 0),
        ("float", "0", 1, 0),
        ("float", "2 * t", 2, 1),
        ("float", "32 * t", 32, 31),
        ("float", "33 * t", 1, 0),
        ("float", "t / 16 * 32", 2, 1),
        ("short", "t", 1, 0),
        ("float2", "t", 2, 0),
        ("float2", "t / 2", 1, 0),  # lanes ask in pairs
        ("float2", "t % 16", 2, 0),  # the same words, but not in pairs
        ("float2", "2 * t", 4, 2),
        ("float4", "t", 4, 0),
        ("float4", "0", 2, 0),
        ("float4", "t / 4 * 2 + t % 2", 2, 0),
        ("float4", "t % 8", 4, 0),
        ("float4", "8 * t", 32, 28),
    ],
)
def test_shared_loads(launch, kind, index, wavefronts, conflicts):
    source = f"""KERNEL({kind}* y) {{
      extern __shared__ {kind} tile[];
      int t = threadIdx.x;
      y[t] = tile[{index}];
    }}"""
    counts = launch(source, 1, 32, floats(), shared_bytes=8192, races=False)
    assert (counts.shared_load_wavefronts, counts.bank_conflicts) == (wavefronts, conflicts)


@pytest.mark.parametrize(
    ("statement", "widths"),
    [
        ("y[t] = row[0] + row[1] + row[2] + row[3];", [16]),
        ("y[t] = row[1] + row[2] + row[3];", [16]),
        ("y[t] = row[1] + row[2];", [4, 4]),
        ("y[t] = row[2] + row[3] + row[4];", [8, 4]),
        ("row = tile + t / 4 * 6; y[t] = row[0] + row[1] + row[2] + row[3];", [8, 8]),
        ("row = tile + t / 4 * 5; y[t] = row[0] + row[1] + row[2] + row[3];", [4, 4, 4, 4]),
        ("float first = row[0]; __syncthreads(); y[t] = first + row[1];", [4, 4]),
    ],
)
def test_neighbouring_shared_loads_merge_where_their_alignment_is_known(launch, statement, widths):
    source = f"""KERNEL(float* y) {{
      __shared__ float tile[64];
      unsigned t = threadIdx.x;
      tile[t] = y[t];
      __syncthreads();
      float* row = tile + (t & ~3);
      {statement}
    }}"""
    accesses = launch(source, 1, 32, floats(), trace=Trace(), races=False).accesses
    assert [each.width for each in accesses if (each.space, each.kind) == ("shared", "load")] == widths


# For each 32 steps along K, a warp reads its row of x_tile by 8 broadcast loads of 16 bytes, 2 wavefronts each.
@pytest.mark.parametrize(
    ("pad", "w_wavefronts", "conflicts"),
    [(0, 8 * 32, 8 * 28), (1, 32, 0), (4, 8 * 4, 0)],
)
def test_tiled_matmul(launch, pad, w_wavefronts, conflicts):
    x, w = np.random.default_rng(4).normal(size=(2, 64, 64)).astype(np.float32)
    y = np.zeros_like(x)
    counts = launch(f"#define PAD {pad}\n{TILED}", (2, 2, 1), (32, 32, 1), y, x, w, np.int32(64))
    np.testing.assert_allclose(y, x @ w.T, atol=1e-4)
    warps, tiles = 4 * 32, 4 * 32 * 2
    assert (counts.global_load_sectors, counts.global_store_sectors) == (8 * tiles, 4 * warps)
    assert (counts.shared_load_wavefronts, counts.shared_store_wavefronts) == ((16 + w_wavefronts) * tiles, 2 * tiles)
    assert counts.bank_conflicts == conflicts * tiles


@pytest.mark.parametrize(("row_bytes", "wavefronts"), [(128, 32), (64, 16), (144, 4)])
def test_ldmatrix_takes_a_wavefront_a_tile_unless_its_rows_share_banks(launch, row_bytes, wavefronts):
    source = """KERNEL(uint4* y, int row_bytes) {
      extern __shared__ char tile[];
      uint4 d;
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(d.x), "=r"(d.y), "=r"(d.z), "=r"(d.w)
                   : "r"(unsigned(__cvta_generic_to_shared(tile + threadIdx.x * row_bytes))));
      y[threadIdx.x] = d;
    }"""
    counts = launch(source, 1, 32, floats(), np.int32(row_bytes), shared_bytes=8192, races=False)
    assert (counts.shared_load_wavefronts, counts.bank_conflicts) == (wavefronts, wavefronts - 4)


def test_counts_are_kept_by_line_and_add_up(launch):
    first, second = (launch(GATHER, 1, 32, floats(), floats(), np.int32(stride)) for stride in (1, 8))
    lines = LineCounts("test.cu", 2, global_load_sectors=36), LineCounts("test.cu", 3, global_store_sectors=8)
    assert first + second == Counts(lines, global_load_sectors=36, global_store_sectors=8)
    assert launch(GATHER, 1, 32, floats(), floats(), np.int32(1), count=False) == Counts()


def test_a_trace_gives_each_lanes_sector(launch):
    trace = Trace(block=(1, 0, 0), warp=1, line=2)
    (access,) = launch(GATHER, 2, 36, floats(), floats(), np.int32(4), trace=trace).accesses
    assert (access.space, access.kind, access.array, access.width, access.cost) == (
        "global",
        "load",
        "argument 1",
        4,
        2,
    )
    assert access.offsets == (512, 528, 544, 560) + (None,) * 28
    assert access.units == (16, 16, 17, 17) + (None,) * 28
    with pytest.raises(KernelError, match="Cannot trace warp 1"):
        launch(GATHER, 2, 32, floats(), floats(), np.int32(4), trace=trace)


def test_a_trace_gives_each_lanes_bank(launch):
    arrays = np.zeros((3, 32, 32), np.float32)
    counts = launch(f"#define PAD 1\n{TILED}", 1, (32, 32, 1), *arrays, np.int32(32), trace=Trace(line=10, limit=9))
    assert len(counts.accesses) == 9
    column = next(access for access in counts.accesses if access.array == "w_tile")
    assert (column.units, column.cost, column.bank_conflicts) == (tuple(range(32)), 1, 0)
