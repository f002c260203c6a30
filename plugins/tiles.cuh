// What the products for many rows share: the way that a block's FP16 rows reach its tensor cores.
#pragma once
#include "glu.cuh"

constexpr int BLOCK = 128;  // the columns of a block of four warps, and the most rows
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
  DEVICE void start(uint4* x, int group, bool wanted = true) const {
#pragma unroll
    for (int i = 0; i < ROWS / 32; ++i)
      copy_async_if(wanted, &x[slot(threadIdx.x / 4, threadIdx.x % 4) + 4 * 32 * i], row_at(own_rows[i], group, 2 * GROUP));
  }
};
