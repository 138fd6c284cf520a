// Puts a draft's proposals after the row's last token, where the model's lap reads them. A thread owns one.
// `before` is the position before that last token.
extern "C" __global__ void propose(int* tokens, const int* draft_tokens, const int* before) {
  int position = *before + 2 + threadIdx.x;
  tokens[position] = draft_tokens[position];
}
