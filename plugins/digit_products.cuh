// These are matvec.cu's products for up to 8 rows, each of which may have its own choice of planes.
//
// One INT8 mma takes 16 outputs of one plane of a group. Codes are its A as they are, but for a mask. Its B has four
// slots, each of which is a row's low and high digits. A lone row fills the slots with four groups, so it applies
// scales a quarter as often. Those groups make a pass.
//
// The products are exact. So a row of codes that was not loaded may hold anything, since its digits are zero.
#pragma once
#include "digits.cuh"
#include "stream.cuh"

constexpr int SETS = ROWS == 8 ? 2 : 1;  // of four slots

// In lane (g, t), products[j] is for code j of the bytes 2g and 2g + 1 of a piece, in slot t. Each byte has the product
// with the low digits and then the one with the high digits. A code stays in its place within the byte, and the last
// one is not even masked: its products are those of the whole byte.
typedef u32 Products[FIELDS][4];

DEVICE void start(Products& products, int offset) {
  constexpr u32 EVERY_FIELD = 255 / ((1 << CODE_BITS) - 1);
#pragma unroll
  for (int j = 0; j < FIELDS; ++j) {
    products[j][0] = products[j][2] = j == FIELDS - 1 ? offset * EVERY_FIELD : u32(offset) << CODE_BITS * j;
    products[j][1] = products[j][3] = 0;
  }
}

// Adds one plane of one piece. Lane (g, t) has the inputs 8t to 8t + 7 in `digits`.
DEVICE void multiply(Products (&products)[SETS], const Stage& stage, int plane, int piece,
                     const uint2 (&digits)[SETS]) {
  u32 words[4];
  load_codes(words, stage, plane, piece);
  const u32 a[4] = {__byte_perm(words[0], words[1], 0x6420), __byte_perm(words[0], words[1], 0x7531),
                    __byte_perm(words[2], words[3], 0x6420), __byte_perm(words[2], words[3], 0x7531)};
#pragma unroll
  for (int j = 0; j < FIELDS; ++j) {
    const u32 field = j == FIELDS - 1 ? ~0u : 0x01010101u * ((1 << CODE_BITS) - 1) << CODE_BITS * j;
#pragma unroll
    for (int set = 0; set < SETS; ++set)
      mma_bytes(products[set][j], a[0] & field, a[1] & field, a[2] & field, a[3] & field, digits[set].x, digits[set].y);
  }
}

// Each sum is left too large by its code's place within the byte.
DEVICE void add_scaled(float (&sums)[OWN], const Products& products, const OwnScales& scales, float unit) {
#pragma unroll
  for (int byte = 0; byte < 2; ++byte) {
    u32 lower_fields = 0;
#pragma unroll
    for (int j = 0; j < FIELDS; ++j) {
      const u32 joined = products[j][2 * byte] + 256 * products[j][2 * byte + 1];
      const int product = j == FIELDS - 1 ? joined - lower_fields : joined;
      lower_fields += joined;
      sums[FIELDS * byte + j] += product * scale_times(scales, FIELDS * byte + j, unit);
    }
  }
}

typedef float Sums[SETS][PIECES][OWN];

#if ROWS == 1
DEVICE void add_pass(Sums& sums, Stream& stream, const Matrix& matrix, const Gated& gated, int first) {
  const int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4, end = min(first + PASS, matrix.groups);
  const GroupSummary summary = first + t < end ? gated.summaries[first + t] : GroupSummary{};
  Products products[PIECES][SETS];
  OwnScales scales[PIECES] = {};
#pragma unroll
  for (int piece = 0; piece < PIECES; ++piece) start(products[piece][0], summary.offset);
#pragma unroll 1
  for (int group = first; group < end; ++group) {
    const Stage& stage = stream.next();
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece)
      if (group == first + t) load_scales(scales[piece], stage, piece);
#pragma unroll
    for (int plane = 0; plane < PLANES; ++plane) {
      if (plane == 2 && group >= matrix.fine_groups) break;
      const uint2* own = reinterpret_cast<const uint2*>(gated.digits + plane * matrix.groups + group) + lane % 8;
      const uint2 digits[SETS] = {group == first + g / 2 ? *own : uint2{}};
#pragma unroll
      for (int piece = 0; piece < PIECES; ++piece) multiply(products[piece], stage, plane, piece, digits);
    }
  }
#pragma unroll
  for (int piece = 0; piece < PIECES; ++piece)
    add_scaled(sums[0][piece], products[piece][0], scales[piece], summary.unit);
}

// The whole block gates the row. A thread loads for a few turns at a time, so that it waits once for them all.
DEVICE void gate_row(const Gated& out, const Gate& gate, const float* x, float epsilon, float threshold) {
  constexpr int TURNS = COLUMNS == 256 ? 4 : 2;
  const int turn = 4 * blockDim.x;
  float rms_scale = 1;
  for (int done = 0; done < gate.inputs; done += TURNS * turn) {
    const int first = done + 4 * threadIdx.x;
    GateOperands own[TURNS];
    Four<float> values[TURNS];
#pragma unroll
    for (int i = 0; i < TURNS; ++i)
      if (done + i * turn < gate.inputs) own[i] = gate.operands(min(first + i * turn, gate.inputs - 4));
#pragma unroll
    for (int i = 0; i < TURNS; ++i)
      if (done + i * turn < gate.inputs) values[i] = own[i].gather(x);
    if (gate.norm && !done) rms_scale = inverse_rms(x, gate.inputs, epsilon);
#pragma unroll
    for (int i = 0; i < TURNS; ++i) {
      const int place = first + i * turn;
      if (uniform(place) >= gate.inputs) break;
      const Four<float> centred = own[i].centred(values[i], rms_scale);
      gate.store_masks(out.masks, place, gate_four(out, gate, own[i], place, 0, centred, centred, threshold));
    }
  }
}
#else
template <bool FINE>
DEVICE void reweigh(Sums&) {}  // a level is worth the same in every group

template <bool FINE>
DEVICE void add_group(Sums& sums, const Stage& stage) {
  constexpr int STORED_PLANES = FINE ? 3 : GRADED ? 2 : 1;
  const int lane = threadIdx.x % 32;
  uint2 digits[STORED_PLANES][SETS];
  GroupSummary summaries[SETS];
#pragma unroll
  for (int set = 0; set < SETS; ++set) {
    summaries[set] = stage.operands.summaries[4 * set + lane % 4];
#pragma unroll
    for (int plane = 0; plane < STORED_PLANES; ++plane)
      digits[plane][set] = reinterpret_cast<const uint2*>(stage.operands.digits[plane] + 4 * set)[lane];
  }
#pragma unroll
  for (int piece = 0; piece < PIECES; ++piece) {
    Products products[SETS];
    OwnScales scales;
    load_scales(scales, stage, piece);
#pragma unroll
    for (int set = 0; set < SETS; ++set) start(products[set], summaries[set].offset);
#pragma unroll
    for (int plane = 0; plane < STORED_PLANES; ++plane) multiply(products, stage, plane, piece, digits[plane]);
#pragma unroll
    for (int set = 0; set < SETS; ++set) add_scaled(sums[set][piece], products[set], scales, summaries[set].unit);
  }
}
#endif

// Leaves a warp's sums as [ROWS][COLUMNS].
DEVICE void store_partial(float* partial, const Sums& sums, const Gated&) {
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
#pragma unroll
  for (int i = 0; i < SETS * PIECES * OWN; i += 4) {
    const int set = i / OWN / PIECES, piece = i / OWN % PIECES, first = i % OWN;
    float* at = partial + piece * PIECE_COLUMNS + g * OWN + first;
    float four[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) four[j] = sums[set][piece][first + j] / (1 << CODE_BITS * (j % FIELDS));
    if (ROWS == 1) at[t] = crossed_sum(four);
    if (ROWS > 1) store(at + (4 * set + t) * COLUMNS, float4{four[0], four[1], four[2], four[3]});
  }
}
