// SparseAttention's output gate has a block for each row. The gates are the last `channels` of a row of `qkv`.
#include "common.cuh"

extern "C" __global__ void output_gate(const float* __restrict__ qkv, float* __restrict__ y, int width, int channels) {
  const size_t row = blockIdx.x;
  for (int i = threadIdx.x; i < channels; i += blockDim.x)
    y[row * channels + i] *= sigmoid(qkv[(row + 1) * width - channels + i]);
}
