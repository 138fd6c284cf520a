// A block owns one BLOCK_M x BLOCK_N tile of y after another, and its warps have different jobs.
// New since pipelined.cu: one thread, the producer, has the TMA fill a ring of STAGES stages. CONSUMERS
// warpgroups multiply them with wgmma. They meet only at each stage's two barriers, `full` and `empty`.
//   PERSISTENT  There is one block a multiprocessor, so the next tile's loads start while this one is stored.
//   PINGPONG    Each consumer has a tile of its own, and they take turns: one stores while the other multiplies.
//   CLUSTER     That many blocks need the same rows of w. Each loads a share, and multicasts it to all.
#include "common/overlap.cuh"
#include "matmul/wgmma_store.cuh"

// Producer and consumers each count the stages used so far. The barriers' parity flips with each lap of the ring.
template <class Refill>
__device__ inline void produce(const TensorMap& x, const TensorMap& w, Tiles tiles, int steps, Refill refill) {
  unsigned used = 0;
  for (int index = 0; tiles.has(index); ++index) {
    auto [m, n] = tiles.corner(index);
    for (int step = 0; step < steps; ++step, ++used) {
      Stage& stage = shared->stages[used % STAGES];
      MBarrier& full = shared->full[used % STAGES];
      shared->empty[used % STAGES].wait((used / STAGES + 1) % 2);  // the consumers have released it
      full.arrive_and_expect(sizeof(Stage));
      start_tile_load(stage.x, x, full, m, step * BLOCK_K);
      if (CLUSTER == 1) {
        start_tile_load(stage.w, w, full, n, step * BLOCK_K);
      } else {
        int share = blockIdx.x % CLUSTER * (BLOCK_N / CLUSTER);
        start_tile_multicast<CLUSTER>(stage.w + share * BLOCK_K, w, full, n + share, step * BLOCK_K);
      }
    }
  }
  // The cluster's other blocks arrive at this one's barriers, so it must outlive their last steps.
  for (int stage = 0; stage < STAGES; ++stage, ++used) {
    shared->empty[used % STAGES].wait((used / STAGES + 1) % 2);
    refill(used);
  }
}

// Tells every producer that writes to the stage that this warp has finished with it.
__device__ inline void release(unsigned used) {
  if (lane_in_warp() < CLUSTER) {
    arrive_in_block(shared->empty[used % STAGES], lane_in_warp());
  }
}

// The sums start as the bias. Past the last column they start as minus infinity, which no maximum picks.
__device__ inline void start_from_bias(Strip (&sums)[SLABS], const float* bias, int n, int N) {
#pragma unroll
  for (int j = 0; j < BLOCK_N / 8; ++j) {
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      int column = n + 8 * j + lane_in_warp() % 4 * 2 + e;
      float value = column < N ? __ldg(bias + column) : MINUS_INFINITY;
#pragma unroll
      for (Strip& strip : sums) {
        strip[j][e] = strip[j][e + 2] = value;
      }
    }
  }
}

__device__ inline void start_multiplying(Strip (&sums)[SLABS], const Stage& stage, int first_row) {
  unsigned long long x = describe(stage.x + first_row * BLOCK_K);
  unsigned long long w = describe(stage.w);
  open_wgmma_group();
#pragma unroll
  for (int k = 0; k < BLOCK_K; k += 16) {
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) {  // a descriptor grows by one for every 8 halves
      start_wgmma(sums[slab], x + (64 * slab * BLOCK_K + k) / 8, w + k / 8, true);
    }
  }
  close_wgmma_group();
}

template <class Finish>
__device__ inline void consume(const float* bias, Tiles tiles, int steps, int N, Finish finish) {
  constexpr int TILES_AT_ONCE = CONSUMERS / TEAM;
  constexpr int AHEAD = STAGES > 1;  // a step's wgmmas are queued while those of the step before still run
  int warp = warp_in_block();
  int group = warp / 4 / TEAM;  // 0, or with PINGPONG the number of this consumer
  int first_row = warp / 4 % TEAM * SLABS * 64;
  Outbox outbox;
  for (int index = group; tiles.has(index); index += TILES_AT_ONCE) {
    auto [m, n] = tiles.corner(index);
    Strip sums[SLABS];
    start_from_bias(sums, bias, n, N);
    if (TILES_AT_ONCE > 1 && index > 0) {
      shared->turn[group].wait((index - 1) / TILES_AT_ONCE % 2);
    }
    unsigned used = index * steps;
    for (int step = 0; step < steps; ++step, ++used) {
      shared->full[used % STAGES].wait(used / STAGES % 2);
      start_multiplying(sums, shared->stages[used % STAGES], first_row);
      wait_for_wgmmas<AHEAD>();
      if (step >= AHEAD) {
        release(used - AHEAD);
      }
    }
    if (TILES_AT_ONCE > 1 && lane_in_warp() == 0) {
      shared->turn[(group + 1) % TILES_AT_ONCE].arrive();
    }
    if (AHEAD) {
      wait_for_wgmmas<0>();
      release(used - 1);
    }
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) {
      pin(sums[slab]);
      finish(outbox, sums[slab], m + first_row + 64 * slab + warp % 4 * 16, n);
    }
  }
  wait_for_stores<0>();  // shared memory must outlive the copies that read it
}

// x W^T + bias. Each warp calls finish(outbox, strip, m, n) for every strip of sums that it has made.
// The producer calls refill(used) for each stage that the last tile has left: an epilogue may have a use for it.
template <class Finish, class Refill = Nothing>
__device__ inline void multiply(const TensorMap& x, const TensorMap& w, const float* bias, int M, int N, int K,
                                Finish finish, Refill refill = {}) {
  if (threadIdx.x == 0) {
    x.prefetch();
    w.prefetch();
    for (int stage = 0; stage < STAGES; ++stage) {
      shared->full[stage].init(1);
      shared->empty[stage].init(4 * TEAM * CLUSTER);
    }
    for (MBarrier& turn : shared->turn) {
      turn.init(4);
    }
  }
  __syncthreads();  // the barriers exist before anyone arrives at them
  if (CLUSTER > 1) {
    sync_cluster();  // and so do those of the other blocks
  }
  let_next_kernel_start();

  Tiles tiles(M, N);
  int steps = (K + BLOCK_K - 1) / BLOCK_K;
  if (warp_in_block() >= 4 * CONSUMERS) {
    if constexpr (CONSUMERS > 1) {
      shrink_registers_to<40>();
    }
    if (threadIdx.x % WARPGROUP == 0) {
#ifdef FEW_ROWS  // the time then goes to waiting for w, which can start on its way before x exists
      for (int step = 0; step < steps; ++step) {
        prefetch_tile(w, tiles.corner(0).y + blockIdx.x % CLUSTER * (BLOCK_N / CLUSTER), step * BLOCK_K);
      }
#endif
      wait_for_previous_kernel();  // the consumers wait for this thread's loads, and so for that kernel too
      produce(x, w, tiles, steps, refill);
    }
  } else {
    if constexpr (CONSUMERS > 1) {
      grow_registers_to<232>();
    }
    consume(bias, tiles, steps, N, finish);
  }
}

// What every kernel here is declared with. A tensor map stays among the launch's arguments, where the TMA reads it.
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, 1) __cluster_dims__(CLUSTER, 1, 1)
#define MAP const __grid_constant__ TensorMap

#ifdef FUSION  // the model's forward pass fuses other ops into the epilogue
#include "matmul/wgmma_fusions.cuh"
#else
KERNEL matmul(MAP y, MAP x, MAP w, const float* bias, int M, int N, int K) {
  multiply(x, w, bias, M, N, K,
           [&](Outbox& outbox, Strip& strip, int m, int n) { outbox.send<Out, EPILOGUE>(y, strip, m, n); });
}
#endif
