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

  // Past the last group, a tile keeps what it held. That is never multiplied, or only in integers and by zeros.
  DEVICE void start_copy(GroupTile& tile, int group, bool wanted) const {
    const int line = threadIdx.x / 4, t = threadIdx.x % 4;
    const u32 stride = GROUP * codes_stride(outputs);
    wanted &= group < groups;
    copy_async_if(wanted, &tile.codes[slot(line, t)], row_at(codes, group, stride));
    if (GRADED)
      copy_async_if(group < fine_groups && t < 2, &tile.codes[fine_slot(line, t % 2)],
                    row_at(fine_codes, group, stride / 2));
    copy_async_if(wanted && threadIdx.x < BLOCK / SCALES_IN_PIECE, &tile.scales[threadIdx.x % (BLOCK / SCALES_IN_PIECE)],
                  row_at(scales, group, outputs * sizeof(Scale)));
  }
};

// Streams the first `steps` stages of the rows and the matrix through shared memory. The matrix is LEAD groups ahead of the
// rows, so that a group can be unpacked during the previous one's product.
template <int GROUPS, int LEAD = 0>
class Ring {
 public:
  static constexpr int LENGTH = STAGES + 1 - GROUPS;
  typedef Stage<GROUPS> Stages[LENGTH];

  DEVICE Ring(void* memory, const RowCopier& rows, const Matrix& matrix, int steps)
      : stages(static_cast<Stage<GROUPS>*>(memory)), rows(rows), matrix(matrix), steps(steps) {
    if (LEAD) matrix.start_copy(stages[taken].groups[0], 0, true);
    for (int index = 0; index < LENGTH - 1; ++index) fetch(stages[index]);
  }

  // Returns the group that no stage has, before the first `next`.
  DEVICE const GroupTile& leading_group() const { return arrived().groups[0]; }

  // Returns the oldest stage. One `refill` must follow.
  DEVICE Stage<GROUPS>& next() {
    spent = taken;
    taken = spent == LENGTH - 1 ? 0 : spent + 1;
    return arrived();
  }

  DEVICE void refill() { fetch(stages[spent]); }

 private:
  Stage<GROUPS>* const stages;
  const RowCopier rows;
  const Matrix matrix;
  const int steps;
  int ahead = 0, taken = LENGTH - 1, spent = 0;

  DEVICE Stage<GROUPS>& arrived() const {
    wait_for_copies<LENGTH - 2>();
    __syncthreads();
    return stages[taken];
  }

  DEVICE void fetch(Stage<GROUPS>& stage) {
    rows.start<BLOCK_ROWS>(stage.x, ahead, ahead < steps);
#pragma unroll
    for (int i = 0; i < GROUPS; ++i) matrix.start_copy(stage.groups[i], GROUPS * ahead + LEAD + i, ahead < steps);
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
    load_matrices(a, &x[slot(lane % 16, 2 * half + lane / 16)] + 4 * 16 * m);
#pragma unroll
    for (int j = 0; j < OWN; ++j) mma(c[m][j], a[0], a[1], a[2], a[3], b[j][0], b[j][1]);
  }
}

// Adds the product of the group in `b`, and replaces it with the following one, which has a third plane if FINE.
template <bool FINE>
DEVICE void add_joined(Sums<float>& c, Ring<1, 1>& ring, GroupHalves& b, int rows) {
  const Stage<1>& stage = ring.next();
  GroupHalves following;
  joined_halves<FINE>(following, stage.groups[0]);
  add_half(c, stage.x, 0, b[0], rows);
  ring.refill();
  add_half(c, stage.x, 1, b[1], rows);
#pragma unroll
  for (int i = 0; i < 4 * OWN; ++i) b[i / (2 * OWN)][i / 2 % OWN][i % 2] = following[i / (2 * OWN)][i / 2 % OWN][i % 2];
}

#if INT8_PREFILL
// The first of the stage's two groups has a third plane if FINE, and then the second may too. A lead is slower here.
template <bool FINE>
DEVICE void add_joined(Sums<int>& c, Ring<2>& ring, int rows, bool are_both_fine) {
  const Stage<2>& stage = ring.next();
  ring.refill();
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

// A lane's sums lie far apart in their rows, so storing them would write each sector of memory in several parts. They
// pass through shared memory instead, a few rows at a time, and each warp then has whole rows.
class Exchange {
 public:
  static constexpr int ROWS = 32, OWN_ROWS = ROWS / (BLOCK / 32);

  DEVICE void put(const Sums<float>& c, int first_row) {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < ROWS / 8 * 2; ++i) {
      const int eighth = i / 2, n = i % 2, e = eighth % 2 * 2 + n;
      const float(&own)[OWN][4] = c[first_row / 16 + eighth / 2];
      (&at(g, first_output(2 * t + n) / OWN))[8 * eighth * PIECES] = {own[0][e], own[1][e], own[2][e], own[3][e]};
    }
    __syncthreads();
  }

  // A warp takes OWN_ROWS rows in a run, and each of its lanes OWN outputs of them.
  DEVICE float4 get(int own_row) { return (&at(own_row, threadIdx.x % 32))[threadIdx.x / 32 * OWN_ROWS * PIECES]; }

 private:
  static constexpr int PIECES = BLOCK / OWN;
  float4 sums[ROWS * PIECES];

  // The XOR spreads the pieces that 8 lanes put over all the banks.
  DEVICE float4& at(int row, int piece) { return sums[row * PIECES + (piece ^ (piece / 8 % 2 * 2 + row % 2))]; }
};

extern "C" __global__ void __launch_bounds__(BLOCK, BLOCK_ROWS == BLOCK ? 2 : 3)
    matmul(const u16* __restrict__ staged, const float* __restrict__ row_scales, const u32* __restrict__ masks,
           const float* __restrict__ threshold, const char* __restrict__ codes, const char* __restrict__ fine_codes,
           const Scale* __restrict__ scales, const float* __restrict__ scale_units, const float* __restrict__ bias,
           const float* __restrict__ residual, float* __restrict__ y, int rows, int inputs, int fine, int outputs,
           int glu EXPERT_PARAMETERS) {
  __shared__ union {
    Ring<1>::Stages of_halves;
    Ring<1 + INT8_PREFILL>::Stages of_bytes;
    Exchange exchange;
  } memory;
  const int t = threadIdx.x % 4;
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
        ring.refill();
        if (is_gated) drop_inputs(stage, masks[own_row * (2 * groups + fine_groups) + plane * groups + group]);
        __syncthreads();
        GroupHalves b;
        plane_halves(b, stage.groups[0], plane);
        add_half(c, stage.x, 0, b[0], own_rows);
        add_half(c, stage.x, 1, b[1], own_rows);
      }
    }
#if INT8_PREFILL
  } else if (is_prompt(threshold)) {
    const int steps = ceil_div(groups, 2);
    Ring<2> ring(&memory, RowCopier(staged, block_row, rows, GROUP * steps), matrix, steps);
    Sums<int> exact = {};
    int group = 0;
    for (; group < fine_groups; group += 2) add_joined<GRADED>(exact, ring, own_rows, group + 1 < fine_groups);
    for (; group < groups; group += 2) add_joined<false>(exact, ring, own_rows, false);
#pragma unroll
    for (int i = 0; i < TILES * OWN * 4; ++i) c[i / (OWN * 4)][i / 4 % OWN][i % 4] = exact[i / (OWN * 4)][i / 4 % OWN][i % 4];
    weight_unit = BYTE_UNIT;
#endif
  } else {
    Ring<1, 1> ring(&memory, RowCopier(staged, block_row, rows, inputs), matrix, groups);
    GroupHalves b;
    if (fine_groups)
      joined_halves<GRADED>(b, ring.leading_group());
    else
      joined_halves<false>(b, ring.leading_group());
    int following = 1;
    for (; following < fine_groups; ++following) add_joined<GRADED>(c, ring, b, own_rows);
    for (; following <= groups; ++following) add_joined<false>(c, ring, b, own_rows);
  }

  const int column = block_column + threadIdx.x % 32 * OWN, read_column = min(column, outputs - OWN);
  const float4 offset = load<float4>(bias + read_column);
  const float4 u = INT8_SCALES ? load<float4>(scale_units + read_column) : float4{1, 1, 1, 1};
#pragma unroll
  for (int first = 0; first < BLOCK_ROWS; first += Exchange::ROWS) {
    if (first >= own_rows) break;
    constexpr int COUNT = Exchange::OWN_ROWS;  // all of whose loads come before any use, so that their waits overlap
    const int warp_row = block_row + first + threadIdx.x / 32 * COUNT, stored = column < outputs ? rows - warp_row : 0;
    u32 sources[COUNT];
    float units[COUNT];
    float4 v[COUNT] = {};
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const int staged_row = min(warp_row + i, rows - 1);
      sources[i] = source_of(staged_row);
      units[i] = weight_unit * row_scales[staged_row];
    }
    if (residual) {
#pragma unroll
      for (int i = 0; i < COUNT; ++i) v[i] = load<float4>(row_at(residual + read_column, sources[i], 4 * outputs));
    }
    memory.exchange.put(c, first);
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const float4 sums = memory.exchange.get(i);
      v[i] = {fmaf(units[i] * u.x, sums.x, offset.x) + v[i].x, fmaf(units[i] * u.y, sums.y, offset.y) + v[i].y,
              fmaf(units[i] * u.z, sums.z, offset.z) + v[i].z, fmaf(units[i] * u.w, sums.w, offset.w) + v[i].w};
    }
    if (glu) {
#pragma unroll
      for (int i = 0; i < COUNT; ++i)
        store_if(i < stored, row_at(y + column / 2, sources[i], 2 * outputs),
                 float2{glu_of(v[i].x, v[i].y), glu_of(v[i].z, v[i].w)});
    } else {
#pragma unroll
      for (int i = 0; i < COUNT; ++i)
        if (i < stored) store(row_at(y + column, sources[i], 4 * outputs), v[i]);
    }
  }
}
