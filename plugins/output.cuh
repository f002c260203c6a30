// A team of matvec.cu adds up its warps' sums of a tile, and stores the outputs. Defines: those of matvec.cu.
//
// No weights are on their way meanwhile. So a lane starts many loads from global memory before it waits for the first.
#pragma once
#include "glu.cuh"

// A lane takes two neighbouring columns of each slice. A lone row's slices are dealt out to the team, and else its rows.
constexpr int SLICE = 64;
constexpr int OWN_SLICES = ROWS == 1 ? 1 : COLUMNS / SLICE, OWN_ROWS = ROWS == 1 ? 1 : 2;  // that a lane takes at once

struct Output {
  const float *bias, *scale_units, *residual;
  float* y;
  const int* y_rows;  // where several rows of an expert go
  int rows, outputs, stored, glu;

  DEVICE int row_of(int row) const {
#if EXPERTS && ROWS > 1
    return y_rows[row];
#else
    return row;
#endif
  }

  // `partials` is the first warp's [ROWS][COLUMNS]. Each further warp's lies `apart` floats after the one before.
  DEVICE void finish(const float* partials, int apart, int tile, int member, int team) const {
    for (int slice = ROWS == 1 ? member : 0; slice < COLUMNS / SLICE; slice += OWN_SLICES * (ROWS == 1 ? team : 1)) {
      const int at = slice * SLICE + threadIdx.x % 32 * 2, column = tile * COLUMNS + at;
      float2 biases[OWN_SLICES], units[OWN_SLICES];
#pragma unroll
      for (int i = 0; i < OWN_SLICES; ++i) {
        biases[i] = load<float2>(bias + within(column + i * SLICE));
        units[i] = INT8_SCALES ? load<float2>(scale_units + within(column + i * SLICE)) : float2{1, 1};
      }
#pragma unroll 1
      for (int first = ROWS == 1 ? 0 : OWN_ROWS * member; first < (ROWS == 1 ? 1 : rows); first += OWN_ROWS * team) {
        float2 added[OWN_ROWS][OWN_SLICES] = {}, sums[OWN_ROWS][OWN_SLICES];
        if (residual)
          each_own([&](int row, int i) {
            added[row][i] = load<float2>(residual + min(first + row, rows - 1) * outputs + within(column + i * SLICE));
          });
        const float* own = partials + first * COLUMNS + at;
        each_own([&](int row, int i) { sums[row][i] = load<float2>(own + row * COLUMNS + i * SLICE); });
#pragma unroll ROWS == 1 ? 4 : 1
        for (int other = 1; other < team; ++other)
          each_own([&](int row, int i) {
            const float2 partial = load<float2>(own + other * apart + row * COLUMNS + i * SLICE);
            sums[row][i] = {sums[row][i].x + partial.x, sums[row][i].y + partial.y};
          });
        each_own([&](int row, int i) {
          const float2 sum = sums[row][i];
          sums[row][i] = {biases[i].x + sum.x * units[i].x + added[row][i].x,
                          biases[i].y + sum.y * units[i].y + added[row][i].y};
        });
#pragma unroll
        for (int row = 0; row < OWN_ROWS; ++row)
          if (first + row < rows) store_row(y + row_of(first + row) * stored, column, sums[row]);
      }
    }
  }

 private:
  template <typename Visit>
  DEVICE static void each_own(Visit visit) {
#pragma unroll
    for (int at = 0; at < OWN_ROWS * OWN_SLICES; ++at) visit(at / OWN_SLICES, at % OWN_SLICES);
  }

  // Past the last pair of columns, that one is read again and never stored.
  DEVICE int within(int column) const { return min(column, outputs - 2); }

  // Stores a lane's pairs of one row, of which the first is at `column`.
  DEVICE void store_row(float* row, int column, const float2* pairs) const {
    if (glu) {
      float* const own = opaque(row + column / 2);
#pragma unroll
      for (int i = 0; i < OWN_SLICES; ++i)
        store_if(column + i * SLICE < outputs, own + i * SLICE / 2, glu_of(pairs[i].x, pairs[i].y));
      return;
    }
    float* const own = opaque(row + column);
#pragma unroll
    for (int i = 0; i < OWN_SLICES; ++i) {
      store_if(column + i * SLICE < stored, own + i * SLICE, pairs[i].x);
      store_if(column + i * SLICE + 1 < stored, own + i * SLICE + 1, pairs[i].y);
    }
  }
};
