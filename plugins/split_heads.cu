// FullAttention begins here, with a block for each row. It lays the heads out as flash_attention.cu reads a cache, and
// gives every row the last position, so that each attends to all the keys. Defines: those of cache.cuh.
#include "cache.cuh"

// Without `frequencies`, nothing turns. `places` has four floats for a row, of which the first two are its place.
// The rows of the three inputs lie `stride` apart. `head_norms` may be null.
extern "C" __global__ void split_heads(const float* __restrict__ q, const float* __restrict__ k,
                                       const float* __restrict__ v, int stride, const float* __restrict__ head_norms,
                                       float epsilon, const float* __restrict__ places,
                                       const float* __restrict__ frequencies, u32* __restrict__ queries,
                                       u32* __restrict__ keys, u32* __restrict__ values, Control* __restrict__ control,
                                       int heads) {
  constexpr int STEPS = PAIRS / 2;  // a thread takes two neighbouring channels, and their partners in the other half
  const size_t row = blockIdx.x, rows = gridDim.x;
  if (threadIdx.x == 0) control[row] = {0, int(rows) - 1, 0, 0};
  auto vector_of = [=](int kind, int head) { return (kind == 0 ? q : kind == 1 ? k : v) + row * stride + head * HEAD_SIZE; };
  float* rms_scales = reinterpret_cast<float*>(dynamic_shared());
  for (int at = threadIdx.x / 32; head_norms && at < 3 * heads; at += blockDim.x / 32) {
    const float* vector = vector_of(at / heads, at % heads);
    float squares = 0;
    for (int i = threadIdx.x % 32; i < HEAD_SIZE; i += 32) squares += vector[i] * vector[i];
    squares = lane_sum(squares);
    if (threadIdx.x % 32 == 0) rms_scales[at] = rsqrtf(squares / HEAD_SIZE + epsilon);
  }
  __syncthreads();
  for (int i = threadIdx.x; i < 3 * heads * STEPS; i += blockDim.x) {
    const int step = i % STEPS, head = i / STEPS % heads, kind = i / STEPS / heads;
    const float* vector = vector_of(kind, head) + 2 * step;
    float2 low = load<float2>(vector), high = load<float2>(vector + PAIRS);
    if (head_norms) {
      const float *norm = head_norms + kind * HEAD_SIZE + 2 * step, scale = rms_scales[i / STEPS];
      low = {low.x * scale * norm[0], low.y * scale * norm[1]};
      high = {high.x * scale * norm[PAIRS], high.y * scale * norm[PAIRS + 1]};
    }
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
