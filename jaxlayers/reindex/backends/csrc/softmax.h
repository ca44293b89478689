// The softmax of float32 rows within their segments, and its derivative.
#pragma once

#include "kernels.h"

namespace jaxlayers {

constexpr int64_t kMaxSoftmaxWidth = 64;

// The arguments of Softmax. Row e of `values` belongs to the segment entries.targets[e]. The rows
// are neither gathered through ids nor permuted, so the fields for that, `entries.sources` and
// `entries.order`, must be null.
struct SoftmaxProblem {
  Entries entries;
  const float* values;  // [count, width]: the logits, or for the derivative their tangent
  const float* shares;  // for the derivative, the softmax's output; for the softmax, null
  float* out;           // [count, width]
  int64_t width;        // from 1 to kMaxSoftmaxWidth
};

// Computes the softmax of each column within each segment. A logit of -inf, or one whose segment id
// is out of range, gets 0. If a segment has k logits of +inf, each of those gets 1 / k.
void Softmax(const SoftmaxProblem& problem, InstructionSet set, Threads threads);

}  // namespace jaxlayers
