// A matrix's codes, in either of the formats that description/weights.py defines. Defines: GRADED.
//
// The gate chooses rows of codes. A plain matrix has one of 4 bits for each input. A graded one has up to three of
// 2 bits, in planes that are each worth a quarter of the one before. Only the first `fine` inputs have the third.
#pragma once
#include "common.cuh"

constexpr int PLANES = GRADED ? 3 : 1;
constexpr int CODE_BITS = GRADED ? 2 : 4;
constexpr int FIELDS = 8 / CODE_BITS;         // codes in a byte
constexpr int PIECE_COLUMNS = 16 * FIELDS;    // outputs in a piece of 16 bytes, which is what a thread copies
constexpr int RUN = 4;                        // in `codes`, the first two planes take turns in runs of so many pieces
constexpr float TOP_STEP = GRADED ? 4 : 1;    // what a code of the first plane counts for, in units of its scale
constexpr float ZERO_UNIT = GRADED ? 0.125 : 8;

// Returns the code that would stand for a weight of zero, as a multiple of ZERO_UNIT.
DEVICE constexpr int zero_code(int plane) { return !GRADED ? 1 : plane ? 12 : 13; }

DEVICE int pieces_in_row(int outputs) { return ceil_div(outputs, PIECE_COLUMNS); }

// Returns the bytes from one input to the next in `codes`.
DEVICE u32 codes_stride(int outputs) { return (GRADED ? 32 : 16) * pieces_in_row(outputs); }

// Returns where a piece lies within its input's bytes. Past the last piece, that one is read again and never stored.
DEVICE int piece_offset(int plane, int piece, int outputs) {
  const int pieces = pieces_in_row(outputs), at = min(piece, pieces - 1), run_start = at / RUN * RUN;
  if (!GRADED || plane == 2) return 16 * at;
  return 16 * (run_start + plane * min(RUN, pieces - run_start) + at);
}
