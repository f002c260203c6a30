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
        float2 added[OWN_ROWS][OWN_SLICES] = {}, sums[OWN_ROWS][OWN_SLICES] = {};
        if (residual)
          each_own([&](int row, int i) {
            added[row][i] = load<float2>(residual + min(first + row, rows - 1) * outputs + within(column + i * SLICE));
          });
#pragma unroll ROWS == 1 ? 4 : 1
        for (int other = 0; other < team; ++other)
          each_own([&](int row, int i) {
            const float2 partial = load<float2>(partials + other * apart + (first + row) * COLUMNS + at + i * SLICE);
            sums[row][i] = {sums[row][i].x + partial.x, sums[row][i].y + partial.y};
          });
        each_own([&](int row, int i) {
          const float2 sum = sums[row][i];
          store_pair(first + row, column + i * SLICE, biases[i].x + sum.x * units[i].x + added[row][i].x,
                     biases[i].y + sum.y * units[i].y + added[row][i].y);
        });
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

  DEVICE void store_pair(int row, int column, float first, float second) const {
    if (row >= rows || column >= outputs) return;
    row = row_of(row);
    if (glu) y[row * stored + column / 2] = glu_of(first, second);
    if (!glu && column < stored) y[row * stored + column] = first;
    if (!glu && column + 1 < stored) y[row * stored + column + 1] = second;
  }
};
