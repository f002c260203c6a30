// This is the gated product for up to 16 rows. It loads only the rows of codes that the gate chose.
// Defines: COLUMNS, STAGES, GRADED, INT8_SCALES, GELU, EXPERTS and ROWS, which is 1, 4, 8 or 16 and at least the rows.
//
// A lone row is gated here, and blockIdx.y counts lone rows. gate_rows.cu has gated several, and with
// EXPERTS blockIdx.y then counts their runs.
//
// A team of warps takes a tile of COLUMNS outputs and deals out the groups of inputs. Each warp streams its own through
// a ring of stages, so warps meet only to add up a tile.
#include "experts.cuh"
#include "output.cuh"
#if ROWS <= 8
#include "digit_products.cuh"
#else
#include "half_products.cuh"
#endif

constexpr int MOST_WARPS = COLUMNS == 256 ? 8 : COLUMNS == 128 && ROWS >= 8 ? 12 : 16;  // that have registers
constexpr int SWEEPS = ROWS > 8 ? PLANES : 1;  // at most
static_assert(sizeof(Stage[STAGES]) >= sizeof(float[ROWS][COLUMNS]), "a warp's sums take the place of its ring");

// A pointer is null where the operator has no such input. `x_rows` picks the rows of x, and a row of y has `stored`
// values. Without `saliency`, nothing is gated or counted. `several` holds the results of gate_rows.cu.
extern "C" __global__ void __launch_bounds__(MOST_WARPS * 32, 1)
    matvec(const float* __restrict__ x, const int* __restrict__ x_rows, const int* __restrict__ order,
           const float* __restrict__ norm, float epsilon, const float* __restrict__ mean,
           const float* __restrict__ saliency, const float* __restrict__ threshold, char* several, const float* reads,
           float* reads_out, const char* __restrict__ codes, const char* __restrict__ fine_codes,
           const Scale* __restrict__ scales, const float* __restrict__ scale_units, const float* __restrict__ bias,
           const float* __restrict__ residual, float* __restrict__ y, int rows, int inputs, int fine, int outputs,
           int stored, int glu, int team EXPERT_PARAMETERS) {
  const int lane = threadIdx.x % 32, warp = uniform(threadIdx.x / 32), warps = blockDim.x / 32, member = warp % team;
  const int first_row = ROWS == 1 ? blockIdx.y : 0;
#if EXPERTS
  const Run run = ROWS == 1 ? Run{experts[first_row], 0, 1} : runs[blockIdx.y];
  if (!run.count) return;
  TAKE_GATE_OF(run.expert);
  TAKE_MATRIX_OF(run.expert);
  rows = run.count;
  if (ROWS > 1) several += blockIdx.y * Gated::bytes(inputs, fine);
  const int x_row = first_row / per_row, *const y_rows = sorted + run.first;
#else
  const int x_row = ROWS == 1 && x_rows ? x_rows[first_row] : first_row, *const y_rows = nullptr;
#endif
  Stage* const rings = reinterpret_cast<Stage*>(dynamic_shared());
  char* const after_rings = reinterpret_cast<char*>(rings + warps * STAGES);
  const Gate gate = {order, norm, mean, saliency, inputs, fine};
  const Gated gated(ROWS == 1 ? after_rings : several, gate);
  Matrix matrix = {codes, fine_codes, scales, inputs / GROUP, fine / GROUP, outputs};
#if ROWS == 1
  const u32* masks = gated.masks;
  const float limit = saliency ? threshold[first_row] : 0.f;
  gate_row(gated, gate, x + x_row * inputs, epsilon, limit);
  if (limit >= ALWAYS) matrix.groups = 0;  // no input passes, so not even the scales are read
#else
  u32* masks = reinterpret_cast<u32*>(after_rings);
  for (int i = threadIdx.x; i < SWEEPS * gate.plane_groups(); i += blockDim.x) masks[i] = gated.masks[i];
#endif
  __syncthreads();

  if (residual) residual += first_row * outputs;
  const Output output = {bias, scale_units, residual, y + first_row * stored, y_rows, rows, outputs, stored, glu};
  auto meet = [=] { team > 1 ? __syncthreads() : __syncwarp(); };
  const int teams = warps / team, tiles = ceil_div(outputs, COLUMNS), sweeps = gated.sweeps();
  for (int tile = blockIdx.x * teams + warp / team; tile - warp / team < tiles; tile += gridDim.x * teams) {
    if (tile < tiles) {
      Sums sums = {};
      for (int sweep = 0; sweep < sweeps; ++sweep) {
        const u32* own_masks = masks + sweep * gate.plane_groups();
        Stream stream(matrix, gated.of_sweep(sweep, gate), own_masks, rings + warp * STAGES, tile, member, team);
        if (const int column = tile * COLUMNS + 32 * lane; member == 0 && lane < COLUMNS / 32 && column < outputs) {
          prefetch(bias + column);
          if (INT8_SCALES) prefetch(scale_units + column);
        }
        int group = member * PASS;
#if ROWS == 1
        for (; group < matrix.groups; group += team * PASS) add_pass(sums, stream, matrix, gated, group);
#else
        // In one loop with a branch, the compiler would join the two last additions, and hold every product until then.
        if (GRADED) reweigh<true>(sums);
        for (; GRADED && group < matrix.fine_groups; group += team) add_group<GRADED>(sums, stream.next());
        if (GRADED) reweigh<false>(sums);
        for (; group < matrix.groups; group += team) add_group<false>(sums, stream.next());
#endif
        __syncwarp();  // the ring is spent
      }
      store_partial(reinterpret_cast<float*>(rings + warp * STAGES), sums, gated);
    }
    meet();
    const float* partials = reinterpret_cast<const float*>(rings + (warp - member) * STAGES);
    output.finish(partials, sizeof(Stage[STAGES]) / sizeof(float), tile, member, team);
    meet();
  }

  if (!saliency || blockIdx.x != gridDim.x - 1) return;
  for (int row = warps - 1 - warp; row < rows; row += warps) {
    int chosen = 0;
#pragma unroll 4
    for (int group = lane; group < matrix.groups; group += 32) chosen += gated.chosen(group, row);
    const float bytes = 16.f * pieces_in_row(outputs) * __reduce_add_sync(ALL_LANES, chosen);
    const int at = first_row + output.row_of(row);
    if (lane == 0) reads_out[at] = (reads ? reads[at] : 0.f) + bytes;
  }
}
