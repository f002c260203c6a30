// SparseAttention's first step: RoPE, the cache write, and the router's projections.
// One block for each row and KV head. Defines: HEAD_SIZE, GROUP_HEADS (query heads per KV head), POOLED.
#include "common.cuh"

// Beyond FP16's range a value saturates, so the cache never holds an infinity.
DEVICE u32 saturated_halves(float first, float second) {
  constexpr float LARGEST = 65504.f;
  return pack_halves(fminf(fmaxf(first, -LARGEST), LARGEST), fminf(fmaxf(second, -LARGEST), LARGEST));
}

DEVICE signed char to_int8(float value) { return fminf(fmaxf(rintf(value), -127.f), 127.f); }

// `queries` and `probe_steps` are scaled so that their scores are base-2 logits. The probes, the
// router's INT8 queries, are made for a decode step only.
extern "C" __global__ void append(const float* __restrict__ qkv, const Control* __restrict__ control,
                                  const float* __restrict__ frequencies, const float* __restrict__ head_norms,
                                  float epsilon, const float* __restrict__ router_query,
                                  const float* __restrict__ router_key, const float* __restrict__ router_bias,
                                  u32* keys, u32* values, signed char* sketches, u32* queries, signed char* probes,
                                  float* probe_steps, int* tickets, int capacity) {
  constexpr int PAIRS = HEAD_SIZE / 2;
  __shared__ float rotated[1 + GROUP_HEADS][HEAD_SIZE];  // the key, then the queries
  const int kv = blockIdx.y, kv_heads = gridDim.y, heads = kv_heads * GROUP_HEADS, first_head = kv * GROUP_HEADS;
  const size_t row = blockIdx.x, position = control->position + row, cached = size_t(kv) * capacity + position;
  qkv += row * (heads + 2 * kv_heads) * HEAD_SIZE;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = blockDim.x / 32;
  auto source_of = [&](int vector) { return qkv + (vector ? first_head + vector - 1 : heads + kv) * HEAD_SIZE; };

  __shared__ float rms_scales[1 + GROUP_HEADS];
  if (epsilon) {
    for (int vector = warp; vector <= GROUP_HEADS; vector += warps) {
      float squares = 0;
      for (int i = lane; i < HEAD_SIZE; i += 32) squares += source_of(vector)[i] * source_of(vector)[i];
      squares = lane_sum(squares);
      if (lane == 0) rms_scales[vector] = rsqrtf(squares / HEAD_SIZE + epsilon);
    }
    __syncthreads();
  }

  for (int i = threadIdx.x; i < (2 + GROUP_HEADS) * PAIRS; i += blockDim.x) {
    const int vector = i / PAIRS, pair = i % PAIRS;
    if (vector > GROUP_HEADS) {
      const float2 value = load<float2>(qkv + (heads + kv_heads + kv) * HEAD_SIZE + 2 * pair);
      values[cached * PAIRS + pair] = saturated_halves(value.x, value.y);
      continue;
    }
    const float* source = source_of(vector);
    float low = source[pair], high = source[pair + PAIRS];
    if (epsilon) {
      const float* norm = head_norms + (vector ? 0 : HEAD_SIZE);
      low *= rms_scales[vector] * norm[pair], high *= rms_scales[vector] * norm[pair + PAIRS];
    }
    float sine, cosine;
    sincosf(position * frequencies[pair], &sine, &cosine);
    rotated[vector][pair] = low * cosine - high * sine;
    rotated[vector][pair + PAIRS] = high * cosine + low * sine;
  }
  __syncthreads();

  for (int i = threadIdx.x; i < (1 + GROUP_HEADS) * PAIRS; i += blockDim.x) {
    const int vector = i / PAIRS, pair = i % PAIRS;
    const float scale = vector ? LOG2_E * rsqrtf(HEAD_SIZE) : 1.f;
    u32* target = vector ? queries + (row * heads + first_head + vector - 1) * PAIRS : keys + cached * PAIRS;
    target[pair] = saturated_halves(rotated[vector][2 * pair] * scale, rotated[vector][2 * pair + 1] * scale);
  }

  const bool decoding = gridDim.x == 1;
#if POOLED
  for (int head = first_head + warp; decoding && head < first_head + GROUP_HEADS; head += warps) {
    auto probe = [&](int i) { return rotated[1 + head - first_head][i] * router_query[head * HEAD_SIZE + i]; };
    float largest = 1e-30f;
    for (int i = lane; i < HEAD_SIZE; i += 32) largest = fmaxf(largest, fabsf(probe(i)));
    const float step = lane_max(largest) / 127;
    for (int i = lane; i < HEAD_SIZE; i += 32) probes[head * HEAD_SIZE + i] = to_int8(probe(i) / step);
    if (lane == 0) probe_steps[head] = step * LOG2_E;
  }
#else
  // A warp projects one vector: each half of it sums alternate channels for the 16 axes.
  for (int vector = warp; vector <= (decoding ? GROUP_HEADS : 0); vector += warps) {
    const int head = first_head + vector - 1;
    const float* matrix = vector ? router_query + head * HEAD_SIZE * RANK : router_key + kv * HEAD_SIZE * RANK;
    float sum = 0;
#pragma unroll
    for (int i = 0; i < PAIRS; ++i) sum += rotated[vector][2 * i + lane / RANK] * matrix[32 * i + lane];
    sum += __shfl_xor_sync(ALL_LANES, sum, RANK);
    const float step = fmaxf(lane_max<RANK>(fabsf(sum)), 1e-30f) / 127;
    if (lane >= RANK) continue;
    if (vector == 0) {
      sketches[cached * RANK + lane] = to_int8(sum + router_bias[kv * RANK + lane]);
    } else {
      probes[head * RANK + lane] = to_int8(sum / step);
      if (lane == 0) probe_steps[head] = step * LOG2_E;
    }
  }
#endif
  if (decoding && threadIdx.x < 2) tickets[2 * kv + threadIdx.x] = 0;  // for route.cu and attend.cu
}

// The pooled router's sketch, written by the last of its four keys. One thread for each channel.
extern "C" __global__ void pool(const Control* __restrict__ control, const u16* __restrict__ keys,
                                const float* __restrict__ router_key, const float* __restrict__ router_bias,
                                signed char* sketches, int capacity) {
  const int kv = blockIdx.y, position = control->position + blockIdx.x, weight = kv * HEAD_SIZE + threadIdx.x;
  if (position % POOL != POOL - 1 || threadIdx.x >= HEAD_SIZE) return;
  const size_t first = size_t(kv) * capacity + position - (POOL - 1);
  float sum = 0;
  for (int i = 0; i < POOL; ++i) sum += half_to_float(keys[(first + i) * HEAD_SIZE + threadIdx.x]);
  sketches[first * (HEAD_SIZE / POOL) + threadIdx.x] = to_int8(sum / POOL * router_key[weight] + router_bias[weight]);
}
