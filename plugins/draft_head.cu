// This is DraftHead's second stage. One block finds the likeliest token and its chance. Logits that are not finite give
// some token of the list all the same, since the next kernel looks it up.
#include "common.cuh"

extern "C" __global__ void likeliest(const float* logits, const int* choices, int* guess, float* chance, int count) {
  float own_top = LOWEST;
  int own_best = 0;
  for (int i = threadIdx.x; i < count; i += blockDim.x)
    if (logits[i] > own_top) own_top = logits[i], own_best = i;
  const float top = block_max(own_top);
  const int best = -block_max(own_top == top ? -float(own_best) : LOWEST);
  float total = 0;
  for (int i = threadIdx.x; i < count; i += blockDim.x) total += fast_exp2((logits[i] - top) * LOG2_E);
  total = block_sum(total);
  if (threadIdx.x == 0) *guess = choices[best], *chance = 1 / total;
}
