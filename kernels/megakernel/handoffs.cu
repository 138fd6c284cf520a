// Four ways to hand a vector from all blocks to all blocks, with next to no work in between, so that each can be timed.
// In a round, a block gathers all LENGTH values, and then sends its own few: each is another block's value plus one.
#include "common/overlap.cuh"
#include "megakernel/mailbox.cuh"

struct Relay {
  float (&gathered)[2][LENGTH];
  int own = blockIdx.x * LENGTH / BLOCKS + threadIdx.x;
  bool sends = own < (blockIdx.x + 1) * LENGTH / BLOCKS;

  __device__ float next_value(int round, Pack<4, float> received) {
    store_pack(&gathered[round % 2][4 * threadIdx.x], received);
    __syncthreads();  // the whole vector is there before anyone reads it
    return gathered[round % 2][(own + LENGTH / 2) % LENGTH] + 1.0f;
  }
};

// A round is a launch.
extern "C" __global__ void by_launch(float* y, const float* x) {
  __shared__ __align__(16) float gathered[2][LENGTH];
  Relay relay{gathered};
  let_next_kernel_start();
  wait_for_previous_kernel();
  float value = relay.next_value(0, load_pack<4>(x + 4 * threadIdx.x));
  if (relay.sends) {
    y[relay.own] = value;
  }
}

// Store, fence, count the block in, wait for the count, and only then load.
extern "C" __global__ void by_barrier(float* y, float* vectors, unsigned* arrivals, int rounds) {
  __shared__ __align__(16) float gathered[2][LENGTH];
  Relay relay{gathered};
  Patience patience;
  float value = 0.0f;
  for (int round = 0; round < rounds; ++round) {
    float* vector = vectors + round % 2 * LENGTH;
    if (relay.sends) {
      vector[relay.own] = value;
    }
    __syncthreads();  // the block's values are all stored before it is counted
    if (threadIdx.x == 0) {
      asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(arrivals) : "memory");
    }
    if (threadIdx.x < 32) {
      patience.wait_until([&] {
        unsigned count;
        asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(arrivals) : "memory");
        return count >= (round + 1) * BLOCKS;
      });
    }
    __syncthreads();  // every block has been counted before anyone loads
    value = relay.next_value(round, load_pack<4>(vector + 4 * threadIdx.x));
  }
  if (relay.sends) {
    y[relay.own] = value;
  }
}

// The megakernel's way.
extern "C" __global__ void by_mail(float* y, Mailbox<LENGTH>::Storage* words, int rounds) {
  __shared__ __align__(16) float gathered[2][LENGTH];
  Relay relay{gathered};
  Mailbox<LENGTH> mailbox{*words};
  Timer timer;
  Patience patience;
  float value = 0.0f;
  for (int round = 0; round < rounds; ++round) {
    mailbox.next_turn();
    if (relay.sends) {
      mailbox.send(relay.own, value);
    }
    timer.restart();
    timer.wait(PAUSE);
    Pack<4, float> received[1];
    mailbox.receive(received, {int(4 * threadIdx.x)}, patience);
    value = relay.next_value(round, received[0]);
  }
  if (relay.sends) {
    y[relay.own] = value;
  }
}

#if __CUDA_ARCH__ >= 900 && BLOCKS <= 8
// The blocks of a cluster store straight into each other's shared memory, and meet at the cluster's barrier.
extern "C" __global__ void __cluster_dims__(BLOCKS) in_cluster(float* y, int rounds) {
  __shared__ __align__(16) float gathered[2][LENGTH];
  Relay relay{gathered};
  auto sync_cluster = [] { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); };
  sync_cluster();  // every block has started before anyone stores to it
  float value = 0.0f;
  for (int round = 0; round < rounds; ++round) {
    for (int block = 0; relay.sends && block < BLOCKS; ++block) {
      *static_cast<float*>(__cluster_map_shared_rank(&gathered[round % 2][relay.own], block)) = value;
    }
    sync_cluster();  // the whole vector is there before anyone reads it
    value = gathered[round % 2][(relay.own + LENGTH / 2) % LENGTH] + 1.0f;
  }
  if (relay.sends) {
    y[relay.own] = value;
  }
}
#endif
