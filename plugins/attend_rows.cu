// In a step of many rows, this routes and attends for the rows that flash_attention.cu leaves. A block takes them one
// after another for one KV head, so its scratch memory does not grow with the step. Defines: those of attention.cuh.
#include "attention.cuh"
#include "routing.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    attend_rows(const u32* __restrict__ queries, const u32* __restrict__ probes, const float* __restrict__ probe_steps,
                const Control* __restrict__ control, const float* __restrict__ coverage, const int* __restrict__ dense,
                const u32* __restrict__ keys, const u32* __restrict__ values, const u32* __restrict__ cache_scales,
                const char* __restrict__ sketches, float* masses, Mass* sums, u32* ranks, int* chosen,
                float* __restrict__ y, int rows, int capacity, int stride) {
  // A prompt has no such rows, so all the threads look for one at once.
  bool any = false;
  for (int row = blockIdx.x + threadIdx.x * gridDim.x; row < rows; row += THREADS * gridDim.x)
    any |= !shares_the_pass(control, row);
  if (!__syncthreads_or(any)) return;

  const int kv = blockIdx.y, kv_heads = gridDim.y;
  const size_t own = blockIdx.x * kv_heads + kv;
  const RouterScratch scratch = {masses + own * GROUP_HEADS * stride, sums + own * ROUNDS * 4, ranks + own * stride,
                                 nullptr, stride};
  chosen += own * stride;
  for (int row = blockIdx.x; row < rows; row += gridDim.x) {
    if (shares_the_pass(control, row)) continue;
    const Control step = control[row];
    const size_t start = step.cache_start(kv, kv_heads, capacity), head = size_t(row * kv_heads + kv) * GROUP_HEADS;
    const Run run = {step, kv_heads};
    int count = step.tiles();
    if (step.routed())
      count = route_run(run, head_coverage(coverage[row], dense, kv), sketches + start * (WIDTH / SPAN),
                        probes + head * (WIDTH / 4), probe_steps + head, scratch, chosen, 0, 1);
    __syncthreads();  // the list is whole, and the previous row's results have been merged
    const HeadCache cache(keys, values, cache_scales, start, capacity);
    attend_run(run, queries + head * PAIRS, cache, chosen, count, nullptr, nullptr, y + head * HEAD_SIZE, 0, 1);
  }
}
