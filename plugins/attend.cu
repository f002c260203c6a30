// Exact attention for one decode step, over the tiles that route.cu listed. No other tile is loaded.
// Defines: HEAD_SIZE, GROUP_HEADS, WARPS.
//
// A warp takes two tiles at a time, from global memory straight into mma operands. The mma's rows
// are the query heads that share the KV head. Warps merge in shared memory, and the last of a KV
// head's blocks merges the blocks.
#include "softmax.cuh"

constexpr int MAX_BLOCKS = 16;  // for a KV head
constexpr int AHEAD = 2;        // turns by which a warp's prefetches lead its loads
constexpr int WORDS = HEAD_SIZE / 2;  // u32 in a key or a value

// The most words, up to four, in one load that divides COUNT.
template <int COUNT>
constexpr int WIDEST = COUNT % 4 == 0 ? 4 : COUNT % 2 == 0 ? 2 : 1;

// COUNT words, in runs of WIDEST<COUNT> that lie `stride` words apart.
template <int COUNT>
DEVICE void load_words(u32 (&words)[COUNT], const u32* source, int stride) {
  struct alignas(4 * WIDEST<COUNT>) Run {
    u32 word[WIDEST<COUNT>];
  };
#pragma unroll
  for (int i = 0; i < COUNT / WIDEST<COUNT>; ++i) {
    const Run run = load<Run>(source + i * stride);
#pragma unroll
    for (int j = 0; j < WIDEST<COUNT>; ++j) words[i * WIDEST<COUNT> + j] = run.word[j];
  }
}

// A dot product takes channels in any order, so a lane holds those that load best, of query and key alike.
DEVICE void load_quarter(u32 (&words)[WORDS / 4], const u32* vector) {
  load_words(words, vector + threadIdx.x % 4 * WIDEST<WORDS / 4>, 4 * WIDEST<WORDS / 4>);
}

// Attention over some of the keys, for one head.
struct Partial {
  float top, total, mixed[HEAD_SIZE];
};

// One channel of COUNT partial results, or of the first `count`, merged.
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

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    attend(const u32* __restrict__ queries, const Control* __restrict__ control, const u32* __restrict__ keys,
           const u32* __restrict__ values, const int* __restrict__ chosen, Partial* by_block, int* tickets,
           float* __restrict__ y, int capacity, int stride) {
  __shared__ Partial by_warp[WARPS][GROUP_HEADS];
  const int lane = threadIdx.x % 32, warp = uniform(threadIdx.x / 32), g = lane / 4, t = lane % 4, kv = blockIdx.y;
  const Control step = *control;
  const int count = step.tiles_to_read();
  const bool routed = count < step.tiles();
  // Merging blocks costs about as much as two more turns, so a short list goes to one block.
  const int blocks = count <= 3 * 2 * WARPS ? 1 : min(gridDim.x, ceil_div(count, 2 * WARPS));
  if (blockIdx.x >= blocks) return;
  keys += size_t(kv) * capacity * WORDS;
  values += size_t(kv) * capacity * WORDS;
  chosen += size_t(kv) * stride;

  u32 q[WORDS / 4] = {};
  if (g < GROUP_HEADS) load_quarter(q, queries + (kv * GROUP_HEADS + g) * WORDS);

  OnlineSoftmax softmax;
  float c[HEAD_SIZE / 8][4] = {};  // column n of c[j] is channel n * HEAD_SIZE / 8 + j
  auto tiles_at = [&](int entry) {
    return routed && entry < count ? load<int2>(chosen + entry) : int2{entry, entry + 1};
  };
  const int first_entry = 2 * (warp * blocks + blockIdx.x), entries_apart = 2 * blocks * WARPS;
  auto prefetch_pair = [&](int entry) {  // each 8 lanes take a tile's keys or values
    entry += lane / 16;
    if (entry >= count) return;
    const int key = min(TILE * (routed ? chosen[entry] : entry) + lane % 8, step.position);
    for (int word = 0; word < WORDS; word += 32) prefetch((lane & 8 ? values : keys) + key * WORDS + word);
  };
  int2 next = tiles_at(first_entry);
#pragma unroll
  for (int turn = 1; turn < AHEAD; ++turn) prefetch_pair(first_entry + turn * entries_apart);
  for (int entry = first_entry; entry < count; entry += entries_apart) {
    u32 k[2][WORDS / 4], v[4][WORDS / 8];
    const int first[2] = {TILE * next.x, entry + 1 < count ? TILE * next.y : step.position + 1};
    next = tiles_at(entry + entries_apart);
#pragma unroll
    for (int h = 0; h < 2; ++h) {  // past the newest key, that key is read again and then masked
      load_quarter(k[h], keys + min(first[h] + g, step.position) * WORDS);
#pragma unroll
      for (int i = 0; i < 2; ++i)
        load_words(v[2 * h + i], values + min(first[h] + 2 * t + i, step.position) * WORDS + g * (WORDS / 8),
                   WIDEST<WORDS / 8>);
    }
    prefetch_pair(entry + AHEAD * entries_apart);
    float scores[4];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      float dots[4] = {};
#pragma unroll
      for (int i = 0; i < WORDS / 4; i += 2) mma(dots, q[i], 0, q[i + 1], 0, k[h][i], k[h][i + 1]);
#pragma unroll
      for (int i = 0; i < 2; ++i) scores[2 * h + i] = first[h] + 2 * t + i <= step.position ? dots[i] : LOWEST;
    }
    const float decay = softmax.weigh(scores);
    const u32 early = pack_halves(scores[0], scores[1]), late = pack_halves(scores[2], scores[3]);
#pragma unroll
    for (int j = 0; j < HEAD_SIZE / 8; ++j) {
      const u32 pick = j % 2 ? 0x7632 : 0x5410;  // one channel of two keys
      c[j][0] *= decay, c[j][1] *= decay;
      mma(c[j], early, 0, late, 0, __byte_perm(v[0][j / 2], v[1][j / 2], pick),
          __byte_perm(v[2][j / 2], v[3][j / 2], pick));
    }
  }

  const float total = lane_sum<4>(softmax.total);
  if (g < GROUP_HEADS) {
    Partial& mine = by_warp[warp][g];
    if (t == 0) mine.top = softmax.top, mine.total = total;
#pragma unroll
    for (int j = 0; j < HEAD_SIZE / 8; ++j) {
      mine.mixed[2 * t * (HEAD_SIZE / 8) + j] = c[j][0];
      mine.mixed[(2 * t + 1) * (HEAD_SIZE / 8) + j] = c[j][1];
    }
  }
  __syncthreads();

  y += kv * GROUP_HEADS * HEAD_SIZE;
  by_block += kv * gridDim.x * GROUP_HEADS;
  for (int i = threadIdx.x; i < GROUP_HEADS * HEAD_SIZE; i += blockDim.x) {
    const int head = i / HEAD_SIZE, channel = i % HEAD_SIZE;
    Merged merged;
    merged.merge<WARPS>(WARPS, [&](int w) {
      return Merged{by_warp[w][head].top, by_warp[w][head].total, by_warp[w][head].mixed[channel]};
    });
    Partial& mine = by_block[blockIdx.x * GROUP_HEADS + head];
    if (blocks == 1) y[i] = merged.mixed / merged.total;
    mine.mixed[channel] = merged.mixed;
    if (channel == 0) mine.top = merged.top, mine.total = merged.total;
  }
  if (blocks == 1 || !last_block_to_arrive(&tickets[2 * kv + 1], blocks)) return;

  for (int i = threadIdx.x; i < GROUP_HEADS * HEAD_SIZE; i += blockDim.x) {
    Merged merged;
    merged.merge<MAX_BLOCKS>(blocks, [&](int block) {
      const Partial& other = by_block[block * GROUP_HEADS + i / HEAD_SIZE];
      return Merged{__ldcg(&other.top), __ldcg(&other.total), __ldcg(&other.mixed[i % HEAD_SIZE])};
    });
    y[i] = merged.mixed / merged.total;
  }
}
