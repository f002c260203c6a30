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

// AddFeatures has one block for each row. `features` points at one part of the first row of `embeddings`.
extern "C" __global__ void add_features(const float* __restrict__ x, const int* __restrict__ tokens,
                                        const float* __restrict__ features, float* __restrict__ y, int hidden,
                                        int width) {
  const size_t row = blockIdx.x;
  for (int i = threadIdx.x; i < hidden; i += blockDim.x)
    y[row * hidden + i] = x[row * hidden + i] + (tokens[row] < 0 ? features[row * width + i] : 0.f);
}
