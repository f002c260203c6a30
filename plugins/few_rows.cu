// This is the INT4 product for 2 to 8 rows, which share one read of each weight. stage_rows.cu has gated them.
// Defines: COLUMNS, INT8_SCALES, GELU and ROWS, which is 4 or 8 and no less than the number of rows.
//
// The weights are the mma's A, and the rows are the 8 columns of its B, so a row costs no instruction of its own.
// Four rows leave room for two scale groups side by side, and the scales are then applied half as often. The groups
// that fill B in this way make a pass.
//
// A team of warps takes a tile of COLUMNS outputs and deals out the passes. Each warp streams its own through a ring of
// stages, so warps meet only to add up a tile.
#include "codes.cuh"
#include "glu.cuh"
#include "scales.cuh"

constexpr int PIECES = COLUMNS / 32;  // 16-byte pieces of a weight row: 32 codes each
constexpr int PASS_GROUPS = 8 / ROWS, PASS = PASS_GROUPS * GROUP;
constexpr int SCALE_PIECES = COLUMNS * sizeof(Scale) / 16;  // in one group of a tile
constexpr int STAGES = 3;

struct Stage {
  uint4 codes[PASS * PIECES];
  uint4 scales[PASS_GROUPS * SCALE_PIECES];
};

// Returns where a piece of a weight row lies. One matrix of a load is two neighbouring rows out of every 8, and the
// XOR spreads those over all the banks of shared memory.
DEVICE int slot(int row, int piece) {
  const int eight = row / 8 % 4;
  return (row * PIECES + piece) ^ (PIECES == 8 ? 2 * eight + row % 2 : PIECES == 4 ? eight : eight + (eight & 2));
}

// A warp's copies run STAGES - 1 passes ahead of its products, and carry on across the ends of tiles.
struct Stream {
  const char* codes;
  const Scale* scales;
  Stage* ring;
  int inputs, outputs, member, team, stride;
  int tile, pass, oldest;

  // Past an edge, the last piece or group is read again. Those outputs are never stored, and those inputs are zero.
  DEVICE void fetch(Stage& stage) {
    const int lane = threadIdx.x % 32;
    if (tile * COLUMNS < outputs) {
      const char* source = codes + min(tile * COLUMNS + 32 * (lane % PIECES), outputs - 32) / 2;
#pragma unroll
      for (int i = 0; i < PASS * PIECES / 32; ++i) {
        const int row = 32 / PIECES * i + lane / PIECES, input = min(pass * PASS + row, inputs - 1);
        copy_async(&stage.codes[slot(row, lane % PIECES)], row_at(source, input, outputs / 2));
      }
      constexpr int IN_PIECE = 16 / sizeof(Scale);
#pragma unroll
      for (int first = 0; first < PASS_GROUPS * SCALE_PIECES; first += 32) {
        const int piece = first + lane, group = min(pass * PASS_GROUPS + piece / SCALE_PIECES, inputs / GROUP - 1);
        const int column = min(tile * COLUMNS + IN_PIECE * (piece % SCALE_PIECES), outputs - IN_PIECE);
        if (piece < PASS_GROUPS * SCALE_PIECES)
          copy_async(&stage.scales[piece], row_at(scales + column, group, outputs * sizeof(Scale)));
      }
      pass += team;
      if (pass * PASS >= inputs) pass = member, tile += stride;
    }
    commit_copies();
  }

  // Returns the oldest stage once it has arrived, and refills the one before it.
  DEVICE const Stage& next() {
    const int taken = oldest;
    oldest = taken == STAGES - 1 ? 0 : taken + 1;
    wait_for_copies<STAGES - 2>();
    __syncwarp();
    fetch(ring[taken ? taken - 1 : STAGES - 1]);
    return ring[taken];
  }
};

// Column g of B is row g % ROWS in group g / ROWS of the pass. Lane (g, t) holds its inputs 8t to 8t + 7.
DEVICE uint4 inputs_of(const u16* halves, int rows, int inputs, int pass) {
  const int g = threadIdx.x % 32 / 4, first = pass * PASS + g / ROWS * GROUP + 8 * (threadIdx.x % 4);
  return first < inputs && g % ROWS < rows ? load<uint4>(halves + g % ROWS * inputs + first) : uint4{};
}

// In lane (g, t), sums[p][e][j] belongs to output 32p + 4g + j and to column 2t + e of B.
DEVICE void add_pass(float (&sums)[PIECES][2][4], const Stage& stage, uint4 x, u32 high_bytes) {
  const int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  // Every product starts from minus what codes of weight 0 would give.
  constexpr u32 NEGATIVE = 0x8000, BOTH = 0x10001;
  constexpr u32 UPPER = (NEGATIVE | u32(UPPER_ZERO)) * BOTH, BYTE = (NEGATIVE | u32(BYTE_ZERO)) * BOTH;
  float start[4] = {};
  mma(start, UPPER, BYTE, UPPER, BYTE, x.x, x.y);
  mma(start, UPPER, BYTE, UPPER, BYTE, x.z, x.w);
  // Matrix m of a load must hold the weight rows of the inputs in each lane's word m.
  const int row = lane % 8 / 2 * 8 + lane / 8 * 2 + lane % 2;
  const FourScales* scales = reinterpret_cast<const FourScales*>(stage.scales + 2 * t / ROWS * SCALE_PIECES) + g;
#pragma unroll
  for (int p = 0; p < PIECES; ++p) {
    float c[2][4] = {{start[0], start[1], start[2], start[3]}, {start[0], start[1], start[2], start[3]}};
#pragma unroll
    for (int group = 0; group < PASS_GROUPS; ++group) {
      const uint4 b = g / ROWS == group ? x : uint4{};
      u32 words[4];
      load_matrices_transposed(words, &stage.codes[slot(GROUP * group + row, p)]);
#pragma unroll
      for (int byte = 0; byte < 2; ++byte) {
        add_codes(c[byte], words[0], words[1], byte, high_bytes, b.x, b.y);
        add_codes(c[byte], words[2], words[3], byte, high_bytes, b.z, b.w);
      }
    }
    const uint2 four = as_halves(scales[8 * p]);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int byte = i / 2, e = i % 2;
      const u32 pair = byte ? four.y : four.x;
      sums[p][e][2 * byte] += fmaf(-16, c[byte][e], c[byte][2 + e]) * low_half(pair);
      sums[p][e][2 * byte + 1] += c[byte][e] * high_half(pair);
    }
  }
}

// `residual` is null where the operator has none. A row of y has `stored` values. No team has more warps than passes.
extern "C" __global__ void __launch_bounds__(COLUMNS == 256 ? 256 : 512)
    few_rows(const u16* __restrict__ halves, const float* __restrict__ row_scales, const char* __restrict__ codes,
             const Scale* __restrict__ scales, const float* __restrict__ scale_units, const float* __restrict__ bias,
             const float* __restrict__ residual, float* __restrict__ y, int rows, int inputs, int outputs, int stored,
             int glu, int team) {
  const int lane = threadIdx.x % 32, warp = uniform(threadIdx.x / 32), warps = blockDim.x / 32, member = warp % team;
  const int first_tile = blockIdx.x * (warps / team) + warp / team, stride = gridDim.x * (warps / team);
  Stage* stages = reinterpret_cast<Stage*>(dynamic_shared());
  float* partials = reinterpret_cast<float*>(stages + warps * STAGES) + (warp - member) * ROWS * COLUMNS;
  Stream stream = {codes, scales, stages + warp * STAGES, inputs, outputs, member, team, stride, first_tile, member, 0};
#pragma unroll
  for (int i = 0; i < STAGES - 1; ++i) stream.fetch(stream.ring[i]);
  const u32 high_bytes = HIGH_BYTES | inputs >> 31;  // hidden from the compiler, as in matvec.cu

  for (int tile = first_tile; (tile - warp / team) * COLUMNS < outputs; tile += stride) {
    float sums[PIECES][2][4] = {};
    uint4 ahead = inputs_of(halves, rows, inputs, member);
    for (int pass = member; pass * PASS < inputs && tile * COLUMNS < outputs; pass += team) {
      const uint4 x = ahead;
      ahead = inputs_of(halves, rows, inputs, pass + team);
      add_pass(sums, stream.next(), x, high_bytes);
    }

    __syncthreads();  // the previous tile's partial sums have been read
#pragma unroll
    for (int i = 0; i < 2 * PIECES; ++i) {
      const int p = i / 2, row = 2 * (lane % 4) + i % 2;
      float(&four)[4] = sums[p][i % 2];
#pragma unroll
      for (int j = 0; PASS_GROUPS == 2 && j < 4; ++j) four[j] += __shfl_xor_sync(ALL_LANES, four[j], 2);
      float* at = partials + (member * ROWS + row) * COLUMNS + 32 * p + lane / 4 * 4;
      if (row < ROWS) store(at, float4{four[0], four[1], four[2], four[3]});
    }
    __syncthreads();
    for (int i = 2 * (32 * member + lane); i < rows * COLUMNS; i += 2 * 32 * team) {
      const int row = i / COLUMNS, column = tile * COLUMNS + i % COLUMNS;
      if (column >= outputs) continue;
      float2 sum = {};
      for (int w = 0; w < team; ++w) {
        const float2 partial = load<float2>(partials + w * ROWS * COLUMNS + i);
        sum.x += partial.x, sum.y += partial.y;
      }
      const float2 units = INT8_SCALES ? load<float2>(scale_units + column) : float2{1, 1};
      const float2 added = residual ? load<float2>(residual + row * stored + column) : float2{};
      const float first = bias[column] + added.x + sum.x / SUBNORMAL * units.x * row_scales[row];
      const float second = bias[column + 1] + added.y + sum.y / SUBNORMAL * units.y * row_scales[row];
      if (glu) y[row * stored + column / 2] = glu_of(first, second);
      if (!glu && column < stored) y[row * stored + column] = first;
      if (!glu && column + 1 < stored) y[row * stored + column + 1] = second;
    }
  }
}
