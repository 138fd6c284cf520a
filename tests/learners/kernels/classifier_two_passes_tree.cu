// A block of 1,024 reads its row of floats twice, and reduces in shared-memory trees.
// gpt2lab: classifier --precision float32
// gpt2lab: needs not probabilities and not gradients
// gpt2lab: launch loss<<<M, 1024>>>

__global__ void loss(float* losses, const float* logits, const int* targets, int V, int P) {
  __shared__ float maxima[1024], sums[1024];
  const float* row = logits + (size_t)blockIdx.x * P;
  int t = threadIdx.x;
  float largest = -INFINITY, sum = 0.0f;
  for (int v = t; v < V; v += blockDim.x)
    largest = fmaxf(largest, row[v]);
  maxima[t] = largest;
  for (int stride = 512; stride > 0; stride /= 2) {
    __syncthreads();  // the last level is written
    if (t < stride) maxima[t] = fmaxf(maxima[t], maxima[t + stride]);
  }
  __syncthreads();  // the maximum is written
  for (int v = t; v < V; v += blockDim.x)
    sum += expf(row[v] - maxima[0]);
  sums[t] = sum;
  for (int stride = 512; stride > 0; stride /= 2) {
    __syncthreads();  // the last level is written
    if (t < stride) sums[t] += sums[t + stride];
  }
  if (t == 0) losses[blockIdx.x] = logf(sums[0]) + maxima[0] - row[targets[blockIdx.x]];
}
