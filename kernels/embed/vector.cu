// A thread owns four adjacent elements of x. Row b of `tokens` holds S ids; the T from position starts[b] on are
// embedded. New since naive.cu: one wide load or store moves all four, and they share the divisions and the look-ups.
#include "common/overlap.cuh"
#include "common/pack.cuh"

extern "C" __global__ void embed(float* x, const int* tokens, const int* starts, const Real* wte, const float* wpe,
                                 int B, int T, int S, int C) {
  // In this order, no kernel of a pass starts before the pass before has ended. So all of them may read its results,
  // the positions and the KV cache, ahead of their own wait.
  wait_for_previous_kernel();
  let_next_kernel_start();

  size_t index = 4 * thread_in_grid();
  if (index >= size_t(B) * T * C) {
    return;
  }
  int c = index % C;
  int row = index / C;
  int b = row / T;
  int position = starts[b] + row % T;
  int token = tokens[size_t(b) * S + position];
  Pack<4, Real> of_token = load_pack<4>(wte + size_t(token) * C + c);
  Pack<4, float> sums = load_pack<4>(wpe + size_t(position) * C + c);
  for (int i = 0; i < 4; ++i) {
    sums.at[i] += float(of_token.at[i]);
  }
  store_pack(x + index, sums);
}
