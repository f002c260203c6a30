// This is the gated product for up to 8 rows. It loads only the rows of codes that the gate chose, each once.
// Defines: COLUMNS, STAGES, GRADED, INT8_SCALES, GELU and ROWS, which is 1, 4 or 8 and no less than the rows.
//
// A lone row is gated here, and blockIdx.y counts lone rows. gate_rows.cu has gated several.
//
// A team of warps takes a tile of COLUMNS outputs and deals out the groups of inputs. Each warp streams its own through
// a ring of stages, so warps meet only to add up a tile. One INT8 mma takes 16 outputs of one plane of a group. Codes
// are its A as they are, but for a mask. Its B has four slots, each of which is a row's low and high digits. A lone
// row fills the slots with four groups, so it applies scales a quarter as often. Those groups make a pass.
//
// The products are exact. So a row of codes that was not loaded may hold anything, since its digits are zero.
#include "digits.cuh"
#include "glu.cuh"
#include "scales.cuh"

constexpr int PIECES = COLUMNS / PIECE_COLUMNS;  // in a tile's row of one plane
constexpr int LINE = COLUMNS / 32;               // in its row of `codes`, which has two planes if it is graded
constexpr int OWN = 2 * FIELDS;                  // outputs that a lane has in each piece
constexpr int SETS = ROWS == 8 ? 2 : 1;          // of four slots
constexpr int PASS = ROWS == 1 ? 4 : 1;          // groups
constexpr int SCALE_PIECES = COLUMNS * sizeof(Scale) / 16;
constexpr int MOST_WARPS = COLUMNS == 256 ? 8 : COLUMNS * ROWS == 1024 ? 12 : 16;  // that have registers

// A stage holds one group. It has the group's digits too, unless the block keeps all of those for a lone row.
struct Stage {
  uint4 codes[GROUP * (LINE + (GRADED ? PIECES : 0))];
  uint4 scales[SCALE_PIECES];
#if ROWS > 1
  Digits digits[PLANES][ROWS];
  GroupSummary summaries[ROWS];
#endif
};

// WIDTH neighbouring lanes copy WIDTH neighbouring rows of a group, one after another, and each lane a piece of them.
// This returns where a lane's ith copy goes. One matrix of a load is two neighbouring rows out of every 8, and the XOR
// spreads those over all the banks of shared memory.
DEVICE u32 copy_slot(u32 lane, u32 i) { return 32 * i + (lane ^ (lane / 8 * 2 + i % 2)); }

template <int WIDTH>
DEVICE u32 slot(u32 row, u32 piece) {
  return copy_slot(row / WIDTH * WIDTH + piece, row % WIDTH);
}

// A lane copies its piece of some rows of a plane.
template <int WIDTH>
struct PlaneCopier {
  const char* first;  // its piece of its first row in group 0
  const u32* masks;
  u32 stride;

  DEVICE PlaneCopier(const char* piece, const u32* masks, u32 stride)
      : first(opaque(piece + threadIdx.x % 32 / WIDTH * WIDTH * size_t(stride))), masks(masks), stride(stride) {}

  // Starts copying those of a group's rows that were chosen.
  DEVICE void start(uint4* target, int group) const {
    const u32 lane = threadIdx.x % 32, mask = masks[group] >> lane / WIDTH * WIDTH;
    const char* source = row_at(first, group, GROUP * stride);
#pragma unroll
    for (int i = 0; i < WIDTH; ++i, source += stride)
      copy_async_if(mask & 1 << i, target + copy_slot(lane, i % 2) + i / 2 * 64, source);
  }
};

struct Matrix {
  const char *codes, *fine_codes;
  const Scale* scales;
  int groups, fine_groups, outputs;
};

// Streams a warp's groups of one tile. Its copies run a whole ring ahead of its products, less one stage.
class Stream {
 public:
  DEVICE Stream(const Matrix& matrix, const Gated& gated, const u32* masks, Stage* ring, int tile, int member, int team)
      : matrix(matrix),
        gated(gated),
        ring(ring),
        team(team),
        coarse(matrix.codes + own_piece(own_plane(), tile, matrix.outputs), masks + own_plane() * matrix.groups,
               codes_stride(matrix.outputs)),
        fine(matrix.fine_codes + own_piece(2, tile, matrix.outputs), masks + 2 * matrix.groups, coarse.stride / 2),
        ahead(member * PASS) {
    constexpr int IN_PIECE = 16 / sizeof(Scale);
    scales = opaque(matrix.scales + min(tile * COLUMNS + IN_PIECE * int(threadIdx.x % 32), matrix.outputs - IN_PIECE));
#pragma unroll 1
    for (int index = 0; index < STAGES - 1; ++index) fetch(ring[index]);
  }

  // Returns the oldest stage once it has arrived, and refills the one before it.
  DEVICE const Stage& next() {
    const int spent = taken;
    taken = spent == STAGES - 1 ? 0 : spent + 1;
    wait_for_copies<STAGES - 2>();
    __syncwarp();
    fetch(ring[spent]);
    return ring[taken];
  }

 private:
  const Matrix matrix;
  const Gated gated;
  Stage* const ring;
  const int team;
  const PlaneCopier<LINE> coarse;  // of the first two planes, which share cache lines
  const PlaneCopier<PIECES> fine;
  const Scale* scales;  // this lane's piece of them
  int ahead, taken = STAGES - 1;

  DEVICE static int own_plane() { return threadIdx.x % LINE / PIECES; }

  DEVICE static int own_piece(int plane, int tile, int outputs) {
    return piece_offset(plane, tile * PIECES + threadIdx.x % PIECES, outputs);
  }

  DEVICE void fetch(Stage& stage) {
    const int lane = threadIdx.x % 32, groups = matrix.groups;
    if (ahead < groups) {
      const bool is_fine = GRADED && ahead < matrix.fine_groups;
      coarse.start(stage.codes, ahead);
      copy_async_if(lane < SCALE_PIECES, stage.scales + lane, row_at(scales, ahead, matrix.outputs * sizeof(Scale)));
      if (is_fine) fine.start(stage.codes + GROUP * LINE, ahead);
#if ROWS > 1
#pragma unroll
      for (int plane = 0; plane < PLANES; ++plane) {
        const uint4* digits = reinterpret_cast<const uint4*>(gated.digits + (plane * groups + ahead) * ROWS);
        const bool wanted = lane < 4 * ROWS && (plane < 2 || is_fine);
        copy_async_if(wanted, reinterpret_cast<uint4*>(stage.digits[plane]) + lane, digits + lane);
      }
      copy_async_if(lane < ROWS, stage.summaries + lane, gated.summaries + ahead * ROWS + lane);
#endif
      if (++ahead % PASS == 0) ahead += (team - 1) * PASS;
    }
    commit_copies();
  }
};

// In lane (g, t), products[j] is for code j of the bytes 2g and 2g + 1 of a piece, in slot t. Each byte has the product
// with the low digits and then the one with the high digits. A code stays in its place within the byte, and the last
// one is not even masked: its products are those of the whole byte.
typedef u32 Products[FIELDS][4];
typedef u32 OwnScales[OWN * sizeof(Scale) / 4];

DEVICE void start(Products& products, int offset) {
  constexpr u32 EVERY_FIELD = 255 / ((1 << CODE_BITS) - 1);
#pragma unroll
  for (int j = 0; j < FIELDS; ++j) {
    products[j][0] = products[j][2] = j == FIELDS - 1 ? offset * EVERY_FIELD : u32(offset) << CODE_BITS * j;
    products[j][1] = products[j][3] = 0;
  }
}

// Adds one plane of one piece. Lane (g, t) has the inputs 8t to 8t + 7 in `digits`.
DEVICE void multiply(Products (&products)[SETS], const Stage& stage, int plane, int piece,
                     const uint2 (&digits)[SETS]) {
  const int lane = threadIdx.x % 32, row = lane % 8 / 2 * 8 + lane / 8 * 2 + lane % 2;
  const int at = plane < 2 ? slot<LINE>(row, plane * PIECES + piece) : GROUP * LINE + slot<PIECES>(row, piece);
  u32 words[4];
  load_matrices_transposed(words, &stage.codes[at]);
  const u32 a[4] = {__byte_perm(words[0], words[1], 0x6420), __byte_perm(words[0], words[1], 0x7531),
                    __byte_perm(words[2], words[3], 0x6420), __byte_perm(words[2], words[3], 0x7531)};
#pragma unroll
  for (int j = 0; j < FIELDS; ++j) {
    const u32 field = j == FIELDS - 1 ? ~0u : 0x01010101u * ((1 << CODE_BITS) - 1) << CODE_BITS * j;
#pragma unroll
    for (int set = 0; set < SETS; ++set)
      mma_bytes(products[set][j], a[0] & field, a[1] & field, a[2] & field, a[3] & field, digits[set].x, digits[set].y);
  }
}

DEVICE void load_scales(OwnScales& own, const Stage& stage, int piece) {
  struct alignas(sizeof(OwnScales)) Words {
    OwnScales at;
  };
  const Words words = reinterpret_cast<const Words*>(stage.scales)[8 * piece + threadIdx.x % 32 / 4];
#pragma unroll
  for (int i = 0; i < sizeof(OwnScales) / 4; ++i) own[i] = words.at[i];
}

// Each sum is left too large by its code's place within the byte.
DEVICE void add_scaled(float (&sums)[OWN], const Products& products, const OwnScales& scales, float unit) {
#pragma unroll
  for (int byte = 0; byte < 2; ++byte) {
    u32 lower_fields = 0;
#pragma unroll
    for (int j = 0; j < FIELDS; ++j) {
      const u32 joined = products[j][2 * byte] + 256 * products[j][2 * byte + 1];
      const int product = j == FIELDS - 1 ? joined - lower_fields : joined;
      lower_fields += joined;
      sums[FIELDS * byte + j] += product * scale_times(scales, FIELDS * byte + j, unit);
    }
  }
}

typedef float Sums[SETS][PIECES][OWN];

#if ROWS == 1
DEVICE void add_pass(Sums& sums, Stream& stream, const Matrix& matrix, const Gated& gated, int first) {
  const int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4, end = min(first + PASS, matrix.groups);
  const GroupSummary summary = first + t < end ? gated.summaries[first + t] : GroupSummary{};
  Products products[PIECES][SETS];
  OwnScales scales[PIECES] = {};
#pragma unroll
  for (int piece = 0; piece < PIECES; ++piece) start(products[piece][0], summary.offset);
#pragma unroll 1
  for (int group = first; group < end; ++group) {
    const Stage& stage = stream.next();
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece)
      if (group == first + t) load_scales(scales[piece], stage, piece);
#pragma unroll
    for (int plane = 0; plane < PLANES; ++plane) {
      if (plane == 2 && group >= matrix.fine_groups) break;
      const uint2* own = reinterpret_cast<const uint2*>(gated.digits + plane * matrix.groups + group) + lane % 8;
      const uint2 digits[SETS] = {group == first + g / 2 ? *own : uint2{}};
#pragma unroll
      for (int piece = 0; piece < PIECES; ++piece) multiply(products[piece], stage, plane, piece, digits);
    }
  }
#pragma unroll
  for (int piece = 0; piece < PIECES; ++piece)
    add_scaled(sums[0][piece], products[piece][0], scales[piece], summary.unit);
}

// The whole block gates the row. A thread loads for a few turns at a time, so that it waits once for them all.
DEVICE void gate_row(const Gated& out, const Gate& gate, const float* x, float epsilon, float threshold) {
  constexpr int TURNS = COLUMNS == 256 ? 4 : 2;
  const int turn = 4 * blockDim.x;
  float rms_scale = 1;
  for (int done = 0; done < gate.inputs; done += TURNS * turn) {
    const int first = done + 4 * threadIdx.x;
    GateOperands own[TURNS];
    Four<float> values[TURNS];
#pragma unroll
    for (int i = 0; i < TURNS; ++i)
      if (done + i * turn < gate.inputs) own[i] = gate.operands(min(first + i * turn, gate.inputs - 4));
#pragma unroll
    for (int i = 0; i < TURNS; ++i)
      if (done + i * turn < gate.inputs) values[i] = own[i].gather(x);
    if (gate.norm && !done) rms_scale = inverse_rms(x, gate.inputs, epsilon);
#pragma unroll
    for (int i = 0; i < TURNS; ++i) {
      const int place = first + i * turn;
      if (uniform(place) >= gate.inputs) break;
      const Four<float> centred = own[i].centred(values[i], rms_scale);
      gate.store_masks(out.masks, place, gate_four(out, gate, own[i], place, 0, centred, centred, threshold));
    }
  }
}
#else
template <int STORED_PLANES>
DEVICE void add_group(Sums& sums, const Stage& stage) {
  const int lane = threadIdx.x % 32;
  uint2 digits[STORED_PLANES][SETS];
  GroupSummary summaries[SETS];
#pragma unroll
  for (int set = 0; set < SETS; ++set) {
    summaries[set] = stage.summaries[4 * set + lane % 4];
#pragma unroll
    for (int plane = 0; plane < STORED_PLANES; ++plane)
      digits[plane][set] = reinterpret_cast<const uint2*>(stage.digits[plane] + 4 * set)[lane];
  }
#pragma unroll
  for (int piece = 0; piece < PIECES; ++piece) {
    Products products[SETS];
    OwnScales scales;
    load_scales(scales, stage, piece);
#pragma unroll
    for (int set = 0; set < SETS; ++set) start(products[set], summaries[set].offset);
#pragma unroll
    for (int plane = 0; plane < STORED_PLANES; ++plane) multiply(products, stage, plane, piece, digits[plane]);
#pragma unroll
    for (int set = 0; set < SETS; ++set) add_scaled(sums[set][piece], products[set], scales, summaries[set].unit);
  }
}

DEVICE void add_pass(Sums& sums, Stream& stream, const Matrix& matrix, const Gated&, int group) {
  const Stage& stage = stream.next();
  if (GRADED && group < matrix.fine_groups)
    add_group<PLANES>(sums, stage);
  else
    add_group<GRADED ? 2 : 1>(sums, stage);
}
#endif

// Leaves a warp's sums as [ROWS][COLUMNS].
DEVICE void store_partial(float* partial, const Sums& sums) {
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
#pragma unroll
  for (int i = 0; i < SETS * PIECES * OWN; i += 4) {
    const int set = i / OWN / PIECES, piece = i / OWN % PIECES, first = i % OWN;
    float* at = partial + piece * PIECE_COLUMNS + g * OWN + first;
    float four[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) four[j] = sums[set][piece][first + j] / (1 << CODE_BITS * (j % FIELDS));
    if (ROWS == 1) at[t] = crossed_sum(four);
    if (ROWS > 1) store(at + (4 * set + t) * COLUMNS, float4{four[0], four[1], four[2], four[3]});
  }
}

// A pointer is null where the operator has no such input. `x_rows` picks the rows of x, and a row of y has `stored`
// values. Without `saliency`, nothing is gated or counted. `several` holds the results of gate_rows.cu.
extern "C" __global__ void __launch_bounds__(MOST_WARPS * 32)
    matvec(const float* __restrict__ x, const int* __restrict__ x_rows, const int* __restrict__ order,
           const float* __restrict__ norm, float epsilon, const float* __restrict__ mean,
           const float* __restrict__ saliency, const float* __restrict__ threshold, char* several, const float* reads,
           float* reads_out, const char* __restrict__ codes, const char* __restrict__ fine_codes,
           const Scale* __restrict__ scales, const float* __restrict__ scale_units, const float* __restrict__ bias,
           const float* __restrict__ residual, float* __restrict__ y, int rows, int inputs, int fine, int outputs,
           int stored, int glu, int team) {
  const int lane = threadIdx.x % 32, warp = uniform(threadIdx.x / 32), warps = blockDim.x / 32, member = warp % team;
  const int first_row = blockIdx.y;
  Stage* const rings = reinterpret_cast<Stage*>(dynamic_shared());
  char* const after_rings = reinterpret_cast<char*>(rings + warps * STAGES);
  const Gate gate = {order, norm, mean, saliency, inputs, fine};
  const Gated gated(ROWS == 1 ? after_rings : several, gate);
  Matrix matrix = {codes, fine_codes, scales, inputs / GROUP, fine / GROUP, outputs};
#if ROWS == 1
  const u32* masks = gated.masks;
  const float limit = saliency ? threshold[first_row] : 0.f;
  gate_row(gated, gate, x + (x_rows ? x_rows[first_row] : first_row) * inputs, epsilon, limit);
  if (limit >= ALWAYS) matrix.groups = 0;  // no input passes, so not even the scales are read
#else
  u32* masks = reinterpret_cast<u32*>(after_rings);
  for (int i = threadIdx.x; i < gate.plane_groups(); i += blockDim.x) masks[i] = gated.masks[i];
#endif
  __syncthreads();

  y += first_row * stored;
  if (residual) residual += first_row * stored;
  auto meet = [=] { team > 1 ? __syncthreads() : __syncwarp(); };
  const int teams = warps / team, tiles = ceil_div(outputs, COLUMNS);
  for (int tile = blockIdx.x * teams + warp / team; tile - warp / team < tiles; tile += gridDim.x * teams) {
    if (tile < tiles) {
      Stream stream(matrix, gated, masks, rings + warp * STAGES, tile, member, team);
      if (const int column = tile * COLUMNS + 32 * lane; member == 0 && lane < COLUMNS / 32 && column < outputs) {
        prefetch(bias + column);
        if (INT8_SCALES) prefetch(scale_units + column);
      }
      Sums sums = {};
      for (int first = member * PASS; first < matrix.groups; first += team * PASS)
        add_pass(sums, stream, matrix, gated, first);
      __syncwarp();  // the ring is spent, and now holds the warp's sums
      store_partial(reinterpret_cast<float*>(rings + warp * STAGES), sums);
    }
    meet();
    for (int i = 2 * (32 * member + lane); i < rows * COLUMNS; i += 2 * 32 * team) {
      const int row = i / COLUMNS, column = tile * COLUMNS + i % COLUMNS;
      if (column >= outputs) continue;
      const float2 biases = load<float2>(bias + column);
      const float2 units = INT8_SCALES ? load<float2>(scale_units + column) : float2{1, 1};
      const float2 added = residual ? load<float2>(residual + row * stored + column) : float2{};
      float2 sum = {};
#pragma unroll 4
      for (int other = warp - member; other < warp - member + team; ++other) {
        const float2 partial = load<float2>(reinterpret_cast<const float*>(rings + other * STAGES) + i);
        sum = {sum.x + partial.x, sum.y + partial.y};
      }
      const float first = biases.x + sum.x * units.x + added.x, second = biases.y + sum.y * units.y + added.y;
      if (glu) y[row * stored + column / 2] = glu_of(first, second);
      if (!glu && column < stored) y[row * stored + column] = first;
      if (!glu && column + 1 < stored) y[row * stored + column + 1] = second;
    }
    meet();
  }

  if (!saliency || blockIdx.x != gridDim.x - 1) return;
  for (int row = warps - 1 - warp; row < rows; row += warps) {
    int chosen = 0;
#pragma unroll 4
    for (int group = lane; group < matrix.groups; group += 32) chosen += gated.summaries[group * ROWS + row].chosen;
    const float bytes = 16.f * pieces_in_row(outputs) * __reduce_add_sync(ALL_LANES, chosen);
    if (lane == 0) reads_out[first_row + row] = (reads ? reads[first_row + row] : 0.f) + bytes;
  }
}
