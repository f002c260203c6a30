// This prepares rows for matmul.cu. One block normalises, orders, centres and gates a row, and scales it into FP16's
// range. Between them, many rows need nearly every row of codes, so the gate saves no load here.
// Defines: GRADED, INT8_PREFILL and EXPERTS, with which the staged rows are the sorted pairs.
#include "experts.cuh"
#include "gate.cuh"

// Returns the bits of the larger size of two halves.
DEVICE u32 larger_half(u32 two) { return max(two & 0x7fff, two >> 16 & 0x7fff); }

// Rounds a row to INT8, of which its largest value is 127, and returns that unit. `largest` has the bits of the largest
// half that this thread has met, so a NaN is larger than any and makes the unit one too.
//
// Each 16 inputs are stored in the order in which tile_bytes.cuh has their weights, and zeros fill the last two groups.
DEVICE float round_row(const u16* halves, u32 largest, u16* pairs, int inputs) {
  const float unit = half_to_float(u16(block_max(largest))) / 127, factor = 1 / fmaxf(unit, 1e-30f);
  auto rounded = [=](u32 two) { return two_bytes(low_half(two), high_half(two), factor); };
  const int padded = ceil_div(inputs, 2 * GROUP) * 2 * GROUP;
  for (int place = 16 * threadIdx.x; place < padded; place += 16 * blockDim.x) {
    Four<u32> first = {}, second = {}, words;
    if (place < inputs) first = load<Four<u32>>(halves + place), second = load<Four<u32>>(halves + place + 8);
#pragma unroll
    for (int t = 0; t < 4; ++t) words.at[t] = __byte_perm(rounded(first.at[t]), rounded(second.at[t]), 0x5410);
    store(pairs + place / 2, words);
  }
  return unit;
}

// A pointer is null where the operator has no such input. A plain matrix gets zero for a dropped input. A graded one
// gets every input, and a gated row then has `masks`: a bit for each row of codes that it reads.
extern "C" __global__ void stage_rows(const float* __restrict__ x, const int* __restrict__ order,
                                      const float* __restrict__ norm, float epsilon, const float* __restrict__ mean,
                                      const float* __restrict__ saliency, const float* __restrict__ threshold,
                                      const float* reads, float* reads_out, u16* __restrict__ staged,
                                      float* __restrict__ row_scales, u32* __restrict__ masks, int inputs, int fine,
                                      int outputs EXPERT_PARAMETERS) {
  const size_t row = blockIdx.x;
#if EXPERTS
  const int source = sorted[row];
  TAKE_GATE_OF(experts[source]);
  x += size_t(source / per_row) * inputs;
#else
  const int source = row;
  x += row * inputs;
#endif
  const float limit = threshold[source];
  const bool rounds = INT8_PREFILL && is_prompt(threshold);
  u16* const halves = rounds ? reinterpret_cast<u16*>(dynamic_shared()) : staged + row * inputs;
  const RowSize size(x, norm, mean, inputs, 4 * threadIdx.x, 4 * blockDim.x);
  const float rms_scale = norm ? rsqrtf(block_sum(size.squares) / inputs + epsilon) : 1.f;
  const float factor = half_range_factor(block_max(size.largest * rms_scale + size.largest_mean));

  const Gate gate = {order, norm, mean, limit > 0 ? saliency : nullptr, inputs, fine};
  int count = 0;
  u32 largest = 0;
#pragma unroll 2
  for (int done = 0; done < inputs; done += 4 * blockDim.x) {
    const int place = done + 4 * threadIdx.x;
    const GateOperands own = gate.operands(min(place, inputs - 4));
    Four<float> values = own.centred(own.gather(x), rms_scale);
    if (limit > 0) {
      const u32 chosen = own.choice(values, limit);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (!GRADED && !(chosen >> i & 1)) values.at[i] = 0;
      if (GRADED) gate.store_masks(masks + row * gate.plane_groups(), place, chosen);
      if (place < inputs) count += __popc(chosen);
    }
    const float(&v)[4] = values.at;
    const uint2 packed = {pack_halves(v[0] * factor, v[1] * factor), pack_halves(v[2] * factor, v[3] * factor)};
    if (place < inputs) store(halves + place, packed);
    if (INT8_PREFILL) largest = max(largest, max(larger_half(packed.x), larger_half(packed.y)));
  }
  const float unit = rounds ? round_row(halves, largest, staged + row * GROUP * ceil_div(inputs, 2 * GROUP), inputs) : 1.f;
  count = limit > 0 ? block_sum(count) : gate.plane_groups() * GROUP;
  if (threadIdx.x == 0) {
    row_scales[row] = unit / factor;
    reads_out[source] = (reads ? reads[source] : 0.f) + 16.f * pieces_in_row(outputs) * count;
  }
}
