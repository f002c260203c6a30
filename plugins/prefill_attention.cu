// Dense causal attention for prefill, with an online softmax. Defines: HEAD_SIZE, GROUP_HEADS.
//
// A block has 128 rows of one head, 16 for each warp, and walks the cache 64 keys at a time. Those
// steps start at position 0, so a row gets the same bits however the prompt is cut.
#include "softmax.cuh"

constexpr int ROWS = 128;
constexpr int KEYS = 64;
constexpr int WORDS = HEAD_SIZE / 2;

struct Stage {  // four words of padding spread 8 rows over all the banks
  u32 keys[KEYS][WORDS + 4];
  u32 values[KEYS][WORDS + 4];
};

extern "C" __global__ void __launch_bounds__(2 * ROWS, HEAD_SIZE <= 64 ? 2 : 1)
    prefill_attention(const u32* __restrict__ queries, const Control* __restrict__ control,
                      const u32* __restrict__ keys, const u32* __restrict__ values, float* __restrict__ y, int rows,
                      int capacity) {
  Stage* stages = reinterpret_cast<Stage*>(dynamic_shared());
  const int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4, head = blockIdx.x, heads = gridDim.x;
  const int block_row = (gridDim.y - 1 - blockIdx.y) * ROWS;  // the longest blocks start first
  const int warp_row = block_row + threadIdx.x / 32 * 16, start = control->position;
  const int newest = start + min(block_row + ROWS, rows) - 1;
  keys += size_t(head / GROUP_HEADS) * capacity * WORDS;
  values += size_t(head / GROUP_HEADS) * capacity * WORDS;

  auto fetch = [&](int first) {  // past the newest key, that key is read again and then masked
    Stage& stage = stages[first / KEYS % 2];
    for (int i = 4 * threadIdx.x; i < KEYS * WORDS; i += 4 * 2 * ROWS) {
      const int key = i / WORDS, word = i % WORDS, source = min(first + key, newest) * WORDS + word;
      copy_async(&stage.keys[key][word], keys + source);
      copy_async(&stage.values[key][word], values + source);
    }
    commit_copies();
  };
  fetch(0);

  u32 q[HEAD_SIZE / 16][4];
#pragma unroll
  for (int i = 0; i < HEAD_SIZE / 4; ++i) {
    const size_t row = min(warp_row + g + i % 2 * 8, rows - 1);
    q[i / 4][i % 4] = queries[(row * heads + head) * WORDS + i / 2 * 4 + t];
  }

  OnlineSoftmax softmax[2];  // rows g and g + 8
  float c[HEAD_SIZE / 8][4] = {};
  for (int first = 0; first <= newest; first += KEYS) {
    wait_for_copies<0>();
    __syncthreads();
    if (first + KEYS <= newest) fetch(first + KEYS);
    if (warp_row >= rows || first > start + warp_row + 15) continue;
    const Stage& stage = stages[first / KEYS % 2];

    float dots[KEYS / 8][4] = {};
#pragma unroll
    for (int n = 0; n < KEYS / 8; n += 2) {
#pragma unroll
      for (int i = 0; i < HEAD_SIZE / 16; ++i) {
        u32 k[4];
        load_matrices(k, &stage.keys[8 * n + lane / 16 * 8 + lane % 8][8 * i + lane / 8 % 2 * 4]);
        mma(dots[n], q[i][0], q[i][1], q[i][2], q[i][3], k[0], k[1]);
        mma(dots[n + 1], q[i][0], q[i][1], q[i][2], q[i][3], k[2], k[3]);
      }
    }

    u32 weights[KEYS / 8][2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float scores[KEYS / 4];
#pragma unroll
      for (int i = 0; i < KEYS / 4; ++i) scores[i] = dots[i / 2][2 * r + i % 2];
      if (first + KEYS - 1 > start + warp_row) {
#pragma unroll
        for (int i = 0; i < KEYS / 4; ++i)
          if (first + i / 2 * 8 + 2 * t + i % 2 > start + warp_row + 8 * r + g) scores[i] = LOWEST;
      }
      const float decay = softmax[r].weigh(scores);
#pragma unroll
      for (int n = 0; n < KEYS / 8; ++n) weights[n][r] = pack_halves(scores[2 * n], scores[2 * n + 1]);
#pragma unroll
      for (int j = 0; j < HEAD_SIZE / 8; ++j) c[j][2 * r] *= decay, c[j][2 * r + 1] *= decay;
    }

#pragma unroll
    for (int n = 0; n < KEYS / 8; n += 2) {
#pragma unroll
      for (int j = 0; j < HEAD_SIZE / 8; j += 2) {
        u32 v[4];
        load_matrices_transposed(v, &stage.values[8 * n + lane % 16][4 * j + lane / 16 * 4]);
        mma(c[j], weights[n][0], weights[n][1], weights[n + 1][0], weights[n + 1][1], v[0], v[1]);
        mma(c[j + 1], weights[n][0], weights[n][1], weights[n + 1][0], weights[n + 1][1], v[2], v[3]);
      }
    }
  }

#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const size_t row = warp_row + 8 * r + g;
    const float total = lane_sum<4>(softmax[r].total);
    if (row >= rows) continue;
#pragma unroll
    for (int j = 0; j < HEAD_SIZE / 8; ++j)
      store(y + (row * heads + head) * HEAD_SIZE + 8 * j + 2 * t,
            float2{c[j][2 * r] / total, c[j][2 * r + 1] / total});
  }
}
