// The log-probability of the token that each row has just been given. A block owns a row.
#include "common/overlap.cuh"
#include "common/reduce.cuh"

// `scored` is the last position that has its log-probability. A row that is full has not moved past it.
extern "C" __global__ void __launch_bounds__(THREADS)
    logprob(float* logprobs, int* scored, const float* logits, const int* tokens, const int* positions, int S, int V,
            int P) {
  wait_for_previous_kernel();
  size_t b = blockIdx.x;
  const float* row = logits + b * P;
  float maximum = MINUS_INFINITY;
#pragma unroll 16
  for (int token = threadIdx.x; token < V; token += THREADS) {
    maximum = fmaxf(maximum, row[token]);
  }
  maximum = block_max(maximum);
  float sum = 0.0f;
#pragma unroll 16
  for (int token = threadIdx.x; token < V; token += THREADS) {
    sum += expf(row[token] - maximum);
  }
  sum = block_sum(sum);
  int position = positions[b];
  if (threadIdx.x == 0 && position > scored[b]) {
    logprobs[b * S + position] = row[tokens[b * S + position]] - maximum - logf(sum);
    scored[b] = position;
  }
}
