// This is the gated delta rule for any number of rows, with the norm and the gate after it. A block takes one head of
// one slot, a chunk of positions at a time. Defines: KEY_SIZE and VALUE_SIZE.
//
// A warp keeps 16 rows of the head's matrix in FP32, as the C of several mma. Its products are in TF32, which has the
// range of FP32, and takes one mma's C as the next one's A without any conversion.
//
// Within a chunk, the corrections U depend on each other: (I + overlaps) U = misses. One warp inverts that triangle,
// while the others multiply the matrix by the chunk's keys and queries.
#include "common.cuh"

constexpr int CHUNK = 16, RECENT = 32;  // as in description/blocks/gated_delta.py
constexpr int WARPS = VALUE_SIZE / 16, TILES = KEY_SIZE / 8;
constexpr int ENTRY = KEY_SIZE + VALUE_SIZE + 2;  // floats that `recent` has for a head
constexpr float L2_EPSILON = 1e-6f;
constexpr float FASTEST_DECAY = -30;  // it leaves nothing, and keeps a chunk's sum of decays precise

// The rows are padded to spread them over the banks of shared memory.
struct alignas(16) Chunk {
  float queries[CHUNK][KEY_SIZE + 8], keys[CHUNK][KEY_SIZE + 8];
  float values[CHUNK][VALUE_SIZE + 4], results[CHUNK][VALUE_SIZE + 4];
  float overlaps[CHUNK][CHUNK + 8], inverse[CHUNK][CHUNK + 8], scores[CHUNK][CHUNK + 8];
  float decays[CHUNK], shares[CHUNK];
  // This is each query times its own key, in FP32. For a head that forgets fast it is all of the result, and the norm
  // would magnify the rounding of a small one.
  float own_scores[CHUNK];
};

// Lane (g, t) has c[tile][0, 1] for its warp's channel g of the values, and c[tile][2, 3] for channel g + 8. Those
// are at the positions 8 * tile + 2t and the next, of the chunk or, in the matrix, of the keys' channels.
typedef float ByPosition[CHUNK / 8][4];
typedef float Matrix[TILES][4];

// Adds the product of `a` and the transpose of `b`, which has a row for each position of the chunk.
template <int COUNT, int WIDTH>
DEVICE void add_product(ByPosition& c, const float (&a)[COUNT][4], const float (&b)[CHUNK][WIDTH]) {
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
#pragma unroll
  for (int inner = 0; inner < COUNT; ++inner) {
    const float own[4] = {to_tf32(a[inner][0]), to_tf32(a[inner][2]), to_tf32(a[inner][1]), to_tf32(a[inner][3])};
#pragma unroll
    for (int tile = 0; tile < CHUNK / 8; ++tile) {
      mma_tf32(c[tile], own, load<float2>(&b[8 * tile + g][8 * inner + 2 * t]));
    }
  }
}

// A warp stages one position from the run's inputs. Unless `entry` is null, it is kept there too.
DEVICE void stage_row(Chunk& chunk, int at, const float* query, const float* key, const float* value, float2 gates,
                      float* entry) {
  constexpr int EACH = (KEY_SIZE + 31) / 32;
  const int lane = threadIdx.x % 32;
  float q[EACH], k[EACH], query_squares = 0, key_squares = 0, score = 0;
#pragma unroll
  for (int n = 0, i = lane; n < EACH; ++n, i += 32) {
    q[n] = i < KEY_SIZE ? query[i] : 0.f, k[n] = i < KEY_SIZE ? key[i] : 0.f;
    query_squares += q[n] * q[n], key_squares += k[n] * k[n], score += q[n] * k[n];
  }
  for (int i = lane; i < VALUE_SIZE; i += 32) {
    const float x = chunk.values[at][i] = value[i];
    if (entry) entry[KEY_SIZE + i] = x;
  }
  const float query_scale = rsqrtf(KEY_SIZE * (lane_sum(query_squares) + L2_EPSILON));
  const float key_scale = rsqrtf(lane_sum(key_squares) + L2_EPSILON);
  score = lane_sum(score) * query_scale * key_scale;
#pragma unroll
  for (int n = 0, i = lane; n < EACH; ++n, i += 32) {
    if (i >= KEY_SIZE) break;
    chunk.queries[at][i] = to_tf32(q[n] * query_scale), chunk.keys[at][i] = to_tf32(k[n] * key_scale);
    if (entry) entry[i] = k[n] * key_scale;
  }
  if (lane == 0) chunk.decays[at] = gates.x, chunk.shares[at] = gates.y, chunk.own_scores[at] = score;
  if (lane == 0 && entry) entry[ENTRY - 2] = gates.x, entry[ENTRY - 1] = gates.y;
}

// A warp stages a position before the run from its entry. A position after the run has none, and changes nothing.
DEVICE void stage_entry(Chunk& chunk, int at, const float* entry) {
  const int lane = threadIdx.x % 32;
  auto stored = [=](int i) { return entry ? entry[i] : 0.f; };
  for (int i = lane; i < KEY_SIZE; i += 32) chunk.keys[at][i] = to_tf32(stored(i)), chunk.queries[at][i] = 0;
  for (int i = lane; i < VALUE_SIZE; i += 32) chunk.values[at][i] = stored(KEY_SIZE + i);
  if (lane == 0) chunk.decays[at] = stored(ENTRY - 2), chunk.shares[at] = stored(ENTRY - 1), chunk.own_scores[at] = 0;
}

// Each lane holds the base-2 logarithm of the decay from the chunk's start through the position lane % CHUNK.
struct Decay {
  float own;

  DEVICE Decay(const Chunk& chunk) {
    const int at = threadIdx.x % CHUNK;
    own = LOG2_E * (chunk.decays[at] < FASTEST_DECAY ? FASTEST_DECAY : chunk.decays[at]);
#pragma unroll
    for (int step = 1; step < CHUNK; step *= 2) {
      const float earlier = __shfl_up_sync(ALL_LANES, own, step);
      if (at >= step) own += earlier;
    }
  }

  DEVICE float through(int at) const { return __shfl_sync(ALL_LANES, own, at); }
};

// A warp multiplies the keys, or else the queries, by 8 of the keys. That gives 8 columns of `overlaps` or of `scores`.
DEVICE void score_columns(Chunk& chunk, Decay decay, bool of_queries, int tile) {
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const auto& rows = of_queries ? chunk.queries : chunk.keys;
  float c[4] = {};
#pragma unroll
  for (int inner = 0; inner < TILES; ++inner) {
    const int i = 8 * inner + 2 * t;
    const float2 upper = load<float2>(&rows[g][i]), lower = load<float2>(&rows[g + 8][i]);
    const float a[4] = {upper.x, lower.x, upper.y, lower.y};
    mma_tf32(c, a, load<float2>(&chunk.keys[8 * tile + g][i]));
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int row = g + i / 2 * 8, column = 8 * tile + 2 * t + i % 2;
    const float faded = c[i] * fast_exp2(decay.through(row) - decay.through(column));
    if (of_queries)
      chunk.scores[row][column] = to_tf32(column < row ? faded : column == row ? chunk.own_scores[row] : 0.f);
    if (!of_queries) chunk.overlaps[row][column] = column < row ? faded * chunk.shares[row] : 0.f;
  }
}

// A thread finds one column of the inverse of the identity plus `overlaps`, by substitution.
DEVICE void invert_column(Chunk& chunk, int column) {
  float own[CHUNK];
#pragma unroll
  for (int row = 0; row < CHUNK; ++row) {
    own[row] = row == column;
#pragma unroll
    for (int earlier = 0; earlier < row; ++earlier) {
      own[row] = fmaf(-chunk.overlaps[row][earlier], own[earlier], own[row]);
    }
    chunk.inverse[row][column] = to_tf32(own[row]);
  }
}

// Takes the matrix through a whole chunk.
DEVICE void fold(Matrix& matrix, const ByPosition& corrections, const Chunk& chunk, Decay decay) {
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const float whole = decay.through(CHUNK - 1), kept = fast_exp2(whole);
#pragma unroll
  for (int i = 0; i < 4 * TILES; ++i) matrix[i / 4][i % 4] = __fmul_rn(matrix[i / 4][i % 4], kept);
#pragma unroll
  for (int half = 0; half < CHUNK / 8; ++half) {
    const int at = 8 * half + 2 * t;
    const float first = fast_exp2(whole - decay.through(at)), second = fast_exp2(whole - decay.through(at + 1));
    const float(&u)[4] = corrections[half];
    const float a[4] = {to_tf32(u[0] * first), to_tf32(u[2] * first), to_tf32(u[1] * second), to_tf32(u[3] * second)};
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile)
      mma_tf32(matrix[tile], a, float2{chunk.keys[at][8 * tile + g], chunk.keys[at + 1][8 * tile + g]});
  }
}

// Runs a staged chunk. It leaves `results` only if they are `wanted`, and changes the matrix only if it `goes_on`.
DEVICE void run_chunk(Matrix& matrix, Chunk& chunk, bool wanted, bool goes_on) {
  const int warp = uniform(threadIdx.x / 32), g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const Decay decay(chunk);
  for (int part = warp; part < (wanted ? 4 : 2); part += WARPS) score_columns(chunk, decay, part / 2, part % 2);
  __syncthreads();
  if (threadIdx.x < CHUNK) invert_column(chunk, threadIdx.x);
  __syncwarp();
  ByPosition misses = {}, results = {}, corrections = {};
  add_product(misses, matrix, chunk.keys);
  if (wanted) add_product(results, matrix, chunk.queries);
  auto position = [=](int i) { return i / 4 * 8 + 2 * t + i % 2; };
  auto channel = [=](int i) { return 16 * warp + g + i / 2 % 2 * 8; };
#pragma unroll
  for (int i = 0; i < CHUNK / 2; ++i) {
    const float from_start = fast_exp2(decay.through(position(i)));
    float& miss = misses[i / 4][i % 4];
    miss = chunk.shares[position(i)] * fmaf(-from_start, miss, chunk.values[position(i)][channel(i)]);
    results[i / 4][i % 4] *= from_start;
  }
  __syncthreads();
  add_product(corrections, misses, chunk.inverse);
  if (wanted) {
    add_product(results, corrections, chunk.scores);
#pragma unroll
    for (int i = 0; i < CHUNK / 2; ++i) chunk.results[position(i)][channel(i)] = results[i / 4][i % 4];
  }
  if (goes_on) fold(matrix, corrections, chunk, decay);
}

// A warp norms and gates one row's result.
DEVICE void finish_row(const float* result, const float* gate, const float* head_norm, float epsilon, float* y) {
  const int lane = threadIdx.x % 32;
  float squares = 0;
  for (int i = lane; i < VALUE_SIZE; i += 32) squares = fmaf(result[i], result[i], squares);
  const float scale = rsqrtf(lane_sum(squares) / VALUE_SIZE + epsilon);
  for (int i = lane; i < VALUE_SIZE; i += 32) y[i] = result[i] * scale * head_norm[i] * gate[i] * sigmoid(gate[i]);
}

// blockIdx.x counts the heads. blockIdx.y counts the slots, or if they are fewer the rows, of which each slot's first
// takes all of that slot's. Dynamic shared memory has an int for each row.
extern "C" __global__ void __launch_bounds__(32 * WARPS)
    delta_rule(const float* __restrict__ qkv, const float* __restrict__ projected, const float2* __restrict__ gates,
               const RowControl* __restrict__ control, const float* __restrict__ head_norm, float epsilon,
               float* recent, float* matrices, float* bases, float* __restrict__ y, int rows, int slots, int copies,
               int key_heads) {
  const int head = blockIdx.x, heads = gridDim.x, warp = uniform(threadIdx.x / 32), lane = threadIdx.x % 32;
  const int values = heads * VALUE_SIZE, channels = 2 * key_heads * KEY_SIZE + values;
  const int slot = rows < slots ? control[blockIdx.y].slot : blockIdx.y;
  int leader = 0;
  while (leader < rows && control[leader].slot != slot) ++leader;
  if (leader == rows || (rows < slots && leader != blockIdx.y)) return;

  int* const row_at_offset = reinterpret_cast<int*>(dynamic_shared());
  const int first = control[leader].position;
  float count = 0;
  for (int row = threadIdx.x; row < rows; row += blockDim.x) {
    const RowControl step = control[row];
    if (step.slot == slot && !step.padding()) row_at_offset[step.position - first] = row, ++count;
    for (int i = 0; step.slot == slot && step.padding() && i < VALUE_SIZE; ++i) {
      y[row * values + head * VALUE_SIZE + i] = 0;
    }
  }
  const size_t own = size_t(slot) * copies * heads + head;  // the live state is the first of a slot's copies
  const int base = first ? bases[own] : 0;
  const int end = first + block_sum(count);  // its barriers publish the rows, and follow every read of the base
  const int next_base = max(base, ceil_div(end, CHUNK) * CHUNK - RECENT);
  if (threadIdx.x == 0) bases[own] = next_base;
  recent += (size_t(slot) * copies * RECENT * heads + head) * ENTRY;
  float* const stored = matrices + (own * VALUE_SIZE + 16 * warp + lane / 4) * KEY_SIZE + 2 * (lane % 4);
  auto pair_at = [=](int i) { return stored + i % 2 * 8 * KEY_SIZE + i / 2 * 8; };
  Matrix matrix;
#pragma unroll
  for (int i = 0; i < 2 * TILES; ++i) {
    const float2 pair = base ? load<float2>(pair_at(i)) : float2{};
    matrix[i / 2][i % 2 * 2] = pair.x, matrix[i / 2][i % 2 * 2 + 1] = pair.y;
  }

  __shared__ Chunk chunk;
  const float* const queries = qkv + head / (heads / key_heads) * KEY_SIZE;
  for (int start = base; start < end; start += CHUNK) {
    if (start == next_base && start > base) {
#pragma unroll
      for (int i = 0; i < 2 * TILES; ++i) {
        store(pair_at(i), float2{matrix[i / 2][i % 2 * 2], matrix[i / 2][i % 2 * 2 + 1]});
      }
    }
    for (int at = warp; at < CHUNK; at += WARPS) {
      const int position = start + at;
      float* const entry = recent + position % RECENT * heads * ENTRY;
      if (position < first || position >= end) {
        stage_entry(chunk, at, position < first ? entry : nullptr);
        continue;
      }
      const size_t row = row_at_offset[position - first];
      const float *query = queries + row * channels, *value = qkv + (row + 1) * channels - values + head * VALUE_SIZE;
      stage_row(chunk, at, query, query + key_heads * KEY_SIZE, value, gates[row * heads + head],
                position >= next_base ? entry : nullptr);
    }
    __syncthreads();
    run_chunk(matrix, chunk, start + CHUNK > first, start + CHUNK < end);
    __syncthreads();
    for (int at = max(first - start, 0) + warp; at < min(end - start, CHUNK); at += WARPS) {
      const size_t row = row_at_offset[start + at - first];
      const float* gate = projected + row * (channels + values) + channels + head * VALUE_SIZE;
      finish_row(chunk.results[at], gate, head_norm, epsilon, y + row * values + head * VALUE_SIZE);
    }
  }
}
