// Reads memory and does nothing else: the ceiling that `bench` holds a decode step's bandwidth against.
#include "common.cuh"

constexpr int THREADS = 512, LOADS = 8;  // that each thread has in flight

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    read_all(const uint4* __restrict__ memory, int pieces, u32* sink) {
  u32 bits = 0;
  for (int first = blockIdx.x * THREADS * LOADS + threadIdx.x; first < pieces; first += gridDim.x * THREADS * LOADS) {
    uint4 loaded[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; ++i) loaded[i] = memory[min(first + i * THREADS, pieces - 1)];
#pragma unroll
    for (const uint4& piece : loaded) bits ^= piece.x ^ piece.y ^ piece.z ^ piece.w;
  }
  if (bits == 0x9e3779b9) *sink = bits;  // almost never, but the compiler must keep the loads
}
