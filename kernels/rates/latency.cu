// How long a load takes. One thread follows a chain in which each element holds the index of the next, so a load cannot
// start before the last one has returned. The chain's size decides which cache holds it.

extern "C" __global__ void chase_in_l1(unsigned* position, const unsigned* next, int laps) {
  unsigned at = *position;
  for (int lap = 0; lap < laps; ++lap) {
    at = __ldca(next + at);
  }
  *position = at;
}

// It goes on where the last launch ended, so in a chain larger than L2 it finds nothing there.
extern "C" __global__ void chase_past_l1(unsigned* position, const unsigned* next, int laps) {
  unsigned at = *position;
  for (int lap = 0; lap < laps; ++lap) {
    at = __ldcg(next + at);
  }
  *position = at;
}

extern "C" __global__ void chase_in_shared(unsigned* position, const unsigned* next, int laps) {
  __shared__ unsigned copy[SHARED_WORDS];
  for (int i = 0; i < SHARED_WORDS; ++i) {
    copy[i] = next[i];
  }
  unsigned at = *position;
  for (int lap = 0; lap < laps; ++lap) {
    at = copy[at];
  }
  *position = at;
}
