// Embed has one block for each row. A row without a token takes the embedding that it was given.
#include "common.cuh"

extern "C" __global__ void embed(const int* tokens, const float* embeddings, const signed char* table,
                                 const float* row_scales, float* y, float* reads, int hidden, int width) {
  const size_t row = blockIdx.x;
  const int token = tokens[row];
  y += row * hidden;
  if (token < 0) {
    for (int i = threadIdx.x; i < hidden; i += blockDim.x) y[i] = embeddings[row * width + i];
  } else {
    const float scale = row_scales[token];
    for (int i = threadIdx.x; i < hidden; i += blockDim.x) y[i] = table[size_t(token) * hidden + i] * scale;
  }
  if (threadIdx.x == 0) reads[row] = 0;
}
