// What the products for many rows share: the way that a block's FP16 rows reach its tensor cores.
#pragma once
#include "glu.cuh"

constexpr int BLOCK = 128;  // rows and columns of a block; each of its four warps has 64 x 64
constexpr int STAGES = 4;   // each holds one group of inputs, which is four 16-byte pieces of a row

// Returns where a piece of a row lies. The XOR spreads 8 rows' pieces over all the banks of shared memory.
DEVICE int slot(int row, int piece) { return 4 * row + (piece ^ (row / 2 % 4)); }

// A thread copies one piece of four rows. Past the edge, the last row is read again; those results are never stored.
struct RowCopier {
  const u16* own_rows[BLOCK / 32];

  DEVICE RowCopier(const u16* halves, int block_row, int rows, int inputs) {
    const int line = threadIdx.x / 4;
#pragma unroll
    for (int i = 0; i < BLOCK / 32; ++i)
      own_rows[i] = halves + size_t(min(block_row + line + 32 * i, rows - 1)) * inputs + 8 * (threadIdx.x % 4);
  }

  template <int ROWS = BLOCK>
  DEVICE void start(uint4* x, int group) const {
#pragma unroll
    for (int i = 0; i < ROWS / 32; ++i)
      copy_async(&x[slot(threadIdx.x / 4, threadIdx.x % 4) + 4 * 32 * i], row_at(own_rows[i], group, 2 * GROUP));
  }
};

// Loads one half of a group's inputs, for each 16 of a warp's 64 rows.
DEVICE void load_warp_rows(u32 (&a)[4][4], const uint4* x, int warp_row, int half) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int m = 0; m < 4; ++m) load_matrices(a[m], &x[slot(warp_row + 16 * m + lane % 16, 2 * half + lane / 16)]);
}
