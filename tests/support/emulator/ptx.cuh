// plugins/ptx.cuh for the emulator: the same functions, by the layouts in NVIDIA's PTX manual.
#pragma once
#include "cuda.h"

typedef unsigned long long u64;
typedef unsigned int u32;
typedef unsigned short u16;

#define DEVICE inline

inline u32 pack_halves(float first, float second) {
  return __builtin_bit_cast(u16, _Float16(first)) | u32(__builtin_bit_cast(u16, _Float16(second))) << 16;
}
inline float half_to_float(u16 bits) { return __builtin_bit_cast(_Float16, bits); }
inline float half_at(u32 pair, int index) { return half_to_float(pair >> 16 * index); }
inline u32 fma_halves(u32 a, u32 b, u32 c) {
  return pack_halves(half_at(a, 0) * half_at(b, 0) + half_at(c, 0), half_at(a, 1) * half_at(b, 1) + half_at(c, 1));
}
inline u32 select_bits(u32 mask, u32 ones, u32 zeros) { return (ones & mask) | (zeros & ~mask); }
inline u32 and_or(u32 value, u32 mask, u32 bits) { return (value & mask) | bits; }
inline float fast_exp2(float x) { return exp2f(x); }
inline float fast_inverse(float x) { return 1 / x; }
inline float fast_log2(float x) { return log2f(x); }

void mma(float (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1);
inline float to_tf32(float x) { return std::isfinite(x) ? __uint_as_float((__float_as_uint(x) + 0x1000) & ~0x1fffu) : x; }
void mma_tf32(float (&c)[4], const float (&a)[4], float2 b);
void mma_int8(u32 (&c)[4], u32 a0, u32 a1, u32 b);
void mma_bytes(u32 (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1);
void mma(int (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1);
void load_matrices(u32 (&m)[4], const void* row);
void load_matrices_transposed(u32 (&m)[4], const void* row);

void copy_async(void* to, const void* from);  // from null, it copies zeros
void copy_word_async(void* to, const void* from);
template <bool OR_ZEROS = false, int OFFSET = 0>
void copy_async_if(u32 wanted, void* to, const void* from) {
  if (wanted || OR_ZEROS) copy_async(static_cast<char*>(to) + OFFSET, wanted ? from : nullptr);
}
template <typename T>
T* row_at(T* table, u32 index, u32 row_bytes) {
  return reinterpret_cast<T*>(reinterpret_cast<size_t>(table) + size_t(index) * row_bytes);
}
template <typename T>
T* opaque(T* address) { return address; }
inline void store_if(bool wanted, float* address, float value) {
  if (wanted) *address = value;
}
inline void store_if(bool wanted, float* address, float2 values) {
  if (wanted) *reinterpret_cast<float2*>(address) = values;
}
inline void prefetch(const void* line) { *static_cast<const volatile char*>(line); }
void commit_copies();
template <int PENDING>
void wait_for_copies() { emulator::wait_for_all_but(PENDING); }

char* dynamic_shared();
