// Decodes a run of tokens in one launch, for one row. The kernel is persistent: one block stays on each SM for the
// whole run. A block owns fixed rows of every matrix, and fixed tiles of the KV cache. Its producer warp streams those
// into a ring. Its other warps do the forward pass, and hand activations to the other blocks through mailboxes, five
// times a layer.
#include "common/gelu.cuh"
#include "megakernel/attention.cuh"
#include "megakernel/layernorm.cuh"
#include "megakernel/producer.cuh"
#include "megakernel/sample.cuh"

// A product has one of three epilogues: it sends its results, their GELU, or their sum with the residual stream.
__device__ inline auto send_to(QkvMailbox& qkv) {
  qkv.next_epoch();
  return [&](int n, int, float y) { qkv.send(n, y); };
}

__device__ inline auto send_gelu_to(HiddenMailbox& hidden) {
  hidden.next_epoch();
  return [&](int n, int, float y) { hidden.send(n, fast_gelu(y)); };
}

__device__ inline auto add_to(StreamMailbox& stream, WarpState& state) {
  stream.next_epoch();
  return [&](int n, int own, float y) { stream.send(n, state.shared.stream[own] += y); };
}

// Starts this block's part of the residual stream from the embeddings.
__device__ inline void embed(StreamMailbox& stream, const half* of_token, const float* of_position, WarpState& state) {
  OwnRows<C> rows;
  stream.next_epoch();
  state.stopwatch.record(INPUTS_READY);
  for (int own = threadIdx.x; !state.is_epilogue && own < rows.count; own += 32 * CONSUMERS) {
    int c = rows.first + own;
    stream.send(c, state.shared.stream[own] = float(of_token[c]) + of_position[c]);
  }
  state.delay_next_poll(PAUSE);
  state.stopwatch.record(OUTPUTS_SENT, 0);
}

extern "C" __global__ void __launch_bounds__(32 * (CONSUMERS + 2), 1)
    decode(int* tokens, int* last_position, float* logits, half* keys, half* values, Mailboxes* mailboxes,
           unsigned* timed_out, unsigned long long* nanoseconds, const half* wte, const float* wpe, const Layer* layers,
           const float* final_gain, const float* final_bias, const half* head, int steps, int row, int B, int S,
           int window, int sinks, int V, float inverse_temperature, int top_k, float top_p, unsigned long long seed,
           int cycles_a_kilobyte) {
  extern __shared__ __align__(128) unsigned char shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  if (threadIdx.x == 0) {
    shared.slots.init();
  }
  size_t row_stride = size_t(H) * S * D;
  Cache cache{keys + row * row_stride, values + row * row_stride, B * row_stride, S, window, sinks};
  int start = *last_position;
  int end = max(min(start + steps, S - 1), start + 1);  // a full row does one step, and keeps nothing
  __syncthreads();                                      // the ring's barriers are set up before anyone uses them

  if (__all_sync(ALL_LANES, warp() == PRODUCER_WARP)) {  // the vote tells the compiler that no warp diverges
    RingWriter ring{shared.slots, cycles_a_kilobyte};
    for (int position = start; position < end; ++position) {
      load_for_token(ring, layers, head, cache, position);
    }
    ring.spin.report(timed_out);
    return;
  }

  WarpState state{shared,
                  {shared.slots},
                  {nanoseconds + blockIdx.x * STAGES * EVENTS},
                  __all_sync(ALL_LANES, warp() == EPILOGUE_WARP) != 0};
  state.stopwatch.start();
  StreamMailbox x{mailboxes->stream};
  QkvMailbox qkv{mailboxes->qkv};
  PartialMailbox partials{mailboxes->partials};
  HiddenMailbox hidden{mailboxes->hidden};
  Sampler sampler(*mailboxes, {V, inverse_temperature, top_k, top_p, seed}, state);

  int token = tokens[start];
  for (int position = start; position < end; ++position) {
    embed(x, wte + size_t(token) * C, wpe + size_t(position) * C, state);

    for (int index = 0; index < LAYERS; ++index) {
      const Layer& layer = layers[index];
      linear(layer.qkv, normalized(x, layer.norm1.gain, layer.norm1.bias, state), send_to(qkv), state);
      attend(partials, qkv, cache, index, position, state);
      linear(layer.proj, merged(partials, cache.tiles_seen_from(position), state), add_to(x, state), state);
      linear(layer.up, normalized(x, layer.norm2.gain, layer.norm2.bias, state), send_gelu_to(hidden), state);
      linear(layer.down, received(hidden, state), add_to(x, state), state);
    }

    auto keep = [&](int n, int own, float y) { logits[n] = shared.logits[own] = y; };
    product<VOCABULARY, C>(nullptr, normalized(x, final_gain, final_bias, state), keep, state);
    sync_with_epilogue();  // all the block's logits are there before the consumers read them
    state.stopwatch.record(INPUTS_READY);
    if (!state.is_epilogue) {
      token = sampler.choose(position + 1);
    }
    state.stopwatch.record(OUTPUTS_SENT, 0);

    // After an overflow the row keeps its position, which tells the host. The loop goes on, as the producer expects.
    if (blockIdx.x == 0 && threadIdx.x == 0 && position + 1 < S && !sampler.has_overflowed) {
      tokens[position + 1] = token;
      *last_position = position + 1;
    }
  }
  state.spin.report(timed_out);
  state.stopwatch.finish();
}
