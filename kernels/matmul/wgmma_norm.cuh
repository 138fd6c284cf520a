// The epilogue of wgmma.cu for a product that is added to the residual stream. It also does the next LayerNorm.
//
// A row's mean and variance need all ACROSS tiles of that row, and other blocks hold the rest. So this kernel serves
// only where every block has one tile, and a cooperative launch runs them all at once. The blocks send their partial
// statistics to each other through global memory.
#pragma once
#include "matmul/wgmma_rows.cuh"

static_assert(SLABS == 1, "a warp has one strip");

// The stream's old values come through the ring, behind the last step, in panels of 32 floats a row.
constexpr int PANELS = BLOCK_N / 32;
constexpr int PANEL_TILES = BLOCK_M / 16;
constexpr int PANELS_PER_STAGE = sizeof(Stage) / (PANEL_TILES * sizeof(EpilogueTile));
static_assert(PANELS <= STAGES * PANELS_PER_STAGE, "the ring holds a whole tile of the stream");

__device__ inline EpilogueTile* panel_in_ring(int panel, int steps) {
  Stage& stage = shared->stages[(steps + panel / PANELS_PER_STAGE) % STAGES];
  return reinterpret_cast<EpilogueTile*>(&stage) + panel % PANELS_PER_STAGE * PANEL_TILES;
}

// The producer calls this for each stage, once the consumers have released it for the last time.
__device__ inline void start_loading_panels(const TensorMap& panels, int2 corner, int steps, unsigned used) {
  int first = (used - steps) * PANELS_PER_STAGE;
  int count = min(PANELS_PER_STAGE, PANELS - first);
  if (count > 0) {
    MBarrier& full = shared->full[used % STAGES];
    full.arrive_and_expect(count * PANEL_TILES * sizeof(EpilogueTile));
    for (int panel = first; panel < first + count; ++panel) {
      start_tile_load(panel_in_ring(panel, steps), panels, full, corner.x, corner.y + 32 * panel);
    }
  }
}

// Adds the old stream to the strip whose corner is [m][n]. The new stream overwrites the old one in shared memory, and
// is stored from there.
__device__ inline void add_panels(Strip& strip, const TensorMap& stream, int m, int n, int steps) {
#pragma unroll
  for (int panel = 0; panel < PANELS; ++panel) {
    unsigned used = steps + panel / PANELS_PER_STAGE;
    shared->full[used % STAGES].wait(used / STAGES % 2);
    EpilogueTile& tile = panel_in_ring(panel, steps)[warp_in_block()];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
#pragma unroll
      for (int part = 0; part < 2; ++part) {
        float2& pair = pair_of_floats(tile, j, part);
        pair.x = strip[4 * panel + j][2 * part] += pair.x;
        pair.y = strip[4 * panel + j][2 * part + 1] += pair.y;
      }
    }
    publish_shared_writes();
    __syncwarp();  // the tile is whole before the TMA reads it
    if (lane_in_warp() == 0) {
      start_tile_store(stream, &tile, m, n + 32 * panel);
    }
  }
}

// The mean and variance of a row, or of a tile's part of it.
struct Moments {
  float mean, variance;
};

// Both moments in one word. It is never 0, which marks an empty mailbox.
using Message = unsigned long long;

__device__ inline Moments moments_in_tile(const Strip& strip, int part) {
  float sum = 0.0f;
#pragma unroll
  for (int j = 0; j < BLOCK_N / 8; ++j) {
    sum += strip[j][2 * part] + strip[j][2 * part + 1];
  }
  float mean = sum_of_four_lanes(sum) / BLOCK_N;
  float squares[2] = {};
#pragma unroll
  for (int j = 0; j < BLOCK_N / 8; ++j) {
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      squares[e] += (strip[j][2 * part + e] - mean) * (strip[j][2 * part + e] - mean);
    }
  }
  return {mean, sum_of_four_lanes(squares[0] + squares[1]) / BLOCK_N};
}

// There is a mailbox for every (reader, writer, row). The four lanes of a row each handle every fourth tile. A message
// is its own flag, so it needs no fence. Its reader empties the mailbox for the next launch.
struct Mailboxes {
  static constexpr int EACH = (ACROSS + 3) / 4;
  volatile Message* boxes;
  int rows, tile, m;

  __device__ volatile Message& box(int reader, int writer, int part) const {
    return boxes[(reader * ACROSS + writer) * rows + m + row_of(part)];
  }

  __device__ static int other(int i) {
    return 4 * i + lane_in_warp() % 4;
  }

  __device__ void send(Moments own, int part) const {
    Message message = Message(__float_as_uint(own.mean)) << 32 | __float_as_uint(own.variance) | 1;
#pragma unroll
    for (int i = 0; i < EACH; ++i) {
      if (other(i) < ACROSS) {
        box(other(i), tile, part) = message;
      }
    }
  }

  // Turns the moments in this tile into those of the whole rows. Means are measured from this tile's, to keep their
  // digits.
  __device__ void receive(Moments (&moments)[2]) const {
    Message messages[2][EACH];
    bool missing;
    do {
      missing = false;
#pragma unroll
      for (int i = 0; i < 2 * EACH; ++i) {
        messages[i % 2][i / 2] = other(i / 2) < ACROSS ? box(tile, other(i / 2), i % 2) : 1;
        missing |= messages[i % 2][i / 2] == 0;
      }
    } while (__any_sync(0xffffffff, missing));
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      float sum = 0.0f;
      float squares = 0.0f;
#pragma unroll
      for (int i = 0; i < EACH; ++i) {
        if (other(i) < ACROSS) {
          box(tile, other(i), part) = 0;
          float distance = __uint_as_float(messages[part][i] >> 32) - moments[part].mean;
          sum += distance;
          squares += __uint_as_float(unsigned(messages[part][i])) + distance * distance;
        }
      }
      float distance = sum_of_four_lanes(sum) / ACROSS;
      moments[part] = {moments[part].mean + distance, sum_of_four_lanes(squares) / ACROSS - distance * distance};
    }
  }
};

// `panels` and `stream` map the same array: the first by panels, and the second by epilogue tiles.
KERNEL residual_and_norm(MAP normed, MAP stream, Message* boxes, MAP panels, const float* gain, const float* shift,
                         MAP x, MAP w, const float* bias, int M, int N, int K, float epsilon) {
  int steps = (K + BLOCK_K - 1) / BLOCK_K;
  auto refill = [&](unsigned used) { start_loading_panels(panels, Tiles(M, N).corner(0), steps, used); };
  auto finish = [&](Outbox& outbox, Strip& strip, int m, int n) {
    float2 gains[BLOCK_N / 8], shifts[BLOCK_N / 8];
#pragma unroll
    for (int j = 0; j < BLOCK_N / 8; ++j) {
      gains[j] = __ldg(reinterpret_cast<const float2*>(gain + n + 8 * j) + lane_in_warp() % 4);
      shifts[j] = __ldg(reinterpret_cast<const float2*>(shift + n + 8 * j) + lane_in_warp() % 4);
    }
    add_panels(strip, stream, m, n, steps);

    Mailboxes mailboxes = {boxes, int(gridDim.x / ACROSS * BLOCK_M), n / BLOCK_N, m};
    Moments moments[2] = {moments_in_tile(strip, 0), moments_in_tile(strip, 1)};
    mailboxes.send(moments[0], 0);
    mailboxes.send(moments[1], 1);
    mailboxes.receive(moments);

#pragma unroll
    for (int part = 0; part < 2; ++part) {
      float scale = rsqrtf(moments[part].variance + epsilon);
#pragma unroll
      for (int j = 0; j < BLOCK_N / 8; ++j) {
        strip[j][2 * part] = (strip[j][2 * part] - moments[part].mean) * scale * gains[j].x + shifts[j].x;
        strip[j][2 * part + 1] = (strip[j][2 * part + 1] - moments[part].mean) * scale * gains[j].y + shifts[j].y;
      }
    }
    outbox.send<half>(normed, strip, m, n);  // its first group includes the stream's stores
  };
  multiply(x, w, bias, M, N, K, finish, refill);
}
