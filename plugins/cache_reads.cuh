// A warp of attention.cuh loads keys and values from global memory straight into mma operands. These are its loads,
// for each type of cache. Defines: those of cache.cuh.
//
// INT8 levels are never converted. A byte in the low half of an FP16 is already the subnormal byte * 2^-24, which the
// tensor cores multiply exactly. The caller takes the bytes' offset of 128 out of the sums.
#pragma once
#include "cache.cuh"

// This is the most words, up to four, that divide COUNT. They make one load.
template <int COUNT>
constexpr int WIDEST = COUNT % 4 == 0 ? 4 : COUNT % 2 == 0 ? 2 : 1;

// Loads COUNT words, in runs of RUN words that lie `stride` words apart.
template <int RUN, int COUNT>
DEVICE void load_words(u32 (&words)[COUNT], const u32* source, int stride) {
  struct alignas(4 * WIDEST<RUN>) Run {
    u32 word[RUN];
  };
#pragma unroll
  for (int i = 0; i < COUNT / RUN; ++i) {
    const Run run = load<Run>(source + i * stride);
#pragma unroll
    for (int j = 0; j < RUN; ++j) words[i * RUN + j] = run.word[j];
  }
}

// Lane (g, t) holds a quarter of the channels of query g and of key g. A dot product takes channels in any order, so
// the four lanes take turns by runs of channels that make one wide load of the key.
constexpr int KEY_RUN = WIDEST<CACHED_WORDS / 4>, QUERY_RUN = KEY_RUN * (INT8_CACHE ? 2 : 1);

DEVICE void load_query(u32 (&pairs)[PAIRS / 4], const u32* query) {
  load_words<QUERY_RUN>(pairs, query + threadIdx.x % 4 * QUERY_RUN, 4 * QUERY_RUN);
}

struct KeyPart {
  u32 words[CACHED_WORDS / 4];

  DEVICE static const u32* part_of(const u32* key) { return key + threadIdx.x % 4 * KEY_RUN; }
  DEVICE void load_from(const u32* part) { load_words<KEY_RUN>(words, part, 4 * KEY_RUN); }

  // Returns the two channels that go with the query's pair i.
  DEVICE u32 pair(int i) const { return INT8_CACHE ? __byte_perm(words[i / 2], 0, i % 2 ? 0x4342 : 0x4140) : words[i]; }
};

constexpr int VALUE_PARTS = HEAD_SIZE > 256 ? 2 : 1;  // the warps that share a value's channels
constexpr int VALUE_SIZE = HEAD_SIZE / VALUE_PARTS;

// Lane (g, t) holds the gth eighth of its warp's channels of a value.
struct ValuePart {
  static constexpr int BYTES = CACHED_WORDS / 2 / VALUE_PARTS, COUNT = (BYTES + 3) / 4;
  u32 words[COUNT];

  DEVICE static const u16* part_of(const u32* value) {
    return reinterpret_cast<const u16*>(value) + threadIdx.x % (32 * VALUE_PARTS) / 4 * (BYTES / 2);
  }

  DEVICE void load_from(const u16* halves) {
    if constexpr (BYTES % 4 == 0) {
      load_words<WIDEST<COUNT>>(words, reinterpret_cast<const u32*>(halves), WIDEST<COUNT>);
    } else {
#pragma unroll
      for (int i = 0; i < COUNT; ++i) words[i] = halves[2 * i] | (i < COUNT - 1 ? u32(halves[2 * i + 1]) << 16 : 0);
    }
  }

  // Returns channel j of this value and of the next one.
  DEVICE u32 channel(int j, const ValuePart& next) const {
    if (!INT8_CACHE) return __byte_perm(words[j / 2], next.words[j / 2], j % 2 ? 0x7632 : 0x5410);
    const u32 two_channels = __byte_perm(words[j / 4], next.words[j / 4], j / 2 % 2 ? 0x7632 : 0x5410);
    return __byte_perm(two_channels, 0, j % 2 ? 0x4341 : 0x4240);
  }
};
