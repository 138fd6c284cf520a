// gpt2lab: launch residual<<<ceil(N / 1024), 256>>>
__global__ void residual(float* __restrict__ x, const float* __restrict__ branch, size_t N) {
  size_t thread = size_t(blockIdx.x) * 256 + threadIdx.x;
  size_t head = min(N, (16 - size_t(x) % 16) % 16 / 4);
  size_t packs = (N - head) / 4;
  if (thread < packs) {
    float4 a = reinterpret_cast<float4*>(x + head)[thread];
    float4 b = reinterpret_cast<const float4*>(branch + head)[thread];
    reinterpret_cast<float4*>(x + head)[thread] = {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
  }
  size_t single = thread < head ? thread : thread + 4 * packs;
  if (single < N) {
    x[single] += branch[single];
  }
}
