// This is the product for a step of many rows. It reads the same input-major codes as matvec.cu, once for each block of
// rows. Defines: GRADED, INT8_SCALES, GELU, INT8_PREFILL, BLOCK_ROWS (32, 64 or 128) and EXPERTS, with which blockIdx.x
// counts runs.
//
// Each warp has all the block's rows and a quarter of its columns, so a weight is unpacked only once.
//
// Rows that read every plane take one product, with the planes joined in registers. Such a row's result depends neither
// on other such rows nor on BLOCK_ROWS, so a prompt gives the same bits however it is cut. With INT8_PREFILL, a prompt's
// product is in INT8. A block with gated rows takes a product for each plane of a graded matrix.
#include "experts.cuh"
#include "tile_halves.cuh"
#if INT8_PREFILL
#include "tile_bytes.cuh"
#endif

constexpr int TILES = BLOCK_ROWS / 16;

// A stage has four 16-byte pieces of each row, which are one group of inputs in FP16, or two in INT8.
template <int GROUPS>
struct Stage {
  uint4 x[BLOCK_ROWS * 4];
  GroupTile groups[GROUPS];
};

// This is a block's part of the matrix. Each thread points at its own piece of the first group.
struct Matrix {
  const char *codes, *fine_codes;
  const Scale* scales;
  int groups, fine_groups, outputs;

  DEVICE void start_copy(GroupTile& tile, int group) const {
    const int line = threadIdx.x / 4, t = threadIdx.x % 4;
    const u32 stride = GROUP * codes_stride(outputs);
    copy_async(&tile.codes[slot(line, t)], row_at(codes, group, stride));
    if (GRADED)
      copy_async_if(group < fine_groups && t < 2, &tile.codes[fine_slot(line, t % 2)],
                    row_at(fine_codes, group, stride / 2));
    copy_async_if(threadIdx.x < BLOCK / SCALES_IN_PIECE, &tile.scales[threadIdx.x % (BLOCK / SCALES_IN_PIECE)],
                  row_at(scales, group, outputs * sizeof(Scale)));
  }
};

// Streams the first `steps` stages of the rows and the matrix through shared memory.
template <int GROUPS>
class Ring {
 public:
  static constexpr int LENGTH = STAGES + 1 - GROUPS;
  typedef Stage<GROUPS> Stages[LENGTH];

  DEVICE Ring(void* memory, const RowCopier& rows, const Matrix& matrix, int steps)
      : stages(static_cast<Stage<GROUPS>*>(memory)), rows(rows), matrix(matrix), steps(steps) {
    for (int index = 0; index < LENGTH - 1; ++index) fetch(stages[index]);
  }

  // Returns the oldest stage once it has arrived, and refills the one before it.
  DEVICE Stage<GROUPS>& next() {
    const int spent = taken;
    taken = spent == LENGTH - 1 ? 0 : spent + 1;
    wait_for_copies<LENGTH - 2>();
    __syncthreads();
    fetch(stages[spent]);
    return stages[taken];
  }

 private:
  Stage<GROUPS>* const stages;
  const RowCopier rows;
  const Matrix matrix;
  const int steps;
  int ahead = 0, taken = LENGTH - 1;

  // Past the last group, that one is read again. The rows have zeros there.
  DEVICE void fetch(Stage<GROUPS>& stage) {
    if (ahead < steps) {
      rows.start<BLOCK_ROWS>(stage.x, ahead);
#pragma unroll
      for (int i = 0; i < GROUPS; ++i)
        matrix.start_copy(stage.groups[i], i ? min(GROUPS * ahead + i, matrix.groups - 1) : GROUPS * ahead);
    }
    ++ahead;
    commit_copies();
  }
};

// c[m][j] is the mma of the block's mth 16 rows. Its column n is the output first_output(n) + j.
template <typename T>
using Sums = T[TILES][OWN][4];

// Adds the product of one half of a stage's rows. An expert's run often has far fewer `rows` than its block.
template <typename T>
DEVICE void add_half(Sums<T>& c, const uint4* x, int half, const u32 (&b)[OWN][2], int rows) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int m = 0; m < TILES; ++m) {
#if EXPERTS
    if (m && m % 2 == 0 && 16 * m >= rows) break;
#endif
    u32 a[4];
    load_matrices(a, &x[slot(16 * m + lane % 16, 2 * half + lane / 16)]);
#pragma unroll
    for (int j = 0; j < OWN; ++j) mma(c[m][j], a[0], a[1], a[2], a[3], b[j][0], b[j][1]);
  }
}

DEVICE void add_group(Sums<float>& c, const Stage<1>& stage, const GroupHalves& b, int rows) {
  add_half(c, stage.x, 0, b[0], rows);
  add_half(c, stage.x, 1, b[1], rows);
}

template <bool FINE>
DEVICE void add_joined(Sums<float>& c, const Stage<1>& stage, int rows) {
  GroupHalves b;
  joined_halves<FINE>(b, stage.groups[0]);
  add_group(c, stage, b, rows);
}

#if INT8_PREFILL
// The first of the stage's two groups has a third plane if FINE, and then the second may too.
template <bool FINE>
DEVICE void add_joined(Sums<int>& c, const Stage<2>& stage, int rows, bool are_both_fine) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    u32 b[OWN][2];
    joined_bytes<FINE>(b, stage.groups[i], !i || are_both_fine);
    add_half(c, stage.x, i, b, rows);
  }
}
#endif

// Sets to zero the inputs of a stage that skip a plane. Each thread takes one row. `mask` has the inputs that read it.
DEVICE void drop_inputs(Stage<1>& stage, u32 mask) {
  for (int input = 0; input < GROUP; ++input)
    if (!(mask >> input & 1)) reinterpret_cast<u16*>(&stage.x[slot(threadIdx.x, input / 8)])[input % 8] = 0;
}

extern "C" __global__ void __launch_bounds__(BLOCK, BLOCK_ROWS == BLOCK ? 2 : 3)
    matmul(const u16* __restrict__ staged, const float* __restrict__ row_scales, const u32* __restrict__ masks,
           const float* __restrict__ threshold, const char* __restrict__ codes, const char* __restrict__ fine_codes,
           const Scale* __restrict__ scales, const float* __restrict__ scale_units, const float* __restrict__ bias,
           const float* __restrict__ residual, float* __restrict__ y, int rows, int inputs, int fine, int outputs,
           int glu EXPERT_PARAMETERS) {
  __shared__ union {
    Ring<1>::Stages of_halves;
    Ring<1 + INT8_PREFILL>::Stages of_bytes;
  } memory;
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
#if EXPERTS
  const Run run = runs[blockIdx.x];
  if (!run.count) return;
  TAKE_MATRIX_OF(run.expert);
  rows = run.first + run.count;
  const int block_row = run.first;
  auto source_of = [=](int row) { return sorted[row]; };
#else
  const int block_row = blockIdx.x * BLOCK_ROWS;
  auto source_of = [](int row) { return row; };
#endif
  const int block_column = blockIdx.y * BLOCK, first_piece = block_column / PIECE_COLUMNS;
  const int groups = inputs / GROUP, fine_groups = GRADED ? fine / GROUP : 0, own_rows = min(rows - block_row, BLOCK_ROWS);
  const size_t line = threadIdx.x / 4, stride = codes_stride(outputs);
  codes += line * stride + piece_offset(GRADED ? t / 2 : 0, first_piece + (GRADED ? t % 2 : t), outputs);
  fine_codes += line * (stride / 2) + piece_offset(2, first_piece + t % 2, outputs);
  scales += min(block_column + SCALES_IN_PIECE * int(threadIdx.x), outputs - SCALES_IN_PIECE);
  const Matrix matrix = {codes, fine_codes, scales, groups, fine_groups, outputs};

  Sums<float> c = {};
  float weight_unit = HALF_UNIT;
  const int own_row = block_row + threadIdx.x;
  const bool is_gated = GRADED && threadIdx.x < own_rows && threshold[source_of(own_row)] > 0;
  if (GRADED && __syncthreads_or(is_gated)) {
#pragma unroll 1
    for (int plane = 0; plane < PLANES; ++plane) {
      const int end = plane < 2 ? groups : fine_groups;
      __syncthreads();  // the previous plane's stages have been read
      Ring<1> ring(&memory, RowCopier(staged, block_row, rows, inputs), matrix, end);
      for (int group = 0; group < end; ++group) {
        Stage<1>& stage = ring.next();
        if (is_gated) drop_inputs(stage, masks[own_row * (2 * groups + fine_groups) + plane * groups + group]);
        __syncthreads();
        GroupHalves b;
        plane_halves(b, stage.groups[0], plane);
        add_group(c, stage, b, own_rows);
      }
    }
#if INT8_PREFILL
  } else if (is_prompt(threshold)) {
    const int steps = ceil_div(groups, 2);
    Ring<2> ring(&memory, RowCopier(staged, block_row, rows, GROUP * steps), matrix, steps);
    Sums<int> exact = {};
    int group = 0;
    for (; group < fine_groups; group += 2) add_joined<GRADED>(exact, ring.next(), own_rows, group + 1 < fine_groups);
    for (; group < groups; group += 2) add_joined<false>(exact, ring.next(), own_rows, false);
#pragma unroll
    for (int i = 0; i < TILES * OWN * 4; ++i) c[i / (OWN * 4)][i / 4 % OWN][i % 4] = exact[i / (OWN * 4)][i / 4 % OWN][i % 4];
    weight_unit = BYTE_UNIT;
#endif
  } else {
    Ring<1> ring(&memory, RowCopier(staged, block_row, rows, inputs), matrix, groups);
    for (int group = 0; group < fine_groups; ++group) add_joined<GRADED>(c, ring.next(), own_rows);
    for (int group = fine_groups; group < groups; ++group) add_joined<false>(c, ring.next(), own_rows);
  }

#pragma unroll
  for (int n = 0; n < 2; ++n) {
    const int column = block_column + first_output(2 * t + n);
    if (column >= outputs) continue;
    const float4 offset = load<float4>(bias + column);
    const float4 u = INT8_SCALES ? load<float4>(scale_units + column) : float4{1, 1, 1, 1};
#pragma unroll
    for (int first = 0; first < 2 * TILES; first += 4) {
      size_t row[4];  // of these four, all are loaded before any is used, so that their waits overlap
      float unit[4];
      float4 held[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int staged_row = min(block_row + 8 * (first + i) + g, rows - 1);
        row[i] = source_of(staged_row);
        unit[i] = weight_unit * row_scales[staged_row];
        held[i] = residual ? load<float4>(residual + row[i] * outputs + column) : float4{};
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int m = (first + i) / 2, e = i % 2 * 2 + n;
        const float4 v = {fmaf(unit[i] * u.x, c[m][0][e], offset.x) + held[i].x,
                          fmaf(unit[i] * u.y, c[m][1][e], offset.y) + held[i].y,
                          fmaf(unit[i] * u.z, c[m][2][e], offset.z) + held[i].z,
                          fmaf(unit[i] * u.w, c[m][3][e], offset.w) + held[i].w};
        if (8 * (first + i) + g >= own_rows) continue;
        if (glu)
          store(y + (row[i] * outputs + column) / 2, float2{glu_of(v.x, v.y), glu_of(v.z, v.w)});
        else
          store(y + row[i] * outputs + column, v);
      }
    }
  }
}
