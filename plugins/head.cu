// The head's second stage. matvec.cu has scored every token in INT4; here each warp finds the best
// token of one bucket and scores it again from its INT8 row.
#include "common.cuh"

extern "C" __global__ void rescore(const float* __restrict__ x, const float* __restrict__ norm, float epsilon,
                                   const char* __restrict__ table, const float* __restrict__ row_scales,
                                   float* logits, int hidden, int vocabulary, int buckets) {
  const int lane = threadIdx.x % 32, bucket = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
  const float rms_scale = inverse_rms(x, hidden, epsilon);
  if (bucket >= buckets) return;

  float best = LOWEST;
  int token = bucket;
#pragma unroll 4
  for (int candidate = bucket + lane * buckets; candidate < vocabulary; candidate += 32 * buckets) {
    const float logit = logits[candidate];
    if (logit > best) best = logit, token = candidate;
  }
  for (int step = 16; step; step /= 2) {  // of equals, the lowest token
    const float rival = __shfl_xor_sync(ALL_LANES, best, step);
    const int rival_token = __shfl_xor_sync(ALL_LANES, token, step);
    if (rival > best || (rival == best && rival_token < token)) best = rival, token = rival_token;
  }

  float sum = 0;
#pragma unroll 8
  for (int i = 4 * lane; i < hidden; i += 4 * 32) {
    const char4 q = load<char4>(table + size_t(token) * hidden + i);
    const float4 v = load<float4>(x + i), w = load<float4>(norm + i);
    sum += q.x * v.x * w.x + q.y * v.y * w.y + q.z * v.z * w.z + q.w * v.w * w.w;
  }
  sum = lane_sum(sum);
  if (lane == 0) logits[token] = sum * rms_scale * row_scales[token];
}
