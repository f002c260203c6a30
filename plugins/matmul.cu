// This is the INT4 product for a step of many rows. It reads the same input-major codes as matvec.cu, once for
// every 128 rows. Defines: INT8_SCALES and GELU.
//
// A row's result does not depend on the other rows, so a prompt gives the same bits however it is cut.
#include "scales.cuh"
#include "tiles.cuh"

constexpr int SCALES_IN_PIECE = 16 / sizeof(Scale);

// A stage holds one scale group of inputs. The rows of both matrices are four 16-byte pieces wide.
struct Stage {
  uint4 x[BLOCK * 4];
  uint4 codes[GROUP * 4];
  uint4 scales[BLOCK / SCALES_IN_PIECE];
};

// These turn one output's codes into its weights. Output j of four has the jth nibble in each half of a word.
#if INT8_SCALES
// A code masked in place is the subnormal code * 2^-24, or 16 times that one nibble up. An INT8 scale has so few bits
// that one exact multiply-add makes (code - 8) * scale * 2^-16 of it.
constexpr float WEIGHT_UNIT = 1 << 16;

struct Dequantizer {
  u32 factor, offset;

  DEVICE Dequantizer(u32 scale, int j) {
    constexpr u32 TIMES_256 = 0x5c005c00, TIMES_16 = 0x4c004c00, TIMES_MINUS_8_UNITS = 0x88008800;
    factor = fma_halves(scale, j % 2 ? TIMES_16 : TIMES_256, 0), offset = fma_halves(scale, TIMES_MINUS_8_UNITS, 0);
  }

  DEVICE u32 weights(u32 word, int j) const {
    return fma_halves(word >> 8 * (j / 2) & (j % 2 ? 0x00f000f0 : 0x000f000f), factor, offset);
  }
};
#else
// OR-ing a nibble into FP16 1024 gives 1024 + code, or 1024 + 16 * code one nibble up.
constexpr float WEIGHT_UNIT = 1;

struct Dequantizer {
  u32 scale;

  DEVICE Dequantizer(u32 scale, int) : scale(scale) {}

  DEVICE u32 weights(u32 word, int j) const {
    constexpr u32 ONE = 0x3c003c00, SIXTEENTH = 0x2c002c00, MINUS_1032 = 0xe408e408, MINUS_72 = 0xd480d480;
    const u32 biased = and_or(word >> 8 * (j / 2), j % 2 ? 0x00f000f0 : 0x000f000f, 0x64006400);
    return fma_halves(j % 2 ? fma_halves(biased, SIXTEENTH, MINUS_72) : fma_halves(biased, ONE, MINUS_1032), scale, 0);
  }
};
#endif

extern "C" __global__ void __launch_bounds__(128, 2)
    matmul(const u16* __restrict__ halves, const float* __restrict__ row_scales, const char* __restrict__ codes,
           const Scale* __restrict__ scales, const float* __restrict__ scale_units, const float* __restrict__ bias,
           const float* __restrict__ residual, float* __restrict__ y, int rows, int inputs, int outputs, int glu) {
  __shared__ Stage stages[STAGES];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, g = lane / 4, t = lane % 4;
  const int block_row = blockIdx.x * BLOCK, block_column = blockIdx.y * BLOCK;
  const int warp_row = warp / 2 * 64, warp_piece = warp % 2 * 2, groups = inputs / GROUP;

  // Past an edge, the last piece is read again; those results are never stored.
  const int line = threadIdx.x / 4;
  const RowCopier x_copier(halves, block_row, rows, inputs);
  codes += size_t(line) * (outputs / 2) + min(block_column + 32 * t, outputs - 32) / 2;
  scales += min(block_column + SCALES_IN_PIECE * lane, outputs - SCALES_IN_PIECE);
  auto fetch = [&](int group) {
    if (group < groups) {
      Stage& stage = stages[u32(group) % STAGES];
      x_copier.start(stage.x, group);
      copy_async(&stage.codes[slot(line, t)], row_at(codes, group, GROUP * outputs / 2));
      if (threadIdx.x < BLOCK / SCALES_IN_PIECE)
        copy_async(&stage.scales[lane], row_at(scales, group, outputs * sizeof(Scale)));
    }
    commit_copies();
  };
  for (int group = 0; group < STAGES - 1; ++group) fetch(group);

  // c[m][p][j] is the mma of the warp's mth 16 rows. Its column n is output 4n + j of the warp's piece p.
  float c[4][2][4][4] = {};
  for (int group = 0; group < groups; ++group) {
    wait_for_copies<STAGES - 2>();
    __syncthreads();
    fetch(group + STAGES - 1);
    if (block_row + warp_row >= rows) continue;
    const Stage& stage = stages[u32(group) % STAGES];
    u32 words[2][4];
    uint2 four_scales[2];
#pragma unroll
    for (int p = 0; p < 2; ++p) {
      load_matrices_transposed(words[p], &stage.codes[slot(lane, warp_piece + p)]);
      four_scales[p] = as_halves(reinterpret_cast<const FourScales*>(stage.scales)[8 * (warp_piece + p) + g]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      u32 a[4][4];
      load_warp_rows(a, stage.x, warp_row, half);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int p = i / 4, j = i % 4;
        const u32 scale = __byte_perm(j < 2 ? four_scales[p].x : four_scales[p].y, 0, j % 2 ? 0x3232 : 0x1010);
        const Dequantizer output(scale, j);
        const u32 b0 = output.weights(words[p][2 * half], j), b1 = output.weights(words[p][2 * half + 1], j);
#pragma unroll
        for (int m = 0; m < 4; ++m) mma(c[m][p][j], a[m][0], a[m][1], a[m][2], a[m][3], b0, b1);
      }
    }
  }

#pragma unroll
  for (int r = 0; r < 8; ++r) {
    const size_t row = block_row + warp_row + 8 * r + g;
    if (row >= rows) continue;
    const float unit = WEIGHT_UNIT * row_scales[row];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int p = i / 2, e = r % 2 * 2 + i % 2;
      const int column = block_column + 32 * (warp_piece + p) + 8 * t + 4 * (i % 2);
      if (column >= outputs) continue;
      float4 v = load<float4>(bias + column);
      const float4 u = INT8_SCALES ? load<float4>(scale_units + column) : float4{1, 1, 1, 1};
      v.x += unit * u.x * c[r / 2][p][0][e], v.y += unit * u.y * c[r / 2][p][1][e];
      v.z += unit * u.z * c[r / 2][p][2][e], v.w += unit * u.w * c[r / 2][p][3][e];
      if (residual) {
        const float4 held = load<float4>(residual + row * outputs + column);
        v.x += held.x, v.y += held.y, v.z += held.z, v.w += held.w;
      }
      if (glu)
        store(y + (row * outputs + column) / 2, float2{glu_of(v.x, v.y), glu_of(v.z, v.w)});
      else
        store(y + row * outputs + column, v);
    }
  }
}
