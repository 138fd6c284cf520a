// A block of 1,024 owns a row, a thread a score, and two trees take twenty barriers.
// gpt2lab: softmax --precision float32
// gpt2lab: needs T <= 1024
// gpt2lab: launch softmax<<<(T, H), 1024>>>

__global__ void softmax(float* probabilities, const float* scores, int T, int window, int sinks) {
  __shared__ float maxima[1024], sums[1024];
  int j = threadIdx.x, t = blockIdx.x;
  size_t i = ((size_t)blockIdx.y * T + t) * T + j;
  bool seen = j <= t && (j >= t - window || j < sinks);
  float score = seen ? scores[i] : -INFINITY;
  maxima[j] = score;
  __syncthreads();  // the scores are written
  for (int stride = blockDim.x / 2; stride > 0; stride /= 2) {
    if (j < stride) maxima[j] = fmaxf(maxima[j], maxima[j + stride]);
    __syncthreads();  // this level is written
  }
  float weight = expf(score - maxima[0]);
  sums[j] = weight;
  __syncthreads();  // the weights are written
  for (int stride = blockDim.x / 2; stride > 0; stride /= 2) {
    if (j < stride) sums[j] += sums[j + stride];
    __syncthreads();  // this level is written
  }
  if (j < T) probabilities[i] = weight / sums[0];
}
