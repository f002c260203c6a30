// This is the product for a step of many rows. It reads the same input-major codes as matvec.cu, once for every 128
// rows. Defines: GRADED, INT8_SCALES, GELU and EXPERTS, with which blockIdx.x counts runs.
//
// Rows that read every plane take one product, with the planes joined in registers. Such a row's result does not depend
// on other such rows, so a prompt gives the same bits however it is cut. A block with gated rows takes a product for
// each plane of a graded matrix.
#include "experts.cuh"
#include "scales.cuh"
#include "tiles.cuh"

// An expert has few rows. So its block has only 64, and the two warps of each column take half of every group each.
#if EXPERTS
constexpr int HALVES = 1, OWN_BLOCK = BLOCK / 2;
#else
constexpr int HALVES = 2, OWN_BLOCK = BLOCK;
#endif
constexpr bool HALVED = HALVES == 1;
constexpr int SCALES_IN_PIECE = 16 / sizeof(Scale);
constexpr u32 ONE = 0x3c003c00, MAGIC = 0x64006400;  // OR-ing a small integer into MAGIC, FP16 1024, adds it

// A stage holds one scale group of inputs. A row of x or of `codes` is four 16-byte pieces wide. Those of a graded
// matrix are two of the first plane and two of the second, and the third plane has two more.
struct Stage {
  uint4 x[BLOCK * 4];
  uint4 codes[GROUP * (GRADED ? 6 : 4)];
  uint4 scales[BLOCK / SCALES_IN_PIECE];
};

// Returns where a piece of the third plane lies. The XOR spreads 8 rows' pieces over all the banks of shared memory.
DEVICE int fine_slot(int row, int piece) { return GROUP * 4 + 2 * row + (piece ^ (row / 4 % 2)); }

// These turn one output's 4-bit codes into its weights. Output j of four has the jth nibble in each half of a word.
#if INT8_SCALES
// A code masked in place is the subnormal code * 2^-24, or 16 times that one nibble up. An INT8 scale has so few bits
// that one exact multiply-add makes (code - 8) * scale * 2^-16 of it.
constexpr float WEIGHT_UNIT = 1 << 16;

struct Dequantizer {
  u32 factor, offset, scale;

  DEVICE Dequantizer(u32 level, int j) {
    constexpr u32 TIMES_256 = 0x5c005c00, TIMES_16 = 0x4c004c00, MINUS_8_UNITS = 0x88008800, UNIT = 0x01000100;
    factor = fma_halves(level, j % 2 ? TIMES_16 : TIMES_256, 0);
    offset = fma_halves(level, MINUS_8_UNITS, 0);
    scale = fma_halves(level, UNIT, 0);
  }

  DEVICE u32 weights(u32 word, int j) const {
    return fma_halves(word >> 8 * (j / 2) & (j % 2 ? 0x00f000f0 : 0x000f000f), factor, offset);
  }
};
#else
constexpr float WEIGHT_UNIT = 1;

struct Dequantizer {
  u32 scale;

  DEVICE Dequantizer(u32 scale, int) : scale(scale) {}

  DEVICE u32 weights(u32 word, int j) const {
    constexpr u32 SIXTEENTH = 0x2c002c00, MINUS_1032 = 0xe408e408, MINUS_72 = 0xd480d480;
    const u32 biased = and_or(word >> 8 * (j / 2), j % 2 ? 0x00f000f0 : 0x000f000f, MAGIC);
    return fma_halves(j % 2 ? fma_halves(biased, SIXTEENTH, MINUS_72) : fma_halves(biased, ONE, MINUS_1032), scale, 0);
  }
};
#endif

// Returns (code - 1.5) / 4 for the ith of the eight 2-bit codes in each half of a word. It is exact.
DEVICE u32 centred_quarter(u32 word, int i) {
  constexpr u32 FACTORS[] = {0x2c00, 0x2400, 0x1c00, 0x1400};  // 1 / 16, 1 / 64, 1 / 256 and 1 / 1024
  constexpr u32 OFFSETS[] = {0xd406, 0xcc18, 0xc460, 0xbd80};  // minus 1024 times those, less 0.375
  const u32 biased = and_or(i < 4 ? word << 2 : word >> 6, 0x000c000c << 2 * (i % 4), MAGIC);
  return fma_halves(biased, FACTORS[i % 4] * 0x10001, OFFSETS[i % 4] * 0x10001);
}

// Returns the weights of output i of eight, from its 4-bit codes and its third plane.
DEVICE u32 fine_weights(Dequantizer output, u32 scale, u32 nibbles, u32 third, int i) {
#if INT8_SCALES
  // The third plane's code is a subnormal too. Its zero joins the offset, which is then rounded as a weight is.
  constexpr u32 MINUS_8_375_UNITS = 0x88308830, FACTORS[] = {0x5400, 0x4c00, 0x4400, 0x3c00};  // 64, 16, 4 and 1
  output.offset = fma_halves(scale, MINUS_8_375_UNITS, 0);
  const u32 code = third >> i / 4 * 8 & 0x00030003 << i % 4 * 2;
  return fma_halves(code, fma_halves(scale, FACTORS[i % 4] * 0x10001, 0), output.weights(nibbles, i / 2));
#else
  return fma_halves(centred_quarter(third, i), scale, output.weights(nibbles, i / 2));
#endif
}

// A lane has eight of a warp's 64 outputs. Returns the ith of those for the lanes whose g is `g`.
DEVICE int own_output(int g, int i) { return GRADED ? 8 * g + i : 32 * (i / 4) + 4 * g + i % 4; }

// c[m][i] is the mma of the warp's mth 16 rows. Its column n is own_output(n, i).
typedef float Sums[4][8][4];

// Adds one group of a stage, for a block that has so many `rows`.
// `weights(i, word, scale)` gives output i's weights for the inputs of a word of codes.
template <typename Weights>
DEVICE void add_group(Sums& c, const Stage& stage, int rows, Weights weights) {
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4;
  uint2 four_scales[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int first = warp % 2 * 64 + own_output(g, 4 * i);
    four_scales[i] = as_halves(reinterpret_cast<const FourScales*>(stage.scales)[first / 4]);
  }
#pragma unroll
  for (int half = 0; half < HALVES; ++half) {
    u32 a[4][4];
    load_warp_rows(a, stage.x, HALVED ? 0 : warp / 2 * 64, HALVED ? warp / 2 : half);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const u32 pair = i % 4 < 2 ? four_scales[i / 4].x : four_scales[i / 4].y;
      const u32 scale = __byte_perm(pair, 0, i % 2 ? 0x3232 : 0x1010);
      const u32 b0 = weights(i, 2 * half, scale), b1 = weights(i, 2 * half + 1, scale);
#pragma unroll
      for (int m = 0; m < 4; ++m)
        if (!HALVED || 16 * m < rows) mma(c[m][i], a[m][0], a[m][1], a[m][2], a[m][3], b0, b1);
    }
  }
}

// Loads a warp's piece of one plane. A plain matrix has two pieces there, which count as its planes 0 and 1.
DEVICE void load_codes(u32 (&words)[4], const Stage& stage, int plane) {
  const int lane = threadIdx.x % 32, side = threadIdx.x / 32 % 2;
  const int at = plane == 2 ? fine_slot(lane, side) : slot(lane, GRADED ? 2 * plane + side : 2 * side + plane);
  load_matrices_transposed(words, &stage.codes[at]);
  if (HALVED && threadIdx.x >= 64) words[0] = words[2], words[1] = words[3];
}

template <bool FINE>
DEVICE void add_joined(Sums& c, const Stage& stage, int rows) {
  u32 nibbles[2][4], third[4];
  load_codes(nibbles[0], stage, 0);
  load_codes(nibbles[1], stage, 1);
  if (FINE) load_codes(third, stage, 2);
  // The even outputs' codes are joined in one word, and the odd ones' in another.
#pragma unroll
  for (int word = 0; GRADED && word < 4; ++word) {
    const u32 high = nibbles[0][word], low = nibbles[1][word];
    nibbles[0][word] = select_bits(0xcccccccc, high << 2, low);
    nibbles[1][word] = select_bits(0xcccccccc, high, low >> 2);
  }
  add_group(c, stage, rows, [&](int i, int word, u32 scale) {
    const int j = GRADED ? i / 2 : i % 4;
    const Dequantizer output(scale, j);
    const u32 codes = nibbles[GRADED ? i % 2 : i / 4][word];
    return FINE ? fine_weights(output, scale, codes, third[word], i) : output.weights(codes, j);
  });
}

DEVICE void add_plane(Sums& c, const Stage& stage, int rows, int plane) {
  constexpr u32 SIXTEEN = 0x4c004c00, FOUR = 0x44004400, MINUS_HALF = 0xb800b800;
  const u32 step = plane == 0 ? SIXTEEN : plane == 1 ? FOUR : ONE, shift = plane == 0 ? MINUS_HALF : 0;
  u32 words[4];
  load_codes(words, stage, plane);
  add_group(c, stage, rows, [&](int i, int word, u32 scale) {
    return fma_halves(fma_halves(centred_quarter(words[word], i), step, shift), Dequantizer(scale, 0).scale, 0);
  });
}

// Sets to zero the inputs of a stage that skip a plane. Each thread takes one row. `mask` has the inputs that read it.
DEVICE void drop_inputs(Stage& stage, u32 mask) {
  for (int input = 0; input < GROUP; ++input)
    if (!(mask >> input & 1)) reinterpret_cast<u16*>(&stage.x[slot(threadIdx.x, input / 8)])[input % 8] = 0;
}

// Adds the last two warps' sums to the first two's, through the stages' memory. Returns true in those first two.
DEVICE bool join_halves(Sums& c, Stage* stages) {
  static_assert(!HALVED || sizeof(Stage[STAGES]) >= 64 * sizeof(Sums));
  float4* const passed = reinterpret_cast<float4*>(stages) + threadIdx.x % 64;
  const bool keeps = threadIdx.x < 64;
  __syncthreads();
#pragma unroll
  for (int at = 0; at < 32; ++at) {
    const float(&own)[4] = c[at / 8][at % 8];
    if (!keeps) passed[64 * at] = {own[0], own[1], own[2], own[3]};
  }
  __syncthreads();
#pragma unroll
  for (int at = 0; at < 32; ++at) {
    float(&own)[4] = c[at / 8][at % 8];
    const float4 other = passed[64 * at];
    own[0] += other.x, own[1] += other.y, own[2] += other.z, own[3] += other.w;
  }
  return keeps;
}

extern "C" __global__ void __launch_bounds__(BLOCK, 2)
    matmul(const u16* __restrict__ halves, const float* __restrict__ row_scales, const u32* __restrict__ masks,
           const float* __restrict__ threshold, const char* __restrict__ codes, const char* __restrict__ fine_codes,
           const Scale* __restrict__ scales, const float* __restrict__ scale_units, const float* __restrict__ bias,
           const float* __restrict__ residual, float* __restrict__ y, int rows, int inputs, int fine, int outputs,
           int glu EXPERT_PARAMETERS) {
  __shared__ Stage stages[STAGES];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, g = lane / 4, t = lane % 4;
#if EXPERTS
  const Run run = runs[blockIdx.x];
  if (!run.count) return;
  TAKE_MATRIX_OF(run.expert);
  rows = run.first + run.count;
  const int block_row = run.first;
  auto source_of = [=](int row) { return sorted[row]; };
#else
  const int block_row = blockIdx.x * BLOCK;
  auto source_of = [](int row) { return row; };
#endif
  const int block_column = blockIdx.y * BLOCK;
  const int first_piece = block_column / PIECE_COLUMNS;
  const int warp_row = HALVED ? 0 : warp / 2 * 64;
  const int groups = inputs / GROUP, fine_groups = GRADED ? fine / GROUP : 0;
  const bool has_rows = block_row + warp_row < rows;

  const int line = threadIdx.x / 4;
  const u32 stride = codes_stride(outputs);
  const RowCopier x_copier(halves, block_row, rows, inputs);
  codes += size_t(line) * stride + piece_offset(GRADED ? t / 2 : 0, first_piece + (GRADED ? t % 2 : t), outputs);
  fine_codes += size_t(line) * (stride / 2) + piece_offset(2, first_piece + t % 2, outputs);
  scales += min(block_column + SCALES_IN_PIECE * lane, outputs - SCALES_IN_PIECE);
  auto fetch = [&](int group, int end) {
    if (group < end) {
      Stage& stage = stages[u32(group) % STAGES];
      x_copier.start<OWN_BLOCK>(stage.x, group);
      copy_async(&stage.codes[slot(line, t)], row_at(codes, group, GROUP * stride));
      if (GRADED)
        copy_async_if(group < fine_groups && t < 2, &stage.codes[fine_slot(line, t % 2)],
                      row_at(fine_codes, group, GROUP * stride / 2));
      if (threadIdx.x < BLOCK / SCALES_IN_PIECE)
        copy_async(&stage.scales[lane], row_at(scales, group, outputs * sizeof(Scale)));
    }
    commit_copies();
  };
  auto begin = [&](int end) {
    for (int group = 0; group < STAGES - 1; ++group) fetch(group, end);
  };
  auto arrived = [&](int group, int end) -> Stage& {
    wait_for_copies<STAGES - 2>();
    __syncthreads();
    fetch(group + STAGES - 1, end);
    return stages[u32(group) % STAGES];
  };

  Sums c = {};
  const int own_row = block_row + threadIdx.x;
  const bool is_gated = GRADED && own_row < rows && threshold[source_of(own_row)] > 0;
  if (GRADED && __syncthreads_or(is_gated)) {
#pragma unroll 1
    for (int plane = 0; plane < PLANES; ++plane) {
      const int end = plane < 2 ? groups : fine_groups;
      __syncthreads();  // the previous plane's stages have been read
      begin(end);
      for (int group = 0; group < end; ++group) {
        Stage& stage = arrived(group, end);
        if (is_gated) drop_inputs(stage, masks[own_row * (2 * groups + fine_groups) + plane * groups + group]);
        __syncthreads();
        if (has_rows) add_plane(c, stage, rows - block_row, plane);
      }
    }
  } else {
    begin(groups);
    for (int group = 0; group < fine_groups; ++group)
      if (const Stage& stage = arrived(group, groups); has_rows) add_joined<true>(c, stage, rows - block_row);
    for (int group = fine_groups; group < groups; ++group)
      if (const Stage& stage = arrived(group, groups); has_rows) add_joined<false>(c, stage, rows - block_row);
  }

  if (HALVED && !join_halves(c, stages)) return;
#pragma unroll
  for (int r = 0; r < 8; ++r) {
    const int staged_row = block_row + warp_row + 8 * r + g;
    if (staged_row >= rows) continue;
    const size_t row = source_of(staged_row);
    const float unit = WEIGHT_UNIT * row_scales[staged_row];
#pragma unroll
    for (int quad = 0; quad < 4; ++quad) {
      const int i = quad / 2 * 4, e = r % 2 * 2 + quad % 2;
      const int column = block_column + warp % 2 * 64 + own_output(2 * t + quad % 2, i);
      if (column >= outputs) continue;
      float4 v = load<float4>(bias + column);
      const float4 u = INT8_SCALES ? load<float4>(scale_units + column) : float4{1, 1, 1, 1};
      v.x += unit * u.x * c[r / 2][i][e], v.y += unit * u.y * c[r / 2][i + 1][e];
      v.z += unit * u.z * c[r / 2][i + 2][e], v.w += unit * u.w * c[r / 2][i + 3][e];
      if (residual) {
        const float4 held = load<float4>(residual + row * outputs + column);
        v.x += held.x, v.y += held.y, v.z += held.z, v.w += held.w;
      }
      if (glu)
        store(y + (row * outputs + column) / 2, float2{glu_of(v.x, v.y), glu_of(v.z, v.w)});
      else
        store(y + row * outputs + column, v);
    }
  }
}
