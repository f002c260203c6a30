// PostNorm has one block for each run of a row that is normed by itself. blockIdx.y counts a row's runs.
#include "common.cuh"

// `residual` and `gain` may be null. With `shared`, `residual` has only one row.
extern "C" __global__ void post_norm(const float* __restrict__ x, const float* __restrict__ norm, float epsilon,
                                     const float* __restrict__ residual, const float* __restrict__ gain,
                                     float* __restrict__ y, int width, int shared) {
  const size_t start = size_t(blockIdx.x * gridDim.y + blockIdx.y) * width;
  const float factor = gain ? *gain : 1.f, scale = inverse_rms(x + start, width, epsilon);
  const size_t held = shared ? blockIdx.y * width : start;
  for (int i = 4 * threadIdx.x; i < width; i += 4 * blockDim.x) {
    const float4 v = load<float4>(x + start + i), w = load<float4>(norm + i);
    const float4 r = residual ? load<float4>(residual + held + i) : float4{};
    store(y + start + i, float4{(r.x + v.x * scale * w.x) * factor, (r.y + v.y * scale * w.y) * factor,
                                (r.z + v.z * scale * w.z) * factor, (r.w + v.w * scale * w.w) * factor});
  }
}
