// After a step that verified a tree, these find the accepted path, and move its state into consecutive positions.
#include "common.cuh"

constexpr int FEW_ROWS = 16;

struct Path {
  int length, rows[FEW_ROWS];
};

struct Result {  // as in sample.cu
  int token;
  float reads;
};

// One warp follows the sampled tokens down from the root. It also gives the draft layer the path's rows, each with the
// token that followed it, unless `sources` is null. Any of its `draft_rows` past the path repeat the last.
extern "C" __global__ void find_path(const Result* results, const int* tokens, const u32* ancestry, Path* path,
                                     Path* path_out, int* sources, int* following, int* last, int rows,
                                     int draft_rows) {
  const int lane = threadIdx.x;
  const int sampled = lane < rows ? results[lane].token : 0, token = lane < rows ? tokens[lane] : 0;
  const int parent = lane && lane < rows ? lane - max(__ffs(ancestry[lane] >> 1), 1) : -1;
  int row = 0, own = 0, length = 0;  // `own` is the path's row at this lane's depth
  while (row < rows) {
    if (lane >= length++) own = row;
    const bool follows = __shfl_sync(ALL_LANES, sampled, row) == token && parent == row;
    row = 32 - __reduce_max_sync(ALL_LANES, follows ? 32u - lane : 0u);
  }
  const int next = max(__shfl_sync(ALL_LANES, sampled, own), 0);  // it is negative if the logits were not finite
  if (lane < FEW_ROWS) path->rows[lane] = path_out->rows[lane] = own;
  if (lane == 0) path->length = path_out->length = length;
  if (!sources) return;
  if (lane < draft_rows) sources[lane] = own, following[lane] = next;
  if (lane == 0) *last = length - 1;
}

// This is one tensor of a state, which is [slots, heads, capacity, words]. Position p lies at p % capacity.
struct StateTensor {
  u32* words;
  int heads, capacity, width, unused;
};

// Each block takes one tensor. A thread loads its word of all the path's rows before it stores any.
extern "C" __global__ void keep_path(const StateTensor* tensors, const RowControl* control, const Path* path) {
  const StateTensor tensor = tensors[blockIdx.x];
  const RowControl root = control[0];
  const Path own = *path;
  const int start = root.position % tensor.capacity;
  for (int i = threadIdx.x; i < tensor.heads * tensor.width; i += blockDim.x) {
    const size_t head = root.slot * tensor.heads + i / tensor.width;
    u32* column = tensor.words + head * tensor.capacity * tensor.width + i % tensor.width;
    auto word = [=](int row) -> u32& {
      return column[size_t(start + row - (start + row < tensor.capacity ? 0 : tensor.capacity)) * tensor.width];
    };
    u32 moved[FEW_ROWS];
#pragma unroll
    for (int depth = 1; depth < FEW_ROWS; ++depth)
      if (depth < own.length && own.rows[depth] != depth) moved[depth] = word(own.rows[depth]);
#pragma unroll
    for (int depth = 1; depth < FEW_ROWS; ++depth)
      if (depth < own.length && own.rows[depth] != depth) word(depth) = moved[depth];
  }
}
