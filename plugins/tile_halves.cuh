// A lane of matmul.cu turns its codes into FP16 weights. Defines: those of matmul.cu.
#pragma once
#include "tile_codes.cuh"

constexpr u32 ONE = 0x3c003c00, MAGIC = 0x64006400;  // OR-ing a small integer into MAGIC, FP16 1024, adds it

// These turn one output's 4-bit codes into its weights. They are the nibbles at `place` in each half of a word.
#if INT8_SCALES
// A code masked in place is the subnormal code * 2^-24, or 16 times that one nibble up. An INT8 scale has so few bits
// that one exact multiply-add makes (code - 8) * scale * 2^-16 of it.
constexpr float HALF_UNIT = 1 << 16;

struct Dequantizer {
  u32 factor, offset, scale;

  DEVICE Dequantizer(u32 level, int place) {
    constexpr u32 TIMES_256 = 0x5c005c00, TIMES_16 = 0x4c004c00, MINUS_8_UNITS = 0x88008800, UNIT = 0x01000100;
    factor = fma_halves(level, place % 2 ? TIMES_16 : TIMES_256, 0);
    offset = fma_halves(level, MINUS_8_UNITS, 0);
    scale = fma_halves(level, UNIT, 0);
  }

  DEVICE u32 weights(u32 word, int place) const {
    return fma_halves(word >> 8 * (place / 2) & (place % 2 ? 0x00f000f0 : 0x000f000f), factor, offset);
  }
};
#else
constexpr float HALF_UNIT = 1;

struct Dequantizer {
  u32 scale;

  DEVICE Dequantizer(u32 scale, int) : scale(scale) {}

  DEVICE u32 weights(u32 word, int place) const {
    constexpr u32 SIXTEENTH = 0x2c002c00, MINUS_1032 = 0xe408e408, MINUS_72 = 0xd480d480;
    const u32 biased = and_or(word >> 8 * (place / 2), place % 2 ? 0x00f000f0 : 0x000f000f, MAGIC);
    const u32 level = place % 2 ? fma_halves(biased, SIXTEENTH, MINUS_72) : fma_halves(biased, ONE, MINUS_1032);
    return fma_halves(level, scale, 0);
  }
};
#endif

// Returns (code - 1.5) / 4 for the ith of the eight 2-bit codes in each half of a word. It is exact.
DEVICE u32 centred_quarter(u32 word, int i) {
  constexpr u32 FACTORS[] = {0x2c00, 0x2400, 0x1c00, 0x1400};  // 1 / 16, 1 / 64, 1 / 256 and 1 / 1024
  constexpr u32 OFFSETS[] = {0xd406, 0xcc18, 0xc460, 0xbd80};  // minus 1024 times those, less 0.375
  const u32 biased = and_or(i < 4 ? word << 2 : word >> 6, 0x000c000c << 2 * (i % 4), MAGIC);
  return fma_halves(biased, FACTORS[i % 4] * 0x10001, OFFSETS[i % 4] * 0x10001);
}

// Returns the weights that have the ith codes of `third`, and their own in `nibbles`.
DEVICE u32 fine_weights(Dequantizer output, u32 scale, u32 nibbles, u32 third, int i) {
#if INT8_SCALES
  // The third plane's code is a subnormal too. Its zero joins the offset, which is then rounded as a weight is.
  constexpr u32 MINUS_8_375_UNITS = 0x88308830, FACTORS[] = {0x5400, 0x4c00, 0x4400, 0x3c00};  // 64, 16, 4 and 1
  output.offset = fma_halves(scale, MINUS_8_375_UNITS, 0);
  const u32 code = third >> i / 4 * 8 & 0x00030003 << i % 4 * 2;
  return fma_halves(code, fma_halves(scale, FACTORS[i % 4] * 0x10001, 0), output.weights(nibbles, i / 2));
#else
  return fma_halves(centred_quarter(third, i), scale, output.weights(nibbles, i / 2));
#endif
}

typedef u32 GroupHalves[2][OWN][2];  // by the half of the group, the output and the pair of inputs

// Fills `b` from `weights(half, pair, j, scale)`.
template <typename Weights>
DEVICE void each_half(GroupHalves& b, const GroupTile& tile, Weights weights) {
  const uint2 scales = as_halves(own_scales(tile));
#pragma unroll
  for (int j = 0; j < OWN; ++j) {
    const u32 scale = __byte_perm(j < 2 ? scales.x : scales.y, 0, j % 2 ? 0x3232 : 0x1010);
#pragma unroll
    for (int i = 0; i < 4; ++i) b[i / 2][j][i % 2] = weights(i / 2, i % 2, j, scale);
  }
}

// Gives the weights that all the planes make together.
template <bool FINE>
DEVICE void joined_halves(GroupHalves& b, const GroupTile& tile) {
  const Nibbles nibbles(tile);
  u32 third[2];
  if (FINE) load_plane(third, tile, 2);
  each_half(b, tile, [&](int half, int pair, int j, u32 scale) {
    const int place = Nibbles::place(pair, j);
    const Dequantizer output(scale, place);
    const u32 codes = nibbles.word(half, pair, j);
    return FINE ? fine_weights(output, scale, codes, third[half], OWN * pair + j) : output.weights(codes, place);
  });
}

// Gives what one plane adds to the weights.
DEVICE void plane_halves(GroupHalves& b, const GroupTile& tile, int plane) {
  constexpr u32 SIXTEEN = 0x4c004c00, FOUR = 0x44004400, MINUS_HALF = 0xb800b800;
  const u32 step = plane == 0 ? SIXTEEN : plane == 1 ? FOUR : ONE, shift = plane == 0 ? MINUS_HALF : 0;
  u32 words[2];
  load_plane(words, tile, plane);
  each_half(b, tile, [&](int half, int pair, int j, u32 scale) {
    const u32 level = fma_halves(centred_quarter(words[half], OWN * pair + j), step, shift);
    return fma_halves(level, Dequantizer(scale, 0).scale, 0);
  });
}
