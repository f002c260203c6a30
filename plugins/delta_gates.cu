// DeltaRule begins here, with each head's decay and its share of the correction. A warp takes one head of a few rows.
#include "common.cuh"

constexpr int ROWS = 8, HEADS = 8;  // of a block

DEVICE float dot(float4 a, float4 b) { return fmaf(a.x, b.x, fmaf(a.y, b.y, fmaf(a.z, b.z, a.w * b.w))); }

DEVICE float softplus(float x) { return fmaxf(x, 0.f) + log1pf(expf(-fabsf(x))); }

// `gates` gets the logarithm of the decay, and the share, for each head of each row. A `residual` has rows of
// `residual_width` values.
extern "C" __global__ void __launch_bounds__(32 * HEADS)
    delta_gates(const float* __restrict__ x, const float* __restrict__ norm, float epsilon,
                const float* __restrict__ weights, const float* __restrict__ decays,
                const float* __restrict__ residual, int residual_width, float2* __restrict__ gates, int rows,
                int hidden, int heads) {
  const int lane = threadIdx.x % 32, head = blockIdx.y * HEADS + threadIdx.x / 32, first = blockIdx.x * ROWS;
  if (head >= heads) return;
  const int count = min(rows - first, ROWS);
  float a[ROWS] = {}, b[ROWS] = {}, squares[ROWS] = {};
#pragma unroll 4
  for (int i = 4 * lane; i < hidden; i += 4 * 32) {
    const float4 w = load<float4>(norm + i);
    auto normed = [&](int output) {
      const float4 v = load<float4>(weights + output * hidden + i);
      return float4{v.x * w.x, v.y * w.y, v.z * w.z, v.w * w.w};
    };
    const float4 for_a = normed(head), for_b = normed(heads + head);
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      if (row >= count) break;
      const float4 v = load<float4>(x + size_t(first + row) * hidden + i);
      a[row] += dot(v, for_a), b[row] += dot(v, for_b), squares[row] += dot(v, v);
    }
  }
  // Each lane ends up with the sums of the row lane % ROWS, which add the lanes in one order for every row.
  auto total = [](float(&parts)[ROWS]) {
    const float own = crossed_sum(parts), half = own + __shfl_xor_sync(ALL_LANES, own, ROWS);
    return half + __shfl_xor_sync(ALL_LANES, half, 2 * ROWS);
  };
  const float scale = rsqrtf(total(squares) / hidden + epsilon);
  float own_a = total(a) * scale, own_b = total(b) * scale;
  if (residual && lane < count) {
    own_a += residual[(first + lane) * residual_width + head];
    own_b += residual[(first + lane) * residual_width + heads + head];
  }
  const float decay = -expf(decays[head]) * softplus(own_a + decays[heads + head]);
  if (lane < count) gates[(first + lane) * heads + head] = {decay, sigmoid(own_b)};
}
