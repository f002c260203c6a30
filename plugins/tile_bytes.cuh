// A lane of matmul.cu rounds its weights to INT8, in multiples of their output's unit. Defines: those of matmul.cu.
//
// One integer multiply-add takes two codes, 16 bits apart, and leaves each weight in the high byte of its half.
#pragma once
#include "tile_codes.cuh"

constexpr int QUARTER = 7;  // a quarter of a level times a scale of 1, in 256ths. With 8, the lowest would overflow
constexpr float BYTE_UNIT = 256.f / (4 * QUARTER);

// Gives each output's weights for the two halves of a group, in the order of the inputs 2t, 2t + 1, 2t + 8 and 2t + 9.
// Without MAY_BE_FINE, the group has no third plane.
template <bool MAY_BE_FINE>
DEVICE void joined_bytes(u32 (&b)[OWN][2], const GroupTile& tile, bool is_fine) {
  const Nibbles nibbles(tile);
  const u32 scales = own_scales(tile);
  u32 third[2];
  if (MAY_BE_FINE) load_plane(third, tile, 2);
  const u32 mask = !MAY_BE_FINE ? 0x000f000f : is_fine ? 0x003f003f : 0x003c003c;
  const int twice_zero = QUARTER * (MAY_BE_FINE && is_fine ? 67 : 64);
#pragma unroll
  for (int j = 0; j < OWN; ++j) {
    const int scale = int(scales << 8 * (3 - j)) >> 24;
    const u32 factor = scale * (MAY_BE_FINE ? QUARTER : 4 * QUARTER);
    const u32 offset = u32(128 - (scale * twice_zero >> 1)) * 0x10001;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      u32 pairs[2];
#pragma unroll
      for (int pair = 0; pair < 2; ++pair) {
        const u32 word = nibbles.word(half, pair, j);
        u32 codes = word >> 4 * Nibbles::place(pair, j);
        if (MAY_BE_FINE) codes = select_bits(0x3c3c3c3c, j < 2 ? word << 2 : word >> 2, third[half] >> 2 * j) >> 8 * pair;
        pairs[pair] = (codes & mask) * factor + offset;
      }
      b[j][half] = __byte_perm(pairs[0], pairs[1], 0x7531);
    }
  }
}
