// Positions, with a block for each patch. The last two of its four `places` say where it lies in the table.
#include "common.cuh"

extern "C" __global__ void positions(const float* __restrict__ places, const float* __restrict__ table,
                                     float* __restrict__ y, int side, int hidden, int by_axis) {
  const float4 place = load<float4>(places + 4 * blockIdx.x);
  if (by_axis) {
    for (int i = threadIdx.x; i < hidden; i += blockDim.x)
      y[size_t(blockIdx.x) * hidden + i] = table[int(place.x) * hidden + i] + table[(side + int(place.y)) * hidden + i];
    return;
  }
  const int top = place.z, left = place.w, bottom = min(top + 1, side - 1), right = min(left + 1, side - 1);
  const float down = place.z - top, across = place.w - left;
  for (int i = threadIdx.x; i < hidden; i += blockDim.x) {
    auto in_row = [&](int row) {
      return table[(row * side + left) * hidden + i] * (1 - across) + table[(row * side + right) * hidden + i] * across;
    };
    y[size_t(blockIdx.x) * hidden + i] = in_row(top) * (1 - down) + in_row(bottom) * down;
  }
}
