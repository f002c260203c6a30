// This is causal attention for the rows of a large step that share a slot and read the same keys, as a prompt's do.
// Defines: those of cache.cuh, KEYS, PARTS, LISTED, which is 0 where no prompt is routed, and LOOKAHEAD, which is 1
// where the rows of an image see its later ones.
//
// A block has 128 rows of one head, 16 for each warp, and walks the cache KEYS keys at a time with an online softmax.
// Those turns start at multiples of KEYS, so a row gets the same bits however its prompt is cut.
// The largest heads have PARTS blocks, each of which has registers for its share of the values' channels.
#include "cache.cuh"
#include "softmax.cuh"

constexpr int THREADS = 2 * BLOCK_ROWS;
constexpr int SLICES = HEAD_SIZE / 8 / PARTS;  // of 8 channels, that a block sums
constexpr u32 ONES = 0x3c003c00;
constexpr int ABSENT = -1;  // stands for the position of a row that this kernel does not serve

struct Stage {  // four words of padding spread 8 rows over all the banks of shared memory
  u32 keys[KEYS][PAIRS + 4];
  u32 values[KEYS][PAIRS + 4];
};

// A tile of a routed prompt walks a shorter cache, which has the tiles that route_prompt.cu listed and then its own rows.
struct Listing {
  const int* tiles = nullptr;
  int keys = 0, skipped = 0;

  DEVICE bool has(int at) const { return LISTED && at < keys; }
  DEVICE int position(int at, int tile) const { return has(at) ? TILE * tile + at % TILE : at + skipped; }
};

struct Task {
  int tile, head;  // of rows, and of the queries
};

// Returns this block's task. The blocks with the most keys start first, so that no SM is left with a long one at the end.
// Those of a routed prompt differ from one KV head to the next.
DEVICE Task own_task(const Control* control, const int* listed, int kv_heads) {
  const int head = blockIdx.x / PARTS, lists = gridDim.y * kv_heads;
  if (!LISTED || !control[0].in_prompt_tile() || lists > THREADS) return {int(gridDim.y - 1 - blockIdx.y), head};
  __shared__ int lengths[LISTED ? THREADS : 1], own;
  const int list = threadIdx.x;
  if (list < lists) {
    const Control first = control[list / kv_heads * BLOCK_ROWS];
    lengths[list] = first.in_prompt_tile() ? TILE * listed[list] : first.position;
  }
  __syncthreads();
  if (list < lists) {
    int earlier = 0;
    for (int other = 0; other < lists; ++other) earlier += lengths[other] + (other < list) > lengths[list];
    if (earlier == blockIdx.y * kv_heads + head / GROUP_HEADS) own = list;
  }
  __syncthreads();
  return {own / kv_heads, own % kv_heads * GROUP_HEADS + head % GROUP_HEADS};
}

// The loader fills two stages in turn, with FP16 keys and values. An INT8 cache is first copied as it is, and each
// thread then converts the pieces that it copied, so the conversion needs no barrier of its own.
// A piece's scales and its place in a list come by such copies too. The compiler would wait for a load into a register
// before the stage's first product, and every warp would wait at once.
struct Loader {
  static constexpr int PIECES = KEYS * CACHED_WORDS / 4, TURNS = (PIECES + THREADS - 1) / THREADS;  // of 16 bytes
  const u32 *keys, *values, *scales;
  Reach reach;
  Listing listing;

  DEVICE Stage& stage_of(int first) const { return reinterpret_cast<Stage*>(dynamic_shared())[first / KEYS % 2]; }
  DEVICE u32* after_stages() const { return reinterpret_cast<u32*>(dynamic_shared() + 2 * sizeof(Stage)); }
  DEVICE u32* cached_key(int piece) const { return after_stages() + 4 * piece; }
  DEVICE u32* cached_value(int piece) const { return after_stages() + 4 * (PIECES + piece); }
  DEVICE u32* scales_of(int piece) const { return after_stages() + 8 * PIECES + piece; }
  DEVICE u32* tile_of(int piece) const { return after_stages() + INT8_CACHE * 9 * PIECES + piece; }

  // Starts the first stage.
  DEVICE void begin(int first) {
    if (LISTED) look_up(first), commit_copies(), wait_for_copies<0>();
    start(first);
  }

  // Starts to read the list for a stage, which has to be there before that stage's copies start.
  DEVICE void look_up(int first) {
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
      const int piece = turn * THREADS + threadIdx.x, at = first + 4 * piece / CACHED_WORDS;
      if (piece < PIECES && listing.has(at)) copy_word_async(tile_of(piece), listing.tiles + at / TILE);
    }
  }

  DEVICE void start(int first) {
    Stage& stage = stage_of(first);
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
      const int piece = turn * THREADS + threadIdx.x, key = 4 * piece / CACHED_WORDS, word = 4 * piece % CACHED_WORDS;
      if (piece >= PIECES) break;
      const int source = listing.position(reach.entry(first + key), LISTED ? *tile_of(piece) : 0);
      copy_async(INT8_CACHE ? cached_key(piece) : &stage.keys[key][word], keys + source * CACHED_WORDS + word);
      copy_async(INT8_CACHE ? cached_value(piece) : &stage.values[key][word], values + source * CACHED_WORDS + word);
      if (INT8_CACHE) copy_word_async(scales_of(piece), scales + source);
    }
    look_up(first + KEYS);
    commit_copies();
  }

  // The stage is whole once every thread has returned from here.
  DEVICE const Stage& finish(int first) {
    Stage& stage = stage_of(first);
    wait_for_copies<0>();
#pragma unroll
    for (int turn = 0; INT8_CACHE && turn < TURNS; ++turn) {
      const int piece = turn * THREADS + threadIdx.x, key = 4 * piece / CACHED_WORDS, pair = 4 * piece % CACHED_WORDS * 2;
      if (piece >= PIECES) break;
      const u32 both = *scales_of(piece);
      convert(&stage.keys[key][pair], cached_key(piece), __byte_perm(both, 0, 0x1010));
      convert(&stage.values[key][pair], cached_value(piece), __byte_perm(both, 0, 0x3232));
    }
    return stage;
  }

  DEVICE static void convert(u32* target, const u32* source, u32 scale) {
    const uint4 bytes = load<uint4>(source);
    auto eight = [=](u32 first, u32 second) {
      const uint2 a = bytes_to_halves(first), b = bytes_to_halves(second);
      return uint4{fma_halves(a.x, scale, 0), fma_halves(a.y, scale, 0), fma_halves(b.x, scale, 0),
                   fma_halves(b.y, scale, 0)};
    };
    store(target, eight(bytes.x, bytes.y)), store(target + 4, eight(bytes.z, bytes.w));
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, HEAD_SIZE <= 64 ? 2 : 1)
    flash_attention(const u32* __restrict__ queries, const Control* __restrict__ control,
                    const u32* __restrict__ keys, const u32* __restrict__ values,
                    const u32* __restrict__ cache_scales, float* __restrict__ y, const int* __restrict__ chosen,
                    const int* __restrict__ listed, int stride, int rows, int capacity,
                    const int* __restrict__ lookahead) {
  const int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4, heads = gridDim.x / PARTS, kv_heads = heads / GROUP_HEADS;
  const Task task = own_task(control, listed, kv_heads);
  const int head = task.head, kv = head / GROUP_HEADS, list = task.tile * kv_heads + kv;
  const int first_slice = blockIdx.x % PARTS * SLICES;
  const int block_row = task.tile * BLOCK_ROWS;
  const int warp_row = block_row + threadIdx.x / 32 * 16;
  Listing listing;
  if (LISTED && control[block_row].in_prompt_tile())
    listing = {chosen + size_t(list) * stride, TILE * listed[list], control[block_row].position - TILE * listed[list]};
  int positions[2];            // of the newest keys that rows g and g + 8 read
  int ahead[2] = {};           // how far those lie past the rows' own
  float farthest = LOWEST;     // the oldest key that either of them reads, negated
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int row = warp_row + 8 * r + g;
    positions[r] = row < rows && shares_the_pass(control, row) ? control[row].position - listing.skipped : ABSENT;
    if (LOOKAHEAD && positions[r] != ABSENT) positions[r] += ahead[r] = lookahead[row];
    if (WINDOW && positions[r] != ABSENT) farthest = fmaxf(farthest, -control[row].oldest());
  }
  const int warp_newest = lane_max(max(positions[0], positions[1])), newest = block_max(warp_newest);
  if (newest == ABSENT) return;
  const int warp_earliest = -lane_max(-min(positions[0], positions[1])), oldest = WINDOW ? -block_max(farthest) : 0;
  const size_t start = control[block_row].cache_start(kv, kv_heads, capacity);
  Loader loader = {keys + start * CACHED_WORDS, values + start * CACHED_WORDS, cache_scales + start,
                   Reach(oldest, newest, capacity), listing};
  loader.begin(oldest / KEYS * KEYS);

  u32 q[HEAD_SIZE / 16][4];
#pragma unroll
  for (int i = 0; i < HEAD_SIZE / 4; ++i) {
    const size_t row = min(warp_row + g + i % 2 * 8, rows - 1);
    q[i / 4][i % 4] = queries[(row * heads + head) * PAIRS + i / 2 * 4 + t];
  }

  OnlineSoftmax softmax[2];  // rows g and g + 8
  float c[SLICES + 1][4] = {};  // the last is the weights times ones, which sums them faster than additions do
  for (int first = oldest / KEYS * KEYS; first <= newest; first += KEYS) {
    const Stage& stage = loader.finish(first);
    __syncthreads();
    if (first + KEYS <= newest) loader.start(first + KEYS);
    if (first > warp_newest) continue;

    float dots[KEYS / 8][4] = {};
#pragma unroll
    for (int n = 0; n < KEYS / 8; n += 2) {
#pragma unroll
      for (int i = 0; i < HEAD_SIZE / 16; ++i) {
        u32 k[4];
        load_matrices(k, &stage.keys[8 * n + lane / 16 * 8 + lane % 8][8 * i + lane / 8 % 2 * 4]);
        mma(dots[n], q[i][0], q[i][1], q[i][2], q[i][3], k[0], k[1]);
        mma(dots[n + 1], q[i][0], q[i][1], q[i][2], q[i][3], k[2], k[3]);
      }
    }

    u32 weights[KEYS / 8][2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float scores[KEYS / 4];
#pragma unroll
      for (int i = 0; i < KEYS / 4; ++i) scores[i] = dots[i / 2][2 * r + i % 2];
      if (WINDOW || first + KEYS - 1 > warp_earliest) {
#pragma unroll
        for (int i = 0; i < KEYS / 4; ++i) {
          const int behind = positions[r] - (first + i / 2 * 8 + 2 * t + i % 2);
          if (behind < 0 || (WINDOW && behind >= WINDOW + ahead[r])) scores[i] = LOWEST;
        }
      }
      const float decay = softmax[r].weigh(scores);
#pragma unroll
      for (int n = 0; n < KEYS / 8; ++n) weights[n][r] = pack_halves(scores[2 * n], scores[2 * n + 1]);
      if (!__any_sync(ALL_LANES, decay != 1)) continue;
#pragma unroll
      for (float(&sums)[4] : c) sums[2 * r] *= decay, sums[2 * r + 1] *= decay;
    }

#pragma unroll
    for (int n = 0; n < KEYS / 8; n += 2) {
      mma(c[SLICES], weights[n][0], weights[n][1], weights[n + 1][0], weights[n + 1][1], ONES, ONES);
#pragma unroll
      for (int j = 0; j < SLICES; j += 2) {
        u32 v[4];
        load_matrices_transposed(v, &stage.values[8 * n + lane % 16][4 * (first_slice + j) + lane / 16 * 4]);
        mma(c[j], weights[n][0], weights[n][1], weights[n + 1][0], weights[n + 1][1], v[0], v[1]);
        mma(c[j + 1], weights[n][0], weights[n][1], weights[n + 1][0], weights[n + 1][1], v[2], v[3]);
      }
    }
  }

#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const size_t row = warp_row + 8 * r + g;
    const float total = c[SLICES][2 * r];
    if (positions[r] == ABSENT) continue;
#pragma unroll
    for (int j = 0; j < SLICES; ++j)
      store(y + (row * heads + head) * HEAD_SIZE + 8 * (first_slice + j) + 2 * t,
            float2{c[j][2 * r] / total, c[j][2 * r + 1] / total});
  }
}
