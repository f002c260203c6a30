// The weights' scales, in either of the types that description/weights.py defines. Defines: INT8_SCALES.
//
// An INT8 scale is a multiple of its output's unit. The kernels multiply by that unit last, once for each output.
#pragma once
#include "common.cuh"

#if INT8_SCALES
typedef signed char Scale;
typedef u32 FourScales;

DEVICE uint2 as_halves(FourScales four) { return bytes_to_halves(four ^ 0x80808080); }

DEVICE float scale_at(const u32* words, int index) { return Scale(words[index / 4] >> 8 * (index % 4)); }

// Returns one of some packed scales, times a power of two. A byte in the low bits of the float 2^23 adds itself to it.
DEVICE float scale_times(const u32* words, int index, float power) {
  const float biased = __uint_as_float(__byte_perm(words[index / 4] ^ 0x80808080, 0x4b000000, 0x7440 + index % 4));
  return fmaf(biased, power, -((1 << 23) + 128) * power);
}
#else
typedef u16 Scale;
typedef uint2 FourScales;

DEVICE uint2 as_halves(FourScales four) { return four; }

DEVICE float scale_at(const u32* words, int index) { return half_to_float(words[index / 2] >> 16 * (index % 2)); }
DEVICE float scale_times(const u32* words, int index, float power) { return scale_at(words, index) * power; }
#endif
