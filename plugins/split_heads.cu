// FullAttention begins here, with a block for each row. It lays the heads out as flash_attention.cu reads a cache, and
// gives every row the last position, so that each attends to all the keys. Defines: those of cache.cuh.
#include "cache.cuh"

// Without `frequencies`, nothing turns. `places` has four floats for a row, of which the first two are its place.
extern "C" __global__ void split_heads(const float* __restrict__ qkv, const float* __restrict__ places,
                                       const float* __restrict__ frequencies, u32* __restrict__ queries,
                                       u32* __restrict__ keys, u32* __restrict__ values, Control* __restrict__ control,
                                       int heads) {
  constexpr int STEPS = PAIRS / 2;  // a thread takes two neighbouring channels, and their partners in the other half
  const size_t row = blockIdx.x, rows = gridDim.x;
  if (threadIdx.x == 0) control[row] = {0, int(rows) - 1, 0, 0};
  for (int i = threadIdx.x; i < 3 * heads * STEPS; i += blockDim.x) {
    const int step = i % STEPS, head = i / STEPS % heads, kind = i / STEPS / heads;
    const float* vector = qkv + (row * 3 * heads + i / STEPS) * HEAD_SIZE + 2 * step;
    float2 low = load<float2>(vector), high = load<float2>(vector + PAIRS);
    auto turn = [&](float& a, float& b, int pair) {
      float sine, cosine;
      sincosf(places[4 * row] * frequencies[pair] + places[4 * row + 1] * frequencies[PAIRS + pair], &sine, &cosine);
      const float rotated = a * cosine - b * sine;
      b = b * cosine + a * sine, a = rotated;
    };
    if (frequencies && kind < 2) turn(low.x, high.x, 2 * step), turn(low.y, high.y, 2 * step + 1);
    const float factor = kind ? 1.f : LOG2_E * rsqrtf(HEAD_SIZE);
    u32* target = kind ? (kind == 1 ? keys : values) + (head * rows + row) * PAIRS : queries + (row * heads + head) * PAIRS;
    target[step] = pack_halves(saturated(low.x * factor), saturated(low.y * factor));
    target[step + STEPS] = pack_halves(saturated(high.x * factor), saturated(high.y * factor));
  }
}
