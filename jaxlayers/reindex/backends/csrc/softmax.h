// The softmax of float32 rows within their segments, and its derivative.
#pragma once

#include "kernels.h"

namespace jaxlayers {

constexpr int64_t kMaxSoftmaxWidth = 64;

// Row e of `values` belongs to the segment targets[e]. The entries have no sources and no order.
struct SoftmaxProblem {
  Entries entries;
  const float* values;  // [count, width]: the logits, or for the derivative their tangent
  const float* shares;  // the softmax, if its derivative is wanted, and else null
  float* out;           // [count, width]
  int64_t width;        // from 1 to kMaxSoftmaxWidth
};

// A row that is dropped or -inf gets 0, and rows of +inf share their segment equally.
void Softmax(const SoftmaxProblem& problem, InstructionSet set, Threads threads);

}  // namespace jaxlayers
