// A block owns a row and a thread one float4 of it, with shuffles and one barrier a sum.
// gpt2lab: layernorm --precision float32
// gpt2lab: needs C % 128 == 0 and C <= 4096
// gpt2lab: launch layernorm<<<M, C / 4>>>

__device__ float block_sum(float value, float* partial) {
  for (int mask = 16; mask > 0; mask /= 2)
    value += __shfl_xor_sync(~0u, value, mask);
  if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = value;
  __syncthreads();  // every warp's sum is written
  float total = 0.0f;
  for (int warp = 0; warp < blockDim.x / 32; warp++)
    total += partial[warp];
  return total;
}

__global__ void layernorm(float* y, const float* x, const float* gain, const float* bias, int C, float epsilon) {
  __shared__ float sums[32], squares[32];
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  float4 v = ((const float4*)x)[i];
  float mean = block_sum(v.x + v.y + v.z + v.w, sums) / C;
  v = make_float4(v.x - mean, v.y - mean, v.z - mean, v.w - mean);
  float r = rsqrtf(block_sum(v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w, squares) / C + epsilon);
  float4 g = ((const float4*)gain)[threadIdx.x], b = ((const float4*)bias)[threadIdx.x];
  ((float4*)y)[i] = make_float4(v.x * r * g.x + b.x, v.y * r * g.y + b.y, v.z * r * g.z + b.z, v.w * r * g.w + b.w);
}
