// A block owns a patch of y, ROW_TILES x COLUMN_TILES fragments of 16 x 8, and its warps split the sum over K.
// New since batched.cu: it is made to overlap with its neighbours in the step. There is one block a multiprocessor, and
// it has all its weights on the chip before x exists. What is left for afterwards is to load x, so a patch is wide and
// has few rows, and a long sum is SPLIT between two blocks.
// Two kernels fit on a multiprocessor only if they use different resources. So a short sum's weights move on to
// registers (IN_REGISTERS), and a long one's stay in shared memory.
#include "common/epilogue.cuh"
#include "common/overlap.cuh"
#include "common/pack.cuh"
#include "matvec/staging.cuh"

constexpr int COLUMNS = 8 * COLUMN_TILES;
constexpr int LENGTH = DEPTH / SPLIT;                 // of this block's sum
constexpr int STRIDE = (LENGTH + 63) / 64 * 64 + 32;  // two rows then lie in different banks
constexpr int ROUNDS = (LENGTH + 32 * WARPS - 1) / (32 * WARPS);
constexpr int PAIRS = 64 * ROW_TILES * COLUMN_TILES;  // of adjacent elements of the patch
constexpr int PAIRS_EACH = (PAIRS + 32 * WARPS - 1) / (32 * WARPS);

// This lane's eight halves of a row in one round, with zeros past its end.
__device__ inline uint4 load_eight(const half* row, int round) {
  int k = 32 * (threadIdx.y % WARPS * ROUNDS + round) + threadIdx.x % 4 * 8;
  return k < LENGTH ? *reinterpret_cast<const uint4*>(row + k) : uint4{};
}

// A pair of elements that this thread finishes. Pairs are counted in the order in which they lie in shared memory.
struct Pair {
  int index;
  int offset;  // in y, from the patch's first row
  bool exists[2];
  float biases[2];
  Out olds[2];

  __device__ void place(int turn, int m, int n, const float* bias, int M, int N) {
    index = (turn * WARPS + threadIdx.y) * 32 + threadIdx.x;
    int row = index / 32 / COLUMN_TILES * 8 + threadIdx.x / 4;
    int column = n + index / 32 % COLUMN_TILES * 8 + threadIdx.x % 4 * 2;
    offset = row * N + column;
    for (int i = 0; i < 2; ++i) {
      exists[i] = index < PAIRS && blockIdx.z == 0 && m + row < M && column + i < N;
      biases[i] = exists[i] ? bias[column + i] : 0.0f;
    }
  }

  __device__ void store(Out* y, float2 sum, int N) const {
    Pack<2, Out> results = {finish(sum.x, biases[0], olds[0]), finish(sum.y, biases[1], olds[1])};
    if (N % 2 == 0 && exists[0]) {
      store_pack(y + offset, results);
      return;
    }
    for (int i = 0; i < 2; ++i) {
      if (exists[i]) {
        y[offset + i] = results.at[i];
      }
    }
  }
};

// The launch function limits the registers, so that the next kernel finds room.
extern "C" __global__ void CLUSTER __maxnreg__(REGISTERS)
    matvec(Out* y, const half* x, const half* w, const float* bias, int M, int N) {
  extern __shared__ __align__(128) half weights[];
  __shared__ Handover<PAIRS> handover;
  let_next_kernel_start();
  int lane = threadIdx.x;
  int row_blocks = (M + 16 * ROW_TILES - 1) / (16 * ROW_TILES);
  int m = blockIdx.x % row_blocks * 16 * ROW_TILES;
  int n = blockIdx.x / row_blocks * COLUMNS;
  y += size_t(m) * N;
  x += blockIdx.z * LENGTH;
  w += blockIdx.z * LENGTH;

  Pair pairs[PAIRS_EACH];
#pragma unroll
  for (int turn = 0; turn < PAIRS_EACH; ++turn) {
    pairs[turn].place(turn, m, n, bias, M, N);
  }
  // Rows and columns past the end repeat the last, and are never stored.
  stage_rows<COLUMNS, LENGTH, STRIDE>(weights, [&](int j) { return w + size_t(min(n + j, N - 1)) * DEPTH; });
  handover.open();

  auto staged = [&](int round, int j) { return load_eight(weights + (8 * j + lane / 4) * STRIDE, round); };
  uint4 held[ROUNDS][COLUMN_TILES];
  if (IN_REGISTERS) {
#pragma unroll
    for (int i = 0; i < ROUNDS * COLUMN_TILES; ++i) {
      held[i % ROUNDS][i / ROUNDS] = staged(i % ROUNDS, i / ROUNDS);
    }
    __syncthreads();  // the weights have been read before the sums take their place
  }
  auto of_warp = reinterpret_cast<float2(*)[PAIRS]>(weights + (IN_REGISTERS ? 0 : COLUMNS * STRIDE));

  wait_for_previous_kernel();  // which writes x
#pragma unroll
  for (Pair& pair : pairs) {
    for (int i = 0; i < 2; ++i) {
      pair.olds[i] = pair.exists[i] ? y[pair.offset + i] : Out(0.0f);
    }
  }
  uint4 rows[2 * ROW_TILES][ROUNDS];
#pragma unroll
  for (int i = 0; i < 2 * ROW_TILES * ROUNDS; ++i) {
    int row = min(m + i / ROUNDS * 8 + lane / 4, M - 1);
    rows[i / ROUNDS][i % ROUNDS] = load_eight(x + size_t(row) * DEPTH, i % ROUNDS);
  }
  keep_loads_above();

#pragma unroll
  for (int i = 0; i < 2 * ROW_TILES; i += 2) {
    float sums[COLUMN_TILES][4] = {};
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      uint4 upper = rows[i][round];
      uint4 lower = rows[i + 1][round];
#pragma unroll
      for (int j = 0; j < COLUMN_TILES; ++j) {
        uint4 b = IN_REGISTERS ? held[round][j] : staged(round, j);
        mma(sums[j], {upper.x, lower.x, upper.y, lower.y}, b.x, b.y);
        mma(sums[j], {upper.z, lower.z, upper.w, lower.w}, b.z, b.w);
      }
    }
#pragma unroll
    for (int j = 0; j < COLUMN_TILES; ++j) {
      of_warp[threadIdx.y][(i * COLUMN_TILES + j) * 32 + lane] = {sums[j][0], sums[j][1]};
      of_warp[threadIdx.y][((i + 1) * COLUMN_TILES + j) * 32 + lane] = {sums[j][2], sums[j][3]};
    }
  }
  __syncthreads();  // every warp's sums are there before they are added up

#pragma unroll
  for (const Pair& pair : pairs) {
    if (pair.index < PAIRS) {
      float2 sum = {};
#pragma unroll
      for (int warp = 0; warp < WARPS; ++warp) {
        sum.x += of_warp[warp][pair.index].x;
        sum.y += of_warp[warp][pair.index].y;
      }
      pair.store(y, handover.join(pair.index, sum), N);
    }
  }
}
