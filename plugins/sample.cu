// Each block samples a token from one row of logits, by the rule that `sample` in ops/sample.py follows on the host.
//
// Probabilities are held as integers, in units of 2^-31, so their sums do not depend on the order.
#include "select.cuh"

constexpr int THREADS = 1024;
constexpr int NOT_FINITE = -1;
constexpr int SHORTLIST = 4096;
constexpr u32 CERTAIN = 1u << 31;

struct Sampling {
  float temperature, top_p, uniform;
  int top_k;
};

struct Result {
  int token;
  float reads;
};

DEVICE float infinity() { return __uint_as_float(0x7f800000); }

template <bool ALIGNED, typename Visit>
DEVICE void each_whole_four(const float* logits, int vocabulary, Visit visit) {
#pragma unroll 8
  for (int i = 4 * threadIdx.x; i + 4 <= vocabulary; i += 4 * THREADS) {
    const float4 v = ALIGNED ? load<float4>(logits + i) : float4{logits[i], logits[i + 1], logits[i + 2], logits[i + 3]};
    visit(v.x, i), visit(v.y, i + 1), visit(v.z, i + 2), visit(v.w, i + 3);
  }
}

// Calls visit(logit, token) on this thread's share of the tokens, in rising order. That share is the same where a row is not
// aligned, as with an odd vocabulary, so a token does not depend on which row of a step it came from.
template <typename Visit>
DEVICE void each_logit(const float* logits, int vocabulary, Visit visit) {
  if (blockIdx.x * vocabulary % 4 == 0)
    each_whole_four<true>(logits, vocabulary, visit);
  else
    each_whole_four<false>(logits, vocabulary, visit);
  if (const int i = vocabulary / 4 * 4 + threadIdx.x; i < vocabulary) visit(logits[i], i);
}

// Returns the part of `total` that the running weight must reach, from 1 to `total`.
DEVICE u32 share_of(u32 total, float share) { return min(u32(u64(share * 0x1p32f) * total >> 32), total - 1) + 1; }

// Samples among all tokens, in the order of their numbers. Each warp sums the chances of one span of tokens. The whole
// block then walks the span in which the random number falls.
template <typename Chances>
DEVICE void sample_in_order(int vocabulary, float uniform, Chances chance, int* token) {
  const int lane = threadIdx.x % 32, span = 32 * ceil_div(vocabulary, THREADS), start = threadIdx.x / 32 * span;
  u32 sum = 0;
#pragma unroll 8
  for (int i = start + lane; i < min(start + span, vocabulary); i += 32) sum += chance(i);
  const u32 by_warp = across_warps(lane_sum(sum), 0u), through = lane_prefix_sum(by_warp);
  const u32 wanted = share_of(__shfl_sync(ALL_LANES, through, 31), uniform);
  const int hit = lane_sum(int(through < wanted)), each = ceil_div(span, THREADS);
  const int first = hit * span + threadIdx.x * each, end = min(first + each, min((hit + 1) * span, vocabulary));
  sum = 0;
  for (int i = first; i < end; ++i) sum += chance(i);
  u32 reached = __shfl_sync(ALL_LANES, through - by_warp, hit) + block_scan(sum).before;
  for (int i = first; i < end && reached < wanted; ++i)
    if ((reached += chance(i)) >= wanted) *token = i;
}

// `result` and `state_out` may lie in pinned host memory, which saves the step two copies after the kernel.
extern "C" __global__ void __launch_bounds__(THREADS)
    sample(const float* __restrict__ logits, const Sampling* __restrict__ settings, const float* __restrict__ reads,
           Result* result, const float* __restrict__ state, float* state_out, int hidden, int vocabulary) {
  const int row = blockIdx.x;
  logits += row * vocabulary, reads += row, result += row, state += row * hidden, state_out += row * hidden;
  const Sampling own = settings[row];
  for (int i = threadIdx.x; i < hidden; i += THREADS) state_out[i] = state[i];
  if (threadIdx.x == 0) result->reads = *reads;
  float own_top = -infinity();
  int own_best = 0;
  each_logit(logits, vocabulary, [&](float logit, int token) {
    if (logit != logit) logit = infinity();
    if (logit > own_top) own_top = logit, own_best = token;
  });
  const float top = block_max(own_top);
  if (const bool finite = fabsf(top) < -LOWEST; own.temperature == 0 || !finite) {
    const int best = -block_max(own_top == top ? -float(own_best) : LOWEST);  // the lowest of equal tokens
    if (threadIdx.x == 0) result->token = finite ? best : NOT_FINITE;
    return;
  }

  // `bar` is the lowest of the best logits of each four threads. So at least 256 logits reach it, and usually not many
  // more. They make a shortlist, in no fixed order. Top-k and top-p search it alone if it holds all that they keep.
  __shared__ int shortlist[SHORTLIST], listed;
  if (threadIdx.x == 0) listed = 0;
  const float bar = -block_max(-lane_max<4>(own_top)), scale = LOG2_E / fmaxf(own.temperature, 1e-20f);
  const bool has_top_k = 0 < own.top_k && own.top_k < vocabulary, limited = has_top_k || own.top_p < 1;
  float sum = 0, listed_sum = 0;
  each_logit(logits, vocabulary, [&](float logit, int token) {
    const float weight = fast_exp2((logit - top) * scale);
    sum += weight;
    if (logit < bar || !limited) return;
    listed_sum += weight;
    if (const int at = atomicAdd(&listed, 1); at < SHORTLIST) shortlist[at] = token;
  });
  sum = block_sum(sum), listed_sum = block_sum(listed_sum);
  auto weight = [=](int token) { return fast_exp2((logits[token] - top) * scale); };
  if (!limited) {
    auto chance = [=, unit = CERTAIN / sum](int token) { return u32(weight(token) * unit + 0.5f); };
    return sample_in_order(vocabulary, own.uniform, chance, &result->token);
  }

  const bool is_short = listed <= SHORTLIST && (has_top_k ? own.top_k <= listed : own.top_p * sum <= listed_sum);
  const int count = is_short ? listed : vocabulary;
  auto token_at = [&](int i) { return is_short ? shortlist[i] : i; };
  // A token is ranked by its distance from the top logit. The likeliest tokens' distances differ in their leading bits,
  // so radix selection separates them in fewer passes than it would their logits.
  auto place_at = [&](int i) { return place_of(__float_as_uint(top - logits[token_at(i)]) << 1, token_at(i)); };
  const u64 last = has_top_k ? cut_after<THREADS>(own.top_k, count, place_at) : ~u64(0);
  const float unit = CERTAIN / sum;
  auto item = [&](int i) {
    return Item{place_at(i), place_at(i) <= last ? u32(weight(token_at(i)) * unit + 0.5f) : 0};
  };

  u32 nucleus = ~0u;
  auto top_p_of = [=](u32 all) { return min(all, share_of(has_top_k ? all : CERTAIN, own.top_p)); };
  if (own.top_p < 1) nucleus = select<THREADS, false>(count, item, top_p_of).weight;
  auto sampled_of = [=](u32 all) { return share_of(min(all, nucleus), own.uniform); };
  const u64 sampled = select<THREADS, false>(count, item, sampled_of).place;
  if (threadIdx.x == 0) result->token = index_at(sampled);
}
