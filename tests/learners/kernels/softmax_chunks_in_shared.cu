// A warp stages its row in shared memory, and a lane owns 32 neighbours, all lanes in one bank.
// gpt2lab: softmax --precision float32
// gpt2lab: needs window >= T and T <= 1024
// gpt2lab: launch softmax<<<ceil(H * T / 2), (32, 2)>>>

__global__ void softmax(float* probabilities, const float* scores, int H, int T) {
  __shared__ float rows[2][1024];
  int row = blockIdx.x * 2 + threadIdx.y, lane = threadIdx.x;
  if (row >= H * T) return;
  float* staged = rows[threadIdx.y];
  int seen = row % T + 1, begin = lane * 32, end = min(begin + 32, seen);
  for (int j = lane; j < seen; j += 32)
    staged[j] = scores[(size_t)row * T + j];
  __syncwarp();  // the row is whole
  float largest = -INFINITY, sum = 0.0f;
  for (int j = begin; j < end; j++)
    largest = fmaxf(largest, staged[j]);
  for (int mask = 16; mask > 0; mask /= 2)
    largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, mask));
  for (int j = begin; j < end; j++) {
    staged[j] = expf(staged[j] - largest);
    sum += staged[j];
  }
  for (int mask = 16; mask > 0; mask /= 2)
    sum += __shfl_xor_sync(~0u, sum, mask);
  __syncwarp();  // the weights are written
  for (int j = lane; j < T; j += 32)
    probabilities[(size_t)row * T + j] = j < seen ? staged[j] / sum : 0.0f;
}
