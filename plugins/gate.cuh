// The gate chooses the rows of codes that each row of activations reads. A thread takes four neighbouring inputs.
#pragma once
#include "planes.cuh"

template <typename T>
struct alignas(16) Four {
  T at[4];
};

DEVICE float largest_of(float4 v) { return fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w))); }

// This is a thread's part of what a row needs for RMSNorm, and to be scaled into FP16's range once it is centred.
struct RowSize {
  float squares = 0, largest = 0, largest_mean = 0;

  // Takes four inputs from `first` on, and so again at every `apart`. `norm` may be null.
  DEVICE RowSize(const float* x, const float* norm, const float* mean, int inputs, int first, int apart) {
#pragma unroll 4
    for (int i = first; i < inputs; i += apart) {
      const float4 v = load<float4>(x + i), w = norm ? load<float4>(norm + i) : float4{1, 1, 1, 1};
      squares += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
      largest = fmaxf(largest, largest_of({v.x * w.x, v.y * w.y, v.z * w.z, v.w * w.w}));
      largest_mean = fmaxf(largest_mean, largest_of(load<float4>(mean + i)));
    }
  }
};

// This is what the gate knows of four inputs.
struct GateOperands {
  Four<int> sources;  // their places in x
  Four<float> norm, mean, saliency[PLANES];
  bool is_fine;

  DEVICE bool has(int plane) const { return plane < 2 || is_fine; }

  DEVICE Four<float> gather(const float* row) const {
    if (!GRADED) return load<Four<float>>(row + sources.at[0]);
    return {{row[sources.at[0]], row[sources.at[1]], row[sources.at[2]], row[sources.at[3]]}};
  }

  DEVICE Four<float> centred(Four<float> x, float rms_scale) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) x.at[i] = x.at[i] * rms_scale * norm.at[i] - mean.at[i];
    return x;
  }

  // A NaN passes, so that it reaches the outputs.
  DEVICE bool reads(int plane, int i, float size, float threshold) const {
    return has(plane) && !(fabsf(size) * saliency[plane].at[i] < threshold);
  }

  // Returns the planes that inputs of these sizes read, as `store_masks` takes them.
  DEVICE u32 choice(Four<float> sizes, float threshold) const {
    u32 chosen = 0;
#pragma unroll
    for (int plane = 0; plane < PLANES; ++plane)
#pragma unroll
      for (int i = 0; i < 4; ++i) chosen += reads(plane, i, sizes.at[i], threshold) << (8 * plane + i);
    return chosen;
  }
};

// A pointer is null where the operator has no such input. Without `saliency`, every row of codes is chosen.
struct Gate {
  const int* order;
  const float *norm, *mean, *saliency;
  int inputs, fine;

  // `place` is that of the first of the four, in the stored order.
  DEVICE GateOperands operands(int place) const {
    const Four<float> ones = {{1, 1, 1, 1}};
    GateOperands own;
    own.sources = {{place, place + 1, place + 2, place + 3}};
    if (GRADED && order) own.sources = load<Four<int>>(order + place);
    own.mean = load<Four<float>>(mean + place);
    own.is_fine = place < fine;
#pragma unroll
    for (int plane = 0; plane < PLANES; ++plane)
      own.saliency[plane] = saliency && own.has(plane) ? load<Four<float>>(saliency + plane * inputs + place) : ones;
    own.norm = norm ? own.gather(norm) : ones;
    return own;
  }

  // Returns the groups of 32 rows of codes, over all planes. They are numbered one plane after another.
  DEVICE int plane_groups() const { return ((GRADED ? 2 : 1) * inputs + fine) / GROUP; }

  // `chosen` has a byte for each plane, with a bit for each of the thread's inputs. This stores them in `masks`, which
  // has a bit for each row of codes. A whole warp calls it, even where its places are past the last input.
  DEVICE void store_masks(u32* masks, int place, u32 chosen) const {
    chosen |= __shfl_xor_sync(ALL_LANES, chosen, 1) << 4;
#pragma unroll
    for (int plane = 0; plane < PLANES; ++plane)
      if (place % 8 == 0 && place < (plane < 2 ? inputs : fine))
        reinterpret_cast<char*>(masks)[u32(plane * inputs + place) / 8] = chosen >> 8 * plane;
  }
};
