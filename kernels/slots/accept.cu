// Ends a round of speculation, in one thread. The model has drawn its own token in the place of each of the draft's
// `count` proposals, and one more. A token stands if all the proposals before it were right. Both rows then move back
// to the last that stands, and what lies beyond it in their caches is overwritten later.
constexpr int NO_PROPOSAL = -1;

// `before` is the position before the last token that stood when the round began.
extern "C" __global__ void accept(int* proposals, int* before, int* position, int* scored, int* limit,
                                  unsigned* timed_out, int* draft_tokens, int* draft_position, const int* tokens,
                                  const unsigned* draft_timed_out, int count, int S) {
  int last = *before + 1;
  int end = last + count + 1;
  // A wrong proposal may overflow where the right text would not, so a round with an overflow is only void.
  if (*position == end && *limit >= end) {
    do {
      ++last;
      proposals[last] = last < end ? draft_tokens[last] : NO_PROPOSAL;
      draft_tokens[last] = tokens[last];
    } while (proposals[last] == tokens[last]);
  }
  *position = *scored = *draft_position = last;
  *before = last - 1;
  *limit = S;
  *timed_out |= *draft_timed_out;
}
