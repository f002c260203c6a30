// This is the head's second stage. matvec.cu has scored every token in INT4. Here a block lists the best token of each
// of its buckets, and scores those again from their INT8 rows. blockIdx.y counts the rows of logits.
#include "common.cuh"

constexpr int WARPS = 8, TOKENS = 4;      // that a warp takes at once
constexpr int MOST_BUCKETS = 1024;        // in a block
constexpr int PARTS = 32 / TOKENS;        // threads that search one bucket
constexpr float BYTE_ZERO = 32768 + 128;  // see `biased_level`

// Finds the least logit that is worth rescoring in each row. `rescore` could not, since its other blocks change logits.
extern "C" __global__ void __launch_bounds__(1024)
    rescoring_floor(const float* __restrict__ logits, const float* __restrict__ threshold, float* floors, int vocabulary) {
  const float below = threshold[blockIdx.y];
  float top = LOWEST;
  if (below < 0) {
#pragma unroll 8
    for (int i = threadIdx.x; i < vocabulary; i += 1024) top = fmaxf(top, logits[blockIdx.y * vocabulary + i]);
    top = block_max(top) + below;
  }
  if (threadIdx.x == 0) floors[blockIdx.y] = top;
}

// Returns byte i of four signed levels, plus BYTE_ZERO. Placing a byte inside the float 32768 is faster than converting.
DEVICE float biased_level(u32 levels, int i) {
  return __uint_as_float(__byte_perm(levels ^ 0x80808080, 0x47000000, 0x7404 | i << 4));
}

// `floors` may be null.
extern "C" __global__ void __launch_bounds__(32 * WARPS, 4)
    rescore(const float* __restrict__ x, const int* __restrict__ x_rows, const float* __restrict__ norm, float epsilon,
            const char* __restrict__ table, const float* __restrict__ row_scales, const float* __restrict__ floors,
            float* logits, int hidden, int vocabulary, int buckets) {
  __shared__ int tokens[MOST_BUCKETS], listed;  // in no fixed order, on which no result depends
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int each = ceil_div(buckets, gridDim.x), end = min(int(blockIdx.x + 1) * each, buckets);
  const float least = floors ? floors[blockIdx.y] : LOWEST;
  logits += blockIdx.y * vocabulary;
  x += x_rows[blockIdx.y] * hidden;
  if (threadIdx.x == 0) listed = 0;
  const float rms_scale = inverse_rms(x, hidden, epsilon);

  // Each 8 lanes find one bucket's best token. Of tokens with equal logits, the lowest is taken.
#pragma unroll 2
  for (int first = blockIdx.x * each + warp * TOKENS; first < end; first += WARPS * TOKENS) {
    const int bucket = first + lane / PARTS;
    float own_top = LOWEST;
    int own_best = bucket;
#pragma unroll 4
    for (int token = bucket + lane % PARTS * buckets; token < vocabulary && bucket < end; token += PARTS * buckets)
      if (const float logit = logits[token]; logit > own_top) own_top = logit, own_best = token;
    const float top = lane_max<PARTS>(own_top);
    const int best = -lane_max<PARTS>(own_top == top ? -float(own_best) : LOWEST);
    if (lane % PARTS == 0 && bucket < end && top >= least) tokens[atomicAdd(&listed, 1)] = best;
  }
  __syncthreads();

  for (int first = warp * TOKENS; first < listed; first += WARPS * TOKENS) {
    const int token = tokens[min(first + lane / PARTS, listed - 1)];
    const float row_scale = row_scales[token];
    const char* rows[TOKENS];
#pragma unroll
    for (int k = 0; k < TOKENS; ++k) rows[k] = table + size_t(__shfl_sync(ALL_LANES, token, k * PARTS)) * hidden;

    float sums[TOKENS] = {};
#pragma unroll 4
    for (int i = 4 * lane; i < hidden; i += 4 * 32) {
      const float4 v = load<float4>(x + i), w = load<float4>(norm + i);
      const float inputs[4] = {v.x * w.x, v.y * w.y, v.z * w.z, v.w * w.w};
      const float offset = -BYTE_ZERO * (inputs[0] + inputs[1] + inputs[2] + inputs[3]);
#pragma unroll
      for (int k = 0; k < TOKENS; ++k) {
        const u32 levels = load<u32>(rows[k] + i);
        sums[k] += offset;
#pragma unroll
        for (int j = 0; j < 4; ++j) sums[k] = fmaf(biased_level(levels, j), inputs[j], sums[k]);
      }
    }
#pragma unroll
    for (int k = 0; k < TOKENS; ++k) {
      const float sum = lane_sum(sums[k]);
      if (lane == k * PARTS && first + k < listed) logits[token] = sum * rms_scale * row_scale;
    }
  }
}

extern "C" __global__ void __launch_bounds__(1024) soft_cap(float* logits, float cap, int count) {
#pragma unroll 4
  for (int i = blockIdx.x * 1024 + threadIdx.x; i < count; i += gridDim.x * 1024) logits[i] = cap * tanhf(logits[i] / cap);
}
