// A block owns a row, and sums it in doubles with the strided tree that has bank conflicts.
// gpt2lab: layernorm --precision float32
// gpt2lab: launch layernorm<<<M, 512>>>

__global__ void layernorm(float* y, const float* x, const float* gain, const float* bias, int C, float epsilon) {
  __shared__ double sums[512], squares[512];
  int t = threadIdx.x;
  const float* row = x + blockIdx.x * C;
  double sum = 0.0, square = 0.0;
  for (int c = t; c < C; c += blockDim.x) {
    sum += row[c];
    square += (double)row[c] * row[c];
  }
  sums[t] = sum;
  squares[t] = square;
  __syncthreads();  // the partial sums are written
  for (int stride = 1; stride < blockDim.x; stride *= 2) {
    int i = 2 * stride * t;
    if (i < blockDim.x) {
      sums[i] += sums[i + stride];
      squares[i] += squares[i + stride];
    }
    __syncthreads();  // this level is written
  }
  double mean = sums[0] / C, deviation = sqrt(squares[0] / C - mean * mean + epsilon);
  for (int c = t; c < C; c += blockDim.x)
    y[blockIdx.x * C + c] = (row[c] - mean) / deviation * gain[c] + bias[c];
}
