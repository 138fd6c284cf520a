// A grid-stride loop over float4s, with eight blocks for each multiprocessor.
// gpt2lab: residual --precision float32
// gpt2lab: needs N % 4 == 0
// gpt2lab: launch add<<<8 * multiprocessors, 256>>>

__global__ void add(float* __restrict__ x, const float* __restrict__ branch, size_t N) {
  float4* x4 = reinterpret_cast<float4*>(x);
  const float4* branch4 = reinterpret_cast<const float4*>(branch);
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < N / 4; i += gridDim.x * blockDim.x) {
    float4 a = x4[i];
    float4 b = branch4[i];
    x4[i] = make_float4(a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w);
  }
}
