// A whole block does radix selection. It finds the item, in a given order, at which the items' weights reach a sum.
#pragma once
#include "common.cuh"

struct Item {
  u64 place;   // in the order
  u32 weight;  // an item without any takes no part
};

// Items are ordered by their rank, lowest first, and equal ranks by their index.
DEVICE u64 place_of(u32 rank, int index) { return u64(rank) << 32 | u32(index); }
DEVICE int index_at(u64 place) { return u32(place); }

constexpr int BITS = 11, BINS = 1 << BITS;

template <int THREADS>
struct alignas(4 * BINS / THREADS) Bins {
  u32 at[BINS / THREADS];
};

// All of a kernel's selections share one histogram.
template <int THREADS>
DEVICE Bins<THREADS>* shared_histogram() {
  __shared__ Bins<THREADS> histogram[THREADS];
  return histogram;
}

// Returns the place of the first item at which the running weight reaches wanted_of(the whole weight), and the running
// weight there. The wanted weight must lie from 1 to the whole. Each pass narrows the search by 11 bits of the place,
// until one item has all the weight that is left. With ANY_CUT, it may return any place from that item up to the next.
template <int THREADS, bool ANY_CUT, typename Items, typename Wanted>
DEVICE Item select(int count, Items item_at, Wanted wanted_of) {
  constexpr int SPAN = BINS / THREADS;
  struct Search {
    u64 low;             // the first place that is still in question
    u32 before, within;  // the weight before those places, and in them
  };
  Bins<THREADS>* const histogram = shared_histogram<THREADS>();
  __shared__ Search narrowed;
  Search search = {};
  u32 wanted = 0, bins_in_question = BINS;
  histogram[threadIdx.x] = {};
  __syncthreads();
  for (int shift = 64 - BITS;; shift = max(shift - BITS, 0)) {
    u64 lone = ~u64(0);
#pragma unroll 8
    for (int i = threadIdx.x; i < count; i += THREADS) {
      const Item item = item_at(i);
      const u64 bin = (item.place - search.low) >> shift;
      if (item.weight == 0 || bin >= bins_in_question) continue;
      if (!ANY_CUT && item.weight == search.within) lone = item.place;
      atomicAdd(reinterpret_cast<u32*>(histogram) + u32(bin), item.weight);
    }
    if (__syncthreads_or(lone != ~u64(0))) {
      if (lone != ~u64(0)) narrowed.low = lone;
      __syncthreads();
      return {narrowed.low, search.before + search.within};
    }

    const Bins<THREADS> bins = histogram[threadIdx.x];
    histogram[threadIdx.x] = {};
    u32 mine = 0;
#pragma unroll
    for (const u32 bin : bins.at) mine += bin;
    const Scan scan = block_scan(mine);
    if (wanted == 0) wanted = wanted_of(scan.total);
    u32 reached = search.before + scan.before;
#pragma unroll
    for (int i = 0; i < SPAN; reached += bins.at[i++])
      if (reached < wanted && wanted <= reached + bins.at[i])
        narrowed = {search.low + (u64(threadIdx.x * SPAN + i) << shift), reached, bins.at[i]};
    __syncthreads();
    search = narrowed;
    if (ANY_CUT && search.before + search.within == wanted) return {search.low + ((u64(1) << shift) - 1), wanted};
    bins_in_question = 1 << min(shift, BITS);
  }
}

// Returns a place such that exactly `wanted` of the `count` items lie at it or before it.
template <int THREADS, typename Places>
DEVICE u64 cut_after(int wanted, int count, Places place_at) {
  return select<THREADS, true>(count, [=](int i) { return Item{place_at(i), 1}; }, [=](u32) { return wanted; }).place;
}
