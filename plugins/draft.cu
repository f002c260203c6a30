// The draft layer's own kernels: its first and last operators, and the two that lead from a step to the draft layer and
// from each draft token to the next, so that the host is not needed within a round.
#include "common.cuh"

// DraftInput has one block for each part of each row. blockIdx.y counts the parts.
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

// This is DraftHead's second stage. One block finds the likeliest token and its probability. Logits that are not finite
// give some token of the list all the same, since the next kernel looks it up.
extern "C" __global__ void likeliest(const float* logits, const int* choices, int* token, float* probability,
                                     int count) {
  float own_top = LOWEST;
  int own_best = 0;
  for (int i = threadIdx.x; i < count; i += blockDim.x)
    if (logits[i] > own_top) own_top = logits[i], own_best = i;
  const float top = block_max(own_top);
  const int best = -block_max(own_top == top ? -float(own_best) : LOWEST);
  float total = 0;
  for (int i = threadIdx.x; i < count; i += blockDim.x) total += fast_exp2((logits[i] - top) * LOG2_E);
  total = block_sum(total);
  if (threadIdx.x == 0) *token = choices[best], *probability = 1 / total;
}

struct Result {  // as in sample.cu
  int token;
  float reads;
};

struct DraftToken {
  int token;
  float probability;
};

// Gives each row's sampled token to the draft layer, and finds the last row that ran on the token sampled before it.
extern "C" __global__ void find_accepted(const Result* results, const int* verified, int* tokens, int* last,
                                         int* last_out, int rows) {
  const int row = threadIdx.x;
  const int sampled = row < rows ? results[row].token : 0;
  if (row < rows) tokens[row] = max(sampled, 0);  // it is negative if the logits were not finite
  const bool ends = row + 1 >= rows || verified[row + 1] != sampled;
  const int first_to_end = -lane_max(ends ? -float(row) : LOWEST);
  if (row == 0) *last = *last_out = first_to_end;
}

// Reports a draft token, and makes the first row of the layer's inputs the row that follows it. A row of `control` has the
// slot, the position and the position for RoPE first.
extern "C" __global__ void follow_token(const int* token, const float* probability, const float* outputs,
                                        float* previous, int* tokens, int* sources, int* control, int* last,
                                        DraftToken* report, int hidden) {
  const int row = *last;
  for (int i = threadIdx.x; i < hidden; i += blockDim.x) previous[i] = outputs[row * hidden + i];
  __syncthreads();  // every thread has read `last`
  if (threadIdx.x) return;
  *report = {*token, *probability};
  tokens[0] = *token, sources[0] = -1, *last = 0;
  control[1] = control[2] = control[4 * row + 1] + 1;
}
