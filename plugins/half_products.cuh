// These are matvec.cu's products for 9 to 16 rows. A weight takes one product, however many planes it has.
//
// The planes are joined in registers, and masked by those that count. So a row of codes that was not loaded may hold
// anything. A joined code is never converted: in the low bits of an FP16 it is already a subnormal, which the tensor
// cores multiply exactly. Codes are the A of an mma, with two of a lane's outputs in its rows g and g + 8. Its B is
// 8 rows of activations. It starts from the group's offsets, and the scales are applied to its result in FP32.
#pragma once
#include "halves.cuh"
#include "stream.cuh"

constexpr int SETS = ROWS / 8;

// In lane (g, t), sums[piece][i][set] are for its ith output, in the rows 8 * set + 2t and the next.
typedef float Sums[PIECES][OWN][SETS][2];

// Returns what a level of a lane's ith output is worth in its joined code: 1 in a low nibble, and 16 in a high one.
template <bool FINE>
DEVICE constexpr int worth_of(int i) {
  return FINE || (GRADED ? i / 2 : i) % 2 ? 16 : 1;
}

// Returns the joined codes of a lane's ith output, for the two inputs that one word of each plane has.
template <bool FINE>
DEVICE u32 joined_codes(u32 high, u32 low, u32 third, u32 fields, int i) {
  if (!GRADED) return high >> 8 * (i / 2) & (i % 2 ? 0x00f000f0 : 0x000f000f);
  const u32 nibbles = i % 2 ? select_bits(0xcccccccc, high, low >> 2) : select_bits(0xcccccccc, high << 2, low);
  if (!FINE) return nibbles >> 8 * (i / 4) & (i / 2 % 2 ? fields : fields >> 4);
  const u32 below = i % 4 ? third >> 2 * (i % 4 - 1) : third << 2;
  return select_bits(0xf0f0f0f0, i / 2 % 2 ? nibbles : nibbles << 4, below) >> 8 * (i / 4) & fields;
}

template <bool FINE>
DEVICE void add_group(Sums& sums, const Stage& stage) {
  const int lane = threadIdx.x % 32, t = lane % 4;
  const Four<u32> fields = load<Four<u32>>(stage.operands.fields + 8 * t);
  Four<u32> x[SETS];
  Four<float> offsets[SETS];
#pragma unroll
  for (int set = 0; set < SETS; ++set) {
    x[set] = reinterpret_cast<const Four<u32>*>(stage.operands.halves[8 * set])[lane];
    offsets[set] = stage.operands.offsets[4 * set + t];
  }
#pragma unroll
  for (int piece = 0; piece < PIECES; ++piece) {
    u32 words[3][4] = {};
    OwnScales scales;
    load_scales(scales, stage, piece);
#pragma unroll
    for (int plane = 0; plane < (FINE ? 3 : GRADED ? 2 : 1); ++plane) load_codes(words[plane], stage, plane, piece);
#pragma unroll
    for (int first = 0; first < OWN; first += 2) {
      u32 a[4][2];
#pragma unroll
      for (int at = 0; at < 8; ++at) {
        const int m = at / 2;
        a[m][at % 2] = joined_codes<FINE>(words[0][m], words[1][m], words[2][m], fields.at[m], first + at % 2);
      }
#pragma unroll
      for (int set = 0; set < SETS; ++set) {
        float c[4];
#pragma unroll
        for (int at = 0; at < 4; ++at) c[at] = offsets[set].at[at] * worth_of<FINE>(first + at / 2);
#pragma unroll
        for (int m = 0; m < 4; m += 2)
          mma(c, a[m][0], a[m][1], a[m + 1][0], a[m + 1][1], x[set].at[m], x[set].at[m + 1]);
#pragma unroll
        for (int at = 0; at < 4; ++at) {
          const int i = first + at / 2;
          sums[piece][i][set][at % 2] += c[at] * scale_times(scales, i, 1 / (SUBNORMAL * worth_of<FINE>(i)));
        }
      }
    }
  }
}

// Leaves a warp's sums as [ROWS][COLUMNS].
DEVICE void store_partial(float* partial, const Sums& sums, const Gated& gated) {
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
#pragma unroll
  for (int at = 0; at < 2 * SETS; ++at) {
    const int row = 8 * (at / 2) + 2 * t + at % 2;
    const float unit = gated.header->units[row];
#pragma unroll
    for (int i = 0; i < PIECES * OWN; i += 4) {
      auto sum = [&](int j) { return unit * sums[i / OWN][i % OWN + j][at / 2][at % 2]; };
      float* target = partial + row * COLUMNS + i / OWN * PIECE_COLUMNS + g * OWN + i % OWN;
      store(target, float4{sum(0), sum(1), sum(2), sum(3)});
    }
  }
}
