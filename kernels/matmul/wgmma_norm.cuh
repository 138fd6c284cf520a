// The end of wgmma.cu for a product that is added to the residual stream: it also makes the LayerNorm that comes next.
//
// A row's mean and variance need all ACROSS tiles of that row, and other blocks hold the rest. So this kernel serves
// only where every block has one tile, and a cooperative launch runs them all at once. They post their statistics to
// each other.
#pragma once
#include "matmul/wgmma_rows.cuh"

static_assert(SLABS == 1, "a warp has one strip");

// The stream's old values come through the ring, behind the last step, in panels of 32 floats a row.
constexpr int PANELS = BLOCK_N / 32;
constexpr int PANEL_PARCELS = BLOCK_M / 16;
constexpr int PANELS_A_STAGE = sizeof(Stage) / (PANEL_PARCELS * sizeof(Parcel));
static_assert(PANELS <= STAGES * PANELS_A_STAGE, "the ring holds a whole tile of the stream");

__device__ inline Parcel* panel_in_ring(int panel, int steps) {
  Stage& stage = shared->stages[(steps + panel / PANELS_A_STAGE) % STAGES];
  return reinterpret_cast<Parcel*>(&stage) + panel % PANELS_A_STAGE * PANEL_PARCELS;
}

// The producer calls this as each stage falls empty for the last time.
__device__ inline void start_loading_panels(const TensorMap& panels, int2 corner, int steps, unsigned used) {
  int first = (used - steps) * PANELS_A_STAGE;
  int count = min(PANELS_A_STAGE, PANELS - first);
  if (count > 0) {
    MBarrier& full = shared->full[used % STAGES];
    full.arrive_and_expect(count * PANEL_PARCELS * sizeof(Parcel));
    for (int panel = first; panel < first + count; ++panel) {
      start_tile_load(panel_in_ring(panel, steps), panels, full, corner.x, corner.y + 32 * panel);
    }
  }
}

// Adds the old stream to the strip whose corner is [m][n]. The new stream leaves from where the old one lay.
__device__ inline void add_panels(Strip& strip, const TensorMap& stream, int m, int n, int steps) {
#pragma unroll
  for (int panel = 0; panel < PANELS; ++panel) {
    unsigned used = steps + panel / PANELS_A_STAGE;
    shared->full[used % STAGES].wait(used / STAGES % 2);
    Parcel& parcel = panel_in_ring(panel, steps)[warp_in_block()];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
#pragma unroll
      for (int part = 0; part < 2; ++part) {
        float2& pair = pair_of_floats(parcel, j, part);
        pair.x = strip[4 * panel + j][2 * part] += pair.x;
        pair.y = strip[4 * panel + j][2 * part + 1] += pair.y;
      }
    }
    publish_shared_writes();
    __syncwarp();  // the parcel is whole before it is sent
    if (lane_in_warp() == 0) {
      start_tile_store(stream, &parcel, m, n + 32 * panel);
    }
  }
}

// The mean and variance of a row, or of a tile's part of it. As a letter it is one word, never 0: that is no letter.
struct Moments {
  float mean, variance;
};

using Letter = unsigned long long;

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

// A mailbox for every (reader, writer, row). The four lanes of a row each deal with every fourth tile. A letter holds
// its own data, so it needs no fence, and its reader leaves the box empty for the next launch.
struct Mail {
  static constexpr int EACH = (ACROSS + 3) / 4;
  volatile Letter* boxes;
  int rows, tile, m;

  __device__ volatile Letter& box(int reader, int writer, int part) const {
    return boxes[(reader * ACROSS + writer) * rows + m + row_of(part)];
  }

  __device__ static int other(int i) {
    return 4 * i + lane_in_warp() % 4;
  }

  __device__ void post(Moments own, int part) const {
    Letter letter = Letter(__float_as_uint(own.mean)) << 32 | __float_as_uint(own.variance) | 1;
#pragma unroll
    for (int i = 0; i < EACH; ++i) {
      if (other(i) < ACROSS) {
        box(other(i), tile, part) = letter;
      }
    }
  }

  // From the moments in this tile to those of the whole rows. Means are counted from this tile's, to keep their digits.
  __device__ void collect(Moments (&moments)[2]) const {
    Letter letters[2][EACH];
    bool missing;
    do {
      missing = false;
#pragma unroll
      for (int i = 0; i < 2 * EACH; ++i) {
        letters[i % 2][i / 2] = other(i / 2) < ACROSS ? box(tile, other(i / 2), i % 2) : 1;
        missing |= letters[i % 2][i / 2] == 0;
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
          float distance = __uint_as_float(letters[part][i] >> 32) - moments[part].mean;
          sum += distance;
          squares += __uint_as_float(unsigned(letters[part][i])) + distance * distance;
        }
      }
      float distance = sum_of_four_lanes(sum) / ACROSS;
      moments[part] = {moments[part].mean + distance, sum_of_four_lanes(squares) / ACROSS - distance * distance};
    }
  }
};

// `panels` and `stream` map the same array: the first by panels, and the second by parcels.
KERNEL residual_and_norm(MAP normed, MAP stream, Letter* boxes, MAP panels, const float* gain, const float* shift,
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

    Mail mail = {boxes, int(gridDim.x / ACROSS * BLOCK_M), n / BLOCK_N, m};
    Moments moments[2] = {moments_in_tile(strip, 0), moments_in_tile(strip, 1)};
    mail.post(moments[0], 0);
    mail.post(moments[1], 1);
    mail.collect(moments);

#pragma unroll
    for (int part = 0; part < 2; ++part) {
      float scale = rsqrtf(moments[part].variance + epsilon);
#pragma unroll
      for (int j = 0; j < BLOCK_N / 8; ++j) {
        strip[j][2 * part] = (strip[j][2 * part] - moments[part].mean) * scale * gains[j].x + shifts[j].x;
        strip[j][2 * part + 1] = (strip[j][2 * part + 1] - moments[part].mean) * scale * gains[j].y + shifts[j].y;
      }
    }
    outbox.send<half>(normed, strip, m, n);  // its first group closes over the stream's stores too
  };
  multiply(x, w, bias, M, N, K, finish, refill);
}
