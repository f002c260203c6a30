// These kernels choose each row's experts, group the pairs of a row and an expert, and add up the experts' outputs.
// Defines: GRADED.
#include "experts.cuh"

constexpr int ROWS = 8, WARPS = 8;  // of a block of score_experts

DEVICE float dot(float4 a, float4 b) { return fmaf(a.x, b.x, fmaf(a.y, b.y, fmaf(a.z, b.z, a.w * b.w))); }

// Computes RMSNorm(x) @ router.T. A warp takes one expert of a few rows.
extern "C" __global__ void __launch_bounds__(32 * WARPS)
    score_experts(const float* __restrict__ x, const float* __restrict__ norm, float epsilon,
                  const u16* __restrict__ router, float* __restrict__ scores, int rows, int hidden, int experts) {
  const int lane = threadIdx.x % 32, expert = blockIdx.y * WARPS + threadIdx.x / 32, first = blockIdx.x * ROWS;
  if (expert >= experts) return;
  const int count = min(rows - first, ROWS);
  float sums[ROWS] = {}, squares[ROWS] = {};
#pragma unroll 4
  for (int i = 4 * lane; i < hidden; i += 4 * 32) {
    const uint2 halves = load<uint2>(router + size_t(expert) * hidden + i);
    const float4 w = load<float4>(norm + i);
    const float4 own = {low_half(halves.x) * w.x, high_half(halves.x) * w.y, low_half(halves.y) * w.z,
                        high_half(halves.y) * w.w};
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      if (row >= count) break;
      const float4 v = load<float4>(x + size_t(first + row) * hidden + i);
      sums[row] += dot(v, own), squares[row] += dot(v, v);
    }
  }
  // Each lane ends up with the sums of the row lane % ROWS, which add the lanes in one order for every row.
  auto total = [](float(&parts)[ROWS]) {
    const float own = crossed_sum(parts), half = own + __shfl_xor_sync(ALL_LANES, own, ROWS);
    return half + __shfl_xor_sync(ALL_LANES, half, 2 * ROWS);
  };
  const float score = total(sums) * rsqrtf(total(squares) / hidden + epsilon);
  if (lane < count) scores[(first + lane) * experts + expert] = score;
}

// A warp takes a row, and lane j ends up with its jth choice. Of equal scores the first wins, and a NaN is lowest.
extern "C" __global__ void __launch_bounds__(32)
    choose_experts(const float* __restrict__ scores, const float* __restrict__ threshold, int* __restrict__ experts,
                   float* __restrict__ weights, float* __restrict__ thresholds, int routed, int chosen, int shared,
                   int renormalized) {
  const int lane = threadIdx.x, row = blockIdx.x;
  scores += row * (routed + shared);
  int expert = routed + lane - chosen;
  float score = lane >= chosen && expert < routed + shared ? scores[expert] : LOWEST;
  u32 taken = 0;  // a bit for each of the lane's own experts
  for (int choice = 0; choice < chosen; ++choice) {
    float best = 2 * LOWEST;
    int at = 0;
    for (int i = 0; lane + 32 * i < routed; ++i)
      if (const float own = fmaxf(scores[lane + 32 * i], LOWEST); own > best && !(taken >> i & 1)) best = own, at = i;
    const float top = lane_max(best);
    const int winner = routed - __reduce_max_sync(ALL_LANES, u32(best == top ? routed - (lane + 32 * at) : 0));
    if (lane == winner % 32) taken |= 1u << at;
    if (lane == choice) expert = winner, score = top;
  }
  const float top = __shfl_sync(ALL_LANES, score, 0);
  float counted = renormalized && lane < chosen ? expf(score - top) : 0.f;
  for (int i = lane; !renormalized && i < routed; i += 32) counted += expf(scores[i] - top);
  const float total = lane_sum(counted), weight = lane < chosen ? expf(score - top) / total : sigmoid(score);
  if (lane >= chosen + shared) return;
  const int pair = row * (chosen + shared) + lane;
  experts[pair] = expert;
  weights[pair] = weight;
  thresholds[pair] = threshold[row] / fmaxf(weight, 1e-12f);
}

// Sorts the pairs by expert, and cuts them into runs of at most `room`. It is one block, with a thread for each expert.
extern "C" __global__ void __launch_bounds__(1024)
    group_pairs(const int* __restrict__ experts, Run* __restrict__ runs, int* __restrict__ sorted, int pairs, int room,
                int most_runs) {
  int* const staged = reinterpret_cast<int*>(dynamic_shared());
  const int expert = threadIdx.x;
  for (int pair = threadIdx.x; pair < pairs; pair += blockDim.x) staged[pair] = experts[pair];
  __syncthreads();
  int count = 0;
#pragma unroll 8
  for (int pair = 0; pair < pairs; ++pair) count += staged[pair] == expert;
  const int first = block_scan(count).before;
  const Scan of_runs = block_scan(ceil_div(count, room));
  for (int done = 0; done < count; done += room)
    runs[of_runs.before + done / room] = {expert, first + done, min(count - done, room)};
  for (int spare = of_runs.total + threadIdx.x; spare < most_runs; spare += blockDim.x) runs[spare] = {};
  int* next = sorted + first;
#pragma unroll 8
  for (int pair = 0; pair < pairs; ++pair)
    if (staged[pair] == expert) *next++ = pair;
}

// Adds up a row's outputs and its reads, in the order of its choices. `residual` may be null.
extern "C" __global__ void __launch_bounds__(256)
    join_experts(const float* __restrict__ x, const float* __restrict__ weights, const float* __restrict__ residual,
                 const float* reads, const float* __restrict__ first_reads, const float* __restrict__ second_reads,
                 float* __restrict__ y, float* reads_out, int hidden, int chosen) {
  const size_t row = blockIdx.x;
  const int column = 4 * (blockIdx.y * blockDim.x + threadIdx.x);
  if (column >= hidden) return;
  float4 sum = residual ? load<float4>(residual + row * hidden + column) : float4{};
  float read = 0;
#pragma unroll 4
  for (size_t pair = row * chosen; pair < (row + 1) * chosen; ++pair) {
    const float4 v = load<float4>(x + pair * hidden + column);
    const float weight = weights[pair];
    sum = {fmaf(weight, v.x, sum.x), fmaf(weight, v.y, sum.y), fmaf(weight, v.z, sum.z), fmaf(weight, v.w, sum.w)};
    read += first_reads[pair] + second_reads[pair];
  }
  store(y + row * hidden + column, sum);
  if (column == 0) reads_out[row] = reads[row] + read;
}
