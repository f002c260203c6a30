// The gated INT4 matrix-vector product of decode. Defines: COLUMNS, STAGES.
//
// A warp takes 256 inputs (a chunk, of 8 scale groups), lists those that pass the gate, and streams
// the listed rows alone through the tensor cores, 16 at a step. A skipped row costs neither a load
// nor an instruction. A block's warps share COLUMNS outputs and sum their chunks at the end.
//
// A step mixes rows of different groups, whose scales differ. The mma's 8 result columns keep them
// apart: an input enters the column of its own group, and zero enters the other seven. So scales
// are applied once for a chunk, not once for a weight.
//
// A code is never converted. Masked in place it is already an FP16 subnormal, code * 2^-24 (or 16
// times that, one nibble up), and the tensor cores multiply subnormals exactly.
#include "common.cuh"

constexpr int CHUNK = 8 * GROUP;
constexpr int STEP = 16;
constexpr int PIECES = COLUMNS / 32;  // 16-byte pieces of a row: 32 codes each
constexpr int STAGE_BYTES = STEP * PIECES * 16;
constexpr float SUBNORMAL = 1.f / (1 << 24);

struct Chunk {
  struct alignas(8) Pair {
    u16 row[2];    // within the chunk
    u16 value[2];  // FP16, times `factor`
  } pairs[CHUNK / 2];
  float zero_points[8];  // by group: -8 * (sum of the values), in the subnormals' unit
  float factor;
  int kept;
  int padding[2];

  DEVICE u16& row(int entry) { return pairs[entry / 2].row[entry % 2]; }
  DEVICE u16& value(int entry) { return pairs[entry / 2].value[entry % 2]; }
};
static_assert(sizeof(Chunk) == 1072, "matvec.py sizes shared memory by this");

// One warp gates a chunk and lists what is left, padded to whole steps. Each lane brings 8 inputs.
DEVICE void list_inputs(Chunk& chunk, float (&x)[8], u32 keep) {
  const int lane = threadIdx.x % 32;
  float largest = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if (!(keep >> i & 1)) x[i] = 0;
    largest = fmaxf(largest, fabsf(x[i]));
  }
  const float factor = half_range_factor(lane_max(largest));
  const int end = lane_prefix_sum(__popc(keep)), kept = __shfl_sync(ALL_LANES, end, 31);
  int entry = end - __popc(keep);
  float sum = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const u16 value = pack_halves(x[i] * factor, 0);
    sum += half_to_float(value);
    if (keep >> i & 1) {
      chunk.row(entry) = 8 * lane + i;
      chunk.value(entry++) = value;
    }
  }
  sum = lane_sum<4>(sum);
  if (lane % 4 == 0) chunk.zero_points[lane / 4] = -8 * SUBNORMAL * sum;
  if (lane == 0) chunk.factor = factor, chunk.kept = kept;
  __syncwarp();
  if (lane < (-kept & (STEP - 1))) {  // padding repeats a row that is read anyway
    chunk.row(kept + lane) = chunk.row(kept - 1);
    chunk.value(kept + lane) = 0;
  }
  __syncwarp();
}

// Where a piece of a row lies in a stage. The XOR spreads 8 rows' pieces over all the banks.
DEVICE int staged_offset(int row, int piece) { return 16 * (row * PIECES + (piece ^ (row * PIECES / 8 % PIECES))); }

// Adds one chunk's share of COLUMNS outputs to `sums`. sums[p][j] is a quarter of output
// 32p + 4g + j; the other quarters are in the three lanes beside this one.
DEVICE void stream_chunk(float (&sums)[PIECES][4], Chunk& chunk, char* stages, const char* codes, const u16* scales,
                         int groups, int first_column, int outputs) {
  const int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  const int steps = (chunk.kept + STEP - 1) / STEP;
  if (steps == 0) return;

  // A last, narrow tile reads its final piece again; those outputs are never stored.
  const char* source = codes + min(first_column + 32 * (lane % PIECES), outputs - 32) / 2;
  auto fetch = [&](int step, int stage) {
    if (step < steps) {
#pragma unroll
      for (int i = 0; i < PIECES / 2; ++i) {
        const int row = lane / PIECES + i * 32 / PIECES;
        copy_async(stages + stage * STAGE_BYTES + staged_offset(row, lane % PIECES),
                   source + chunk.row(step * STEP + row) * u32(outputs / 2));
      }
    }
    commit_copies();
  };
#pragma unroll
  for (int step = 0; step < STAGES - 1; ++step) fetch(step, step);

  uint2 scale[PIECES][2];  // of this lane's four outputs, in groups 2t and 2t + 1
  float c[PIECES][2][4];
  const float even = chunk.zero_points[2 * t], odd = chunk.zero_points[2 * t + 1];
#pragma unroll
  for (int p = 0; p < PIECES; ++p) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int column = min(first_column + 32 * p, outputs - 32) + 4 * g;
      scale[p][h] = load<uint2>(scales + min(2 * t + h, groups - 1) * outputs + column);
      c[p][h][0] = even, c[p][h][1] = odd, c[p][h][2] = 16 * even, c[p][h][3] = 16 * odd;
    }
  }

  for (int first = 0; first < steps; first += STAGES) {
#pragma unroll
    for (int stage = 0; stage < STAGES; ++stage) {
      const int step = first + stage;
      if (step >= steps) break;
      wait_for_copies<STAGES - 2>();
      __syncwarp();
      fetch(step + STAGES - 1, (stage + STAGES - 1) % STAGES);
      u32 b[2];
#pragma unroll
      for (int h = 0; h < 2; ++h) {  // bits 5 to 7 of a row are its group
        const uint2 pair = load<uint2>(&chunk.pairs[step * STEP / 2 + 4 * h + t]);
        b[h] = pair.y & equal_halves(pair.x & 0x00e000e0, g * 0x00200020);
      }
#pragma unroll
      for (int p = 0; p < PIECES; p += 2) {
        u32 m[4];  // each: four outputs' codes, for two rows
        load_matrices_transposed(m, stages + stage * STAGE_BYTES + staged_offset(lane % 16, p + lane / 16));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const u32 early = m[i / 2 * 2] >> 8 * (i % 2), late = m[i / 2 * 2 + 1] >> 8 * (i % 2);
          mma(c[p + i / 2][i % 2], early & 0x000f000f, early & 0x00f000f0, late & 0x000f000f, late & 0x00f000f0,
              b[0], b[1]);
        }
      }
    }
  }
  __syncwarp();  // before the next chunk reuses the stages

  const float unit = 1.f / (SUBNORMAL * chunk.factor);
#pragma unroll
  for (int p = 0; p < PIECES; ++p) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const u32 s0 = h ? scale[p][0].y : scale[p][0].x, s1 = h ? scale[p][1].y : scale[p][1].x;
      sums[p][2 * h] += unit * (c[p][h][0] * low_half(s0) + c[p][h][1] * low_half(s1));
      sums[p][2 * h + 1] += unit / 16 * (c[p][h][2] * high_half(s0) + c[p][h][3] * high_half(s1));
    }
  }
}

// `norm`, `saliency` (with the four after it) and `residual` may be null. `y` has `stored` values.
extern "C" __global__ void __launch_bounds__(512)
    matvec(const float* __restrict__ x, const float* __restrict__ norm, float epsilon,
           const float* __restrict__ mean, const float* __restrict__ saliency, const Control* __restrict__ control,
           const float* __restrict__ threshold, const float* reads, float* reads_out, const char* __restrict__ codes,
           const u16* __restrict__ scales, const float* __restrict__ bias, const float* __restrict__ residual,
           float* __restrict__ y, int inputs, int outputs, int stored, int swiglu) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = blockDim.x / 32;
  const int chunk_count = (inputs + CHUNK - 1) / CHUNK;
  char* stages = dynamic_shared() + warp * STAGES * STAGE_BYTES;
  float* partial = reinterpret_cast<float*>(dynamic_shared() + warps * STAGES * STAGE_BYTES);
  Chunk* chunks = reinterpret_cast<Chunk*>(partial + warps * COLUMNS);

  const float limit = saliency && control->sparse() ? *threshold : 0.f;
  const float rms_scale = norm ? inverse_rms(x, inputs, epsilon) : 1.f;
  for (int index = warp; index < chunk_count; index += warps) {
    const int first = index * CHUNK + 8 * lane;
    float values[8] = {};
    u32 keep = 0;
    if (first < inputs) {
#pragma unroll
      for (int i = 0; i < 8; i += 4) {
        const float4 v = centred_inputs(x, norm, rms_scale, mean, first + i);
        const float4 s = saliency ? load<float4>(saliency + first + i) : float4{};
        const float weights[4] = {s.x, s.y, s.z, s.w};
        values[i] = v.x, values[i + 1] = v.y, values[i + 2] = v.z, values[i + 3] = v.w;
#pragma unroll
        for (int j = 0; j < 4; ++j) keep |= u32(!(fabsf(values[i + j]) * weights[j] < limit)) << (i + j);
      }
    }
    list_inputs(chunks[index], values, keep);
  }

  for (int first_column = blockIdx.x * COLUMNS; first_column < outputs; first_column += gridDim.x * COLUMNS) {
    float sums[PIECES][4] = {};
    for (int index = warp; index < chunk_count; index += warps) {
      const size_t first = index * CHUNK;
      stream_chunk(sums, chunks[index], stages, codes + first * (outputs / 2), scales + first / GROUP * outputs,
                   (inputs - first) / GROUP, first_column, outputs);
    }
    __syncthreads();  // the previous tile's partial sums have been read
#pragma unroll
    for (int p = 0; p < PIECES; ++p) {  // lane t ends up with the whole of sums[p][t]
      const bool upper = lane & 2, second = lane & 1;
      float a = upper ? sums[p][2] : sums[p][0], b = upper ? sums[p][3] : sums[p][1];
      a += __shfl_xor_sync(ALL_LANES, upper ? sums[p][0] : sums[p][2], 2);
      b += __shfl_xor_sync(ALL_LANES, upper ? sums[p][1] : sums[p][3], 2);
      partial[warp * COLUMNS + 32 * p + lane] = (second ? b : a) + __shfl_xor_sync(ALL_LANES, second ? a : b, 1);
    }
    __syncthreads();
    for (int i = threadIdx.x; i < COLUMNS && first_column + i < outputs; i += blockDim.x) {
      const int column = first_column + i;
      float total = bias[column] + (residual ? residual[column] : 0.f);
      for (int w = 0; w < warps; ++w) total += partial[w * COLUMNS + i];
      const float neighbour = __shfl_xor_sync(ALL_LANES, total, 1);
      if (swiglu && i % 2 == 0) y[column / 2] = swiglu_of(total, neighbour);
      if (!swiglu && column < stored) y[column] = total;
    }
  }

  if (saliency && blockIdx.x == 0 && warp == 0) {
    int kept = 0;
    for (int index = lane; index < chunk_count; index += 32) kept += chunks[index].kept;
    kept = lane_sum(kept);
    if (lane == 0) *reads_out = *reads + float(kept) * outputs;
  }
}
