// A block owns one row of `picked`, and copies the row of x that `rows` names.
extern "C" __global__ void gather_rows(float* picked, const float* x, const int* rows, int C) {
  size_t row = rows[blockIdx.x];
  for (int c = threadIdx.x; c < C; c += THREADS) {
    picked[size_t(blockIdx.x) * C + c] = x[row * C + c];
  }
}
