// These two kernels apply each row's LoRA adapter to one projection: y = residual + x @ down.T @ up.T. A block takes
// 16 rows, and reads once each adapter that any of them has.
//
// The products are TF32, which holds an FP16 weight exactly and needs no scaling of x. A row's result does not depend
// on the other rows.
#include "low_rank.cuh"

constexpr int ROWS = 16;
constexpr int SHRINK_WARPS = 8, EXPAND_WARPS = 4;
constexpr int OWN_TILES = 4;  // of outputs, that a warp takes

// Calls `visit(place, mine)` for each adapter that the block's rows have. `mine` says whether rows g and g + 8 do.
template <typename Visit>
DEVICE void each_adapter(const int* places, int rows, Visit visit) {
  const int lane = threadIdx.x % 32, row = blockIdx.y * ROWS + lane % ROWS;
  const int own = row < rows ? places[row] : -1;
  const int of_rows[2] = {__shfl_sync(ALL_LANES, own, lane / 4), __shfl_sync(ALL_LANES, own, lane / 4 + 8)};
  for (int above = __reduce_max_sync(ALL_LANES, u32(own + 1)); above;) {
    const bool mine[2] = {of_rows[0] == above - 1, of_rows[1] == above - 1};
    visit(size_t(above - 1), mine);
    above = __reduce_max_sync(ALL_LANES, u32(own + 1 < above ? own + 1 : 0));
  }
}

// A block takes two tiles of ranks and one split of the inputs.
extern "C" __global__ void __launch_bounds__(32 * SHRINK_WARPS)
    shrink(const float* __restrict__ x, const float* __restrict__ norm, const int* __restrict__ places,
           const Range* __restrict__ ranges, const uint4* __restrict__ values, int place_ranges, int place_tiles,
           float* __restrict__ shrunk, int rows, int inputs, int rank, int splits) {
  __shared__ float partials[SHRINK_WARPS][ROWS][2 * RANKS + 1];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, g = lane / 4, t = lane % 4;
  const int split = blockIdx.x % splits, tile = blockIdx.x / splits * 2, groups = inputs / GROUP;
  const size_t first_row = blockIdx.y * ROWS;
  float sums[2][4] = {}, squares[2] = {};
  each_adapter(places, rows, [&](size_t place, const bool(&mine)[2]) {
    const Range range = ranges[place * place_ranges];
    if (tile >= range.count) return;
    const uint4* const down = values + (place * place_tiles + range.offset + tile * groups) * 32 + lane;
    for (int first = 2 * (split * SHRINK_WARPS + warp); first < groups; first += 2 * splits * SHRINK_WARPS) {
      uint4 words[2][2] = {};
#pragma unroll
      for (int at = 0; at < 4; ++at)
        if (const int i = at % 2, j = at / 2; first + i < groups && tile + j < range.count)
          words[i][j] = down[(j * groups + first + i) * 32];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (first + i >= groups) break;
        const int input = (first + i) * GROUP + 8 * t;
        float weights[8] = {1, 1, 1, 1, 1, 1, 1, 1}, a[2][8] = {};
        if (norm) load_eight(weights, norm + input);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          if (!mine[half]) continue;
          load_eight(a[half], x + (first_row + 8 * half + g) * inputs + input);
#pragma unroll
          for (int k = 0; k < 8; ++k) {
            squares[half] = fmaf(a[half][k], a[half][k], squares[half]);
            a[half][k] = to_tf32(a[half][k] * weights[k]);
          }
        }
#pragma unroll
        for (int at = 0; at < 8; ++at) {
          const int j = at % 2, k = at / 2 * 2;
          const float operand[4] = {a[0][k], a[1][k], a[0][k + 1], a[1][k + 1]};
          mma_tf32(sums[j], operand, pair_of(words[i][j], k / 2));
        }
      }
    }
  });

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float* const row = partials[warp][8 * half + g];
#pragma unroll
    for (int at = 0; at < 4; ++at) row[at / 2 * RANKS + 2 * t + at % 2] = sums[at / 2][2 * half + at % 2];
    const float total = lane_sum<4>(squares[half]);
    if (t == 0) row[2 * RANKS] = total;
  }
  __syncthreads();
  const int row = threadIdx.x / (2 * RANKS), column = threadIdx.x % (2 * RANKS);
  if (first_row + row >= rows) return;
  auto total = [&](int at) {
    float sum = 0;
#pragma unroll
    for (int other = 0; other < SHRINK_WARPS; ++other) sum += partials[other][row][at];
    return sum;
  };
  float* const result = shrunk + (split * rows + first_row + row) * (rank + 4);
  if (tile * RANKS + column < rank) result[tile * RANKS + column] = total(column);
  if (tile == 0 && column < 4) result[rank + column] = column ? 0.f : total(2 * RANKS);
}

// Finishes y. With `normed`, that is the number of inputs whose squares were summed.
extern "C" __global__ void __launch_bounds__(32 * EXPAND_WARPS)
    expand(const float* __restrict__ shrunk, const int* __restrict__ places, const Range* __restrict__ ranges,
           const uint4* __restrict__ values, int place_ranges, int place_tiles, const float* __restrict__ residual,
           float* __restrict__ y, int rows, int outputs, int rank, int splits, int normed, float epsilon) {
  float* const joined = reinterpret_cast<float*>(dynamic_shared());
  const int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4, width = rank + 4, first_row = blockIdx.y * ROWS;
  const int first_tile = (blockIdx.x * EXPAND_WARPS + threadIdx.x / 32) * OWN_TILES, tiles = ceil_div(outputs, 32);
  float sums[OWN_TILES][4][4] = {}, factors[2] = {};  // a product for each word of a tile
  bool has_joined = false;
  each_adapter(places, rows, [&](size_t place, const bool(&mine)[2]) {
    Range own[OWN_TILES] = {};
    int most = 1;
#pragma unroll
    for (int i = 0; i < OWN_TILES; ++i) {
      if (first_tile + i < tiles) own[i] = ranges[place * place_ranges + 1 + first_tile + i];
      most = max(most, own[i].count);
    }
    const uint4* const up = values + place * place_tiles * 32 + lane;
    for (int step = 0; step < most; step += 2) {
      uint4 words[OWN_TILES][2] = {};
#pragma unroll
      for (int at = 0; at < 2 * OWN_TILES; ++at)
        if (const int i = at / 2, j = at % 2; step + j < own[i].count)
          words[i][j] = up[(own[i].offset + step + j) * 32];
      if (!has_joined)  // while the first weights are on their way
        join_splits(joined, shrunk + first_row * width, min(rows - first_row, ROWS) * width, rows * width, splits);
      has_joined = true;
#pragma unroll
      for (int at = 0; at < 4 * OWN_TILES; ++at) {
        const int i = at / 4, j = at / 2 % 2, parity = at % 2;
        if (step + j >= own[i].count) continue;
        const int rank_tile = (parity ? own[i].odd : own[i].even) + step + j;
        const float* const ranks = joined + g * width + rank_tile * RANKS + 2 * t;
        const float2 low = mine[0] ? load<float2>(ranks) : float2{};
        const float2 high = mine[1] ? load<float2>(ranks + 8 * width) : float2{};
        const float operand[4] = {to_tf32(low.x), to_tf32(high.x), to_tf32(low.y), to_tf32(high.y)};
        mma_tf32(sums[i][parity], operand, pair_of(words[i][j], parity));
        mma_tf32(sums[i][parity + 2], operand, pair_of(words[i][j], parity + 2));
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half)
      if (mine[half]) factors[half] = normed ? rsqrtf(joined[(8 * half + g) * width + rank] / normed + epsilon) : 1.f;
  });

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const size_t row = first_row + 8 * half + g;
    if (row >= rows) return;
    auto column_of = [&](int at) { return (first_tile + at / 2) * 32 + 8 * t + at % 2 * 4; };
    float4 held[2 * OWN_TILES] = {};
#pragma unroll
    for (int at = 0; at < 2 * OWN_TILES; ++at)
      if (residual && column_of(at) < outputs) held[at] = load<float4>(residual + row * outputs + column_of(at));
#pragma unroll
    for (int at = 0; at < 2 * OWN_TILES; ++at) {
      const float *even = sums[at / 2][at % 2 * 2] + 2 * half, *odd = sums[at / 2][at % 2 * 2 + 1] + 2 * half;
      const float factor = factors[half];
      const float4 v = held[at];
      if (column_of(at) < outputs)
        store(y + row * outputs + column_of(at),
              float4{v.x + factor * even[0], v.y + factor * odd[0], v.z + factor * even[1], v.w + factor * odd[1]});
    }
  }
}
