// Gated activations as matvec.cu takes 9 to 16 rows: in FP16, with a unit for each row. Defines: ROWS.
//
// Rows that all have one choice of planes take one sweep over the matrix, in which a weight's planes are joined. Any
// others take a sweep for each plane, which loads only that plane, and in which an input that skips it is zero.
#pragma once
#include "gate.cuh"

// This is what one sweep takes for one group.
struct alignas(16) GroupOperands {
  u16 halves[ROWS][GROUP];
  // This is minus the product that codes of weight zero would give. Two rows have it twice over, as an mma's C does.
  Four<float> offsets[ROWS / 2];
};

// The gate's results lie in one block of memory. ops/linear_kernels.py has its size.
struct Gated {
  struct alignas(16) Header {
    float units[ROWS];
    int sweeps;
  };

  Header* header;
  GroupOperands* operands;  // [PLANES][groups]
  int* counts;              // [groups][ROWS]: the rows of codes that were chosen
  u32* masks;               // [PLANES][plane groups]: a bit for each row of codes that the sweep loads

  DEVICE Gated(char* memory, const Gate& gate)
      : header(reinterpret_cast<Header*>(memory)),
        operands(reinterpret_cast<GroupOperands*>(header + 1)),
        counts(reinterpret_cast<int*>(operands + PLANES * (gate.inputs / GROUP))),
        masks(reinterpret_cast<u32*>(counts + gate.inputs / GROUP * ROWS)) {}

  DEVICE int sweeps() const { return GRADED ? header->sweeps : 1; }
  DEVICE int chosen(int group, int row) const { return counts[group * ROWS + row]; }

  DEVICE Gated of_sweep(int sweep, const Gate& gate) const {
    Gated moved = *this;
    moved.operands += sweep * (gate.inputs / GROUP);
    moved.masks += sweep * gate.plane_groups();
    return moved;
  }

  // A warp starts copying one group's operands to shared memory.
  DEVICE void start_copy(GroupOperands& target, int group, int, bool) const {
    constexpr int COUNT = sizeof(GroupOperands) / 16;
    const int lane = threadIdx.x % 32;
    const uint4* source = reinterpret_cast<const uint4*>(row_at(operands, group, sizeof(GroupOperands))) + lane;
#pragma unroll
    for (int first = 0; first < COUNT; first += 32)
      copy_async_if(first + lane < COUNT, reinterpret_cast<uint4*>(&target) + first + lane, source + first);
  }
};

// Stores four inputs of one row for one sweep. `chosen` has the planes that count, as `store_masks` takes them. Eight
// neighbouring lanes have a group. A whole warp calls it, even where its places are past the last input.
DEVICE void store_four(const Gated& out, const Gate& gate, int place, int row, Four<float> x, u32 chosen) {
  float zeros[4] = {};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
#pragma unroll
    for (int plane = 0; plane < PLANES; ++plane)
      if (chosen >> (8 * plane + i) & 1) zeros[i] += zero_code(plane) * ZERO_UNIT * TOP_STEP / (1 << 2 * plane);
    if (zeros[i] == 0) x.at[i] = 0;
  }
  const uint2 packed = {pack_halves(x.at[0], x.at[1]), pack_halves(x.at[2], x.at[3])};
  const float at_zero = lane_sum<8>(low_half(packed.x) * zeros[0] + high_half(packed.x) * zeros[1] +
                                    low_half(packed.y) * zeros[2] + high_half(packed.y) * zeros[3]);
  if (place >= gate.inputs) return;
  GroupOperands& group = out.operands[u32(place) / GROUP];
  store(group.halves[row] + u32(place) % GROUP, packed);
  if (place % 16 == 0) group.offsets[row / 2].at[place % GROUP / 8 + row % 2] = -at_zero * SUBNORMAL;
}
