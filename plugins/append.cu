// SparseAttention begins here, with RoPE, the cache write and the router's projections. A warp takes one vector of
// one row. A KV head's vectors are its queries, its key and its value. A block takes the same one in a few rows, so that
// its warps finish together. Defines: those of cache.cuh, HEAD_NORMS, ROPE_AXES and WRITES, which is 0 for SharedAttention.
#include "cache.cuh"

constexpr int VECTORS = GROUP_HEADS + 2;
constexpr int MOST_WARPS = 4;

DEVICE int to_int8(float value) { return fminf(fmaxf(rintf(value), -127.f), 127.f); }

DEVICE void store_halves(u32* target, const float* vector, float factor) {
  for (int pair = threadIdx.x % 32; pair < PAIRS; pair += 32)
    target[pair] = pack_halves(saturated(vector[2 * pair] * factor), saturated(vector[2 * pair + 1] * factor));
}

// A warp writes one key or one value to the cache.
DEVICE void store_cached(u32* target, u16* scale_target, const float* vector, float factor = 1.f) {
  if (!INT8_CACHE) return store_halves(target, vector, factor);
  const int lane = threadIdx.x % 32;
  float largest = 0;
  for (int i = lane; i < HEAD_SIZE; i += 32) largest = fmaxf(largest, fabsf(saturated(vector[i] * factor)));
  const u16 scale = pack_halves(fmaxf(lane_max(largest) / 127, SUBNORMAL), 0);
  if (lane == 0) *scale_target = scale;
  for (int word = lane; word < CACHED_WORDS; word += 32) {
    u32 bytes = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) bytes |= u32(to_int8(vector[4 * word + i] * factor / half_to_float(scale)) + 128) << 8 * i;
    target[word] = bytes;
  }
}

// A probe is the router's INT8 query. `queries` and `probe_steps` are scaled so that their scores are base-2 logits.
extern "C" __global__ void append(const float* __restrict__ qkv, const Control* __restrict__ control,
                                  const float* __restrict__ frequencies, const float* __restrict__ rope_offsets,
                                  const float* __restrict__ rope_axes, const float* __restrict__ head_norms,
                                  float epsilon, const float* __restrict__ router_query,
                                  const float* __restrict__ router_key, const float* __restrict__ router_bias,
                                  u32* keys, u32* values, u16* cache_scales, signed char* sketches, u32* queries,
                                  signed char* probes, float* probe_steps, int* tickets, int rows, int capacity,
                                  int width) {
  constexpr int TURNS = (PAIRS + 31) / 32;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, vector = blockIdx.x % VECTORS;
  const int kv = blockIdx.y, kv_heads = gridDim.y;
  const int heads = kv_heads * GROUP_HEADS, head = kv * GROUP_HEADS + vector;
  const bool is_query = vector < GROUP_HEADS;
  const size_t row = blockIdx.x / VECTORS * MOST_WARPS + warp, query = row * heads + head;
  if (row >= rows) return;
  const int in_row = is_query ? head : heads + (vector - GROUP_HEADS) * kv_heads + kv;
  qkv += row * width + in_row * HEAD_SIZE;
  if (vector > GROUP_HEADS) {
    const Control step = control[row];
    const size_t cached = step.cache_entry(kv, kv_heads, capacity);
    float squares = 0;
    for (int i = lane; WRITES && HEAD_NORMS == 2 && i < HEAD_SIZE; i += 32) squares += qkv[i] * qkv[i];
    const float factor = HEAD_NORMS == 2 ? rsqrtf(lane_sum(squares) / HEAD_SIZE + epsilon) : 1.f;
    if (WRITES && !step.padding())
      store_cached(values + cached * CACHED_WORDS, cache_scales + 2 * cached + 1, qkv, factor);
    if (lane < 2) tickets[2 * (row * kv_heads + kv) + lane] = 0;  // for route.cu and attend.cu
    return;
  }
  if (!WRITES && !is_query) return;

#if ROUTER == PROJECTED_ROUTER
  // Lane l sums for axis l % 16, over the even channels or the odd ones. The matrix is loaded before the row's control
  // has arrived, to overlap the two waits. Only the queries of a larger step wait to see whether they need it.
  // The largest heads' is too large to hold, and is read as it is used.
  constexpr bool HOLDS_MATRIX = HEAD_SIZE <= 128;
  const float* matrix = (is_query ? router_query : router_key) + (is_query ? head : kv) * HEAD_SIZE * RANK;
  const bool loads_early = !is_query || rows == 1;
  float projection[PAIRS];
#pragma unroll
  for (int i = 0; HOLDS_MATRIX && i < PAIRS; ++i) projection[i] = loads_early ? matrix[32 * i + lane] : 0.f;
  const float offset = WRITES ? router_bias[kv * RANK + lane % RANK] : 0.f;
#endif

  float low[TURNS], high[TURNS], frequency[TURNS], squares = 0;
#pragma unroll
  for (int i = 0; i < TURNS; ++i) {
    const int pair = min(32 * i + lane, PAIRS - 1);
    low[i] = qkv[pair], high[i] = qkv[pair + PAIRS], frequency[i] = frequencies[pair];
    if (32 * i + lane < PAIRS) squares += low[i] * low[i] + high[i] * high[i];
  }
  const Control step = control[row];
  const float rms_scale = HEAD_NORMS ? rsqrtf(lane_sum(squares) / HEAD_SIZE + epsilon) : 1.f;
  __shared__ float vectors[MOST_WARPS][HEAD_SIZE];
  float* rotated = vectors[warp];
#pragma unroll
  for (int i = 0, pair = lane; i < TURNS; ++i, pair += 32) {
    if (pair >= PAIRS) break;
    if (HEAD_NORMS) {
      const float* norm = head_norms + (is_query ? 0 : HEAD_SIZE);
      low[i] *= rms_scale * norm[pair], high[i] *= rms_scale * norm[pair + PAIRS];
    }
    float sine, cosine, place = step.rope_position;
    if (ROPE_AXES) place += rope_offsets[2 * row] * rope_axes[pair] + rope_offsets[2 * row + 1] * rope_axes[PAIRS + pair];
    sincosf(place * frequency[i], &sine, &cosine);
    rotated[pair] = low[i] * cosine - high[i] * sine;
    rotated[pair + PAIRS] = high[i] * cosine + low[i] * sine;
  }
  __syncwarp();

  const size_t cached = step.cache_entry(kv, kv_heads, capacity);
  if (!is_query && step.padding()) return;
  if (is_query)
    store_halves(queries + query * PAIRS, rotated, LOG2_E * rsqrtf(HEAD_SIZE));
  else
    store_cached(keys + cached * CACHED_WORDS, cache_scales + 2 * cached, rotated);
  if (is_query ? !step.votes() : ROUTER != PROJECTED_ROUTER) return;  // only a row that votes needs probes

#if ROUTER == POOLED_ROUTER
  auto probe = [&](int i) { return rotated[i] * router_query[head * HEAD_SIZE + i]; };
  float largest = 1e-30f;
  for (int i = lane; i < HEAD_SIZE; i += 32) largest = fmaxf(largest, fabsf(probe(i)));
  const float unit = lane_max(largest) / 127;
  for (int i = lane; i < HEAD_SIZE; i += 32) probes[query * WIDTH + i] = to_int8(probe(i) / unit);
  if (lane == 0) probe_steps[query] = unit * LOG2_E;
#elif ROUTER == PROJECTED_ROUTER
  if (HOLDS_MATRIX && !loads_early) {
#pragma unroll
    for (int i = 0; i < PAIRS; ++i) projection[i] = matrix[32 * i + lane];
  }
  float sum = 0;
#pragma unroll
  for (int i = 0; i < PAIRS; ++i)
    sum += rotated[2 * i + lane / RANK] * (HOLDS_MATRIX ? projection[i] : matrix[32 * i + lane]);
  sum += __shfl_xor_sync(ALL_LANES, sum, RANK);
  const float unit = fmaxf(lane_max<RANK>(fabsf(sum)), 1e-30f) / 127;
  if (lane < RANK && is_query) probes[query * WIDTH + lane] = to_int8(sum / unit);
  if (lane < RANK && !is_query) sketches[cached * WIDTH + lane] = to_int8(sum + offset);
  if (lane == 0 && is_query) probe_steps[query] = unit * LOG2_E;
#endif
}

// The pooled router's sketch is written by the row of the last of its four keys, with one thread for each channel.
extern "C" __global__ void pool(const Control* __restrict__ control, const u32* __restrict__ keys,
                                const u16* __restrict__ cache_scales, const float* __restrict__ router_key,
                                const float* __restrict__ router_bias, signed char* sketches, int capacity) {
  const Control step = control[blockIdx.x];
  const int kv = blockIdx.y, channel = threadIdx.x, weight = kv * HEAD_SIZE + channel;
  if (step.padding() || step.position % POOL != POOL - 1 || channel >= HEAD_SIZE) return;
  const size_t first = step.cache_start(kv, gridDim.y, capacity) + step.position - (POOL - 1);
  float sum = 0;
  for (size_t at = first; at < first + POOL; ++at) {
    const char* key = reinterpret_cast<const char*>(keys + at * CACHED_WORDS);
    sum += INT8_CACHE ? (load<unsigned char>(key + channel) - 128) * half_to_float(cache_scales[2 * at])
                      : half_to_float(load<u16>(key + 2 * channel));
  }
  sketches[first * (HEAD_SIZE / POOL) + channel] = to_int8(sum / POOL * router_key[weight] + router_bias[weight]);
}
