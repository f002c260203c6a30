// This is exact attention for one KV head, over the tiles that the router listed. No other tile is loaded.
// Defines: those of runs.cuh, WARPS, and OWN_HEADS, which is 1 or 2.
//
// A warp takes two tiles at a time. The rows of its mma are the query heads that share the KV head, for each row of a
// run. The warps' results are merged in shared memory, and the last block to finish merges the blocks' results.
//
// A warp serves 8 heads, or with OWN_HEADS 2 another 8 in the lower rows of its mma. More heads take a team of warps,
// which read the same tiles at the same time. So do the parts of the largest values.
#pragma once
#include "cache_reads.cuh"
#include "runs.cuh"
#include "softmax.cuh"

constexpr int AHEAD = 2;          // turns by which a warp's prefetches lead its loads
constexpr float VALUE_GAIN = 64;  // keeps a weight times an INT8 value's scale clear of both ends of FP16's range
constexpr int WARP_HEADS = 8 * OWN_HEADS;
constexpr int MOST_TEAMS = WARPS / VALUE_PARTS / ((GROUP_HEADS + WARP_HEADS - 1) / WARP_HEADS);
constexpr int SLICES = VALUE_SIZE / 8;  // of 8 channels, each of which is the columns of one mma
// A large head saves registers in two ways. It loads its values only when it is done with its keys. And the lower 8
// rows of its results, which are otherwise idle, sum the later slices.
constexpr bool LARGE_HEAD = HEAD_SIZE > 128;
constexpr int RESULTS = LARGE_HEAD ? SLICES / 2 : SLICES;
static_assert(OWN_HEADS == 1 || !LARGE_HEAD);

// This is how a block's warps divide for a run. Any that are left over idle.
struct Teams {
  int warps, count;

  DEVICE Teams(Run run) : warps(ceil_div(run.heads(), WARP_HEADS) * VALUE_PARTS), count(WARPS / warps) {}
};

// This is one head's attention over some of the keys.
struct Partial {
  float top, total, mixed[HEAD_SIZE];
};

// This merges one channel of the first `count` partial results. `count` is at most COUNT.
struct Merged {
  float top = LOWEST, total = 0, mixed = 0;

  template <int COUNT, typename Read>
  DEVICE void merge(int count, Read read) {
    Merged parts[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      if (i < count) parts[i] = read(i);
      top = fmaxf(top, parts[i].top);
    }
#pragma unroll
    for (const Merged& part : parts) {
      const float weight = fast_exp2(part.top - top);
      total += part.total * weight, mixed += part.mixed * weight;
    }
  }
};

// This is one KV head's part of one slot.
struct HeadCache {
  const u32 *keys, *values, *scales;
  int capacity;

  DEVICE HeadCache(const u32* keys, const u32* values, const u32* scales, size_t start, int capacity)
      : keys(keys + start * CACHED_WORDS), values(values + start * CACHED_WORDS), scales(scales + start),
        capacity(capacity) {}
};

// This is what a lane keeps of one query head.
struct OwnHead {
  int index, position, oldest;
  u32 unseen;
  u32 q[PAIRS / 4] = {};
  float key_offset = 0;  // what the bytes' offset adds to a dot product, negated
  OnlineSoftmax softmax;

  DEVICE void start(Run run, const u32* queries, int head) {
    const int row = run.row_of(head);
    index = head, position = run.position(row), oldest = run.oldest(row), unseen = run.unseen(row);
    if (head < run.heads()) load_query(q, queries + run.place(head) * PAIRS);
    if (!INT8_CACHE) return;
#pragma unroll
    for (const u32 pair : q) key_offset += low_half(pair) + high_half(pair);
    key_offset = -128 * SUBNORMAL * lane_sum<4>(key_offset);
  }

  DEVICE bool sees(int key) const {
    const bool in_reach = key <= position && (!WINDOW || key >= oldest);
    return in_reach && !(unseen >> min(u32(position - key), 31u) & 1);
  }
};

// One of `blocks` blocks takes its share of the `count` tiles, and each team leaves a partial result for every head.
DEVICE void attend_tiles(Run run, const u32* queries, HeadCache cache, const int* chosen, int count, Partial* results,
                         int block, int blocks) {
  const Control step = run.last;
  const Teams teams(run);
  const int lane = threadIdx.x % 32, warp = uniform(threadIdx.x / 32), g = lane / 4, t = lane % 4;
  const int team = warp / teams.warps, part = warp % VALUE_PARTS;
  if (TREES && team >= teams.count) return;
  const int oldest = run.root().oldest();
  const bool routed = run.root().routed();
  OwnHead own[2];  // of the rows g and g + 8. One that is not started stays zero
#pragma unroll
  for (int h = 0; h < OWN_HEADS; ++h) own[h].start(run, queries, warp % teams.warps / VALUE_PARTS * WARP_HEADS + 8 * h + g);

  float c[RESULTS][4] = {};    // column n of slice j is channel n * SLICES + j
  float value_offset[4] = {};  // what the bytes' offset adds to every channel
  constexpr int ROW_BYTES = 4 * CACHED_WORDS;
  const u32 *own_keys = KeyPart::part_of(cache.keys), *prefetched = lane & 8 ? cache.values : cache.keys;
  const u16* own_values = ValuePart::part_of(cache.values);
  auto tiles_at = [&](int entry) {
    const int tile = oldest / TILE + entry;
    return routed && entry < count ? load<int2>(row_at(chosen, entry, 4)) : int2{tile, tile + 1};
  };
  const Reach reach(oldest, step.position, cache.capacity);
  auto within = [&](int key) { return reach.entry(key); };
  const int first_entry = 2 * (team * blocks + block), entries_apart = 2 * blocks * teams.count;
  auto prefetch_pair = [&](int entry) {  // each 8 lanes take one tile's keys or values
    entry += lane / 16;
    if (entry >= count) return;
    const int key = within(TILE * (routed ? *row_at(chosen, entry, 4) : oldest / TILE + entry) + lane % 8);
    for (int word = 0; word < CACHED_WORDS; word += 32) prefetch(row_at(prefetched, key, ROW_BYTES) + word);
    if (INT8_CACHE && lane % 16 == 0) prefetch(row_at(cache.scales, key, 4));
  };
  int2 next = tiles_at(first_entry);
#pragma unroll
  for (int turn = 1; turn < AHEAD; ++turn) prefetch_pair(first_entry + turn * entries_apart);
  for (int entry = first_entry; entry < count; entry += entries_apart) {
    const int first[2] = {TILE * next.x, entry + 1 < count ? TILE * next.y : step.position + 1};
    auto own_key = [&](int i) { return first[i / 2] + 2 * t + i % 2; };  // the four that this lane gets scores for
    next = tiles_at(entry + entries_apart);
    KeyPart k[2];
    ValuePart v[4];
    u32 scales[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i % 2 == 0) k[i / 2].load_from(row_at(own_keys, within(first[i / 2] + g), ROW_BYTES));
      if (!LARGE_HEAD) v[i].load_from(row_at(own_values, within(own_key(i)), ROW_BYTES));
      if (INT8_CACHE) scales[i] = *row_at(cache.scales, within(own_key(i)), 4);
    }
    prefetch_pair(entry + AHEAD * entries_apart);
    float scores[2][4] = {}, decays[2] = {1, 1};
#pragma unroll
    for (int tile = 0; tile < 2; ++tile) {
      float dots[4] = {own[0].key_offset, own[0].key_offset, own[1].key_offset, own[1].key_offset};
#pragma unroll
      for (int i = 0; i < PAIRS / 4; i += 2)
        mma(dots, own[0].q[i], own[1].q[i], own[0].q[i + 1], own[1].q[i + 1], k[tile].pair(i), k[tile].pair(i + 1));
#pragma unroll
      for (int at = 0; at < 2 * OWN_HEADS; ++at) {
        const int i = 2 * tile + at % 2;
        const float score = INT8_CACHE ? dots[at] / SUBNORMAL * low_half(scales[i]) : dots[at];
        scores[at / 2][i] = own[at / 2].sees(own_key(i)) ? score : LOWEST;
      }
    }
#pragma unroll
    for (int i = 0; LARGE_HEAD && i < 4; ++i) v[i].load_from(row_at(own_values, within(own_key(i)), ROW_BYTES));
    u32 early[2] = {}, late[2] = {};
#pragma unroll
    for (int h = 0; h < OWN_HEADS; ++h) {
      decays[h] = own[h].softmax.weigh(scores[h]);
#pragma unroll
      for (int i = 0; INT8_CACHE && i < 4; ++i) scores[h][i] *= VALUE_GAIN * high_half(scales[i]);
      early[h] = pack_halves(scores[h][0], scores[h][1]), late[h] = pack_halves(scores[h][2], scores[h][3]);
    }
    if (__any_sync(ALL_LANES, decays[0] != 1 || decays[1] != 1)) {  // after the first turns, a new highest score is rare
      const float lower = decays[LARGE_HEAD ? 0 : 1];
#pragma unroll
      for (float(&sums)[4] : c) sums[0] *= decays[0], sums[1] *= decays[0], sums[2] *= lower, sums[3] *= lower;
      value_offset[0] *= decays[0], value_offset[2] *= decays[1];
    }
#pragma unroll
    for (int j = 0; j < SLICES; ++j) {
      const u32 b0 = v[0].channel(j, v[1]), b1 = v[2].channel(j, v[3]);
      if (j < RESULTS) mma(c[j % RESULTS], early[0], early[1], late[0], late[1], b0, b1);
      if (j >= RESULTS) mma(c[j % RESULTS], 0, early[0], 0, late[0], b0, b1);
    }
    if (INT8_CACHE) mma(value_offset, early[0], early[1], late[0], late[1], 0x00800080, 0x00800080);
  }

#pragma unroll
  for (int h = 0; h < OWN_HEADS; ++h) {
    const float total = lane_sum<4>(own[h].softmax.total), unit = 1 / (SUBNORMAL * VALUE_GAIN);
    if (own[h].index >= run.heads()) continue;
    Partial& mine = results[team * run.heads() + own[h].index];
    if (t == 0 && part == 0) mine.top = own[h].softmax.top, mine.total = total;
#pragma unroll
    for (int i = 0; i < VALUE_SIZE / 4; ++i) {
      const float sum = c[i / 2 % RESULTS][(h + i / 2 / RESULTS) * 2 + i % 2];
      const int channel = part * VALUE_SIZE + (2 * t + i % 2) * SLICES + i / 2;
      mine.mixed[channel] = INT8_CACHE ? (sum - value_offset[2 * h]) * unit : sum;
    }
  }
}

// Writes the outputs of the KV head's query heads to `y`. A lone block needs neither `by_block` nor `ticket`.
DEVICE void attend_run(Run run, const u32* queries, HeadCache cache, const int* chosen, int count, Partial* by_block,
                       int* ticket, float* y, int block, int blocks) {
  __shared__ Partial by_team[TREES ? WARP_HEADS * WARPS / VALUE_PARTS : MOST_TEAMS * GROUP_HEADS];
  const int heads = run.heads();
  auto output = [&](int i) -> float& { return y[run.place(i / HEAD_SIZE) * HEAD_SIZE + i % HEAD_SIZE]; };
  attend_tiles(run, queries, cache, chosen, count, by_team, block, blocks);
  __syncthreads();

  for (int i = threadIdx.x; i < heads * HEAD_SIZE; i += blockDim.x) {
    const int head = i / HEAD_SIZE, channel = i % HEAD_SIZE;
    Merged merged;
    merged.merge<MOST_TEAMS>(Teams(run).count, [&](int team) {
      const Partial& other = by_team[team * heads + head];
      return Merged{other.top, other.total, other.mixed[channel]};
    });
    if (blocks == 1) {
      output(i) = merged.mixed / merged.total;
      continue;
    }
    Partial& mine = by_block[block * heads + head];
    mine.mixed[channel] = merged.mixed;
    if (channel == 0) mine.top = merged.top, mine.total = merged.total;
  }
  if (blocks == 1 || !last_block_to_arrive(ticket, blocks)) return;

  for (int i = threadIdx.x; i < heads * HEAD_SIZE; i += blockDim.x) {
    Merged merged;
    merged.merge<MAX_BLOCKS>(blocks, [&](int other_block) {
      const Partial& other = by_block[other_block * heads + i / HEAD_SIZE];
      return Merged{__ldcg(&other.top), __ldcg(&other.total), __ldcg(&other.mixed[i % HEAD_SIZE])};
    });
    output(i) = merged.mixed / merged.total;
  }
}
