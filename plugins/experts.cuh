// With EXPERTS defined, a kernel of the gated product takes a stack of matrices, and its rows are pairs of a row and
// one of its chosen experts. group_pairs has sorted those by expert, and cut them into runs that a block takes together.
#pragma once
#include "planes.cuh"

struct alignas(16) Run {
  int expert, first, count;  // `first` is its place among the sorted pairs. A spare run has no pairs
};

#if EXPERTS
// `per_row` pairs share a row of x.
#define EXPERT_PARAMETERS \
  , const int* __restrict__ experts, const Run* __restrict__ runs, const int* __restrict__ sorted, int per_row
#else
#define EXPERT_PARAMETERS
#endif

// These move the pointers to a stack's tensors on to one expert's.
#define TAKE_GATE_OF(expert)                                \
  if (order) order += size_t(expert) * inputs;              \
  mean += size_t(expert) * inputs;                          \
  saliency += size_t(expert) * (2 * inputs + fine)

#define TAKE_MATRIX_OF(expert)                                       \
  codes += size_t(expert) * inputs * codes_stride(outputs);          \
  fine_codes += size_t(expert) * fine * (codes_stride(outputs) / 2); \
  scales += size_t(expert) * (inputs / GROUP) * outputs;             \
  scale_units += size_t(expert) * outputs;                           \
  bias += size_t(expert) * outputs
