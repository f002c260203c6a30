// What the kernels share: the bundle's constants, reductions, and RMSNorm.
//
// Every sum runs in a fixed order and no float is added atomically, so results repeat exactly.
#pragma once
#include "ptx.cuh"

constexpr int GROUP = 32;  // inputs that share a scale
constexpr float ALWAYS = 1e38f;  // the threshold of a bypassed block
constexpr u32 ALL_LANES = 0xffffffffu;
constexpr float LOG2_E = 1.4426950408889634f;
constexpr float LOWEST = -1e30f;  // stands for minus infinity, but differences stay finite

constexpr float SUBNORMAL = 1.f / (1 << 24);  // a small integer, read as the bits of an FP16, is itself times this

// This is one row of the graph's `control` input. It lives on the device, so one captured graph serves every step.
struct alignas(16) RowControl {
  int slot, position, rope_position;
  int budget;  // the least keys that attention reads, beyond the forced tiles. It is negated in a routed prompt

  // Padding only fills a run, after its real rows. It has the slot and the position of the last, and writes no state.
  DEVICE bool padding() const { return rope_position < 0; }
};

DEVICE int ceil_div(int count, int size) { return (count + size - 1) / size; }

// A run of a prompt's ungated rows has negative thresholds. They skip as little as 0 does, and allow products in INT8.
DEVICE bool is_prompt(const float* threshold) { return threshold[0] < 0; }

DEVICE float sigmoid(float x) { return fast_inverse(1 + fast_exp2(-LOG2_E * x)); }

template <typename T>
DEVICE T load(const void* address) {
  return *reinterpret_cast<const T*>(address);
}

template <typename T>
DEVICE void store(void* address, T value) {
  *reinterpret_cast<T*>(address) = value;
}

DEVICE float low_half(u32 pair) { return half_to_float(pair & 0xffff); }
DEVICE float high_half(u32 pair) { return half_to_float(pair >> 16); }

// Converts four bytes to four FP16 values. Each byte holds its value plus 128. A byte placed under the high
// byte of FP16 1024 makes the number 1024 + byte, so one subtraction finishes the conversion.
DEVICE uint2 bytes_to_halves(u32 bytes) {
  constexpr u32 HIGH_BYTES = 0x64646464, ONE = 0x3c003c00, MINUS_1152 = 0xe480e480;
  return {fma_halves(__byte_perm(bytes, HIGH_BYTES, 0x4140), ONE, MINUS_1152),
          fma_halves(__byte_perm(bytes, HIGH_BYTES, 0x4342), ONE, MINUS_1152)};
}

// Rounds two values times a factor to INT8, as the low two bytes of the result. They must then lie within its range.
DEVICE u32 two_bytes(float low, float high, float factor) {
  constexpr float ROUNDS = 3 << 22;  // a float of this size has a whole number in its low bits
  return __byte_perm(__float_as_uint(fmaf(low, factor, ROUNDS)), __float_as_uint(fmaf(high, factor, ROUNDS)), 0x40);
}

// Tells the compiler that every lane holds this value, so that branches on it need no reconvergence.
DEVICE int uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }

// These reduce over aligned runs of LANES lanes, and give every lane of a run the result.
template <int LANES = 32, typename T>
DEVICE T lane_sum(T value) {
#pragma unroll
  for (int step = LANES / 2; step; step /= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
  return value;
}

template <int LANES = 32>
DEVICE float lane_max(float value) {
#pragma unroll
  for (int step = LANES / 2; step; step /= 2) value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, step));
  return value;
}

// Within each aligned run of COUNT lanes, lane i gets the sum of the lanes' values[i].
template <int COUNT>
DEVICE float crossed_sum(float (&values)[COUNT]) {
  if constexpr (COUNT == 1) {
    return values[0];
  } else {
    const bool upper = threadIdx.x & COUNT / 2;
    float halves[COUNT / 2];
#pragma unroll
    for (int i = 0; i < COUNT / 2; ++i) {
      const float low = values[i], high = values[i + COUNT / 2];
      halves[i] = (upper ? high : low) + __shfl_xor_sync(ALL_LANES, upper ? low : high, COUNT / 2);
    }
    return crossed_sum(halves);
  }
}

// Returns the sum over this lane and all before it.
DEVICE u32 lane_prefix_sum(u32 value) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const u32 earlier = __shfl_up_sync(ALL_LANES, value, step);
    if (threadIdx.x % 32 >= step) value += earlier;
  }
  return value;
}

// Hands one value from each warp to every warp: lane w gets warp w's, and spare lanes get `spare`.
template <typename T>
DEVICE T across_warps(T value, T spare) {
  __shared__ T slots[32];
  const int lane = threadIdx.x % 32;
  __syncthreads();  // an earlier call may still be reading
  if (lane == 0) slots[threadIdx.x / 32] = value;
  __syncthreads();
  return lane < blockDim.x / 32 ? slots[lane] : spare;
}

DEVICE float block_sum(float value) { return lane_sum(across_warps(lane_sum(value), 0.f)); }
DEVICE float block_max(float value) { return lane_max(across_warps(lane_max(value), LOWEST)); }

struct Scan {
  u32 before, total;  // the sums over the block's earlier threads, and over all of them
};

DEVICE Scan block_scan(u32 value) {
  const u32 within = lane_prefix_sum(value), by_warp = across_warps(__shfl_sync(ALL_LANES, within, 31), 0u);
  const u32 earlier = __reduce_add_sync(ALL_LANES, threadIdx.x % 32 < threadIdx.x / 32 ? by_warp : 0);
  return {earlier + within - value, __reduce_add_sync(ALL_LANES, by_warp)};
}

// Returns true in the last of `blocks` blocks to get here, which may then read what the others wrote,
// through __ldcg. The ticket must start at zero.
DEVICE bool last_block_to_arrive(int* ticket, int blocks) {
  __syncthreads();
  bool last = blocks == 1;
  if (threadIdx.x == 0 && !last) {  // the barriers extend this thread's fences to its block
    __threadfence();
    last = atomicAdd(ticket, 1) + 1 == blocks;
    __threadfence();
  }
  return __syncthreads_or(last);
}

// The whole block computes 1 / RMS of a row.
DEVICE float inverse_rms(const float* x, int size, float epsilon) {
  float squares = 0;
  for (int i = 4 * threadIdx.x; i < size; i += 4 * blockDim.x) {
    const float4 v = load<float4>(x + i);
    squares += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
  }
  return rsqrtf(block_sum(squares) / size + epsilon);
}

// Returns the factor that brings a run of activations into FP16's range, however large or small they are.
DEVICE float half_range_factor(float largest) { return 1024.f / fmaxf(largest, 1e-20f); }
