// These are low_rank.cu's kernels for a lone row, with the same arguments.
//
// They read only some 100 KB, so waiting for memory is most of their time. With no tensor cores they need few
// registers, and nearly all their loads are on their way at once.
#include "low_rank.cuh"

constexpr int WARPS = 8;
constexpr int OWN_GROUPS = 4, OWN_TILES = 2;  // of inputs and of outputs, that a warp takes
constexpr int SPLIT = WARPS * OWN_GROUPS * GROUP;

// A block takes two tiles of ranks and SPLIT inputs.
extern "C" __global__ void __launch_bounds__(32 * WARPS, 4)
    shrink(const float* __restrict__ x, const float* __restrict__ norm, const int* __restrict__ places,
           const Range* __restrict__ ranges, const uint4* __restrict__ values, int place_ranges, int place_tiles,
           float* __restrict__ shrunk, int, int inputs, int rank, int splits) {
  __shared__ float4 staged[SPLIT / 4];
  __shared__ float partials[WARPS][2 * RANKS + 1];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, t = lane % 4;
  const int split = blockIdx.x % splits, tile = blockIdx.x / splits * 2, groups = inputs / GROUP;
  const int place = places[0], input = split * SPLIT + 4 * threadIdx.x, first = (split * WARPS + warp) * OWN_GROUPS;
  const float4 v = input < inputs ? load<float4>(x + input) : float4{};
  const float4 w = input < inputs && norm ? load<float4>(norm + input) : float4{1, 1, 1, 1};
  const Range range = place < 0 ? Range{} : ranges[place * place_ranges];
  if (tile && tile >= range.count) return;
  const uint4* const down = values + (size_t(place) * place_tiles + range.offset + tile * groups + first) * 32 + lane;
  uint4 words[2][OWN_GROUPS] = {};
#pragma unroll
  for (int at = 0; at < 2 * OWN_GROUPS; ++at)
    if (const int i = at % OWN_GROUPS, j = at / OWN_GROUPS; first + i < groups && tile + j < range.count)
      words[j][i] = down[(j * groups + i) * 32];

  staged[threadIdx.x] = {v.x * w.x, v.y * w.y, v.z * w.z, v.w * w.w};
  const float squares = lane_sum(v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w);
  __syncwarp();  // a warp has staged its own inputs
  float sums[2] = {};
#pragma unroll
  for (int i = 0; i < OWN_GROUPS; ++i) {
    float own[8];
    load_eight(own, &staged[32 * warp + 8 * i + 2 * t].x);
#pragma unroll
    for (int at = 0; at < 8; ++at) {
      const float2 pair = pair_of(words[at % 2][i], at / 2);
      sums[at % 2] = fmaf(pair.x, own[at / 2 * 2], fmaf(pair.y, own[at / 2 * 2 + 1], sums[at % 2]));
    }
  }
  const float half = crossed_sum(sums), sum = half + __shfl_xor_sync(ALL_LANES, half, 2);
  if (t < 2) partials[warp][t * RANKS + lane / 4] = sum;
  if (lane == 0) partials[warp][2 * RANKS] = squares;
  __syncthreads();

  const int column = threadIdx.x;
  if (column >= 2 * RANKS + 4) return;
  float total = 0;
#pragma unroll
  for (int other = 0; other < WARPS; ++other) total += partials[other][min(column, 2 * RANKS)];
  float* const result = shrunk + split * (rank + 4);
  if (column < 2 * RANKS && tile * RANKS + column < rank) result[tile * RANKS + column] = total;
  if (column >= 2 * RANKS && tile == 0) result[rank + column - 2 * RANKS] = total;
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 4)
    expand(const float* __restrict__ shrunk, const int* __restrict__ places, const Range* __restrict__ ranges,
           const uint4* __restrict__ values, int place_ranges, int place_tiles, const float* __restrict__ residual,
           float* __restrict__ y, int, int outputs, int rank, int splits, int normed, float epsilon) {
  float* const joined = reinterpret_cast<float*>(dynamic_shared());
  const int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4, place = places[0];
  const int first_tile = (blockIdx.x * WARPS + threadIdx.x / 32) * OWN_TILES;
  const int column = first_tile * 32 + g / 2 * 8 + t / 2 * 4 + g % 2 * 2 + t % 2;
  Range own[OWN_TILES] = {};
  float held[OWN_TILES] = {}, sums[OWN_TILES] = {};
  int most = 1;
#pragma unroll
  for (int i = 0; i < OWN_TILES; ++i) {
    if (place >= 0 && (first_tile + i) * 32 < outputs) own[i] = ranges[place * place_ranges + 1 + first_tile + i];
    if (residual && column + 32 * i < outputs) held[i] = residual[column + 32 * i];
    most = max(most, own[i].count);
  }
  const uint4* const up = values + size_t(place) * place_tiles * 32 + lane;
#pragma unroll 1
  for (int step = 0; step < most; step += 2) {
    uint4 words[OWN_TILES][2] = {};
#pragma unroll
    for (int at = 0; at < 2 * OWN_TILES; ++at)
      if (const int i = at / 2, j = at % 2; step + j < own[i].count) words[i][j] = up[(own[i].offset + step + j) * 32];
    if (step == 0) join_splits(joined, shrunk, rank + 4, rank + 4, splits);  // while the weights are on their way
#pragma unroll
    for (int i = 0; i < OWN_TILES; ++i) {
      float parts[4] = {};
#pragma unroll
      for (int at = 0; at < 8; ++at) {
        const int j = at / 4, word = at % 4;
        if (step + j >= own[i].count) continue;
        const float2 ranks = load<float2>(joined + ((word % 2 ? own[i].odd : own[i].even) + step + j) * RANKS + 2 * t);
        const float2 pair = pair_of(words[i][j], word);
        parts[word] = fmaf(pair.x, ranks.x, fmaf(pair.y, ranks.y, parts[word]));
      }
      sums[i] += crossed_sum(parts);
    }
  }
  const float factor = normed ? rsqrtf(joined[rank] / normed + epsilon) : 1.f;
#pragma unroll
  for (int i = 0; i < OWN_TILES; ++i)
    if (column + 32 * i < outputs) y[column + 32 * i] = held[i] + factor * sums[i];
}
