// A stable argsort by radix sort. If there are at least a quarter as many keys as possible values,
// the sort keeps a count for each value and takes one pass. Otherwise it takes a pass for each
// digit of 11 bits. For example, the keys [2, 0, 9, 0] with size 3 give the order [1, 3, 0, 2],
// where the key 9 comes last because it is out of range.
#include <algorithm>
#include <numeric>
#include <vector>

#include "kernels.h"

namespace jaxlayers {

template <typename Id>
void SortOrder(const Id* keys, int64_t count, int64_t size, Id* order) {
  // The keys are copied, because another thread may write to a NumPy array that shares their
  // memory. If two passes saw different keys, the second would write out of bounds.
  std::vector<Id> copy(count);
  for (int64_t i = 0; i < count; ++i) copy[i] = std::min<uint64_t>(keys[i], size);

  constexpr int kDigitBits = 11;
  const int bits = size / 4 < count ? 63 : kDigitBits;
  const uint64_t mask = (uint64_t{1} << bits) - 1;
  std::vector<Id> before;  // the previous pass's result: positions sorted by the lower digits
  for (int shift = 0;; shift += bits) {
    const uint64_t largest = size >> shift;
    const auto digit = [&](int64_t i) { return copy[i] >> shift & mask; };
    std::vector<Id> starts(std::min(largest, mask) + 2);
    for (int64_t i = 0; i < count; ++i) ++starts[digit(i) + 1];
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    for (int64_t k = 0; k < count; ++k) {
      const int64_t i = shift ? before[k] : k;
      order[starts[digit(i)]++] = i;
    }
    if (largest <= mask) return;
    before.assign(order, order + count);
  }
}

template void SortOrder(const int32_t*, int64_t, int64_t, int32_t*);
template void SortOrder(const int64_t*, int64_t, int64_t, int64_t*);

}  // namespace jaxlayers
