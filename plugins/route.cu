// This is the router for a step of few rows. Defines: those of routing.cuh, and KV_HEADS. RUN_ROWS holds a whole tree.
#include "routing.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    route(const u32* __restrict__ probes, const float* __restrict__ probe_steps, const Control* __restrict__ control,
          const u32* __restrict__ ancestry, const float* __restrict__ coverage, const int* __restrict__ dense,
          const char* __restrict__ sketches, float* masses, Mass* by_block, int* chosen, int* listed, int* tickets,
          int capacity, int stride, int rows, int sms) {
  each_share<KV_HEADS>(control, ancestry, rows, sms, [&](Share share) {
    const Run run = share.run;
    const int task = share.task, blocks = TREES ? min(share.blocks, ceil_div(stride, WARPS * BATCH / 4)) : share.blocks;
    if (!run.root().routed() || share.block >= blocks) return;
    const size_t first = share.first_head();
    const RouterScratch scratch = {masses + first * stride, by_block + first / GROUP_HEADS * blocks * ROUNDS * 4,
                                   reinterpret_cast<u32*>(dynamic_shared()), tickets + 2 * task, stride};
    const char* own = sketches + run.last.cache_start(share.kv, KV_HEADS, capacity) * (WIDTH / SPAN);
    const float covered = head_coverage(coverage[task / KV_HEADS], dense, share.kv);
    const int count = route_run(run, covered, own, probes + task * GROUP_HEADS * (WIDTH / 4),
                                probe_steps + task * GROUP_HEADS, scratch, chosen + size_t(task) * stride, share.block,
                                blocks);
    if (count && threadIdx.x == 0) listed[task] = count;
  });
}
