// A run is some rows of a short step that share one read of the cache. Defines: those of cache.cuh, and RUN_ROWS, which
// is the most rows in a run.
//
// The rows of a tree make runs. Any other row is a run by itself, and counts as its own root. Where RUN_ROWS is 1 there
// is no tree, and a row pays nothing for any of this.
#pragma once
#include "cache.cuh"

constexpr bool TREES = RUN_ROWS > 1;
constexpr int MAX_BLOCKS = 16;  // that share one KV head of a run

// Returns how far a row lies behind the root of its tree.
DEVICE int behind_root(u32 ancestry) { return 31 - __clz(ancestry | 1); }

// A run's heads are those of one KV head, and are numbered row by row.
struct Run {
  Control last;
  int kv_heads, count = 1;
  const u32* ancestry = nullptr;  // of its rows
  int after_root = 0;             // of its last row

  DEVICE int rows() const { return TREES ? count : 1; }
  DEVICE int heads() const { return rows() * GROUP_HEADS; }
  DEVICE int row_of(int head) const { return TREES ? min(head / GROUP_HEADS, count - 1) : 0; }
  DEVICE int position(int row) const { return last.position - (rows() - 1 - row); }

  // Returns how far a head lies from the run's first, among all the heads of the step.
  DEVICE int place(int head) const { return head + row_of(head) * (kv_heads - 1) * GROUP_HEADS; }

  DEVICE Control root() const {
    Control root = last;
    if (TREES) root.position -= after_root;
    return root;
  }

  // A run reads the tiles that are listed for its root, and then those that only the root's descendants lie in.
  DEVICE int later_tiles() const { return last.position / TILE - root().position / TILE; }

  // Returns a bit for each position that a row does not see, counted back from its own.
  DEVICE u32 unseen(int row) const {
    return TREES && ancestry ? ~ancestry[row] & ((1u << behind_root(ancestry[row])) - 1) : 0;
  }

  // A window counts only the positions that the row sees.
  DEVICE int oldest(int row) const {
    if (!WINDOW) return 0;
    int behind = WINDOW - 1;
    for (u32 left = unseen(row); left && __ffs(left) - 1 <= behind; left &= left - 1) ++behind;
    return max(position(row) - behind, 0);
  }
};

// This is one block's part of one KV head of a run.
struct Share {
  Run run;
  int task;  // counts the step's KV heads row by row, up to this one of the run's first row
  int kv, block, blocks;

  // Returns the place of the run's first head, where the heads of each KV head of each run lie together.
  DEVICE size_t first_head() const { return size_t(task - kv + kv * run.rows()) * GROUP_HEADS; }
};

// Calls `work` for each share of this block. A lone row has a block for each share, and blockIdx.y counts its KV heads.
// The runs of several rows are known only here, so a fixed grid deals their shares out, at least one for each of `sms`.
template <int KV, typename Work>
DEVICE void each_share(const Control* control, const u32* ancestry, int rows, int sms, Work work) {
  if (!TREES) return work(Share{{control[0], KV}, int(blockIdx.y), int(blockIdx.y), int(blockIdx.x), int(gridDim.x)});
  const int length = ancestry[0] ? RUN_ROWS : 1, tasks = ceil_div(rows, length) * KV;
  const int blocks = min(max(sms / tasks, 1), MAX_BLOCKS);
  for (int at = blockIdx.x; at < tasks * blocks; at += gridDim.x) {
    const int kv = at / blocks % KV, first = at / blocks / KV * length, last = min(first + length, rows) - 1;
    const Run run = {control[last], KV, last + 1 - first, ancestry + first, behind_root(ancestry[last])};
    __syncthreads();  // the previous share is done with shared memory
    work(Share{run, first * KV + kv, kv, at % blocks, blocks});
  }
}
