// DenseLinear, in two kernels: one prepares each row in FP16 or INT8, and the other multiplies by the INT8 matrix.
// Defines: GELU (0 is none, 1 the tanh form, 2 the exact one, and 3 SiLU), and INT8.
#include "tiles.cuh"

constexpr int STAGE_INPUTS = INT8 ? 2 * GROUP : GROUP;  // which are four 16-byte pieces of a row

DEVICE float clipped(float value, float2 range) { return fminf(fmaxf(value, range.x), range.y); }

// One block prepares one row. With `norm`, each run of `norm_width` inputs passes through LayerNorm by itself, or
// without `norm_bias` through RMSNorm. `ranges` may be null.
//
// One ldmatrix gives lane (g, t) the weights 4t to 4t + 3 of an output, where the mma expects 2t, 2t + 1, 2t + 8 and
// 2t + 9. So each 16 FP16 inputs are stored here in the order that puts the right ones against those weights.
extern "C" __global__ void stage_dense(const float* __restrict__ x, const float* __restrict__ norm,
                                       const float* __restrict__ norm_bias, float epsilon,
                                       const float2* __restrict__ ranges, u32* __restrict__ staged,
                                       float* __restrict__ row_scales, int inputs, int norm_width) {
  float* row = reinterpret_cast<float*>(dynamic_shared());
  const int first = 4 * threadIdx.x, apart = 4 * blockDim.x;
  const int steps = ceil_div(inputs, STAGE_INPUTS);
  x += size_t(blockIdx.x) * inputs, staged += size_t(blockIdx.x) * steps * 16;
  float largest = 0;
  for (int start = 0; start < inputs; start += norm_width) {  // a thread meets the same values in each of these loops
    float* run = row + start;
    float sum = 0, squares = 0;
    for (int i = first; i < norm_width; i += apart) {
      const float4 v = load<float4>(x + start + i);
      store(run + i, v), sum += v.x + v.y + v.z + v.w;
    }
    const float mean = norm_bias ? block_sum(sum) / norm_width : 0.f;
    for (int i = first; norm && i < norm_width; i += apart) {
      const float4 v = load<float4>(run + i), d = {v.x - mean, v.y - mean, v.z - mean, v.w - mean};
      squares += d.x * d.x + d.y * d.y + d.z * d.z + d.w * d.w;
    }
    const float scale = norm ? rsqrtf(block_sum(squares) / norm_width + epsilon) : 1.f;
    for (int i = first; i < norm_width; i += apart) {
      float4 v = load<float4>(run + i);
      if (norm) {
        const float4 w = load<float4>(norm + i), b = norm_bias ? load<float4>(norm_bias + i) : float4{};
        v = {(v.x - mean) * scale * w.x + b.x, (v.y - mean) * scale * w.y + b.y, (v.z - mean) * scale * w.z + b.z,
             (v.w - mean) * scale * w.w + b.w};
      }
      if (ranges) v = {clipped(v.x, *ranges), clipped(v.y, *ranges), clipped(v.z, *ranges), clipped(v.w, *ranges)};
      store(run + i, v);
      largest = fmaxf(largest, fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w))));
    }
  }
  largest = block_max(largest);  // whose barriers also make the row whole
  const float factor = INT8 ? 127 / fmaxf(largest, 1e-20f) : half_range_factor(largest);
  for (int i = first; i < steps * STAGE_INPUTS; i += apart) {
    const float4 v = i < inputs ? load<float4>(row + i) : float4{};
    if (INT8) {
      staged[i / 4] = __byte_perm(two_bytes(v.x, v.y, factor), two_bytes(v.z, v.w, factor), 0x5410);
    } else {
      u32* target = staged + i / 16 * 8 + i % 16 / 4;
      target[0] = pack_halves(v.x * factor, v.y * factor), target[4] = pack_halves(v.z * factor, v.w * factor);
    }
  }
  if (threadIdx.x == 0) row_scales[blockIdx.x] = 1.f / factor;
}

constexpr int PIECES = STAGE_INPUTS / 16;  // of an output's weights in a stage
constexpr int RING = STAGES - INT8;        // as many stages as static shared memory holds

struct Stage {
  uint4 x[BLOCK * 4];
  uint4 levels[BLOCK * PIECES];
};

DEVICE int level_slot(int output, int piece) { return INT8 ? slot(output, piece) : 2 * output + (piece ^ (output / 4 % 2)); }

// Loads one half of a stage's inputs, for each 16 of a warp's 64 rows.
DEVICE void load_warp_rows(u32 (&a)[4][4], const uint4* x, int warp_row, int half) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int m = 0; m < 4; ++m) load_matrices(a[m], &x[slot(warp_row + 16 * m + lane % 16, 2 * half + lane / 16)]);
}

// c[m][n] is the mma of a warp's mth 16 rows and its nth 8 outputs.
template <typename T>
using Sums = T[4][8][4];

// Adds the product of one half of a stage.
DEVICE void add_half(Sums<float>& c, const Stage& stage, int warp_row, int warp_column, int half) {
  u32 a[4][4], words[2][4];
  load_warp_rows(a, stage.x, warp_row, half);
#pragma unroll
  for (int p = 0; p < 2; ++p)
    load_matrices(words[p], &stage.levels[level_slot(warp_column + 32 * p + threadIdx.x % 32, half)]);
#pragma unroll
  for (int n = 0; n < 8; ++n) {
    const uint2 b = bytes_to_halves(words[n / 4][n % 4]);
#pragma unroll
    for (int m = 0; m < 4; ++m) mma(c[m][n], a[m][0], a[m][1], a[m][2], a[m][3], b.x, b.y);
  }
}

DEVICE void add_half(Sums<int>& c, const Stage& stage, int warp_row, int warp_column, int half) {
  constexpr u32 OFFSETS = 0x80808080;
  u32 a[4][4], words[2][2][4];
  load_warp_rows(a, stage.x, warp_row, half);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int output = warp_column + 32 * (i / 2) + threadIdx.x % 32;
    load_matrices(words[i / 2][i % 2], &stage.levels[level_slot(output, 2 * half + i % 2)]);
  }
#pragma unroll
  for (int n = 0; n < 8; ++n) {
    const u32 early = words[n / 4][0][n % 4] ^ OFFSETS, late = words[n / 4][1][n % 4] ^ OFFSETS;
#pragma unroll
    for (int m = 0; m < 4; ++m) mma(c[m][n], a[m][0], a[m][1], a[m][2], a[m][3], early, late);
  }
}

DEVICE float activated(float value) {
  if (GELU == 2) return 0.5f * value * (1.f + erff(0.7071067811865476f * value));
  return GELU ? value * sigmoid(GELU == 3 ? value : gelu_logit(value)) : value;
}

extern "C" __global__ void __launch_bounds__(128, 2)
    dense_product(const u16* __restrict__ staged, const float* __restrict__ row_scales, const char* __restrict__ levels,
                  const float* __restrict__ units, const float* __restrict__ bias, const float2* __restrict__ ranges,
                  const float* __restrict__ residual, float* __restrict__ y, int rows, int inputs, int outputs,
                  int multiplies) {
  __shared__ Stage stages[RING];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, g = lane / 4, t = lane % 4;
  const int steps = ceil_div(inputs, STAGE_INPUTS);
  const int block_row = blockIdx.x * BLOCK, block_column = blockIdx.y * BLOCK;
  const int warp_row = warp / 2 * 64, warp_column = warp % 2 * 64;

  const RowCopier x_copier(staged, block_row, rows, GROUP * steps);
  constexpr int APART = BLOCK / PIECES;  // the outputs that the block's threads copy at once
  const int line = threadIdx.x / PIECES, piece = threadIdx.x % PIECES;
  const char* own_levels[PIECES];
#pragma unroll
  for (int i = 0; i < PIECES; ++i) own_levels[i] = levels + size_t(min(block_column + line + APART * i, outputs - 1)) * inputs;
  auto fetch = [&](int step) {
    if (step < steps) {
      Stage& stage = stages[u32(step) % RING];
      x_copier.start(stage.x, step);
      const int at = min(PIECES * step + piece, inputs / 16 - 1);  // past the last piece, the rows have zeros
#pragma unroll
      for (int i = 0; i < PIECES; ++i)
        copy_async(&stage.levels[level_slot(line, piece) + BLOCK * i], row_at(own_levels[i], at, 16));
    }
    commit_copies();
  };
  for (int step = 0; step < RING - 1; ++step) fetch(step);

#if INT8
  Sums<int> c = {};
#else
  Sums<float> c = {};
#endif
  for (int step = 0; step < steps; ++step) {
    wait_for_copies<RING - 2>();
    __syncthreads();
    fetch(step + RING - 1);
    if (block_row + warp_row >= rows) continue;
#pragma unroll
    for (int half = 0; half < 2; ++half) add_half(c, stages[u32(step) % RING], warp_row, warp_column, half);
  }

  const float2 range = ranges ? ranges[1] : float2{};
  auto finished = [&](float value, float other) {
    value = activated(ranges ? clipped(value, range) : value);
    return multiplies ? value * other : value + other;
  };
  float scales[8];
#pragma unroll
  for (int r = 0; r < 8; ++r) scales[r] = row_scales[min(block_row + warp_row + 8 * r + g, rows - 1)];
#pragma unroll
  for (int n = 0; n < 8; ++n) {
    const int column = block_column + warp_column + 8 * n + 2 * t;
    if (column >= outputs) continue;
    const float2 unit = load<float2>(units + column), offset = load<float2>(bias + column);
    float2 held[8];  // all are loaded before any is used, so that their waits overlap
#pragma unroll
    for (int r = 0; r < 8; ++r) {
      const size_t row = min(block_row + warp_row + 8 * r + g, rows - 1);
      held[r] = residual ? load<float2>(residual + row * outputs + column) : float2{0, 0};
    }
#pragma unroll
    for (int r = 0; r < 8; ++r) {
      const size_t row = block_row + warp_row + 8 * r + g;
      const float first = finished(c[r / 2][n][r % 2 * 2] * scales[r] * unit.x + offset.x, held[r].x);
      const float second = finished(c[r / 2][n][r % 2 * 2 + 1] * scales[r] * unit.y + offset.y, held[r].y);
      if (row < rows) store(y + row * outputs + column, float2{first, second});
    }
  }
}
