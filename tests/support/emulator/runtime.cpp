// The emulator's scheduler and its larger instructions. They are compiled once, and linked into every kernel.
// They use nothing of libstdc++, which takes longer to link than a small kernel takes to compile.
#include <ucontext.h>

#include <cstdlib>

#include "ptx.cuh"

uint2 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

uintptr_t* copy_log;

namespace {

constexpr size_t STACK = (1 << 16) + 320;  // uneven, so that the stacks' tops do not share a set of the CPU's cache
constexpr int MOST_COPIES = 256;  // that a thread has in flight

struct Copy { void* to; const void* from; int bytes, group; };
struct Thread {
  void* resume[5];
  int exchanges, commits, copies_begun, copies_landed;
  Copy* copies;  // a ring
};

Thread threads[1024];
void* launcher[5];
void (*body)(void**);
void** arguments;
uint4* shared;
size_t shared_bytes;
// Each has a bit for each lane of each warp.
u32 ready[32], at_warp_barrier[32], at_block_barrier[32];
unsigned block_arrivals, unfinished;

Thread& self() { return threads[threadIdx.x]; }
u32 own_bit() { return 1u << threadIdx.x % 32; }

// These two switch stacks without a system call.
[[gnu::noipa]] void jump(void** to) { __builtin_longjmp(to, 1); }
[[gnu::noipa]] void switch_stacks(void** from, void** to) {
  if (!__builtin_setjmp(from)) jump(to);
}

// Stops this thread and runs the next one that is ready. With none, the block has ended or is deadlocked.
void yield() {
  void** from = self().resume;
  const unsigned warps = (blockDim.x + 31) / 32;
  unsigned warp = threadIdx.x / 32;
  ready[warp] &= ~own_bit();
  u32 lanes = ready[warp] & -own_bit();
  for (unsigned tried = 0; !lanes; ++tried) {
    if (tried == warps) return switch_stacks(from, launcher);
    warp = warp + 1 < warps ? warp + 1 : 0;
    lanes = ready[warp];
  }
  threadIdx.x = 32 * warp + __builtin_ctz(lanes);
  switch_stacks(from, self().resume);
}

// A coroutine is started once, and serves the same thread of every block.
void coroutine() {
  switch_stacks(self().resume, launcher);
  for (;;) {
    body(arguments);
    --unfinished;
    yield();
  }
}

[[gnu::noipa]] void start_coroutine() {
  self().copies = static_cast<Copy*>(std::malloc(MOST_COPIES * sizeof(Copy)));
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = std::malloc(STACK);
  context.uc_stack.ss_size = STACK;
  makecontext(&context, coroutine, 0);
  if (!__builtin_setjmp(launcher)) setcontext(&context);
}

// False if the threads deadlock.
bool run_block() {
  for (unsigned warp = 0; warp < 32; ++warp) ready[warp] = at_warp_barrier[warp] = at_block_barrier[warp] = 0;
  for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x) {
    ready[threadIdx.x / 32] |= own_bit();
    self().exchanges = self().commits = self().copies_begun = self().copies_landed = 0;
  }
  block_arrivals = 0;
  unfinished = blockDim.x;
  std::memset(shared, 0xff, shared_bytes);  // NaN until written
  threadIdx.x = 0;
  switch_stacks(launcher, self().resume);
  return !unfinished;
}

}  // namespace

bool run_grid(void (*kernel)(void**), const unsigned* shape, void** given) {
  static unsigned started = 0;
  body = kernel;
  arguments = given;
  gridDim = {shape[0], shape[1]};
  blockDim = {shape[2], 1};
  shared_bytes = shape[3] + sizeof(uint4);
  shared = static_cast<uint4*>(std::realloc(shared, shared_bytes));
  for (; started < blockDim.x; ++started) {
    threadIdx.x = started;
    start_coroutine();
  }
  for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y)
    for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x)
      if (!run_block()) {
        started = 0;  // they stand in the middle of the kernel
        return false;
      }
  return true;
}

// Two sets of slots alternate, so one barrier is enough for an exchange.
void* next_slots() {
  alignas(64) static char slots[32][2][32 * SLOT];
  return slots[threadIdx.x / 32][self().exchanges++ & 1];
}

void wait_for_all_but(int pending) {
  for (Thread& thread = self(); thread.copies_landed < thread.copies_begun; ++thread.copies_landed) {
    const Copy& copy = thread.copies[thread.copies_landed % MOST_COPIES];
    if (copy.group >= thread.commits - pending) return;
    std::memcpy(copy.to, copy.from, copy.bytes);
  }
}

}  // namespace emulator

using namespace emulator;

void __syncwarp() {
  u32& waiting = at_warp_barrier[threadIdx.x / 32];
  waiting |= own_bit();
  if (waiting != ~0u) return yield();
  ready[threadIdx.x / 32] |= std::exchange(waiting, 0);
}

void __syncthreads() {
  at_block_barrier[threadIdx.x / 32] |= own_bit();
  if (++block_arrivals < blockDim.x) return yield();
  block_arrivals = 0;
  for (unsigned warp = 0; warp < 32; ++warp) ready[warp] |= std::exchange(at_block_barrier[warp], 0);
}

bool __syncthreads_or(bool vote) {
  static bool votes[1024];
  votes[threadIdx.x] = vote;
  __syncthreads();
  const bool any = std::memchr(votes, true, blockDim.x);
  __syncthreads();
  return any;
}

unsigned __reduce_add_sync(unsigned, unsigned value) {
  const unsigned* lanes = exchange(value);
  unsigned sum = 0;
  for (int lane = 0; lane < 32; ++lane) sum += lanes[lane];
  return sum;
}

unsigned __reduce_max_sync(unsigned, unsigned value) {
  const unsigned* lanes = exchange(value);
  for (int lane = 0; lane < 32; ++lane) value = max(value, lanes[lane]);
  return value;
}

void mma(float (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  struct Operands { float a[4][2], b[2][2]; } mine;
  const u32 a[] = {a0, a1, a2, a3}, b[] = {b0, b1};
  for (int half = 0; half < 2; ++half) {
    for (int i = 0; i < 4; ++i) mine.a[i][half] = half_at(a[i], half);
    for (int i = 0; i < 2; ++i) mine.b[i][half] = half_at(b[i], half);
  }
  const Operands* lanes = exchange(mine);
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < 4; ++i) {
    float sum = c[i];
    for (int k = 0; k < 16; ++k)
      sum += lanes[4 * g + k % 8 / 2].a[i / 2 + k / 8 * 2][k % 2] *
             lanes[4 * (2 * t + i % 2) + k % 8 / 2].b[k / 8][k % 2];
    c[i] = sum;
  }
}

void mma_tf32(float (&c)[4], const float (&a)[4], float2 b) {
  struct Operands { float a[4], b[2]; };
  auto cut = [](float x) { return __uint_as_float(__float_as_uint(x) & ~0x1fffu); };
  const Operands* lanes = exchange(Operands{{cut(a[0]), cut(a[1]), cut(a[2]), cut(a[3])}, {cut(b.x), cut(b.y)}});
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < 4; ++i)
    for (int k = 0; k < 8; ++k)
      c[i] += lanes[4 * g + k % 4].a[i / 2 + k / 4 * 2] * lanes[4 * (2 * t + i % 2) + k % 4].b[k / 4];
}

void mma_int8(u32 (&c)[4], u32 a0, u32 a1, u32 b) {
  struct Operands { u32 a[2], b; };
  const Operands* lanes = exchange(Operands{{a0, a1}, b});
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < 4; ++i)
    for (int k = 0; k < 16; ++k)
      c[i] += int8_t(lanes[4 * g + k / 4].a[i / 2] >> k % 4 * 8) *
              int8_t(lanes[4 * (2 * t + i % 2) + k / 4].b >> k % 4 * 8);
}

template <typename Byte, typename Sum>
static void add_bytes(Sum (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  struct Operands { Byte a[4][4]; int8_t b[2][4]; };
  const u32 words[] = {a0, a1, a2, a3, b0, b1};
  const Operands* lanes = exchange(__builtin_bit_cast(Operands, words));
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < 4; ++i)
    for (int k = 0; k < 32; ++k)
      c[i] += lanes[4 * g + k % 16 / 4].a[i / 2 + k / 16 * 2][k % 4] *
              lanes[4 * (2 * t + i % 2) + k % 16 / 4].b[k / 16][k % 4];
}

void mma_bytes(u32 (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) { add_bytes<uint8_t>(c, a0, a1, a2, a3, b0, b1); }
void mma(int (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) { add_bytes<int8_t>(c, a0, a1, a2, a3, b0, b1); }

static void load_any_matrices(u32 (&m)[4], const void* row, bool transposed) {
  struct Row { u16 element[8]; } mine;
  std::memcpy(&mine, row, sizeof mine);
  const Row* rows = exchange(mine);
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < 4; ++i, rows += 8)
    m[i] = transposed ? rows[2 * t].element[g] | u32(rows[2 * t + 1].element[g]) << 16
                      : rows[g].element[2 * t] | u32(rows[g].element[2 * t + 1]) << 16;
}
void load_matrices(u32 (&m)[4], const void* row) { load_any_matrices(m, row, false); }
void load_matrices_transposed(u32 (&m)[4], const void* row) { load_any_matrices(m, row, true); }

// A copy spoils its target at once and lands as late as it may, so a missing wait gives wrong numbers.
static void begin_copy(void* to, const void* from, int bytes) {
  std::memset(to, 0xff, bytes);
  Thread& thread = self();
  if (thread.copies_begun - thread.copies_landed == MOST_COPIES) std::abort();
  thread.copies[thread.copies_begun++ % MOST_COPIES] = {to, from, bytes, thread.commits};
}
void copy_async(void* to, const void* from) {
  static const uint4 zeros = {};
  if (copy_log && from) copy_log[++copy_log[0]] = reinterpret_cast<uintptr_t>(from);
  begin_copy(to, from ? from : &zeros, 16);
}
void copy_word_async(void* to, const void* from) { begin_copy(to, from, 4); }
void commit_copies() { ++self().commits; }

char* dynamic_shared() { return reinterpret_cast<char*>(shared); }
