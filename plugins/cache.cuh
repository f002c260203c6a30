// The cache's layout, as description/cache.py defines it, and what a row of a step reads from it.
// Defines: HEAD_SIZE, GROUP_HEADS (query heads per KV head), INT8_CACHE, WINDOW (0 is none) and ROUTER.
//
// An INT8 key or value is stored as bytes that hold its levels plus 128. One u32 of `cache_scales` has
// the FP16 scales of a position's key, in its low half, and of its value.
//
// With a window the cache is a ring, in which position p lies at p % capacity.
#pragma once
#include "common.cuh"

#define NO_ROUTER 0
#define PROJECTED_ROUTER 1
#define POOLED_ROUTER 2

constexpr int TILE = 8;          // keys that the router takes or leaves together
constexpr int FORCED_TILES = 3;  // the first tile and the last two are read on top of the budget
constexpr int RANK = 16;         // INT8 values in a sketch of the projected router
constexpr int POOL = 4;          // keys that the pooled router averages into one sketch
constexpr bool POOLED = ROUTER == POOLED_ROUTER;
constexpr int SPAN = POOLED ? POOL : 1;                          // keys that one sketch stands for
constexpr int WIDTH = POOLED ? HEAD_SIZE : RANK;                 // bytes in a sketch, and in a probe
constexpr int PAIRS = HEAD_SIZE / 2;                             // u32 in an FP16 vector
constexpr int CACHED_WORDS = HEAD_SIZE / (INT8_CACHE ? 4 : 2);   // u32 in a cached key or value
constexpr int BLOCK_ROWS = 128;                                  // rows in a block of flash_attention.cu, and in a prompt's tile
constexpr int VOTER_GAP = 8;                                     // the last of every so many of those rows votes

constexpr float LARGEST_HALF = 65504.f;

// Beyond FP16's range a value saturates, so the cache never holds an infinity.
DEVICE float saturated(float value) { return fminf(fmaxf(value, -LARGEST_HALF), LARGEST_HALF); }

// This is what a row's control means for attention.
struct Control : RowControl {
  DEVICE int oldest() const { return WINDOW ? max(position - WINDOW + 1, 0) : 0; }
  DEVICE int tiles() const { return position / TILE + 1 - oldest() / TILE; }
  DEVICE int least_tiles() const { return min(tiles(), budget / TILE + FORCED_TILES); }
  DEVICE bool in_prompt_tile() const { return ROUTER && budget < 0; }
  DEVICE bool routed() const { return ROUTER && budget >= 0 && least_tiles() < tiles(); }
  DEVICE bool votes() const { return routed() || (in_prompt_tile() && position % VOTER_GAP == VOTER_GAP - 1); }

  // Returns where this row's slot of a KV head begins, counted in positions.
  DEVICE size_t cache_start(int kv, int kv_heads, int capacity) const {
    return size_t(slot * kv_heads + kv) * capacity;
  }

  // Returns where this row's own key and value lie, counted in the same way.
  DEVICE size_t cache_entry(int kv, int kv_heads, int capacity) const {
    return cache_start(kv, kv_heads, capacity) + (WINDOW ? position % capacity : position);
  }
};

// These are the positions that a row or a block reads. A ring has room for them all, so one division serves for all.
struct Reach {
  int oldest, newest, capacity, lap;  // the ring's first entry held the position `lap` when `oldest` was written

  DEVICE Reach(int oldest, int newest, int capacity)
      : oldest(oldest), newest(newest), capacity(capacity), lap(WINDOW ? oldest / capacity * capacity : 0) {}

  // Returns where a position lies in its slot. One out of reach gets the nearest within it, and must be masked.
  DEVICE int entry(int position) const {
    if (!WINDOW) return min(position, newest);
    const int beyond_lap = min(max(position, oldest), newest) - lap;
    return beyond_lap < capacity ? beyond_lap : beyond_lap - capacity;
  }
};

// In a step of many rows, flash_attention.cu serves the rows that can share their block's pass over the cache.
// attend_rows.cu serves all the others.
DEVICE bool shares_the_pass(const Control* control, int row) {
  return control[row].slot == control[row / BLOCK_ROWS * BLOCK_ROWS].slot && !control[row].routed();
}
