// A counting sort: the keys are rows of a table, so a count for each is affordable.
#include <algorithm>
#include <numeric>
#include <vector>

#include "kernels.h"

namespace jaxlayers {

template <typename Id>
void SortOrder(const Id* keys, int64_t count, int64_t size, Id* order) {
  // The keys are read once: both passes must see the same values to stay in bounds.
  std::vector<Id> copy(count), starts(size + 2);
  for (int64_t i = 0; i < count; ++i) {
    copy[i] = std::min<uint64_t>(keys[i], size);
    ++starts[copy[i] + int64_t{1}];
  }
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (int64_t i = 0; i < count; ++i) order[starts[copy[i]]++] = i;
}

template void SortOrder(const int32_t*, int64_t, int64_t, int32_t*);
template void SortOrder(const int64_t*, int64_t, int64_t, int64_t*);

}  // namespace jaxlayers
