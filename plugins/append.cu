// SparseAttention's first step: RoPE, the cache write, and the router's projections.
// One block for each row and KV head: a warp for each query, then one for the key and one for the value.
// Defines: HEAD_SIZE, GROUP_HEADS (query heads per KV head), POOLED.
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
  constexpr int PAIRS = HEAD_SIZE / 2, TURNS = (PAIRS + 31) / 32;
  const int lane = threadIdx.x % 32, vector = threadIdx.x / 32, kv = blockIdx.y, kv_heads = gridDim.y;
  const int heads = kv_heads * GROUP_HEADS, head = kv * GROUP_HEADS + vector;
  const bool decoding = gridDim.x == 1, is_query = vector < GROUP_HEADS;
  const size_t row = blockIdx.x, position = control->position + row, cached = size_t(kv) * capacity + position;
  const int in_row = is_query ? head : heads + (vector - GROUP_HEADS) * kv_heads + kv;
  qkv += (row * (heads + 2 * kv_heads) + in_row) * HEAD_SIZE;
  if (vector > GROUP_HEADS) {
    for (int pair = lane; pair < PAIRS; pair += 32)
      values[cached * PAIRS + pair] = saturated_halves(qkv[2 * pair], qkv[2 * pair + 1]);
    if (decoding && lane < 2) tickets[2 * kv + lane] = 0;  // for route.cu and attend.cu
    return;
  }

#if !POOLED
  // Each half of the warp sums alternate channels for the 16 axes. These loads are waited for last.
  const float* matrix = (is_query ? router_query : router_key) + (is_query ? head : kv) * HEAD_SIZE * RANK;
  float projection[PAIRS];
#pragma unroll
  for (int i = 0; i < PAIRS; ++i) projection[i] = decoding || !is_query ? matrix[32 * i + lane] : 0.f;
  const float offset = router_bias[kv * RANK + lane % RANK];
#endif

  float low[TURNS], high[TURNS], angle[TURNS], squares = 0;
#pragma unroll
  for (int i = 0; i < TURNS; ++i) {
    const int pair = min(32 * i + lane, PAIRS - 1);
    low[i] = qkv[pair], high[i] = qkv[pair + PAIRS], angle[i] = position * frequencies[pair];
    if (32 * i + lane < PAIRS) squares += low[i] * low[i] + high[i] * high[i];
  }
  const float rms_scale = epsilon ? rsqrtf(lane_sum(squares) / HEAD_SIZE + epsilon) : 1.f;
  __shared__ float vectors[GROUP_HEADS + 1][HEAD_SIZE];
  float* rotated = vectors[vector];
#pragma unroll
  for (int i = 0, pair = lane; i < TURNS; ++i, pair += 32) {
    if (pair >= PAIRS) break;
    const float* norm = head_norms + (is_query ? 0 : HEAD_SIZE);
    if (epsilon) low[i] *= rms_scale * norm[pair], high[i] *= rms_scale * norm[pair + PAIRS];
    float sine, cosine;
    sincosf(angle[i], &sine, &cosine);
    rotated[pair] = low[i] * cosine - high[i] * sine;
    rotated[pair + PAIRS] = high[i] * cosine + low[i] * sine;
  }
  __syncwarp();

  const float scale = is_query ? LOG2_E * rsqrtf(HEAD_SIZE) : 1.f;
  u32* target = is_query ? queries + (row * heads + head) * PAIRS : keys + cached * PAIRS;
  for (int pair = lane; pair < PAIRS; pair += 32)
    target[pair] = saturated_halves(rotated[2 * pair] * scale, rotated[2 * pair + 1] * scale);
  if (is_query ? !decoding : POOLED) return;

#if POOLED
  auto probe = [&](int i) { return rotated[i] * router_query[head * HEAD_SIZE + i]; };
  float largest = 1e-30f;
  for (int i = lane; i < HEAD_SIZE; i += 32) largest = fmaxf(largest, fabsf(probe(i)));
  const float step = lane_max(largest) / 127;
  for (int i = lane; i < HEAD_SIZE; i += 32) probes[head * HEAD_SIZE + i] = to_int8(probe(i) / step);
#else
  float sum = 0;
#pragma unroll
  for (int i = 0; i < PAIRS; ++i) sum += rotated[2 * i + lane / RANK] * projection[i];
  sum += __shfl_xor_sync(ALL_LANES, sum, RANK);
  const float step = fmaxf(lane_max<RANK>(fabsf(sum)), 1e-30f) / 127;
  if (lane < RANK && is_query) probes[head * RANK + lane] = to_int8(sum / step);
  if (lane < RANK && !is_query) sketches[cached * RANK + lane] = to_int8(sum + offset);
#endif
  if (lane == 0 && is_query) probe_steps[head] = step * LOG2_E;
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
