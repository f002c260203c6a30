// LayerEmbedding has one block for each row. `own` points at one part of the first row of `layer_inputs`.
// Defines: those of glu.cuh.
#include "glu.cuh"

extern "C" __global__ void layer_embedding(const float* __restrict__ x, const float* __restrict__ own,
                                           float* __restrict__ y, int width, int stride) {
  const size_t row = blockIdx.x;
  for (int i = threadIdx.x; i < width; i += blockDim.x) y[row * width + i] = glu_of(x[row * width + i], own[row * stride + i]);
}
