// Enough of CUDA to run the kernels in plugins/ on a CPU, so that their logic is tested everywhere.
// Blocks run one after another. A block's threads are coroutines that yield at barriers, and a warp
// instruction is a barrier around an exchange of values. Races and speed are a real GPU's to show.
// Each of some hundred kernels includes this, so whatever can be compiled once is in runtime.cpp.
#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>

#define __global__
#define __shared__ static
#define __launch_bounds__(...)

struct alignas(8) int2 { int x, y; };
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(4) char4 { signed char x, y, z, w; };
extern uint2 threadIdx, blockIdx, blockDim, gridDim;

void __syncwarp();
void __syncthreads();
bool __syncthreads_or(bool vote);
unsigned __reduce_add_sync(unsigned mask, unsigned value);
unsigned __reduce_max_sync(unsigned mask, unsigned value);

namespace emulator {

constexpr size_t SLOT = 48;  // the most bytes that a lane exchanges

extern uintptr_t* copy_log;  // unless it is null: a count, and then the source of each copy

void* next_slots();
void wait_for_all_but(int pending);
bool run_grid(void (*kernel)(void**), const unsigned* shape, void** arguments);

// Every lane's value.
template <typename T>
const T* exchange(const T& value) {
  static_assert(sizeof(T) <= SLOT);
  T* lanes = static_cast<T*>(next_slots());
  lanes[threadIdx.x % 32] = value;
  __syncwarp();
  return lanes;
}

template <typename... Args, size_t... I>
void call(void (*kernel)(Args...), void** arguments, std::index_sequence<I...>) {
  kernel(*static_cast<Args*>(arguments[I])...);
}

// `shape` is the grid's two sizes, the threads, the shared bytes, and the number of arguments.
template <typename... Args>
bool launch(void (*kernel)(Args...), const unsigned* shape, void** arguments) {
  static auto* launched = kernel;
  const auto body = [](void** given) { call(launched, given, std::index_sequence_for<Args...>{}); };
  return shape[4] == sizeof...(Args) && run_grid(body, shape, arguments);
}

}  // namespace emulator

inline void __threadfence() {}
template <typename T> T __shfl_sync(unsigned, T value, int lane) { return emulator::exchange(value)[lane]; }
template <typename T> T __shfl_xor_sync(unsigned mask, T value, int bits) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ bits);
}
template <typename T> T __shfl_up_sync(unsigned mask, T value, unsigned step) {
  const unsigned lane = threadIdx.x % 32;
  return __shfl_sync(mask, value, lane >= step ? lane - step : lane);
}
template <typename T> T __ldcg(const T* address) { return *address; }
template <typename T> T atomicAdd(T* address, T value) { return std::exchange(*address, *address + value); }
template <typename A, typename B> auto min(A a, B b) { return a < b ? a : b; }
template <typename A, typename B> auto max(A a, B b) { return a < b ? b : a; }
inline bool __any_sync(unsigned mask, bool vote) { return __reduce_max_sync(mask, vote); }
inline int __float2int_rn(float x) { return lrintf(x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline float __fmul_rn(float a, float b) {
  const volatile float product = a * b;  // never fused
  return product;
}
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
#define __clz __builtin_clz
#define __ffs __builtin_ffs
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned picks) {
  const uint64_t bytes = uint64_t(high) << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= unsigned(bytes >> 8 * (picks >> 4 * i & 7) & 255) << 8 * i;
  return result;
}
