// What the library computes. All arrays are dense and row-major, and an index may hold any value.
// The order of every sum follows from the shapes and the indices alone, never from `threads`.
// Each function may throw std::bad_alloc.
#pragma once

#include <cstdint>

#include "arithmetic.h"
#include "entries.h"
#include "parallel.h"

namespace jaxlayers {

// How the rows that reach one target are combined. Only kSum takes weights.
enum class Operation {
  kSum,
  kMax,      // a target with no entry gets -inf, and a NaN wins
  kMin,      // a target with no entry gets +inf, and a NaN wins
  kSumTies,  // sums the elements whose source key equals their target key
};

// out[o, targets[e], h, :] is the sum over e of weights[e, h] * x[o, sources[e], h, :], or another
// operation in place of the sum.
struct SumProblem {
  Entries entries;
  const void* x;        // [outer, rows, heads, width]
  const void* weights;  // [count, heads] in the type of the sums, or null
  void* out;            // [outer, segments, heads, width]
  int64_t outer, heads, width;
  Dtype x_dtype, out_dtype;  // both float64, or neither
  bool poison;               // a source out of range makes its target NaN
  Operation operation = Operation::kSum;
  // For kSumTies: tables in the shapes of x and of out. x then has the type of the sums, or is null
  // to count the ties.
  Keys keys = {};
  Dtype key_dtype = Dtype::kFloat32;
};
void GatherSum(const SumProblem& problem, InstructionSet set, Threads threads);

// out[e, h] is the dot product of x[sources[e], h, :] and y[targets[e], h, :], or 0 if dropped.
struct DotProblem {
  Entries entries;
  const void* x;  // [rows, heads, width]
  const void* y;  // [segments, heads, width]
  void* out;      // [count, heads] in the type of the sums
  int64_t heads, width;
  Dtype x_dtype, y_dtype;  // both float64, or neither
};
void GatherDot(const DotProblem& problem, InstructionSet set, Threads threads);

// Changes rows[count, width] in place so that adding them to their ids one by one stays accurate:
// the first row of each id becomes the sum of all its rows, and the rest zero. A long list of
// narrow rows in which repeats are rare is left as it is. `count` must fit an Id.
template <typename Id, typename Value>
void MergeRepeats(const Id* ids, int64_t count, int64_t width, Value* rows);

// Writes the positions of `keys` in stably sorted order. Keys outside [0, size) come last.
template <typename Id>
void SortOrder(const Id* keys, int64_t count, int64_t size, Id* order);

}  // namespace jaxlayers
