// Follows the model's first draw in a round with runners-up. If it drew one of them, that token takes the proposal's
// place: its keys, its values and its logits move there. The round then ends as if the proposal had been right.
#include "common/basics.cuh"

// A thread owns one pack of the keys and of the values, and one of the logits. All sizes count packs of 16 bytes.
// `logits` starts at the proposal's row. The cache has one row: all layers have `heads` of S places of D packs.
extern "C" __global__ void promote(float4* logits, uint4* keys, uint4* values, int* draft_tokens, int* promoted,
                                   const int* tokens, const int* before, int P, int heads, int S, int D) {
  int position = *before + 2;
  int drawn = tokens[position];
  int rank = RUNNERS_UP;
  while (rank > 0 && tokens[position + rank] != drawn) {
    --rank;
  }
  if (rank == 0) {
    return;
  }
  int i = thread_in_grid();
  if (i < P) {
    logits[i] = logits[rank * P + i];
  }
  if (i < heads * D) {
    size_t place = (size_t(i / D) * S + position) * D + i % D;
    keys[place] = keys[place + rank * D];
    values[place] = values[place + rank * D];
  }
  if (i == 0) {
    *promoted += draft_tokens[position] != drawn;
    draft_tokens[position] = drawn;
  }
}
