// These two kernels lead from a step to the draft layer, and from each of its guesses to the next, so that the host is
// not needed within a round. Each has one block.
#include "common.cuh"

struct Result {  // as in sample.cu
  int token;
  float reads;
};

struct Guess {
  int token;
  float chance;
};

// Gives each row's drawn token to the draft layer, and finds the last row that ran on the token drawn before it.
extern "C" __global__ void find_accepted(const Result* results, const int* checked, int* tokens, int* last,
                                         int* last_out, int rows) {
  const int row = threadIdx.x;
  const int drawn = row < rows ? results[row].token : 0;
  if (row < rows) tokens[row] = max(drawn, 0);  // it is negative if the logits were not finite
  const bool ends = row + 1 >= rows || checked[row + 1] != drawn;
  const int first_to_end = -lane_max(ends ? -float(row) : LOWEST);
  if (row == 0) *last = *last_out = first_to_end;
}

// Reports a guess, and makes the first row of the layer's inputs the row that follows it. A row of `control` has the
// slot, the position and the position for RoPE first.
extern "C" __global__ void follow_guess(const int* guess, const float* chance, const float* outputs, float* previous,
                                        int* tokens, int* sources, int* control, int* last, Guess* report, int hidden) {
  const int row = *last;
  for (int i = threadIdx.x; i < hidden; i += blockDim.x) previous[i] = outputs[row * hidden + i];
  __syncthreads();  // every thread has read `last`
  if (threadIdx.x) return;
  *report = {*guess, *chance};
  tokens[0] = *guess, sources[0] = -1, *last = 0;
  control[1] = control[2] = control[4 * row + 1] + 1;
}
