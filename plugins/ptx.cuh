// These are all the instructions that the kernels name directly. Each of them exists on sm_80.
//
// FP16 values travel as bits, two to a u32 with the first in the low half, so the kernels need no
// CUDA header and compile wherever NVRTC itself is present.
#pragma once

typedef unsigned long long u64;
typedef unsigned int u32;
typedef unsigned short u16;

#define DEVICE __device__ __forceinline__

DEVICE u32 pack_halves(float first, float second) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

DEVICE float half_to_float(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

DEVICE u32 fma_halves(u32 a, u32 b, u32 c) {
  u32 result;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// Takes from `ones` the bits that are set in `mask`, and the others from `zeros`, in one instruction.
DEVICE u32 select_bits(u32 mask, u32 ones, u32 zeros) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xe4;" : "=r"(result) : "r"(ones), "r"(zeros), "r"(mask));
  return result;
}

// Computes (value & mask) | bits in one instruction.
DEVICE u32 and_or(u32 value, u32 mask, u32 bits) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(value), "r"(mask), "r"(bits));
  return result;
}

DEVICE float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

DEVICE float fast_inverse(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

DEVICE float fast_log2(float x) {
  float result;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// A warp computes C += A * B on the tensor cores, and the three matrices are spread over its lanes' registers.
// Every kernel calls a lane (g, t), where g = lane / 4 and t = lane % 4. This is what lane (g, t) holds:
//
//            A, 16 x 16                              B, 16 x 8                     C, 16 x 8
//             k = 2t,   k = 2t + 8,                           column g                 column   column
//             2t + 1    2t + 9                               +--------+                2t       2t + 1
//            +---------+---------+       k = 2t, 2t + 1      |   b0   |               +--------+--------+
//   row g    |   a0    |   a2    |                           +--------+     row g     |  c[0]  |  c[1]  |
//            +---------+---------+       k = 2t + 8, 2t + 9  |   b1   |               +--------+--------+
//   row g + 8|   a1    |   a3    |                           +--------+     row g + 8 |  c[2]  |  c[3]  |
//            +---------+---------+                                                    +--------+--------+
//
// So the four lanes with the same g share two rows of A and of C, and one column of B.
DEVICE void mma(float (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// Rounds to the nearest TF32. The tensor cores would only cut the further bits off.
DEVICE float to_tf32(float x) {
  u32 bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return __uint_as_float(bits);
}

// This is the same product in TF32, for 8 values of k. a[0], a[1] and b.x hold k = t, and the others k = t + 4.
DEVICE void mma_tf32(float (&c)[4], const float (&a)[4], float2 b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])), "r"(__float_as_uint(a[3])),
        "r"(__float_as_uint(b.x)), "r"(__float_as_uint(b.y)));
}

// This is the same product in INT8. A word holds k = 4t to 4t + 3, so a0 has row g, a1 has row g + 8, and b column g.
DEVICE void mma_int8(u32 (&c)[4], u32 a0, u32 a1, u32 b) {
  asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
      : "r"(a0), "r"(a1), "r"(b));
}

// This multiplies unsigned bytes in A by signed ones in B, for 32 values of k. a2, a3 and b1 hold k = 16 + 4t onwards.
DEVICE void mma_bytes(u32 (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// This is that product with signed bytes in both.
DEVICE void mma(int (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// Returns the address of row `index` of a table in global memory, by one instruction. Left to itself, the compiler
// rebuilds each address from the kernel's arguments, by four or more.
template <typename T>
DEVICE T* row_at(T* table, u32 index, u32 row_bytes) {
  T* row;
  asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(row) : "r"(index), "r"(row_bytes), "l"(table));
  __builtin_assume(__isGlobal(row));
  return row;
}

// Hides how an address in global memory was made, so that the compiler keeps it and does not make it again in a loop.
template <typename T>
DEVICE T* opaque(T* address) {
  asm volatile("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
}

// Stores to global memory with no branch, so that the work for several stores overlaps.
DEVICE void store_if(bool wanted, float* address, float value) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.f32 [%0], %1;}"
               :
               : "l"(address), "f"(value), "r"(u32(wanted))
               : "memory");
}

DEVICE void store_if(bool wanted, float* address, float2 values) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; @p st.global.v2.f32 [%0], {%1, %2};}"
               :
               : "l"(address), "f"(values.x), "f"(values.y), "r"(u32(wanted))
               : "memory");
}

DEVICE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// Loads four 8 x 8 matrices of 16-bit elements from shared memory. Lane 8m + r points at row r of matrix m,
// and each lane receives elements 2t and 2t + 1 of every matrix's row g.
DEVICE void load_matrices(u32 (&m)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(shared_address(row))
               : "memory");
}

// Loads them transposed, so that each lane receives element g of rows 2t and 2t + 1.
DEVICE void load_matrices_transposed(u32 (&m)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(shared_address(row))
               : "memory");
}

// Starts a copy of 16 bytes from global to shared memory.
DEVICE void copy_async(void* to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

// Starts a copy of one word.
DEVICE void copy_word_async(void* to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

// Copies 16 bytes only if `wanted` is not 0, with no branch. With OR_ZEROS it otherwise stores zeros, and loads nothing.
// The target lies OFFSET bytes past `to`. The compiler would not fold that into the instruction, but hold each address.
template <bool OR_ZEROS = false, int OFFSET = 0>
DEVICE void copy_async_if(u32 wanted, void* to, const void* from) {
  if (OR_ZEROS)
    asm volatile("{.reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global [%0 + %3], [%1], 16, p;}"
                 :
                 : "r"(shared_address(to)), "l"(from), "r"(wanted), "n"(OFFSET)
                 : "memory");
  else
    asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.cg.shared.global [%0 + %3], [%1], 16;}"
                 :
                 : "r"(shared_address(to)), "l"(from), "r"(wanted), "n"(OFFSET)
                 : "memory");
}

// Starts bringing a line of 128 bytes into the L2 cache.
DEVICE void prefetch(const void* line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); }

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most PENDING of this thread's committed groups are still under way.
template <int PENDING>
DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

DEVICE char* dynamic_shared() {
  extern __shared__ uint4 shared_memory[];
  return reinterpret_cast<char*>(shared_memory);
}
