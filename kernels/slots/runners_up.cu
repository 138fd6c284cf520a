// Puts a draft's one proposal after the row's last token, and after it the tokens that came next in the draft's draw.
// With the same noise, the model's token is often among those. They are only guesses, so they need not be exact: a
// thread offers only its best token, and leaves out the hopeless ones without drawing their noise.
#include "common/pack.cuh"
#include "common/random.cuh"
#include "common/reduce.cuh"

constexpr float HOPELESS = -7.0f;  // the logarithm of a token's chance, over that of the proposal

// `before` is the position before the row's last token. `logits` are the draft's, and are padded to whole packs.
extern "C" __global__ void __launch_bounds__(THREADS)
    runners_up(int* tokens, const int* draft_tokens, const int* before, const float* logits,
               const unsigned long long* seed, int V, bool greedy, float inverse_temperature) {
  __shared__ float of_warp[RUNNERS_UP][THREADS / 32];
  int position = *before + 2;
  int proposal = draft_tokens[position];
  if (threadIdx.x <= RUNNERS_UP) {
    tokens[position + threadIdx.x] = proposal;  // it stays in the place of a runner-up that is not found
  }

  float of_proposal = logits[proposal];
  float best = MINUS_INFINITY;
  int best_token = 0;
#pragma unroll 4
  for (int first = 4 * threadIdx.x; first < V; first += 4 * THREADS) {
    Pack<4, float> four = load_pack<4>(logits + first);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float score = (four.at[i] - of_proposal) * inverse_temperature;
      if (score > HOPELESS && first + i != proposal && first + i < V) {
        score -= greedy ? 0.0f : __logf(waiting_time(*seed, position, first + i));
        best_token = score > best ? first + i : best_token;
        best = fmaxf(best, score);
      }
    }
  }

  for (int rank = 0; rank < RUNNERS_UP; ++rank) {
    float highest = warp_max(best);
    if (threadIdx.x % 32 == 0) {
      of_warp[rank][threadIdx.x / 32] = highest;
    }
    __syncthreads();  // every warp's best is there before they are compared
    highest = warp_max(of_warp[rank][threadIdx.x % (THREADS / 32)]);
    if (best == highest && best > MINUS_INFINITY) {
      atomicExch(tokens + position + 1 + rank, best_token);  // two threads may tie
      best = MINUS_INFINITY;
    }
  }
}
