// The draft layer's own kernels: its first and last operators, and the one that leads from each of its passes to the
// next, so that the host is not needed within a round.
#include "common.cuh"

constexpr int RANKS = 8;       // this and the next two are as in ops/step.py and ops/operators/draft.py
constexpr int MAX_NODES = 21;
constexpr int WITHOUT_STATE = 1 << 20;

// DraftInput has one block for each part of each row. blockIdx.y counts the parts.
extern "C" __global__ void draft_input(const int* tokens, const int* sources, const signed char* table,
                                       const float* row_scales, const float* early, const float* middle,
                                       const float* state, const float* previous, const float* norm, float* y,
                                       float* reads, float epsilon, int hidden, int inputs) {
  const int row = blockIdx.x, part = blockIdx.y, token = tokens[row], source = sources[row];
  const int size = min(hidden, inputs - part * hidden);
  const float* x = source < 0 && part == gridDim.y - 1 ? previous + (-1 - source) * size : nullptr;
  if (source >= 0 && part <= (source < WITHOUT_STATE ? 3 : 2))
    x = (part == 1 ? early : part == 2 ? middle : state) + source % WITHOUT_STATE * hidden;
  auto value = [&](int i) { return part == 0 ? table[size_t(token) * hidden + i] * row_scales[token] : x ? x[i] : 0; };

  float squares = 0;
  for (int i = threadIdx.x; i < size; i += blockDim.x) squares += value(i) * value(i);
  const float scale = rsqrtf(block_sum(squares) / size + epsilon);
  y += row * inputs + part * hidden;
  for (int i = threadIdx.x; i < size; i += blockDim.x) y[i] = value(i) * scale * norm[part * hidden + i];
  if (threadIdx.x == 0 && part == 0) reads[row] = 0;
}

// This is DraftHead's second stage. A block finds a row's likeliest tokens and their probabilities. Logits that are not
// finite give some tokens of the list all the same, since a later kernel looks them up.
extern "C" __global__ void __launch_bounds__(1024)
    likeliest(const float* logits, const int* choices, int* best, float* probabilities, int count) {
  logits += blockIdx.x * count;
  float own_top, top = -LOWEST, peak = 0, total = 0;
  int own_column, column = 0;
  auto search = [&] {  // for this thread's best column, among those that rank after the one just taken
    own_top = LOWEST, own_column = 0;
    for (int i = threadIdx.x; i < count; i += blockDim.x)
      if (const float logit = logits[i]; logit > own_top && (logit < top || (logit == top && i > column)))
        own_top = logit, own_column = i;
  };
  search();
#pragma unroll 1
  for (int rank = 0; rank < RANKS; ++rank) {
    top = block_max(own_top);
    column = -block_max(own_top == top ? -float(own_column) : LOWEST);
    if (rank == 0) {
      peak = top;
      for (int i = threadIdx.x; i < count; i += blockDim.x) total += fast_exp2((logits[i] - peak) * LOG2_E);
      total = block_sum(total);
    }
    if (threadIdx.x == 0) {
      best[blockIdx.x * RANKS + rank] = choices[column];
      probabilities[blockIdx.x * RANKS + rank] = fminf(fmaxf(fast_exp2((top - peak) * LOG2_E) / total, 0.f), 1.f);
    }
    if (own_column == column) search();
  }
}

// This is what the host reads of the tree. Each node has RANKS proposals, and each but the root was one.
struct Report {
  int tokens[MAX_NODES * RANKS];
  float probabilities[MAX_NODES * RANKS];
  int ran[MAX_NODES - 1];
};

// This is what the next pass needs of it.
struct Tree {
  RowControl root;
  int tokens[MAX_NODES * RANKS];
  float chances[MAX_NODES * RANKS];  // along the whole path. A proposal that may not be run has -1
  float node_chances[MAX_NODES];
  u32 ancestry[MAX_NODES];
};

// Takes the proposals of the `count` nodes from `first` on, which a pass has just run in the rows `wanted`. Then makes
// the `width` likeliest proposals the rows of the next pass. One block has a thread for each proposal.
extern "C" __global__ void grow_tree(const int* best, const float* probabilities, const float* outputs, float* previous,
                                     int* tokens, int* sources, RowControl* control, u32* ancestry, int* wanted,
                                     Tree* tree, Report* report, int hidden, int first, int count, int width) {
  __shared__ float chances[MAX_NODES * RANKS];
  for (int row = 0; row < count; ++row)
    for (int i = threadIdx.x; i < hidden; i += blockDim.x)
      previous[(first + row) * hidden + i] = outputs[wanted[row] * hidden + i];
  const int own = threadIdx.x, parent = own / RANKS, proposals = (first + count) * RANKS;
  const RowControl root = first ? tree->root : control[wanted[0]];
  if (own == 0 && first == 0) tree->root = root;
  if (parent >= first && own < proposals) {
    const float probability = report->probabilities[own] = probabilities[own - first * RANKS];
    tree->tokens[own] = report->tokens[own] = best[own - first * RANKS];
    tree->chances[own] = width > 1 || own % RANKS == 0 ? probability * (parent ? tree->node_chances[parent] : 1) : -1;
  }
  const float chance = own < proposals ? tree->chances[own] : -1;
  if (own < proposals) chances[own] = chance;
  __syncthreads();  // and every thread has read the inputs that are now written

  int row = 0;  // counts the proposals that come before this one
  for (int other = 0; other < proposals; ++other) {
    row += chances[other] > chance || (chances[other] == chance && other < own);
  }
  if (chance < 0 || row >= width) return;
  const int node = first + count + row;
  const u32 mask = (parent ? tree->ancestry[parent] : 1) << (node - parent) | 1;
  report->ran[node - 1] = own;
  tree->chances[own] = -1, tree->node_chances[node] = chance, tree->ancestry[node] = mask;
  tokens[row] = tree->tokens[own], sources[row] = -1 - parent, ancestry[row] = mask, wanted[row] = row;
  control[row] = {root.slot, root.position + node, root.rope_position + __popc(mask) - 1, root.budget};
}
