// These are matvec.cu's products for 9 to 16 rows. A weight takes one product, however many planes it has.
//
// The planes are joined in registers, and a row of codes that was not loaded holds zeros. A joined code is never
// converted: in the low bits of an FP16 it is already a subnormal, which the tensor cores multiply exactly. Codes are the
// A of an mma, with two of a lane's outputs in its rows g and g + 8. Its B is 8 rows of activations. It starts from the
// group's offsets, and the scales are applied to its result in FP32.
#pragma once
#include "halves.cuh"
#include "stream.cuh"

constexpr int SETS = ROWS / 8;

// In lane (g, t), sums[piece][i][set] are for its ith output, in the rows 8 * set + 2t and the next.
// Each is too large by SUBNORMAL times its output's `worth_of`.
typedef float Sums[PIECES][OWN][SETS][2];

// Returns what a level of a lane's ith output is worth in its joined code: 1 in a low nibble, and 16 in a high one.
template <bool FINE>
DEVICE constexpr int worth_of(int i) {
  return FINE || (GRADED ? i / 2 : i) % 2 ? 16 : 1;
}

// Brings the sums to the worth of the groups with a third plane, or back from it.
template <bool FINE>
DEVICE void reweigh(Sums& sums) {
#pragma unroll
  for (int at = 0; at < PIECES * OWN * SETS * 2; ++at) {
    const int i = at / (SETS * 2) % OWN;
    sums[at / (OWN * SETS * 2)][i][at / 2 % SETS][at % 2] *= float(worth_of<FINE>(i)) / worth_of<!FINE>(i);
  }
}

// Returns one byte of each half of a word. Logic is the scarcer kind of instruction, so the low one is a difference.
DEVICE u32 byte_of_halves(u32 word, int byte) {
  const u32 high = __byte_perm(word, 0, 0x4341);
  return byte ? high : word - 256 * high;
}

// Returns one nibble of each half of a word, in its place within its byte.
DEVICE u32 nibble_of_halves(u32 word, int nibble) { return word >> 8 * (nibble / 2) & (nibble % 2 ? 0x00f000f0 : 0x000f000f); }

// Returns the joined codes of a lane's ith output, for the two inputs that one word of each plane has.
template <bool FINE>
DEVICE u32 joined_codes(u32 high, u32 low, u32 third, int i) {
  if (!GRADED) return nibble_of_halves(high, i);
  const u32 nibbles = i % 2 ? select_bits(0xcccccccc, high, low >> 2) : select_bits(0xcccccccc, high << 2, low);
  if (!FINE) return nibble_of_halves(nibbles, i / 2);
  const u32 spaced = third & (i % 2 ? 0xcccccccc : 0x33333333), below = i % 4 ? spaced >> 2 * (i % 4 - 1) : spaced << 2;
  return byte_of_halves(select_bits(0xf0f0f0f0, i / 2 % 2 ? nibbles : nibbles << 4, below), i / 4);
}

template <bool FINE>
DEVICE void add_group(Sums& sums, const Stage& stage) {
  const int lane = threadIdx.x % 32, t = lane % 4;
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
        a[m][at % 2] = joined_codes<FINE>(words[0][m], words[1][m], words[2][m], first + at % 2);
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
          sums[piece][i][set][at % 2] += c[at] * scale_at(scales, i);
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
      auto sum = [&](int j) { return unit / (SUBNORMAL * worth_of<false>(i % OWN + j)) * sums[i / OWN][i % OWN + j][at / 2][at % 2]; };
      float* target = partial + row * COLUMNS + i / OWN * PIECE_COLUMNS + g * OWN + i % OWN;
      store(target, float4{sum(0), sum(1), sum(2), sum(3)});
    }
  }
}
