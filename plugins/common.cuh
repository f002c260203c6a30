// What the kernels share: the bundle's constants, reductions, and RMSNorm.
//
// Every sum runs in a fixed order and no float is added atomically, so results repeat exactly.
#pragma once
#include "ptx.cuh"

constexpr int GROUP = 32;  // inputs that share an INT4 scale
constexpr int TILE = 8;    // keys that the router takes or leaves together
constexpr int FORCED_TILES = 3;
constexpr int RANK = 16;  // INT8 values in a key's sketch
constexpr int POOL = 4;   // keys that the pooled router averages into one sketch
constexpr u32 ALL_LANES = 0xffffffffu;
constexpr float LOG2_E = 1.4426950408889634f;
constexpr float LOWEST = -1e30f;  // stands for minus infinity, but differences stay finite

// The graph's `control` input. It lives on the device, so one captured graph serves every step.
struct Control {
  int position;     // of the first row
  int sparse_from;  // the first position to gate and to route
  int budget;       // keys that attention reads, beyond the forced tiles

  DEVICE bool sparse() const { return position >= sparse_from; }
  DEVICE int tiles() const { return position / TILE + 1; }
  DEVICE int tiles_to_read() const { return sparse() ? min(tiles(), budget / TILE + FORCED_TILES) : tiles(); }
};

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

// Reductions over aligned runs of LANES lanes. Each lane gets the result.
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

// The sum over this lane and all before it.
DEVICE int lane_prefix_sum(int value) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const int earlier = __shfl_up_sync(ALL_LANES, value, step);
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

// True in the last of gridDim.x blocks to get here, which may then read what the others wrote
// (through __ldcg). The ticket starts at zero.
DEVICE bool last_block_to_arrive(int* ticket) {
  __shared__ int arrivals;
  __threadfence();
  __syncthreads();
  if (threadIdx.x == 0) arrivals = atomicAdd(ticket, 1) + 1;
  __syncthreads();
  __threadfence();
  return arrivals == gridDim.x;
}

// 1 / RMS of a row, computed by the whole block.
DEVICE float inverse_rms(const float* x, int size, float epsilon) {
  float squares = 0;
  for (int i = 4 * threadIdx.x; i < size; i += 4 * blockDim.x) {
    const float4 v = load<float4>(x + i);
    squares += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
  }
  return rsqrtf(block_sum(squares) / size + epsilon);
}

// Inputs i to i + 3 of a projection: normalised if there is a norm, and then centred.
DEVICE float4 centred_inputs(const float* x, const float* norm, float rms_scale, const float* mean, int i) {
  float4 v = load<float4>(x + i);
  const float4 m = load<float4>(mean + i);
  if (norm) {
    const float4 w = load<float4>(norm + i);
    v = {v.x * rms_scale * w.x, v.y * rms_scale * w.y, v.z * rms_scale * w.z, v.w * rms_scale * w.w};
  }
  return {v.x - m.x, v.y - m.y, v.z - m.z, v.w - m.w};
}

// The factor that brings a run of activations into FP16's range, however large or small they are.
DEVICE float half_range_factor(float largest) { return 1024.f / fmaxf(largest, 1e-20f); }

DEVICE float swiglu_of(float gate, float up) { return gate / (1.f + fast_exp2(-LOG2_E * gate)) * up; }
