// DraftInput has one block for each part of each row. blockIdx.y counts the parts.
#include "common.cuh"

extern "C" __global__ void draft_input(const int* tokens, const int* sources, const signed char* table,
                                       const float* row_scales, const float* early, const float* middle,
                                       const float* state, const float* previous, const float* norm, float* y,
                                       float* reads, float epsilon, int hidden) {
  const int row = blockIdx.x, part = blockIdx.y, token = tokens[row], source = sources[row];
  const float* x = part == 3 ? previous : nullptr;
  if (source >= 0) x = (part == 1 ? early : part == 2 ? middle : state) + source * hidden;
  auto value = [&](int i) { return part == 0 ? table[size_t(token) * hidden + i] * row_scales[token] : x ? x[i] : 0; };

  float squares = 0;
  for (int i = threadIdx.x; i < hidden; i += blockDim.x) squares += value(i) * value(i);
  const float scale = rsqrtf(block_sum(squares) / hidden + epsilon);
  y += (row * gridDim.y + part) * hidden;
  for (int i = threadIdx.x; i < hidden; i += blockDim.x) y[i] = value(i) * scale * norm[part * hidden + i];
  if (threadIdx.x == 0 && part == 0) reads[row] = 0;
}
