// The router estimates each head's softmax mass on each tile from the INT8 sketches. Defines: those of runs.cuh.
//
// The mma is laid out so that no shuffle is needed to sum a tile (see the diagram in ptx.cuh). A tile's sketches are
// one run of bytes. The first half of tile g is row g of A, and its second half is row g + 8, so lane (g, t) loads
// one quarter of each half. A column of B is one head's probe, with zeros where a row holds any sketch but one.
// Columns 2t and 2t + 1 belong to head t. Lane (g, t) therefore ends up with all of head t's scores on tile g.
#pragma once
#include "runs.cuh"

constexpr int PER_TILE = TILE / SPAN, PER_HALF = PER_TILE / 2;  // sketches
constexpr int WORDS = PER_HALF * WIDTH / 16;                    // u32 that a lane loads from half a tile
constexpr int PRODUCTS = (PER_HALF + 1) / 2;                    // mma results for a head; each scores two sketches a row
constexpr int ROUNDS = (GROUP_HEADS + 3) / 4;                   // a round scores four heads
constexpr int PASS_HEADS = TREES ? 4 * ROUNDS : GROUP_HEADS;    // scored in one pass over the sketches
constexpr int BATCH = 32;                                       // tiles that a warp takes at a time

// A KV head's sketches start at a multiple of the bytes for one key, so they are aligned no better than that.
struct alignas(WIDTH / SPAN % 16 ? 4 : 16) Quarter {
  u32 word[WORDS];
};

// A mass is a sum of powers of two. It is held as total * 2^top, so that it cannot overflow.
struct alignas(8) Mass {
  float top, total;

  DEVICE void add(Mass other) {
    const float higher = fmaxf(top, other.top);
    total = total * fast_exp2(top - higher) + other.total * fast_exp2(other.top - higher), top = higher;
  }

  // Returns the sum over the 8 lanes with this lane's t. They have the same head, and different tiles.
  DEVICE Mass over_tiles() const {
    Mass sum = *this;
#pragma unroll
    for (int step = 4; step < 32; step *= 2)
      sum.add({__shfl_xor_sync(ALL_LANES, sum.top, step), __shfl_xor_sync(ALL_LANES, sum.total, step)});
    return sum;
  }
};

class Scorer {
 public:
  Mass sums[ROUNDS];  // over this lane's tiles so far, for head 4 * round + t

  // It scores `heads` of a run's heads, from `first` on, against the sketches that the run's root sees.
  DEVICE Scorer(Run run, int first, int heads, const char* sketches, const u32* probes, const float* probe_steps)
      : quarters(reinterpret_cast<const Quarter*>(sketches)), whole((run.root().position + 1) / SPAN), heads(heads) {
    auto place = [=](int head) { return run.place(first + min(head, heads - 1)); };
#pragma unroll
    for (int r = 0; r < ROUNDS; ++r) {
      const u32* probe = probes + place(4 * r + g / 2) * (WIDTH / 4) + (POOLED ? t * WORDS : 0);
#pragma unroll
      for (int i = 0; i < PRODUCTS * WORDS; ++i)
        columns[r][i / WORDS][i % WORDS] = POOLED || t == i / WORDS * 2 + g % 2 ? probe[i % WORDS] : 0;
      steps[r] = probe_steps[place(4 * r + t)], sums[r] = {LOWEST, 0};
    }
  }

  DEVICE void prefetch_batch(int first_tile) const {
    if (const int tile = first_tile + threadIdx.x % 32; tile * PER_TILE < whole) prefetch(quarters + 8 * tile);
  }

  DEVICE void load_batch(int first_tile) {
    const int first = 8 * (first_tile + g) + t, end = whole * (8 / PER_TILE);
#pragma unroll
    for (int i = 0; i < BATCH / 4; ++i)
      if (const int ahead = i / 2 * 64 + i % 2 * 4; first + ahead < end) loaded[i / 2][i % 2] = quarters[first + ahead];
  }

  // Takes the dot products of the loaded batch. After this, the next batch may be loaded.
  DEVICE void multiply(int first_tile) {
#pragma unroll
    for (int i = 0; i < ROUNDS * BATCH / 8 * PRODUCTS; ++i) {
      const int n = i % PRODUCTS, eighth = i / PRODUCTS % (BATCH / 8), r = i / PRODUCTS / (BATCH / 8);
      u32 c[4] = {MAGIC_BITS, MAGIC_BITS, MAGIC_BITS, MAGIC_BITS};
#pragma unroll
      for (int w = 0; w < WORDS; ++w)
        mma_int8(c, loaded[eighth][0].word[w], loaded[eighth][1].word[w], columns[r][n][w]);
#pragma unroll
      for (int j = 0; j < 4; j += POOLED ? 2 : 1) dots[r][eighth][j / 2 * PER_HALF + 2 * n + j % 2] = c[j];
    }
    if ((first_tile + BATCH) * PER_TILE <= whole) return;
#pragma unroll
    for (int i = 0; i < ROUNDS * BATCH / 8 * PER_TILE; ++i) {  // an unwritten sketch scores far below any other
      const int sketch = i % PER_TILE, eighth = i / PER_TILE % (BATCH / 8), r = i / PER_TILE / (BATCH / 8);
      if ((first_tile + 8 * eighth + g) * PER_TILE + sketch >= whole) dots[r][eighth][sketch] = 0;
    }
  }

  // Writes log2 of each head's unnormalised mass on each of the batch's tiles, and adds them to `sums`.
  DEVICE void weigh(float* masses, int stride) {
#pragma unroll
    for (int r = 0; r < ROUNDS; ++r) {
      float logs[BATCH / 8];
      Mass batch = {LOWEST, 0};
#pragma unroll
      for (int eighth = 0; eighth < BATCH / 8; ++eighth) {
        // Each tile is summed relative to its own highest score, so equal tiles get equal bits.
        u32 highest = 0;
#pragma unroll
        for (const u32 dot : dots[r][eighth]) highest = max(highest, dot);
        const float offset = __fmul_rn(__uint_as_float(highest), steps[r]);
        float mass = 0;
#pragma unroll
        for (const u32 dot : dots[r][eighth]) mass += fast_exp2(fmaf(__uint_as_float(dot), steps[r], -offset));
        logs[eighth] = fmaf(-__uint_as_float(MAGIC_BITS), steps[r], offset) + fast_log2(mass);
        if (4 * r + t < heads) masses[(4 * r + t) * stride + 8 * eighth + g] = logs[eighth];
        batch.top = fmaxf(batch.top, logs[eighth]);
      }
#pragma unroll
      for (const float log : logs) batch.total += fast_exp2(log - batch.top);
      sums[r].add(batch);
    }
  }

 private:
  // These are the bits of the float 1.5 * 2^23, whose last bit is worth 1. An integer added to them gives the bits
  // of that float plus the integer. So a dot product that starts from them needs no conversion to float.
  static constexpr u32 MAGIC_BITS = 0x4b400000;

  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const Quarter* const quarters;
  const int whole, heads;
  u32 columns[ROUNDS][PRODUCTS][WORDS], dots[ROUNDS][BATCH / 8][PER_TILE];
  float steps[ROUNDS];
  Quarter loaded[BATCH / 8][2] = {};
};
