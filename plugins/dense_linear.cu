// DenseLinear, in two kernels: one prepares each row in FP16, and the other multiplies by the INT8 matrix.
// Defines: GELU (0 is none, 1 the tanh form, 2 the exact one, and 3 SiLU).
#include "tiles.cuh"

DEVICE float clipped(float value, float2 range) { return fminf(fmaxf(value, range.x), range.y); }

// One block prepares one row. With `norm`, each run of `norm_width` inputs passes through LayerNorm by itself, or
// without `norm_bias` through RMSNorm. `ranges` may be null.
//
// One ldmatrix gives lane (g, t) the weights 4t to 4t + 3 of an output, where the mma expects 2t, 2t + 1, 2t + 8 and
// 2t + 9. So each 16 inputs are stored here in the order that puts the right ones against those weights.
extern "C" __global__ void stage_dense(const float* __restrict__ x, const float* __restrict__ norm,
                                       const float* __restrict__ norm_bias, float epsilon,
                                       const float2* __restrict__ ranges, u32* __restrict__ halves,
                                       float* __restrict__ row_scales, int inputs, int norm_width) {
  float* row = reinterpret_cast<float*>(dynamic_shared());
  const int first = 4 * threadIdx.x, apart = 4 * blockDim.x;
  x += size_t(blockIdx.x) * inputs, halves += size_t(blockIdx.x) * inputs / 2;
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
  const float factor = half_range_factor(block_max(largest));  // whose barriers also make the row whole
  for (int i = first; i < inputs; i += apart) {
    const float4 v = load<float4>(row + i);
    u32* target = halves + i / 16 * 8 + i % 16 / 4;
    target[0] = pack_halves(v.x * factor, v.y * factor), target[4] = pack_halves(v.z * factor, v.w * factor);
  }
  if (threadIdx.x == 0) row_scales[blockIdx.x] = 1.f / factor;
}

// A stage holds 32 inputs: four 16-byte pieces of each row, and two of each output's weights.
struct Stage {
  uint4 x[BLOCK * 4];
  uint4 levels[BLOCK * 2];
};

DEVICE int level_slot(int output, int piece) { return 2 * output + (piece ^ (output / 4 % 2)); }

// Loads one half of a group's inputs, for each 16 of a warp's 64 rows.
DEVICE void load_warp_rows(u32 (&a)[4][4], const uint4* x, int warp_row, int half) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int m = 0; m < 4; ++m) load_matrices(a[m], &x[slot(warp_row + 16 * m + lane % 16, 2 * half + lane / 16)]);
}

DEVICE float activated(float value) {
  if (GELU == 2) return 0.5f * value * (1.f + erff(0.7071067811865476f * value));
  return GELU ? times_sigmoid(value, GELU == 3 ? value : gelu_logit(value)) : value;
}

extern "C" __global__ void __launch_bounds__(128, 2)
    dense_product(const u16* __restrict__ halves, const float* __restrict__ row_scales, const char* __restrict__ levels,
                  const float* __restrict__ units, const float* __restrict__ bias, const float2* __restrict__ ranges,
                  const float* __restrict__ residual, float* __restrict__ y, int rows, int inputs, int outputs,
                  int multiplies) {
  __shared__ Stage stages[STAGES];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, g = lane / 4, t = lane % 4, groups = inputs / GROUP;
  const int block_row = blockIdx.x * BLOCK, block_column = blockIdx.y * BLOCK;
  const int warp_row = warp / 2 * 64, warp_column = warp % 2 * 64;

  const RowCopier x_copier(halves, block_row, rows, inputs);
  const char* own_levels[2];
#pragma unroll
  for (int i = 0; i < 2; ++i)
    own_levels[i] = levels + size_t(min(block_column + int(threadIdx.x) / 2 + 64 * i, outputs - 1)) * inputs + 16 * (t % 2);
  auto fetch = [&](int group) {
    if (group < groups) {
      Stage& stage = stages[u32(group) % STAGES];
      x_copier.start(stage.x, group);
#pragma unroll
      for (int i = 0; i < 2; ++i)
        copy_async(&stage.levels[level_slot(threadIdx.x / 2, t % 2) + 2 * 64 * i], row_at(own_levels[i], group, GROUP));
    }
    commit_copies();
  };
  for (int group = 0; group < STAGES - 1; ++group) fetch(group);

  float c[4][8][4] = {};  // the mma of the warp's mth 16 rows and its nth 8 outputs
  for (int group = 0; group < groups; ++group) {
    wait_for_copies<STAGES - 2>();
    __syncthreads();
    fetch(group + STAGES - 1);
    if (block_row + warp_row >= rows) continue;
    const Stage& stage = stages[u32(group) % STAGES];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      u32 a[4][4], words[2][4];
      load_warp_rows(a, stage.x, warp_row, half);
#pragma unroll
      for (int p = 0; p < 2; ++p) load_matrices(words[p], &stage.levels[level_slot(warp_column + 32 * p + lane, half)]);
#pragma unroll
      for (int n = 0; n < 8; ++n) {
        const uint2 b = bytes_to_halves(words[n / 4][n % 4]);
#pragma unroll
        for (int m = 0; m < 4; ++m) mma(c[m][n], a[m][0], a[m][1], a[m][2], a[m][3], b.x, b.y);
      }
    }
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
