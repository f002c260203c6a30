// ShortConv has a row of blocks for each row, in which a thread takes four channels. Defines: TAPS and GATED.
//
// A row's earlier inputs come from the rows of its slot before it in the run, and then from the slot's ring. Both hold
// the same FP32 product, so a row gets the same bits however its prompt is cut.
#include "common.cuh"

struct Channels {
  const float* x;  // if it is gated, B, C and x side by side
  float* state;
  int width, channels, copies, capacity;

  DEVICE int first() const { return 4 * (blockIdx.y * blockDim.x + threadIdx.x); }
  DEVICE float4 part(size_t row, int index) const { return load<float4>(x + row * width + index * channels + first()); }

  // Returns the convolution's input in a row of the run.
  DEVICE float4 input(int row) const {
    if (!GATED) return part(row, 0);
    const float4 b = part(row, 0), v = part(row, 2);
    return {b.x * v.x, b.y * v.y, b.z * v.z, b.w * v.w};
  }

  // A slot's live state is the first of its copies.
  DEVICE float* entry(int slot, int position) const {
    return state + (size_t(slot) * copies * capacity + position % capacity) * channels + first();
  }
};

// With `stores`, each row writes its input to the ring, which must have room for the taps and all the rows.
extern "C" __global__ void short_conv(const float* __restrict__ x, const RowControl* __restrict__ control, float* state,
                                      int width, int channels, int copies, int capacity,
                                      const float* __restrict__ weights, const float* __restrict__ bias,
                                      float* __restrict__ y, int stores) {
  const Channels own = {x, state, width, channels, copies, capacity};
  const int row = blockIdx.x, first = own.first();
  if (first >= channels) return;
  const RowControl step = control[row];
  y += size_t(row) * channels + first;
  if (step.padding()) return store(y, float4{0, 0, 0, 0});

  float4 sum = GATED ? load<float4>(bias + first) : float4{0, 0, 0, 0};
  int source = row;  // the row of the run that has the tap's position, if it is not negative
#pragma unroll
  for (int age = 0; age < TAPS; ++age, --source) {
    if (age > step.position) break;
    while (source >= 0 && control[source].slot != step.slot) --source;
    const float4 v = source >= 0 ? own.input(source) : load<float4>(own.entry(step.slot, step.position - age));
    const float4 w = load<float4>(weights + (TAPS - 1 - age) * channels + first);
    sum = {fmaf(w.x, v.x, sum.x), fmaf(w.y, v.y, sum.y), fmaf(w.z, v.z, sum.z), fmaf(w.w, v.w, sum.w)};
  }
  const float4 c = GATED ? own.part(row, 1) : float4{sigmoid(sum.x), sigmoid(sum.y), sigmoid(sum.z), sigmoid(sum.w)};
  store(y, float4{c.x * sum.x, c.y * sum.y, c.z * sum.z, c.w * sum.w});
  if (stores) store(own.entry(step.slot, step.position), own.input(row));
}

// Writes each row's input to the ring, unless a later row of the run takes the same entry.
extern "C" __global__ void store_inputs(const float* __restrict__ x, const RowControl* __restrict__ control,
                                        float* state, int width, int channels, int copies, int capacity) {
  const Channels own = {x, state, width, channels, copies, capacity};
  const int row = blockIdx.x, rows = gridDim.x;
  const RowControl step = control[row];
  if (own.first() >= channels || step.padding()) return;
  for (int later = row + capacity; later < rows; ++later)
    if (control[later].slot == step.slot && control[later].position >= step.position + capacity) return;
  store(own.entry(step.slot, step.position), own.input(row));
}
