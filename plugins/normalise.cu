// This turns a frame's RGB levels into the vision encoder's pixels, with a block for each patch. A patch has `count`
// levels, and zeros fill its row up to `width`.
#include "common.cuh"

extern "C" __global__ void normalise(const unsigned char* __restrict__ levels, float* __restrict__ pixels, float red_scale,
                                     float green_scale, float blue_scale, float red_offset, float green_offset,
                                     float blue_offset, int count, int width) {
  for (int i = threadIdx.x; i < width; i += blockDim.x) {
    const float scale = i % 3 == 0 ? red_scale : i % 3 == 1 ? green_scale : blue_scale;
    const float offset = i % 3 == 0 ? red_offset : i % 3 == 1 ? green_offset : blue_offset;
    pixels[blockIdx.x * width + i] = i < count ? __fmul_rn(levels[blockIdx.x * count + i], scale) + offset : 0.f;
  }
}
