// What the kernels of LoRA adapters share. ops/adapter.py has the layout of their tiles.
//
// Lane (g, t) takes 16 bytes of a tile. Of `down`, those are rank g of the inputs 8t to 8t + 7. Of `up`, word j is the
// ranks 2t and 2t + 1 of the output 8 * (g / 2) + 4 * (j / 2) + 2 * (g % 2) + j % 2.
//
// `shrunk` is x @ down.T before RMSNorm's division, as [splits of the inputs, rows, rank + 4]. The last four values of
// a row begin with the sum of x's squares.
#pragma once
#include "common.cuh"

constexpr int RANKS = 8;  // of a tile, which has 32 inputs or outputs

// An entry of an adapter's table. A node has one for `down`, and then one for each tile of outputs. They count tiles.
struct alignas(16) Range {
  int offset;     // of its first tile, among the adapter's
  int count;      // of ranks
  int even, odd;  // the first rank of the even outputs, and of the odd ones
};

DEVICE float2 pair_of(uint4 words, int index) {
  const u32 word = index == 0 ? words.x : index == 1 ? words.y : index == 2 ? words.z : words.w;
  return {low_half(word), high_half(word)};
}

DEVICE void load_eight(float (&values)[8], const float* address) {
  const float4 low = load<float4>(address), high = load<float4>(address + 4);
  values[0] = low.x, values[1] = low.y, values[2] = low.z, values[3] = low.w;
  values[4] = high.x, values[5] = high.y, values[6] = high.z, values[7] = high.w;
}

// Adds up `count` values of each split in shared memory. The splits lie `apart`.
DEVICE void join_splits(float* joined, const float* shrunk, int count, int apart, int splits) {
  for (int at = 4 * threadIdx.x; at < count; at += 4 * blockDim.x) {
    float4 sum = {};
#pragma unroll 2
    for (int split = 0; split < splits; ++split) {
      const float4 part = load<float4>(shrunk + split * apart + at);
      sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
    }
    store(joined + at, sum);
  }
  __syncthreads();
}
