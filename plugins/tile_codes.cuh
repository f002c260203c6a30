// One group of a matrix's codes, as a block of matmul.cu keeps them and as each of its lanes takes its own.
// Defines: those of matmul.cu.
#pragma once
#include "planes.cuh"
#include "scales.cuh"
#include "tiles.cuh"

constexpr int OWN = 4;  // neighbouring outputs that a lane has
constexpr int SCALES_IN_PIECE = 16 / sizeof(Scale);

// A row of `codes` is four 16-byte pieces wide. Those of a graded matrix are two of the first plane and two of the
// second, and the third plane has two more.
struct GroupTile {
  uint4 codes[GROUP * (GRADED ? 6 : 4)];
  uint4 scales[BLOCK / SCALES_IN_PIECE];
};

// Returns where a piece of the third plane lies. The XOR spreads 8 rows' pieces over all the banks of shared memory.
DEVICE int fine_slot(int row, int piece) { return GROUP * 4 + 2 * row + (piece ^ (row / 4 % 2)); }

// Returns the first output within the block of this warp's lanes whose g is `g`. Two warps share a graded piece.
DEVICE int first_output(int g) {
  const int warp = threadIdx.x / 32;
  return GRADED ? warp / 2 * 64 + 8 * g + warp % 2 * OWN : 32 * warp + OWN * g;
}

DEVICE FourScales own_scales(const GroupTile& tile) {
  return reinterpret_cast<const FourScales*>(tile.scales)[first_output(threadIdx.x % 32 / 4) / OWN];
}

// Loads a lane's codes in one plane of a graded matrix, as a word for each half of the group. A byte has the four
// outputs' codes for one input. Those inputs are 2t, 2t + 8, 2t + 1 and 2t + 9 of the half.
DEVICE void load_plane(u32 (&own)[2], const GroupTile& tile, int plane) {
  const int lane = threadIdx.x % 32, side = threadIdx.x / 64;
  const u32 picks = threadIdx.x / 32 % 2 ? 0x7351 : 0x6240;
  u32 words[4];
  load_matrices_transposed(words, &tile.codes[plane == 2 ? fine_slot(lane, side) : slot(lane, 2 * plane + side)]);
  own[0] = __byte_perm(words[0], words[1], picks);
  own[1] = __byte_perm(words[2], words[3], picks);
}

// A lane's 4-bit codes. A half of the group has two `pair`s of its inputs: 2t and the next, and 2t + 8 and the next.
struct Nibbles {
  u32 words[2][2];

  DEVICE explicit Nibbles(const GroupTile& tile) {
#if GRADED
    u32 high[2], low[2];
    load_plane(high, tile, 0);
    load_plane(low, tile, 1);
#pragma unroll
    for (int half = 0; half < 2; ++half) {  // the even outputs' codes are joined in one word, and the odd ones' in another
      words[half][0] = select_bits(0xcccccccc, high[half] << 2, low[half]);
      words[half][1] = select_bits(0xcccccccc, high[half], low[half] >> 2);
    }
#else
    u32 loaded[4];
    load_matrices_transposed(loaded, &tile.codes[slot(threadIdx.x % 32, threadIdx.x / 32)]);
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i / 2][i % 2] = loaded[i];
#endif
  }

  // Output j's codes for a pair of inputs are the nibbles at `place` in the two halves of this word.
  DEVICE u32 word(int half, int pair, int j) const { return words[half][GRADED ? j % 2 : pair]; }
  DEVICE static int place(int pair, int j) { return GRADED ? 2 * pair + j / 2 : j; }
};
