// FullAttention within square windows of a frame, after split_heads.cu. A block has one head of one window, which is at
// most 64 patches, and a warp has 16 of them. Blocks past the frame's last window do nothing. Defines: those of cache.cuh.
#include "cache.cuh"
#include "softmax.cuh"

constexpr int SLOTS = 64;

struct Window {  // four words of padding spread 8 rows over all the banks of shared memory
  u32 keys[SLOTS][PAIRS + 4];
  u32 values[SLOTS][PAIRS + 4];
  int rows[SLOTS];  // of each patch in the frame. Negative where the frame ends before the window does
};

// `side` and `merge` are the patches along a window's side and a token's. A token's patches are consecutive rows.
extern "C" __global__ void __launch_bounds__(2 * SLOTS)
    window_attention(const u32* __restrict__ queries, const u32* __restrict__ keys, const u32* __restrict__ values,
                     const float* __restrict__ places, float* __restrict__ y, int rows, int side, int merge) {
  Window& window = *reinterpret_cast<Window*>(dynamic_shared());
  const int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4, head = blockIdx.y, heads = gridDim.y;
  const int height = int(places[4 * (rows - 1)]) + 1, width = int(places[4 * (rows - 1) + 1]) + 1;
  const int across = ceil_div(width, side), top = blockIdx.x / across * side, left = blockIdx.x % across * side;
  if (top >= height) return;
  if (threadIdx.x < SLOTS) {
    const int down = top + threadIdx.x / side, right = left + threadIdx.x % side;
    const int token = down / merge * (width / merge) + right / merge;
    const bool is_inside = down < min(top + side, height) && right < width;
    window.rows[threadIdx.x] = is_inside ? (token * merge + down % merge) * merge + right % merge : -1;
  }
  __syncthreads();
  for (int i = 4 * threadIdx.x; i < SLOTS * PAIRS; i += 4 * blockDim.x) {
    const size_t source = (size_t(head) * rows + max(window.rows[i / PAIRS], 0)) * PAIRS + i % PAIRS;
    store(&window.keys[i / PAIRS][i % PAIRS], load<uint4>(keys + source));
    store(&window.values[i / PAIRS][i % PAIRS], load<uint4>(values + source));
  }
  __syncthreads();

  const int own[2] = {window.rows[threadIdx.x / 32 * 16 + g], window.rows[threadIdx.x / 32 * 16 + 8 + g]};
  float dots[SLOTS / 8][4] = {};
#pragma unroll
  for (int i = 0; i < HEAD_SIZE / 16; ++i) {
    u32 q[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) q[j] = queries[(size_t(max(own[j % 2], 0)) * heads + head) * PAIRS + 8 * i + j / 2 * 4 + t];
#pragma unroll
    for (int n = 0; n < SLOTS / 8; n += 2) {
      u32 k[4];
      load_matrices(k, &window.keys[8 * n + lane / 16 * 8 + lane % 8][8 * i + lane / 8 % 2 * 4]);
      mma(dots[n], q[0], q[1], q[2], q[3], k[0], k[1]);
      mma(dots[n + 1], q[0], q[1], q[2], q[3], k[2], k[3]);
    }
  }

  u32 weights[SLOTS / 8][2];
  float totals[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    float scores[SLOTS / 4];
#pragma unroll
    for (int i = 0; i < SLOTS / 4; ++i)
      scores[i] = window.rows[i / 2 * 8 + 2 * t + i % 2] < 0 ? LOWEST : dots[i / 2][2 * r + i % 2];
    OnlineSoftmax softmax;
    softmax.weigh(scores);
    totals[r] = lane_sum<4>(softmax.total);
#pragma unroll
    for (int n = 0; n < SLOTS / 8; ++n) weights[n][r] = pack_halves(scores[2 * n], scores[2 * n + 1]);
  }

  for (int channel = 0; channel < HEAD_SIZE; channel += 16) {
    float c[2][4] = {};
#pragma unroll
    for (int n = 0; n < SLOTS / 8; n += 2) {
      u32 v[4];
      load_matrices_transposed(v, &window.values[8 * n + lane % 16][channel / 2 + lane / 16 * 4]);
      mma(c[0], weights[n][0], weights[n][1], weights[n + 1][0], weights[n + 1][1], v[0], v[1]);
      mma(c[1], weights[n][0], weights[n][1], weights[n + 1][0], weights[n + 1][1], v[2], v[3]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int r = i % 2, j = i / 2;
      if (own[r] < 0) continue;
      store(y + (size_t(own[r]) * heads + head) * HEAD_SIZE + channel + 8 * j + 2 * t,
            float2{c[j][2 * r] / totals[r], c[j][2 * r + 1] / totals[r]});
    }
  }
}
