// A cluster: blocks that run at the same time on neighbouring multiprocessors, and reach each other's shared memory.
#pragma once
#include "common/tma.cuh"

// __syncthreads for all the threads of a cluster.
__device__ inline void sync_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// Arrives at the barrier that has the same address as this one in the cluster's block `rank`.
__device__ inline void arrive_in_block(MBarrier& barrier, int rank) {
  asm volatile(
      "{ .reg .b32 remote;"
      "mapa.shared::cluster.u32 remote, %0, %1;"
      "mbarrier.arrive.shared::cluster.b64 _, [remote]; }"
      :
      : "r"(shared_address(&barrier)), "r"(rank)
      : "memory");
}

// Reads a tile from L2 once, and delivers it to all BLOCKS blocks: to each one's own `tile` and `landed`.
template <int BLOCKS>
__device__ inline void start_tile_multicast(void* tile, const TensorMap& map, MBarrier& landed, int row, int column) {
  constexpr unsigned short EVERY_BLOCK = (1 << BLOCKS) - 1;
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
      "[%0], [%1, {%3, %4}], [%2], %5;"
      :
      : "r"(shared_address(tile)), "l"(&map), "r"(shared_address(&landed)), "r"(column), "r"(row), "h"(EVERY_BLOCK)
      : "memory");
}
