// This gates up to ROWS rows for matvec.cu. A thread takes the same four inputs in every row.
// Defines: ROWS, GRADED and EXPERTS, with which blockIdx.y counts runs.
//
// Rows with a chance share one choice, which follows the root of their squared inputs' sum, weighted by those chances.
#include "experts.cuh"
#if ROWS <= 8
#include "digits.cuh"

constexpr int THREADS = 256;
#else
#include "halves.cuh"

constexpr int THREADS = 512;
#endif

// A pointer is null where the operator has no such input. `x_rows` picks the rows of x.
extern "C" __global__ void __launch_bounds__(THREADS)
    gate_rows(const float* __restrict__ x, const int* __restrict__ x_rows, const int* __restrict__ order,
              const float* __restrict__ norm, float epsilon, const float* __restrict__ mean,
              const float* __restrict__ saliency, const float* __restrict__ threshold,
              const float* __restrict__ chances, char* __restrict__ gated, int rows, int inputs,
              int fine EXPERT_PARAMETERS) {
  __shared__ float rms_scales[ROWS], factors[ROWS], limits[ROWS], shares[ROWS];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, place = 4 * (blockIdx.x * blockDim.x + threadIdx.x);
#if EXPERTS
  const Run run = runs[blockIdx.y];
  if (!run.count) return;
  TAKE_GATE_OF(run.expert);
  rows = run.count;
  gated += blockIdx.y * Gated::bytes(inputs, fine);
  auto row_of_x = [=](int row) { return x + sorted[run.first + row] / per_row * inputs; };
  auto threshold_of = [=](int row) { return threshold[sorted[run.first + row]]; };
#else
  auto row_of_x = [=](int row) { return x + (x_rows ? x_rows[row] : row) * inputs; };
  auto threshold_of = [=](int row) { return threshold[row]; };
#endif
  const Gate gate = {order, norm, mean, saliency, inputs, fine};
  const GateOperands own = gate.operands(min(place, inputs - 4));
  Four<float> values[ROWS];
#pragma unroll
  for (int row = 0; row < ROWS; ++row) values[row] = row < rows ? own.gather(row_of_x(row)) : Four<float>{};
  for (int row = warp; row < ROWS; row += blockDim.x / 32) {
    const bool exists = row < rows;
    const float limit = exists && saliency ? threshold_of(row) : 0.f, share = exists && chances ? chances[row] : 0.f;
    const int measured = exists && (norm || ROWS > 8) ? inputs : 0;
    const RowSize size(row_of_x(min(row, rows - 1)), norm, mean, measured, 4 * lane, 4 * 32);
    const float rms_scale = norm ? rsqrtf(lane_sum(size.squares) / inputs + epsilon) : 1.f;
    const float factor = ROWS > 8 ? half_range_factor(lane_max(size.largest * rms_scale + size.largest_mean)) : 1.f;
    if (lane == 0) rms_scales[row] = exists ? rms_scale : 1.f, factors[row] = factor;
    if (lane == 0) limits[row] = limit, shares[row] = share;
  }
  __syncthreads();

  Four<float> shared_sizes = {};
#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
    values[row] = own.centred(values[row], rms_scales[row]);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (shares[row] > 0) shared_sizes.at[i] += shares[row] * values[row].at[i] * values[row].at[i];
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) shared_sizes.at[i] = sqrtf(shared_sizes.at[i]);
  const Gated out(gated, gate);
  u32 chosen = 0;
#if ROWS <= 8
#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
    const Four<float> sizes = shares[row] > 0 ? shared_sizes : values[row];
    if (row < rows) chosen |= gate_four(out, gate, own, place, row, values[row], sizes, limits[row]);
  }
  gate.store_masks(out.masks, place, chosen);
#else
  const bool alike = lane >= rows || (limits[lane] == limits[0] && (limits[0] <= 0 || shares[lane] > 0));
  const bool joins = !__any_sync(ALL_LANES, !alike);
  auto planes_of = [](int sweep) { return 0xfu << 8 * sweep; };
  auto scaled = [&](int row) {
    Four<float> x = values[row];
#pragma unroll
    for (float& value : x.at) value *= factors[row];
    return x;
  };
  const bool counts = place < inputs && place % GROUP == 0;
  if (joins) {  // and so no row needs a branch, and they all overlap
    chosen = own.choice(shared_sizes, limits[0]);
    const int count = lane_sum<8>(__popc(chosen));
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      if (counts) out.counts[place / GROUP * ROWS + row] = count;
      store_four(out, gate, place, row, scaled(row), chosen);
    }
  }
#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
    if (joins || row >= rows) break;
    const u32 its = own.choice(shares[row] > 0 ? shared_sizes : values[row], limits[row]);
    chosen |= its;
    const int count = lane_sum<8>(__popc(its));
    if (counts) out.counts[place / GROUP * ROWS + row] = count;
#pragma unroll 1
    for (int sweep = 0; sweep < PLANES; ++sweep)
      store_four(out.of_sweep(sweep, gate), gate, place, row, scaled(row), its & planes_of(sweep));
  }
  for (int sweep = 0; sweep < (joins ? 1 : PLANES); ++sweep)
    gate.store_masks(out.of_sweep(sweep, gate).masks, place, joins ? chosen : chosen & planes_of(sweep));
  if (place < 4 * ROWS) out.header->units[place / 4] = 1 / factors[place / 4];
  if (place == 0) out.header->sweeps = joins ? 1 : PLANES;
#endif
}
