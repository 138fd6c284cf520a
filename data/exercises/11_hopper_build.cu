// A block owns a 64 x 64 tile of y. It has 160 threads: a warpgroup, and one more warp.
// x and w are mapped in tiles of 64 x 64, and y in tiles of 16 x 64, all swizzled. There are 64 KB of shared memory.
#include "common/tma.cuh"
#include "common/wgmma.cuh"

#define MAP const __grid_constant__ TensorMap

extern "C" __global__ void matmul(MAP y, MAP x, MAP w, const float* bias, int M, int N, int K) {
  extern __shared__ __align__(1024) half memory[];
}
