#pragma once

#include <cstdint>

#include "arithmetic.h"
#include "parallel.h"

namespace jaxlayers {

// out[b, o, ids[b, i], :] is the sum over i of data[b, o, i, :]. All arrays are dense, row-major.
struct Problem {
  const void* data;  // [batch, outer, count, width]
  const void* ids;   // [batch, count]; an id outside [0, segments) drops its row
  void* out;         // [batch, outer, segments, width]
  int64_t batch, outer, count, segments, width;
  bool wide_ids;  // ids are int64, not int32
  bool rounded;   // out has the data's dtype and that is narrower than the sums'
};

// The order of every sum follows from the shape and the ids alone, never from `threads`.
// Throws std::bad_alloc.
void SegmentSum(const Problem& problem, const Arithmetic& arithmetic, Threads threads);

}  // namespace jaxlayers
