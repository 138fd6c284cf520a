// Gathers what a run of steps has made, so that one small copy takes it to the host. A block owns a row, and a thread
// one of its new tokens. The rows are of different lengths, so those tokens lie at different places in them.
#include "common/basics.cuh"

constexpr int MOST_STEPS = 64;

struct Report {
  int count;
  int timed_out;
  int tokens[MOST_STEPS];
  float logprobs[MOST_STEPS];
};

// A row's last token was at `starts` before the run, and is at `positions` now. Tokens after its limit are void.
extern "C" __global__ void collect(Report* reports, const int* tokens, const float* logprobs, const int* starts,
                                   const int* positions, const int* limits, const unsigned* timed_out, int S) {
  size_t b = blockIdx.x;
  int count = min(positions[b], limits[b]) - starts[b];
  if (threadIdx.x == 0) {
    reports[b].count = count;
    reports[b].timed_out = *timed_out;
  }
  if (int(threadIdx.x) < count) {
    size_t place = b * S + starts[b] + 1 + threadIdx.x;
    reports[b].tokens[threadIdx.x] = tokens[place];
    reports[b].logprobs[threadIdx.x] = logprobs[place];
  }
}
