// The router scores every key's sketch for one run and KV head, and lists the tiles that attention is to read.
// Defines: those of runs.cuh, and WARPS.
#pragma once
#include "scoring.cuh"
#include "select.cuh"

constexpr int THREADS = 32 * WARPS;

// The 8 lanes (g, t) with the same t add up at most 16 parts of the mass of head t.
template <typename Parts>
DEVICE Mass sum_parts(int count, Parts part_at) {
  const int g = threadIdx.x % 32 / 4;
  Mass sum = g < count ? part_at(g) : Mass{LOWEST, 0};
  if (g + 8 < count) sum.add(part_at(g + 8));
  return sum.over_tiles();
}

// These are the heads that one pass over the sketches scores.
struct Pass {
  int first, heads;
  bool is_last;

  DEVICE Pass(Run run, int index)
      : first(index * PASS_HEADS), heads(min(run.heads() - first, PASS_HEADS)), is_last(first + heads == run.heads()) {}
};

// Adds up each tile's shares of the heads' attention, and after the last pass ranks it by them. `by_block` has the sums
// of all the `blocks` that scored.
DEVICE void rank_tiles(Pass pass, u32* ranks, const float* masses, int stride, const Mass* by_block, int blocks,
                       int tiles) {
  float4 next[PASS_HEADS];
  auto load_masses = [&](int first) {
#pragma unroll
    for (int head = 0; head < PASS_HEADS; ++head)
      if (first < tiles && head < pass.heads) next[head] = __ldcg(reinterpret_cast<const float4*>(masses + head * stride + first));
  };
  load_masses(4 * threadIdx.x);

  float whole[4 * ROUNDS];
#pragma unroll
  for (int r = 0; r < ROUNDS; ++r) {
    const Mass mass = sum_parts(blocks, [=](int block) {
      const Mass& part = by_block[(block * ROUNDS + r) * 4 + threadIdx.x % 4];
      return Mass{__ldcg(&part.top), __ldcg(&part.total)};
    });
#pragma unroll
    for (int t = 0; t < 4; ++t) whole[4 * r + t] = __shfl_sync(ALL_LANES, mass.top + fast_log2(mass.total), t);
  }

  for (int first = 4 * threadIdx.x; first < tiles; first += 4 * THREADS) {
    float4 now[PASS_HEADS];
#pragma unroll
    for (int head = 0; head < PASS_HEADS; ++head) now[head] = next[head];
    load_masses(first + 4 * THREADS);
    const uint4 earlier = pass.first ? load<uint4>(ranks + first) : uint4{};
    float shares[4] = {__uint_as_float(earlier.x), __uint_as_float(earlier.y), __uint_as_float(earlier.z),
                       __uint_as_float(earlier.w)};
#pragma unroll
    for (int head = 0; head < PASS_HEADS; ++head) {
      if (head >= pass.heads) break;
      shares[0] += fast_exp2(now[head].x - whole[head]), shares[1] += fast_exp2(now[head].y - whole[head]);
      shares[2] += fast_exp2(now[head].z - whole[head]), shares[3] += fast_exp2(now[head].w - whole[head]);
    }
    // Positive floats order as their bits do, so inverted bits put the largest share first. Forced tiles precede all.
    auto rank = [&](int i) {
      if (!pass.is_last) return __float_as_uint(shares[i]);
      return first + i == 0 || first + i >= tiles - 2 ? 0 : ~(__float_as_uint(shares[i]) << 1);
    };
    store(ranks + first, uint4{rank(0), rank(1), rank(2), rank(3)});
  }
}

// Returns the share of its attention that a KV head reads for a row. A dense head reads all of it, if the row asks for any.
DEVICE float head_coverage(float of_row, const int* dense, int kv) { return dense && of_row > 0 && dense[kv] ? 1 : of_row; }

// Returns the place of the last tile that must be read, so that the worse ones hold at most 1 - coverage of the
// attention of so many heads. The shares are summed as integers, so their order does not matter.
DEVICE u64 covering_place(const u32* ranks, int tiles, int heads, float coverage) {
  if (coverage >= 1) return ~u64(0);
  auto share_of = [](u32 rank) { return rank ? __uint_as_float(~rank >> 1) : 0.f; };
  float unforced = 0;
  for (int tile = threadIdx.x; tile < tiles; tile += THREADS) unforced += share_of(ranks[tile]);
  unforced = block_sum(unforced);
  if (!(unforced > (1 - coverage) * heads)) return 0;

  const float unit = (1 << 30) / unforced;
  const u32 missed = (1 - coverage) * heads * unit;
  auto item_at = [=](int tile) {  // the first tile's weight keeps the wanted sum above 0, however the others round
    return Item{place_of(ranks[tile], tile), tile ? u32(share_of(ranks[tile]) * unit) : missed + 1};
  };
  return select<THREADS, false>(tiles, item_at, [=](u32 total) { return total - missed; }).place;
}

// Lists the tiles of the lowest rank, in the order of their positions, and returns how many. They are as many as the
// root's budget and the coverage both ask for. Of equal tiles, the earliest is taken.
DEVICE int list_tiles(Run run, float coverage, const u32* ranks, int* chosen) {
  const int tiles = run.root().tiles();
  u64 last = cut_after<THREADS>(run.root().least_tiles(), tiles, [=](int tile) { return place_of(ranks[tile], tile); });
  if (coverage > 0) last = max(last, covering_place(ranks, tiles, run.heads(), coverage));
  int listed = 0;
  const int span = min(32, 4 * ceil_div(tiles, 4 * THREADS));  // tiles for a thread, as bits of `taken`
  for (int start = 0; start < tiles; start += span * THREADS) {
    const int first = start + threadIdx.x * span;
    u32 taken = 0;
    for (int tile = first; tile < min(first + span, tiles); tile += 4) {
      const uint4 four = load<uint4>(ranks + tile);
      auto bit = [=](u32 rank, int i) { return u32(tile + i < tiles && place_of(rank, tile + i) <= last) << i; };
      taken |= (bit(four.x, 0) | bit(four.y, 1) | bit(four.z, 2) | bit(four.w, 3)) << (tile - first);
    }
    const Scan scan = block_scan(__popc(taken));
    for (int* entry = chosen + listed + scan.before; taken; taken &= taken - 1) *entry++ = first + __ffs(taken) - 1;
    listed += scan.total;
  }
  return listed;
}

// This is the scratch memory of one run and KV head. `stride` is the capacity in tiles, rounded up to whole batches.
struct RouterScratch {
  float* masses;   // [heads][stride]
  Mass* by_block;  // [passes][blocks][ROUNDS][4]
  u32* ranks;      // [stride]
  int* ticket;
  int stride;
};

// One of `blocks` blocks scores its part of the tiles for one pass, and leaves its sums in `sums`.
DEVICE void score_tiles(Scorer scorer, int tiles, float* masses, int stride, Mass* sums, int block, int blocks) {
  const int lane = threadIdx.x % 32, warp = uniform(threadIdx.x / 32);
  const int start = BATCH * (warp * blocks + block), apart = BATCH * WARPS * blocks;
  scorer.load_batch(start);
  scorer.prefetch_batch(start + apart);
  for (int first = start; first < tiles; first += apart) {
    scorer.prefetch_batch(first + 2 * apart);
    scorer.multiply(first);
    scorer.load_batch(first + apart);
    scorer.weigh(masses + first, stride);
  }

  __shared__ Mass by_warp[ROUNDS][WARPS][4];
  if (TREES) __syncthreads();  // the previous pass's have been read
#pragma unroll
  for (int r = 0; r < ROUNDS; ++r)
    if (const Mass mass = scorer.sums[r].over_tiles(); lane < 4) by_warp[r][warp][lane] = mass;
  __syncthreads();
  if (warp < ROUNDS) {
    const Mass mass = sum_parts(WARPS, [&](int w) { return by_warp[warp][w][lane % 4]; });
    if (lane < 4) sums[(block * ROUNDS + warp) * 4 + lane] = mass;
  }
}

// Up to 16 `blocks` share the scoring, and the last of them to finish writes the list to `chosen`. That one returns the
// tiles that it listed for the root, and the others return 0.
DEVICE int route_run(Run run, float coverage, const char* sketches, const u32* probes, const float* probe_steps,
                     RouterScratch scratch, int* chosen, int block, int blocks) {
  const int tiles = run.root().tiles(), stride = scratch.stride, passes = ceil_div(run.heads(), PASS_HEADS);
  auto sums_of = [=](int index) { return scratch.by_block + index * blocks * ROUNDS * 4; };
  for (int index = 0; index < passes; ++index) {
    const Pass pass(run, index);
    const Scorer scorer(run, pass.first, pass.heads, sketches, probes, probe_steps);
    score_tiles(scorer, tiles, scratch.masses + pass.first * stride, stride, sums_of(index), block, blocks);
  }
  if (!last_block_to_arrive(scratch.ticket, blocks)) return 0;

  for (int index = 0; index < passes; ++index) {
    const Pass pass(run, index);
    rank_tiles(pass, scratch.ranks, scratch.masses + pass.first * stride, stride, sums_of(index), blocks, tiles);
  }
  const int listed = list_tiles(run, coverage, scratch.ranks, chosen);
  if (TREES && threadIdx.x < run.later_tiles()) chosen[listed + threadIdx.x] = tiles + threadIdx.x;
  return listed;
}
