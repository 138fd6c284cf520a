// A run of tokens in one launch, for one row. There is one block an SM, and it stays for the whole run.
// A block owns a fixed share of the rows of every matrix, and fixed tiles of the KV cache. Its loader streams those
// into a ring; the rest of its crew do the forward pass, and pass activations to the other blocks by mail, five times a
// layer.
#include "common/gelu.cuh"
#include "megakernel/attention.cuh"
#include "megakernel/layernorm.cuh"
#include "megakernel/loader.cuh"
#include "megakernel/sample.cuh"

// Three things to do with a product's results.
__device__ inline auto send_to(QkvMail& qkv) {
  qkv.next_turn();
  return [&](int n, int, float y) { qkv.send(n, y); };
}

__device__ inline auto send_gelu_to(HiddenMail& hidden) {
  hidden.next_turn();
  return [&](int n, int, float y) { hidden.send(n, fast_gelu(y)); };
}

__device__ inline auto add_to(StreamMail& stream, Crew& crew) {
  stream.next_turn();
  return [&](int n, int own, float y) { stream.send(n, crew.shared.stream[own] += y); };
}

// This block's part of the residual stream, at its start.
__device__ inline void embed(StreamMail& stream, const half* of_token, const float* of_position, Crew& crew) {
  Share<C> share;
  stream.next_turn();
  crew.stopwatch.note(INPUTS_HERE);
  for (int own = threadIdx.x; !crew.is_sender && own < share.count; own += 32 * WORKERS) {
    int c = share.first + own;
    stream.send(c, crew.shared.stream[own] = float(of_token[c]) + of_position[c]);
  }
  crew.expect_mail_in(PAUSE);
  crew.stopwatch.note(OUTPUTS_SENT, 0);
}

extern "C" __global__ void __launch_bounds__(32 * (WORKERS + 2), 1)
    decode(int* tokens, int* last_position, float* logits, half* keys, half* values, Mail* mail, unsigned* alarm,
           unsigned long long* nanoseconds, const half* wte, const float* wpe, const Layer* layers,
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

  if (__all_sync(ALL_LANES, warp() == LOADER)) {  // the vote tells the compiler that no warp is split
    RingWriter ring{shared.slots, cycles_a_kilobyte};
    for (int position = start; position < end; ++position) {
      load_for_token(ring, layers, head, cache, position);
    }
    ring.patience.report(alarm);
    return;
  }

  Crew crew{shared,
            {shared.slots},
            {nanoseconds + blockIdx.x * STAGES * MOMENTS},
            __all_sync(ALL_LANES, warp() == SENDER) != 0};
  crew.stopwatch.start();
  StreamMail x{mail->stream};
  QkvMail qkv{mail->qkv};
  PartMail parts{mail->parts};
  HiddenMail hidden{mail->hidden};
  Sampler sampler(*mail, {V, inverse_temperature, top_k, top_p, seed}, crew);

  int token = tokens[start];
  for (int position = start; position < end; ++position) {
    embed(x, wte + size_t(token) * C, wpe + size_t(position) * C, crew);

    for (int index = 0; index < LAYERS; ++index) {
      const Layer& layer = layers[index];
      linear(layer.qkv, normalized(x, layer.norm1.gain, layer.norm1.bias, crew), send_to(qkv), crew);
      attend(parts, qkv, cache, index, position, crew);
      linear(layer.proj, merged(parts, cache.tiles_seen_from(position), crew), add_to(x, crew), crew);
      linear(layer.up, normalized(x, layer.norm2.gain, layer.norm2.bias, crew), send_gelu_to(hidden), crew);
      linear(layer.down, received(hidden, crew), add_to(x, crew), crew);
    }

    auto keep = [&](int n, int own, float y) { logits[n] = shared.logits[own] = y; };
    product<VOCABULARY, C>(nullptr, normalized(x, final_gain, final_bias, crew), keep, crew);
    sync_crew();  // all the block's logits are there before the workers read them
    crew.stopwatch.note(INPUTS_HERE);
    if (!crew.is_sender) {
      token = sampler.choose(position + 1);
    }
    crew.stopwatch.note(OUTPUTS_SENT, 0);

    // After an overflow the row stays where it is, which tells the host. The laps go on, as the loader expects.
    if (blockIdx.x == 0 && threadIdx.x == 0 && position + 1 < S && !sampler.has_overflowed) {
      tokens[position + 1] = token;
      *last_position = position + 1;
    }
  }
  crew.patience.report(alarm);
  crew.stopwatch.finish();
}
