// This is the router for a long prompt. A block lists the earlier tiles that one tile of its rows reads, for one KV
// head. Defines: those of routing.cuh, whose RUN_ROWS are the rows that vote.
#include "routing.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    route_prompt(const u32* __restrict__ probes, const float* __restrict__ probe_steps,
                 const Control* __restrict__ control, const float* __restrict__ coverage,
                 const int* __restrict__ dense, const char* __restrict__ sketches, float* masses, Mass* sums, u32* ranks,
                 int* chosen, int* listed, int capacity, int stride) {
  const int row = blockIdx.x * BLOCK_ROWS, kv = blockIdx.y, kv_heads = gridDim.y;
  Control root = control[row];
  if (!root.in_prompt_tile()) return;
  root.position -= 1;
  root.budget = -root.budget;

  // The voters are a run whose rows lie VOTER_GAP apart.
  const Run run = {root, VOTER_GAP * kv_heads, RUN_ROWS};
  const size_t own = blockIdx.x * kv_heads + kv, head = (size_t(row + VOTER_GAP - 1) * kv_heads + kv) * GROUP_HEADS;
  sketches += root.cache_start(kv, kv_heads, capacity) * (WIDTH / SPAN);
  masses += own * PASS_HEADS * stride;
  sums += own * ROUNDS * 4;
  ranks += own * stride;
  for (int index = 0; index < ceil_div(run.heads(), PASS_HEADS); ++index) {
    const Pass pass(run, index);
    const Scorer scorer(run, pass.first, pass.heads, sketches, probes + head * (WIDTH / 4), probe_steps + head);
    score_tiles(scorer, root.tiles(), masses, stride, sums, 0, 1);
    __syncthreads();
    rank_tiles(pass, ranks, masses, stride, sums, 1, root.tiles());
    __syncthreads();
  }
  const int count = list_tiles(run, head_coverage(coverage[row], dense, kv), ranks, chosen + own * stride);
  if (threadIdx.x == 0) listed[own] = count;
}
