// Embed. One block for each token.
#include "common.cuh"

extern "C" __global__ void embed(const int* tokens, const signed char* table, const float* row_scales, float* y,
                                 float* reads, int hidden) {
  const size_t row = blockIdx.x, token = tokens[row];
  const float scale = row_scales[token];
  for (int i = threadIdx.x; i < hidden; i += blockDim.x) y[row * hidden + i] = table[token * hidden + i] * scale;
  if (threadIdx.x == 0) reads[row] = 0;
}
