// One decode step for up to 16 tokens in one launch: B rows, with NEW_TOKENS each. It writes their logits, and an
// ordinary sampling kernel follows. As in ../decode.cu there is one block an SM, which owns a share of every matrix.
// New since ../decode.cu: a weight serves all the tokens, and a block owns whole heads, of which there are now enough.
#include "common/gelu.cuh"
#include "common/overlap.cuh"
#include "megakernel/batch/attention.cuh"
#include "megakernel/batch/linear.cuh"

template <int N, int K>
__device__ inline void load_linear(RingWriter& ring, const Linear<N, K>& linear) {
#pragma unroll 1
  for (int tile = 0; tile < row_tiles<N> * (K / C); ++tile) {
    load_tile<N, K>(ring, linear.weight[0], tile, false);
  }
}

// The producer's schedule after the first matrix, which it loads before the kernel before has ended.
// HEAD_KEPT of every 8 tiles of the head are asked to stay in L2.
__device__ inline void produce(RingWriter& ring, const Layer* layers, const half* head, const Cache& cache) {
  for (int index = 0; index < LAYERS; ++index) {
    cache.for_own_heads(index, [&](const Head& own) { load_old_keys(ring, own); });
    load_linear(ring, layers[index].proj);
    load_linear(ring, layers[index].up);
    load_linear(ring, layers[index].down);
    if (index + 1 < LAYERS) {
      load_linear(ring, layers[index + 1].qkv);
    }
  }
#pragma unroll 1
  for (int tile = 0; tile < row_tiles<VOCABULARY>; ++tile) {
    ring.paced = tile < SLOTS;
    load_tile<VOCABULARY, C, HEAD_BITS>(ring, head, tile, tile * HEAD_KEPT % 8 < HEAD_KEPT);
  }
}

// The epilogue warp's whole step.
__device__ inline void finish_heads(Mailboxes& mailboxes, const Cache& cache, Shared& shared, unsigned* timed_out) {
  BatchMailbox qkv{mailboxes.qkv, mailboxes.steps * LAYERS % 2};
  BatchMailbox mixed{mailboxes.mixed, qkv.phase};
  SpinLimit spin;
  sync_with_epilogue_warp();  // it has read the count of steps before this block sends anything
  for (int index = 0; index < LAYERS; ++index) {
    qkv.next_phase();
    mixed.next_phase();
    cache.for_own_heads(index, [&](const Head& own) { finish_head(mixed, qkv, cache, own, shared, spin); });
  }
  spin.report(timed_out);
}

// Row b's new tokens are those from tokens[b][positions[b]] on. VOCABULARY includes the padding.
extern "C" __global__ void __launch_bounds__(32 * (CONSUMERS + 4), 1)
    decode(float* logits, half* keys, half* values, Mailboxes* mailboxes, unsigned* timed_out, const int* tokens,
           const int* positions, const half* wte, const float* wpe, const Layer* layers, const float* final_gain,
           const float* final_bias, const half* head, int B, int S, size_t layer_stride, int window, int sinks,
           int cycles_a_kilobyte) {
  extern __shared__ __align__(128) unsigned char shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  if (threadIdx.x == 0) {
    shared.slots.init();
  }
  __syncthreads();  // the ring's barriers are set up before anyone uses them
  let_next_kernel_start();
  int count = B * NEW_TOKENS;
  auto wait_for_cache = [&] {
    wait_for_previous_kernel();  // which writes the tokens and the positions
    int own_position = lane() < count ? positions[lane() / NEW_TOKENS] + depth_of(lane()) : 0;
    return Cache{keys, values, layer_stride, count, S, window, sinks, own_position};
  };

  int role = __shfl_sync(ALL_LANES, warp(), 0);  // the shuffle tells the compiler that no warp is split
  if (role >= CONSUMERS) {
#if MOVES_REGISTERS
    shrink_registers_to<56>();
#endif
    if (role == PRODUCER_WARP) {
      RingWriter ring{shared.slots, cycles_a_kilobyte};
      load_linear(ring, layers[0].qkv);
      produce(ring, layers, head, wait_for_cache());
      ring.spin.report(timed_out);
    } else if (role == EPILOGUE_WARP) {
      finish_heads(*mailboxes, wait_for_cache(), shared, timed_out);
    }
    return;
  }

#if MOVES_REGISTERS
  grow_registers_to<224>();
#endif
  Cache cache = wait_for_cache();
  unsigned steps = mailboxes->steps;
  BatchMailbox qkv{mailboxes->qkv, steps * LAYERS % 2};
  BatchMailbox mixed{mailboxes->mixed, steps * LAYERS % 2};
  Consumer self{shared, {shared.slots}, count};
  BatchMailbox hidden{mailboxes->hidden, steps * LAYERS % 2};
  BatchMailbox stream{mailboxes->stream, (steps + 1) % 2};  // it is used an odd number of times a step
  OwnResult own(OwnPairs<C>(), 0, count);
  int position = min(__shfl_sync(ALL_LANES, cache.own_position, own.token), S - 1);
  float2 x = {};
  if (own.exists) {
    int token = tokens[size_t(own.token / NEW_TOKENS) * S + position + places_ahead(own.token)];
    float2 of_token = __half22float2(*reinterpret_cast<const half2*>(wte + size_t(token) * C + own.column));
    float2 of_position = *reinterpret_cast<const float2*>(wpe + size_t(min(position, CONTEXT - 1)) * C + own.column);
    x = {of_token.x + of_position.x, of_token.y + of_position.y};
  }
  sync_with_epilogue_warp();  // every warp has read the count of steps before this block sends anything
  if (own.exists) {
    stream.send_floats(index_of_floats(own.token, own.column), x);
  }
  self.expect_inputs_in(PAUSE);

  for (int index = 0; index < LAYERS; ++index) {
    const Layer& layer = layers[index];
    qkv.next_phase();
    auto send_qkv = [&](OwnResult own, float2 y) {
      if (own.exists) {
        qkv.send_floats(own.token * 3 * C + own.column, y);
      }
    };
    read_stream<3 * C>(stream, layer.norm1.gain, layer.norm1.bias, layer.qkv.bias, send_qkv, self);

    self.pause = PAUSE_QUERY;
    cache.for_own_heads(index, [&](const Head& own) { attend_to_old_keys(qkv, cache, own, self); });
    self.expect_inputs_in(blockIdx.x < count * H ? PAUSE_MIXED : PAUSE_IDLE);
    mixed.next_phase();
    add_to_stream<C>(stream, x, mixed, layer.proj.bias, self);

    hidden.next_phase();
    auto send_hidden = [&](OwnResult own, float2 y) {
      hidden.send_halves(index_of_halves<HIDDEN>(own.token, own.column), {fast_gelu(y.x), fast_gelu(y.y)}, own.exists);
    };
    read_stream<HIDDEN>(stream, layer.norm2.gain, layer.norm2.bias, layer.up.bias, send_hidden, self);
    add_to_stream<HIDDEN>(stream, x, hidden, layer.down.bias, self);
  }

  auto keep = [&](OwnResult own, float2 y) {
    if (own.exists) {
      *reinterpret_cast<float2*>(logits + size_t(own.token) * VOCABULARY + own.column) = y;
    }
  };
  read_stream<VOCABULARY, HEAD_BITS>(stream, final_gain, final_bias, nullptr, keep, self);
  if (blockIdx.x == 0 && threadIdx.x == 0) {
    mailboxes->steps = steps + 1;
  }
  self.spin.report(timed_out);
}
