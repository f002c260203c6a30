// A warp of matvec.cu streams the chosen rows of codes through a ring of stages in shared memory.
// Defines: those of matvec.cu. It follows digits.cuh or halves.cuh, which say what else a stage holds.
#pragma once
#include "scales.cuh"

constexpr int PIECES = COLUMNS / PIECE_COLUMNS;  // in a tile's row of one plane
constexpr int LINE = COLUMNS / 32;               // in its row of `codes`, which has two planes if it is graded
constexpr int OWN = 2 * FIELDS;                  // outputs that a lane has in each piece
constexpr int PASS = ROWS == 1 ? 4 : 1;          // groups
constexpr bool CLEARS = ROWS > 8;                // whether a row of codes that is not loaded becomes zeros
constexpr int SCALE_PIECES = COLUMNS * sizeof(Scale) / 16;

// A stage holds one group. It has the group's activations too, unless the block keeps all of those for a lone row.
struct Stage {
  uint4 codes[GROUP * (LINE + (GRADED ? PIECES : 0))];
  uint4 scales[SCALE_PIECES];
#if ROWS > 1
  GroupOperands operands;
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
    start_from<0>(target, row_at(first, group, GROUP * stride), masks[group] >> threadIdx.x % 32 / WIDTH * WIDTH);
  }

  template <int I>
  DEVICE void start_from(uint4* target, const char* source, u32 chosen) const {
    copy_async_if<CLEARS, I / 2 * sizeof(uint4[64])>(chosen & 1 << I, target + copy_slot(threadIdx.x % 32, I % 2), source);
    if constexpr (I + 1 < WIDTH) start_from<I + 1>(target, opaque(source + stride), chosen);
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
      gated.start_copy(stage.operands, ahead, groups, is_fine);
#endif
      if (++ahead % PASS == 0) ahead += (team - 1) * PASS;
    }
    commit_copies();
  }
};

// Loads one plane of one piece. Lane (g, t) gets its own outputs' codes: in word m, for the inputs 8t + 2m and the next.
DEVICE void load_codes(u32 (&words)[4], const Stage& stage, int plane, int piece) {
  const int lane = threadIdx.x % 32, row = lane % 8 / 2 * 8 + lane / 8 * 2 + lane % 2;
  const int at = plane < 2 ? slot<LINE>(row, plane * PIECES + piece) : GROUP * LINE + slot<PIECES>(row, piece);
  load_matrices_transposed(words, &stage.codes[at]);
}

typedef u32 OwnScales[OWN * sizeof(Scale) / 4];

DEVICE void load_scales(OwnScales& own, const Stage& stage, int piece) {
  struct alignas(sizeof(OwnScales)) Words {
    OwnScales at;
  };
  const Words words = reinterpret_cast<const Words*>(stage.scales)[8 * piece + threadIdx.x % 32 / 4];
#pragma unroll
  for (int i = 0; i < sizeof(OwnScales) / 4; ++i) own[i] = words.at[i];
}
