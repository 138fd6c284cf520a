// Hopper's Tensor Memory Accelerator, the TMA: one thread asks for a whole tile, and goes on at once.
//
// A tensor map, made on the host, holds an array's address, sizes and strides, and the shape of a tile. A tile is named
// by the indices of its first element, outermost first. What lies outside the array loads as zeros, and is not stored.
// In shared memory a tile with rows of 128 bytes starts at a multiple of 1,024, laid out by `swizzled`.
#pragma once
#include "common/mbarrier.cuh"

// A kernel takes it as `const __grid_constant__ TensorMap map`, and hands it on by reference.
struct alignas(64) TensorMap {
  unsigned char opaque[128];

  // Fetches the map itself, so that the first copy does not have to.
  __device__ void prefetch() const {
    asm volatile("prefetch.tensormap [%0];" ::"l"(this) : "memory");
  }
};

// The tile's bytes count toward those that `landed` has been told to expect.
__device__ inline void start_tile_load(void* tile, const TensorMap& map, MBarrier& landed, int row, int column) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];"
               :
               : "r"(shared_address(tile)), "l"(&map), "r"(shared_address(&landed)), "r"(column), "r"(row)
               : "memory");
}

// Brings a tile into L2 alone, for a later load.
__device__ inline void prefetch_tile(const TensorMap& map, int row, int column) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map), "r"(column), "r"(row));
}

__device__ inline void start_tile_load(void* tile, const TensorMap& map, MBarrier& landed, int i, int j, int k) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5}], [%2];"
      :
      : "r"(shared_address(tile)), "l"(&map), "r"(shared_address(&landed)), "r"(k), "r"(j), "r"(i)
      : "memory");
}

__device__ inline void start_tile_load(void* tile, const TensorMap& map, MBarrier& landed, int i, int j, int k, int l) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5, %6}], [%2];"
      :
      : "r"(shared_address(tile)), "l"(&map), "r"(shared_address(&landed)), "r"(l), "r"(k), "r"(j), "r"(i)
      : "memory");
}

// The TMA and wgmma access shared memory through the async proxy, which does not see ordinary stores at once. A thread
// that has written what they will read calls this, and a barrier follows.
__device__ inline void publish_shared_writes() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ inline void start_tile_store(const TensorMap& map, const void* tile, int row, int column) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];"
               :
               : "l"(&map), "r"(shared_address(tile)), "r"(column), "r"(row)
               : "memory");
}

__device__ inline void start_tile_store(const TensorMap& map, const void* tile, int i, int j, int k) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%2, %3, %4}], [%1];"
               :
               : "l"(&map), "r"(shared_address(tile)), "r"(k), "r"(j), "r"(i)
               : "memory");
}

__device__ inline void start_tile_store(const TensorMap& map, const void* tile, int i, int j, int k, int l) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5}], [%1];"
               :
               : "l"(&map), "r"(shared_address(tile)), "r"(l), "r"(k), "r"(j), "r"(i)
               : "memory");
}

// Adds the tile to what the array holds. L2 does the sums, so the old values never travel to the multiprocessor.
__device__ inline void start_tile_add(const TensorMap& map, const void* tile, int row, int column) {
  asm volatile("cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.bulk_group [%0, {%2, %3}], [%1];"
               :
               : "l"(&map), "r"(shared_address(tile)), "r"(column), "r"(row)
               : "memory");
}

// The stores and adds that this thread has started since its last call become one group.
__device__ inline void close_store_group() {
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Waits until at most PENDING of this thread's groups still read shared memory. The others' tiles may be used again.
template <int PENDING>
__device__ inline void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// The opposite of load_matrices: lanes 8i to 8i + 7 each point to one row of matrix i.
__device__ inline void store_matrices(half* row, const unsigned (&matrices)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(shared_address(row)), "r"(matrices[0]), "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3])
               : "memory");
}
