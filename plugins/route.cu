// The router, for one decode step: score every key's sketch, and list the tiles to read.
// The blocks of a KV head share the scoring, and the last to finish selects.
// Defines: HEAD_SIZE, GROUP_HEADS, POOLED.
#include "common.cuh"

constexpr int SPAN = POOLED ? POOL : 1;  // keys in a sketch
constexpr int WIDTH = POOLED ? HEAD_SIZE : RANK;
constexpr int PER_TILE = TILE / SPAN;

// A sketch or a probe. A KV head's sketches start at a multiple of the bytes for one key.
struct alignas(WIDTH / SPAN % 16 ? 4 : 16) Sketch {
  int word[WIDTH / 4];
};

// Writes log2 of each head's unnormalised softmax mass on one tile.
DEVICE void score_tile(const Sketch* sketches, int tile, int position, const Sketch* probes, const float* steps,
                       float* masses, int stride) {
  const int whole = (position + 1) / SPAN;  // sketches so far
  Sketch keys[PER_TILE];
#pragma unroll
  for (int i = 0; i < PER_TILE; ++i) keys[i] = sketches[min(tile * PER_TILE + i, whole - 1)];
#pragma unroll
  for (int head = 0; head < GROUP_HEADS; ++head) {
    const Sketch probe = probes[head];
    float scores[PER_TILE], top = LOWEST, sum = 0;
#pragma unroll
    for (int i = 0; i < PER_TILE; ++i) {
      int dot = 0;
#pragma unroll
      for (int w = 0; w < WIDTH / 4; ++w) dot = __dp4a(keys[i].word[w], probe.word[w], dot);
      scores[i] = tile * PER_TILE + i < whole ? dot * steps[head] : LOWEST;
      top = fmaxf(top, scores[i]);
    }
#pragma unroll
    for (int i = 0; i < PER_TILE; ++i) sum += fast_exp2(scores[i] - top);
    masses[head * stride + tile] = top + __log2f(sum);
  }
}

// Each tile's share of the group's attention, as bits, which order as non-negative floats do.
DEVICE void sum_heads(u32* worth, const float* masses, int stride, int tiles) {
  float top[GROUP_HEADS], total[GROUP_HEADS];
#pragma unroll
  for (int head = 0; head < GROUP_HEADS; ++head) top[head] = LOWEST, total[head] = 0;
  for (int tile = threadIdx.x; tile < tiles; tile += blockDim.x) {
#pragma unroll
    for (int head = 0; head < GROUP_HEADS; ++head) {
      const float mass = __ldcg(masses + head * stride + tile), higher = fmaxf(top[head], mass);
      total[head] = total[head] * fast_exp2(top[head] - higher) + fast_exp2(mass - higher);
      top[head] = higher;
    }
  }
#pragma unroll
  for (int head = 0; head < GROUP_HEADS; ++head) {
    const float highest = block_max(top[head]);
    top[head] = highest + __log2f(block_sum(total[head] * fast_exp2(top[head] - highest)));
  }
  for (int tile = threadIdx.x; tile < tiles; tile += blockDim.x) {
    float share = 0;
#pragma unroll
    for (int head = 0; head < GROUP_HEADS; ++head)
      share += fast_exp2(__ldcg(masses + head * stride + tile) - top[head]);
    worth[tile] = tile == 0 || tile >= tiles - 2 ? 0xffffffff : __float_as_uint(share);
  }
}

// The sum over all earlier threads of the block.
DEVICE int sum_before(int value) {
  const int within = lane_prefix_sum(value);
  const int by_warp = across_warps(__shfl_sync(ALL_LANES, within, 31), 0);
  return lane_sum(threadIdx.x % 32 < threadIdx.x / 32 ? by_warp : 0) + within - value;
}

// Lists, in order, the `count` tiles of most worth; of equals, the earliest.
DEVICE void select_tiles(const u32* worth, int tiles, int count, int* chosen) {
  __shared__ int histogram[256], next_wanted;
  __shared__ u32 next_cut;
  // Radix selection finds the worth of the last tile to be taken, a byte at a time. In the end
  // `wanted` is how many tiles of exactly that worth are taken.
  u32 cut = 0;
  int wanted = count;
  for (int shift = 24; shift >= 0; shift -= 8) {
    if (threadIdx.x < 256) histogram[threadIdx.x] = 0;
    __syncthreads();
    for (int tile = threadIdx.x; tile < tiles; tile += blockDim.x)
      if ((worth[tile] ^ cut) >> shift < 256) atomicAdd(&histogram[worth[tile] >> shift & 255], 1);
    __syncthreads();
    const int digit = 255 - int(threadIdx.x), here = digit >= 0 ? histogram[digit] : 0, above = sum_before(here);
    if (above < wanted && wanted <= above + here) next_cut = cut | u32(digit) << shift, next_wanted = wanted - above;
    __syncthreads();
    cut = next_cut, wanted = next_wanted;
  }

  const int span = (tiles + blockDim.x - 1) / blockDim.x, first = threadIdx.x * span, end = min(first + span, tiles);
  int better = 0, equal = 0;
  for (int tile = first; tile < end; ++tile) better += worth[tile] > cut, equal += worth[tile] == cut;
  int equals_seen = sum_before(equal), entry = sum_before(better) + min(equals_seen, wanted);
  for (int tile = first; tile < end; ++tile)
    if (worth[tile] > cut || (worth[tile] == cut && equals_seen++ < wanted)) chosen[entry++] = tile;
}

extern "C" __global__ void __launch_bounds__(512)
    route(const Sketch* __restrict__ probes, const float* __restrict__ probe_steps,
          const Control* __restrict__ control, const char* __restrict__ sketches, float* masses, int* chosen,
          int* tickets, int capacity) {
  const Control step = *control;
  const int tiles = step.tiles(), count = step.tiles_to_read();
  if (count == tiles) return;  // the context is within the budget

  const int kv = blockIdx.y, stride = (capacity + TILE - 1) / TILE;
  masses += size_t(kv) * GROUP_HEADS * stride;
  const Sketch* own = reinterpret_cast<const Sketch*>(sketches + size_t(kv) * capacity * (WIDTH / SPAN));
  for (int tile = blockIdx.x * blockDim.x + threadIdx.x; tile < tiles; tile += gridDim.x * blockDim.x)
    score_tile(own, tile, step.position, probes + kv * GROUP_HEADS, probe_steps + kv * GROUP_HEADS, masses, stride);
  if (!last_block_to_arrive(&tickets[2 * kv])) return;

  u32* worth = reinterpret_cast<u32*>(dynamic_shared());
  sum_heads(worth, masses, stride, tiles);
  select_tiles(worth, tiles, count, chosen + size_t(kv) * stride);
}
