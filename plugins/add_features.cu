// AddFeatures, with a block for each row. `features` points at one part of the first row of `embeddings`.
#include "common.cuh"

extern "C" __global__ void add_features(const float* __restrict__ x, const int* __restrict__ tokens,
                                        const float* __restrict__ features, float* __restrict__ y, int hidden,
                                        int width) {
  const size_t row = blockIdx.x;
  for (int i = threadIdx.x; i < hidden; i += blockDim.x)
    y[row * hidden + i] = x[row * hidden + i] + (tokens[row] < 0 ? features[row * width + i] : 0.f);
}
