// Copies the first positions of a state's tensor, to another slot or to a snapshot. Each head is one row of blocks.
#include "common.cuh"

extern "C" __global__ void copy_state(const u32* source, u32* target, int head_words, int words) {
  const size_t head = size_t(blockIdx.y) * head_words;
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < words; i += gridDim.x * blockDim.x) {
    target[head + i] = source[head + i];
  }
}
