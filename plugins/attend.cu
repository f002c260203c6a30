// This is attention for a step of few rows. Defines: those of attention.cuh, and KV_HEADS.
#include "attention.cuh"

// With two heads a lane, the compiler would take a few registers too many for two blocks on an SM. 0 leaves it free.
constexpr int LEAST_BLOCKS = OWN_HEADS == 2 ? 2 : 0;

// A tree has one list of tiles for each KV head, in the place of its first row's.
extern "C" __global__ void __launch_bounds__(32 * WARPS, LEAST_BLOCKS)
    attend(const u32* __restrict__ queries, const Control* __restrict__ control, const u32* __restrict__ ancestry,
           const u32* __restrict__ keys, const u32* __restrict__ values, const u32* __restrict__ cache_scales,
           const int* __restrict__ chosen, const int* __restrict__ listed, Partial* by_block, int* tickets,
           float* __restrict__ y, int capacity, int stride, int rows, int sms) {
  each_share<KV_HEADS>(control, ancestry, rows, sms, [&](Share share) {
    const Run run = share.run;
    const int task = share.task, list = TREES && ancestry[0] ? share.kv : task;
    const int count = (run.root().routed() ? listed[list] : run.root().tiles()) + run.later_tiles();
    // Merging blocks costs about as much as two more turns, so a short list goes to one block.
    const int teams = Teams(run).count;
    const int blocks = count <= 3 * 2 * teams ? 1 : min(share.blocks, ceil_div(count, 2 * teams));
    const HeadCache cache(keys, values, cache_scales, run.last.cache_start(share.kv, KV_HEADS, capacity), capacity);
    if (share.block < blocks)
      attend_run(run, queries + task * GROUP_HEADS * PAIRS, cache, chosen + size_t(list) * stride, count,
                 by_block + share.first_head() * share.blocks, tickets + 2 * task + 1,
                 y + task * GROUP_HEADS * HEAD_SIZE, share.block, blocks);
  });
}
