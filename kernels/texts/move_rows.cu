// Copies runs of tokens from one KV cache to the start of rows of another. Both are (L, R, H, S, D).
// The blocks of one blockIdx.x own one head of one layer, where a run's keys lie together, and so do its values.
// `Word` is the widest type that divides a key, and a key is `words` of them.
struct Move {
  int source_row, offset, target_row, length;
};

// The first line of `table` holds the number of moves, and they follow.
extern "C" __global__ void move_rows(unsigned char* target_keys, unsigned char* target_values,
                                     const unsigned char* source_keys, const unsigned char* source_values,
                                     const int* table, int target_R, int target_S, int source_R, int source_S, int H,
                                     int words) {
  size_t layer = blockIdx.x / H;
  int h = blockIdx.x % H;
  Word* target = reinterpret_cast<Word*>(blockIdx.z == 0 ? target_keys : target_values);
  const Word* source = reinterpret_cast<const Word*>(blockIdx.z == 0 ? source_keys : source_values);
  int count = table[0];
  for (int index = 1; index <= count; ++index) {
    Move move = reinterpret_cast<const Move*>(table)[index];
    size_t to = ((layer * target_R + move.target_row) * H + h) * target_S * words;
    size_t from = (((layer * source_R + move.source_row) * H + h) * source_S + move.offset) * words;
    for (int word = blockIdx.y * blockDim.x + threadIdx.x; word < move.length * words; word += gridDim.y * blockDim.x) {
      target[to + word] = source[from + word];
    }
  }
}
