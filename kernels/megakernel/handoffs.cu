// Four ways to hand a vector from all blocks to all blocks, with next to no work in between, so that each can be timed.
// In a round, a block gathers all LENGTH values, and then sends its own few: each is another block's value plus one.
#include "common/overlap.cuh"
#include "megakernel/mailbox.cuh"

struct Gather {
  float (&gathered)[2][LENGTH];
  int own = blockIdx.x * LENGTH / BLOCKS + threadIdx.x;
  bool sends = own < (blockIdx.x + 1) * LENGTH / BLOCKS;

  __device__ float next_value(int round, Pack<4, float> received) {
    store_pack(&gathered[round % 2][4 * threadIdx.x], received);
    __syncthreads();  // the whole vector is there before anyone reads it
    return gathered[round % 2][(own + LENGTH / 2) % LENGTH] + 1.0f;
  }
};

// Each round is a launch of its own.
extern "C" __global__ void by_launch(float* y, const float* x) {
  __shared__ __align__(16) float gathered[2][LENGTH];
  Gather gather{gathered};
  let_next_kernel_start();
  wait_for_previous_kernel();
  float value = gather.next_value(0, load_pack<4>(x + 4 * threadIdx.x));
  if (gather.sends) {
    y[gather.own] = value;
  }
}

// A grid-wide barrier: store, fence, add to a counter, wait for the count, and only then load.
extern "C" __global__ void by_barrier(float* y, float* vectors, unsigned* arrivals, int rounds) {
  __shared__ __align__(16) float gathered[2][LENGTH];
  Gather gather{gathered};
  SpinLimit spin;
  float value = 0.0f;
  for (int round = 0; round < rounds; ++round) {
    float* vector = vectors + round % 2 * LENGTH;
    if (gather.sends) {
      vector[gather.own] = value;
    }
    __syncthreads();  // the block's values are all stored before it is counted
    if (threadIdx.x == 0) {
      asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(arrivals) : "memory");
    }
    if (threadIdx.x < 32) {
      spin.wait_until([&] {
        unsigned count;
        asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(arrivals) : "memory");
        return count >= (round + 1) * BLOCKS;
      });
    }
    __syncthreads();  // every block has been counted before anyone loads
    value = gather.next_value(round, load_pack<4>(vector + 4 * threadIdx.x));
  }
  if (gather.sends) {
    y[gather.own] = value;
  }
}

// A mailbox, as in the megakernel.
extern "C" __global__ void by_mailbox(float* y, Mailbox<LENGTH>::Storage* words, int rounds) {
  __shared__ __align__(16) float gathered[2][LENGTH];
  Gather gather{gathered};
  Mailbox<LENGTH> mailbox{*words};
  Timer timer;
  SpinLimit spin;
  float value = 0.0f;
  for (int round = 0; round < rounds; ++round) {
    mailbox.next_epoch();
    if (gather.sends) {
      mailbox.send(gather.own, value);
    }
    timer.restart();
    timer.wait(PAUSE);
    Pack<4, float> received[1];
    mailbox.receive(received, {int(4 * threadIdx.x)}, spin);
    value = gather.next_value(round, received[0]);
  }
  if (gather.sends) {
    y[gather.own] = value;
  }
}

#if __CUDA_ARCH__ >= 900 && BLOCKS <= 8
// The blocks of a cluster store straight into each other's shared memory, and meet at the cluster's barrier.
extern "C" __global__ void __cluster_dims__(BLOCKS) in_cluster(float* y, int rounds) {
  __shared__ __align__(16) float gathered[2][LENGTH];
  Gather gather{gathered};
  auto sync_cluster = [] { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); };
  sync_cluster();  // every block has started before anyone stores to it
  float value = 0.0f;
  for (int round = 0; round < rounds; ++round) {
    for (int block = 0; gather.sends && block < BLOCKS; ++block) {
      *static_cast<float*>(__cluster_map_shared_rank(&gathered[round % 2][gather.own], block)) = value;
    }
    sync_cluster();  // the whole vector is there before anyone reads it
    value = gathered[round % 2][(gather.own + LENGTH / 2) % LENGTH] + 1.0f;
  }
  if (gather.sends) {
    y[gather.own] = value;
  }
}
#endif
