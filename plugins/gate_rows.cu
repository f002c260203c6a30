// This gates up to ROWS rows for matvec.cu. A thread takes the same four inputs in every row. Defines: ROWS and GRADED.
//
// Rows with a chance share one choice, which follows the root of their squared inputs' sum, weighted by those chances.
#include "digits.cuh"

// A pointer is null where the operator has no such input. `x_rows` picks the rows of x. A block has ROWS warps or more.
extern "C" __global__ void gate_rows(const float* __restrict__ x, const int* __restrict__ x_rows,
                                     const int* __restrict__ order, const float* __restrict__ norm, float epsilon,
                                     const float* __restrict__ mean, const float* __restrict__ saliency,
                                     const float* __restrict__ threshold, const float* __restrict__ chances,
                                     char* __restrict__ gated, int rows, int inputs, int fine) {
  __shared__ float rms_scales[ROWS];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, place = 4 * (blockIdx.x * blockDim.x + threadIdx.x);
  const Gate gate = {order, norm, mean, saliency, inputs, fine};
  const GateOperands own = gate.operands(min(place, inputs - 4));
  auto row_of_x = [=](int row) { return x + (x_rows ? x_rows[row] : row) * inputs; };
  Four<float> values[ROWS];
  float limits[ROWS], shares[ROWS];
#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
    values[row] = row < rows ? own.gather(row_of_x(row)) : Four<float>{};
    limits[row] = row < rows && saliency ? threshold[row] : 0.f;
    shares[row] = row < rows && chances ? chances[row] : 0.f;
  }
  if (norm && warp < rows) {
    float squares = 0;
#pragma unroll 8
    for (int i = 4 * lane; i < inputs; i += 4 * 32) {
      const float4 v = load<float4>(row_of_x(warp) + i);
      squares += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
    }
    squares = lane_sum(squares);
    if (lane == 0) rms_scales[warp] = rsqrtf(squares / inputs + epsilon);
  }
  __syncthreads();

  Four<float> shared_sizes = {};
#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
    values[row] = own.centred(values[row], norm && row < rows ? rms_scales[row] : 1.f);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (shares[row] > 0) shared_sizes.at[i] += shares[row] * values[row].at[i] * values[row].at[i];
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) shared_sizes.at[i] = sqrtf(shared_sizes.at[i]);
  const Gated out(gated, gate);
  u32 chosen = 0;
#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
    const Four<float> sizes = shares[row] > 0 ? shared_sizes : values[row];
    if (row < rows) chosen |= gate_four(out, gate, own, place, row, values[row], sizes, limits[row]);
  }
  gate.store_masks(out.masks, place, chosen);
}
