// This prepares rows for matmul.cu. One block normalises, orders, centres and gates a row, which it holds in registers, and
// scales it into FP16's range or INT8's. Between them, many rows need nearly every row of codes, so the gate saves no load here.
// Defines: GRADED, INT8_PREFILL, THREADS, TURNS, in each of which a thread takes four inputs, and EXPERTS, with which the
// staged rows are the sorted pairs.
#include "experts.cuh"
#include "gate.cuh"

typedef Four<float> Values[TURNS];

DEVICE int place_of(int turn) { return 4 * (turn * THREADS + threadIdx.x); }

// Returns the largest size in the block's row. It compares bits, so a NaN is larger than any, and reaches every output.
DEVICE float largest_size(const Values& values) {
  u32 largest = 0;
#pragma unroll
  for (int i = 0; i < 4 * TURNS; ++i) largest = max(largest, __float_as_uint(values[i / 4].at[i % 4]) << 1);
  largest = __reduce_max_sync(ALL_LANES, largest);
  return __uint_as_float(__reduce_max_sync(ALL_LANES, across_warps(largest, 0u)) >> 1);
}

// Returns the rows of codes that the block's row reads. A plain matrix gets zero for a dropped input. A graded one gets
// every input, and `masks` a bit for each row of codes that is read.
DEVICE int apply_gate(Values& values, const Gate& gate, float threshold, u32* masks) {
  int count = 0;
#pragma unroll
  for (int turn = 0; turn < TURNS; ++turn) {
    const int place = place_of(turn);
    const u32 chosen = gate.operands(min(place, gate.inputs - 4)).choice(values[turn], threshold);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (!GRADED && !(chosen >> i & 1)) values[turn].at[i] = 0;
    if (GRADED) gate.store_masks(masks, place, chosen);
    if (place < gate.inputs) count += __popc(chosen);
  }
  return block_sum(count);
}

DEVICE void store_halves(u16* row, const Values& values, float factor, int inputs) {
#pragma unroll
  for (int turn = 0; turn < TURNS; ++turn) {
    const float(&v)[4] = values[turn].at;
    const uint2 packed = {pack_halves(v[0] * factor, v[1] * factor), pack_halves(v[2] * factor, v[3] * factor)};
    if (turn < TURNS - 1 || place_of(turn) < inputs) store(row + place_of(turn), packed);
  }
}

// Each 16 inputs are stored in the order in which tile_bytes.cuh has their weights: word t has the inputs 2t, 2t + 1,
// 2t + 8 and 2t + 9. Four lanes hold those, and trade their pairs. Zeros fill the row up to `padded`.
DEVICE void store_bytes(char* row, const Values& values, float factor, int inputs, int padded) {
  const int quarter = threadIdx.x % 4;
  row = opaque(row + 8 * (quarter % 2) + 4 * (quarter / 2) - 4 * quarter);
#pragma unroll
  for (int turn = 0; turn < TURNS; ++turn) {
    const float(&v)[4] = values[turn].at;
    const u32 own = __byte_perm(two_bytes(v[0], v[1], factor), two_bytes(v[2], v[3], factor), 0x5410);
    const u32 word = __byte_perm(own, __shfl_xor_sync(ALL_LANES, own, 2), quarter < 2 ? 0x5410 : 0x3276);
    if (turn < TURNS - 1 || place_of(turn) < inputs)
      store(row + place_of(turn), word);
    else if (place_of(turn) < padded)
      store(row + place_of(turn), 0u);
  }
}

// A pointer is null where the operator has no such input. Only the last turn may pass the row's end.
extern "C" __global__ void __launch_bounds__(THREADS, 1024 / THREADS)
    stage_rows(const float* __restrict__ x, const int* __restrict__ order, const float* __restrict__ norm, float epsilon,
               const float* __restrict__ mean, const float* __restrict__ saliency, const float* __restrict__ threshold,
               const float* reads, float* reads_out, char* __restrict__ staged, float* __restrict__ row_scales,
               u32* __restrict__ masks, int inputs, int fine, int outputs EXPERT_PARAMETERS) {
  const size_t row = blockIdx.x;
#if EXPERTS
  const int source = sorted[row];
  TAKE_GATE_OF(experts[source]);
  const float* const own_x = opaque(x + size_t(source / per_row) * inputs);
#else
  const int source = row;
  const float* const own_x = opaque(x + row * inputs);
#endif
  const Gate gate = {order, norm, mean, saliency, inputs, fine};
  Values values;
  auto centre = [&](float rms_scale) {
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
      const GateOperands own = gate.operands(turn < TURNS - 1 ? place_of(turn) : min(place_of(turn), inputs - 4));
      values[turn] = own.centred(own.gather(own_x), rms_scale);
    }
  };
  if (norm)  // one branch for all the turns lets their loads overlap
    centre(inverse_rms(own_x, inputs, epsilon));
  else
    centre(1.f);

  const float limit = threshold[source];
  const int count = limit > 0 ? apply_gate(values, gate, limit, masks + row * gate.plane_groups()) : gate.plane_groups() * GROUP;
  const bool rounds = INT8_PREFILL && is_prompt(threshold);
  const float unit = largest_size(values) * (rounds ? 1.f / 127 : 1.f / 1024), factor = 1 / fmaxf(unit, 1e-30f);
  const int padded = ceil_div(inputs, 2 * GROUP) * 2 * GROUP;
  if (rounds)
    store_bytes(staged + row * padded, values, factor, inputs, padded);
  else
    store_halves(reinterpret_cast<u16*>(staged) + row * inputs, values, factor, inputs);
  if (threadIdx.x == 0) {
    row_scales[row] = unit;
    reads_out[source] = (reads ? reads[source] : 0.f) + 16.f * pieces_in_row(outputs) * count;
  }
}
