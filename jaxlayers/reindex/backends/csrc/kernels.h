// Declares the CPU kernels, which binding.cc exposes to XLA. All arrays are dense and row-major,
// and an index may hold any value, even one out of range. The order of the additions in a sum
// depends only on the shapes and the indices, never on `threads`. Each function may throw
// std::bad_alloc.
#pragma once

#include <cstdint>

#include "arithmetic.h"
#include "entries.h"
#include "parallel.h"

namespace jaxlayers {

// How the rows that reach one target are combined. Only kSum takes weights.
enum class Operation {
  kSum,
  kMax,      // a target with no entry gets -inf, and any NaN makes the result NaN
  kMin,      // a target with no entry gets +inf, and any NaN makes the result NaN
  kSumTies,  // sums only the ties: the elements that equal their target's maximum or minimum
};

// The arguments of GatherSum. For each entry e, it adds weights[e, h] * x[o, sources[e], h, :] to
// out[o, targets[e], h, :], for every batch index o and every head h (a group of columns that share
// a weight). `operation` may select another reduction in place of the sum.
struct SumProblem {
  Entries entries;
  const void* x;        // the source table: [outer (a batch axis), entries.rows, heads, width]
  const void* weights;  // [entries.count, heads], float32 (float64 if x is), or null for ones
  void* out;            // the target table: [outer (a batch axis), entries.segments, heads, width]
  int64_t outer, heads, width;  // a row has `heads` groups of `width` columns, each with a weight
  Dtype x_dtype, out_dtype;  // both float64, or neither
  bool poison;               // if true, an entry with a source out of range makes its target NaN
  Operation operation = Operation::kSum;
  // Used only by kSumTies, to find the ties. `keys.source` has the shape of x and holds the values
  // that were compared. `keys.target` has the shape of out and holds their maxima or minima. An
  // element of x is added only where the two are equal. For kSumTies, x is float32 or float64, like
  // the sums, or is null in order to count the ties.
  Keys keys = {};
  Dtype key_dtype = Dtype::kFloat32;
};
void GatherSum(const SumProblem& problem, InstructionSet set, Threads threads);

// The arguments of GatherDot. out[e, h] is the dot product of x[sources[e], h, :] and y[targets[e],
// h, :], or 0 if either id of entry e is out of range.
struct DotProblem {
  Entries entries;
  const void* x;  // the source table: [entries.rows, heads, width]
  const void* y;  // the target table: [entries.segments, heads, width]
  void* out;      // the dot products: [entries.count, heads], float32 (float64 if x is)
  int64_t heads, width;  // a row has `heads` groups of `width` columns, each with a dot product
  Dtype x_dtype, y_dtype;  // both float64, or neither
};
void GatherDot(const DotProblem& problem, InstructionSet set, Threads threads);

// Changes rows[count, width] in place, so that a scatter that adds row i to table row ids[i], one
// row at a time, stays accurate. The first row of each id becomes the sum of all rows with that id,
// and the later rows become zero. If there are many narrow rows and ids rarely repeat, nothing is
// changed. `count` must fit in the type Id.
template <typename Id, typename Value>
void MergeRepeats(const Id* ids, int64_t count, int64_t width, Value* rows);

// Writes the stable argsort of `keys` to `order`. Keys outside [0, size) come last.
template <typename Id>
void SortOrder(const Id* keys, int64_t count, int64_t size, Id* order);

}  // namespace jaxlayers
