// Random numbers with no state: each is a hash of the seed, the position and the token, so any thread can draw any.
#pragma once

// Row b draws with seed + b. Where rows come and go, as in continuous batching, each brings a seed of its own.
#ifdef ROW_SEEDS
using Seed = const unsigned long long*;
__device__ inline unsigned long long seed_of_row(Seed seeds, size_t b) {
  return seeds[b];
}
#else
using Seed = unsigned long long;
__device__ inline unsigned long long seed_of_row(Seed seed, size_t b) {
  return seed + b;
}
#endif

// The finalizer of the SplitMix64 generator.
__device__ inline unsigned long long mix(unsigned long long bits) {
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ull;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBull;
  return bits ^ (bits >> 31);
}

// A token's noise for the Gumbel-max trick. It is exponentially distributed, and never 0.
__device__ inline float waiting_time(unsigned long long seed, int position, int token) {
  unsigned long long counter = (static_cast<unsigned long long>(position) << 32) + token + 1;
  unsigned bits = mix(mix(seed) + counter * 0x9E3779B97F4A7C15ull) >> 41;
  return -log1pf(-(bits + 0.5f) / (1 << 23));
}
