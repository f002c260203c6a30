// This is attention for a step of few rows. blockIdx.y counts the KV heads of each RUN_ROWS rows, and the blocks along x
// share one of them. Those rows make one run if they can, and otherwise several, which go one after another.
// Defines: those of attention.cuh, and KV_HEADS.
#include "attention.cuh"

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    attend(const u32* __restrict__ queries, const Control* __restrict__ control, const u32* __restrict__ keys,
           const u32* __restrict__ values, const u32* __restrict__ cache_scales, const int* __restrict__ chosen,
           Partial* by_block, int* tickets, float* __restrict__ y, int capacity, int stride, int rows) {
  const int kv = blockIdx.y % KV_HEADS, first = blockIdx.y / KV_HEADS * RUN_ROWS;
  const int end = min(first + RUN_ROWS, rows);
  for (int row = first; RUN_ROWS == 1 || row < end;) {
    Run run = {control[row], 1, KV_HEADS};
    while (RUN_ROWS > 1 && row + run.count < end && run.takes(control[row + run.count]))
      run.last = control[row + run.count++];
    // Merging blocks costs about as much as two more turns, so a short list goes to one block.
    const int task = row * KV_HEADS + kv, count = run.tiles_to_read();
    const int blocks = count <= 3 * 2 * TEAMS ? 1 : min(gridDim.x, ceil_div(count, 2 * TEAMS));
    const HeadCache cache(keys, values, cache_scales, run.last.cache_start(kv, KV_HEADS, capacity), capacity);
    Partial* partials = by_block + (row * KV_HEADS + kv * run.rows()) * gridDim.x * GROUP_HEADS;
    if (row > first) __syncthreads();  // the previous run's results have been merged
    if (blockIdx.x < blocks)
      attend_run(run, queries + task * GROUP_HEADS * PAIRS, cache, chosen + size_t(task) * stride, partials,
                 tickets + 2 * task + 1, y + task * GROUP_HEADS * HEAD_SIZE, blockIdx.x, blocks);
    if (RUN_ROWS == 1) return;  // so that a lone row pays nothing for the loop
    row += run.rows();
  }
}
