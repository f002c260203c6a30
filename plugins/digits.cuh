// Gated activations as matvec.cu takes up to 8 rows: integers of 15 bits, in two signed bytes each. Defines: ROWS.
//
// Each group of inputs has its own unit, so its largest value keeps 14 bits however large the other groups' are.
#pragma once
#include "gate.cuh"

// This is one row's inputs to one plane of a group, times the plane's worth. An input that skips the plane is zero.
struct alignas(16) Digits {
  signed char low[GROUP], high[GROUP];
};

struct alignas(16) GroupSummary {
  float unit;  // of the products. It is a power of two
  int offset;  // minus the product that codes of weight zero would give
  int chosen;  // rows of codes
};

// This is what the products of several rows take for one group.
struct GroupOperands {
  Digits digits[PLANES][ROWS];
  GroupSummary summaries[ROWS];
};

// The gate's results lie in one block of memory. ops/linear_kernels.py has its size.
struct Gated {
  Digits* digits;           // [plane groups][ROWS]
  GroupSummary* summaries;  // [groups][ROWS]
  u32* masks;               // [plane groups]: a bit for each row of codes that any row of activations chose

  DEVICE Gated(char* memory, const Gate& gate)
      : digits(reinterpret_cast<Digits*>(memory)),
        summaries(reinterpret_cast<GroupSummary*>(digits + gate.plane_groups() * ROWS)),
        masks(reinterpret_cast<u32*>(summaries + gate.inputs / GROUP * ROWS)) {}

  // Returns its size, rounded up so that another can follow.
  DEVICE static size_t bytes(int inputs, int fine) {
    const int groups = ((GRADED ? 2 : 1) * inputs + fine) / GROUP;
    return ROWS * (groups * sizeof(Digits) + inputs / GROUP * sizeof(GroupSummary)) + ceil_div(groups, 4) * 16;
  }

  DEVICE int sweeps() const { return 1; }
  DEVICE Gated of_sweep(int, const Gate&) const { return *this; }
  DEVICE int chosen(int group, int row) const { return summaries[group * ROWS + row].chosen; }

  // A warp starts copying one group's operands to shared memory.
  DEVICE void start_copy(GroupOperands& target, int group, int groups, bool is_fine) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int plane = 0; plane < PLANES; ++plane) {
      const uint4* source = reinterpret_cast<const uint4*>(digits + (plane * groups + group) * ROWS);
      const bool wanted = lane < 4 * ROWS && (plane < 2 || is_fine);
      copy_async_if(wanted, reinterpret_cast<uint4*>(target.digits[plane]) + lane, source + lane);
    }
    copy_async_if(lane < ROWS, target.summaries + lane, summaries + group * ROWS + lane);
  }
};

// Gates four inputs of one row by their `sizes`, and returns their choice as `store_masks` takes it. Eight neighbouring
// lanes have a group. A whole warp calls it, even where its places are past the last input.
DEVICE u32 gate_four(const Gated& out, const Gate& gate, const GateOperands& own, int place, int row, Four<float> x,
                     Four<float> sizes, float threshold) {
  constexpr u32 EXPONENT = 0x7f800000, SMALLEST = 27 << 23, TOP_BIT = 13;
  // Adding this rounds to an integer, whose high digit is then the float's second byte. Its first is the low one + 128.
  constexpr float ROUNDER = (3 << 22) + 128;
  float kept[PLANES][4];
  u32 chosen = 0, largest = SMALLEST;
#pragma unroll
  for (int plane = 0; plane < PLANES; ++plane)
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const bool reads = own.reads(plane, i, sizes.at[i], threshold);
      kept[plane][i] = reads ? x.at[i] : 0.f;
      chosen += reads << (8 * plane + i);
      if (plane == 0) largest = max(largest, __float_as_uint(x.at[i]) & EXPONENT);
    }
#pragma unroll
  for (int step = 1; step < 8; step *= 2) largest = max(largest, __shfl_xor_sync(ALL_LANES, largest, step));

  const bool exists = place < gate.inputs;
  const u32 groups = u32(gate.inputs) / GROUP, group = u32(place) / GROUP, within = u32(place) % GROUP;
  float factor = __uint_as_float(((254 + TOP_BIT) << 23) - largest);
  u32 at_zero = 0;
#pragma unroll
  for (int plane = 0; plane < PLANES; ++plane, factor /= 4) {
    u32 bits[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) bits[i] = __float_as_uint(fmaf(kept[plane][i], factor, ROUNDER));
    at_zero += (bits[0] + bits[1] + bits[2] + bits[3] - 4 * __float_as_uint(ROUNDER)) * zero_code(plane);
    const u32 early = __byte_perm(bits[0], bits[1], 0x5140), late = __byte_perm(bits[2], bits[3], 0x5140);
    if (exists && own.has(plane)) {
      Digits& digits = out.digits[(plane * groups + group) * ROWS + row];
      store(digits.low + within, __byte_perm(early, late, 0x5410) ^ 0x80808080);
      store(digits.high + within, __byte_perm(early, late, 0x7632));
    }
  }
  const int both = lane_sum<8>(128 * at_zero + __popc(chosen));  // one sum for two, since a group has 96 rows at most
  const int offset = -__float2int_rn((both >> 7) * ZERO_UNIT);
  const float unit = __uint_as_float(largest) * (TOP_STEP / (1 << TOP_BIT));  // infinite if any input is not finite
  if (exists && within == 0) out.summaries[group * ROWS + row] = {unit, offset, both & 127};
  return chosen;
}
