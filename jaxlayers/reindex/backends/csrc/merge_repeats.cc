// Sums the rows of each repeated id in float64, before XLA's scatter adds them to a gradient.
//
// XLA adds one row at a time, and into a gradient that many lookups may share, as the steps of a
// scan do. Even a few hundred repeats in each lookup would then make a long float32 sum, which
// drifts. After the merge, a lookup adds only one row that is not zero to each id.
//
// To find the repeats takes about as long as to scatter a narrow row. So a long lookup of narrow
// rows is left as it is if a sample shows that its repeats are rare.
#include <algorithm>
#include <vector>

#include "kernels.h"

namespace jaxlayers {
namespace {

constexpr int64_t kLongLookup = 4096, kWideRowBytes = 64;
// As in hot_rows.h, the sample takes one id in each kStride, at a pseudo-random place. The chance
// that it has fewer than kOften of an id that occurs 2,000 times is under 1e-9.
constexpr int64_t kStride = 64, kOften = 4;

// A hash table from ids to numbers other than 0, with linear probing. It is at most a third full.
template <typename Id>
class IdTable {
 public:
  explicit IdTable(int64_t capacity) {
    while (int64_t{1} << bits_ < 3 * capacity) ++bits_;
    slots_.resize(size_t{1} << bits_);
  }

  // Returns the number that belongs to `id`. It is 0 for a new id, and the caller must then set it.
  Id& operator[](Id id) {
    size_t i = uint64_t(id) * 0x9e3779b97f4a7c15u >> (64 - bits_);
    while (slots_[i].number && slots_[i].id != id) i = (i + 1) & (slots_.size() - 1);
    slots_[i].id = id;
    return slots_[i].number;
  }

 private:
  struct Slot {
    Id id, number;
  };
  int bits_ = 8;
  std::vector<Slot> slots_;
};

// Whether no id occurs often in a sample, and at most one in 64 of the sample's ids is a repeat.
template <typename Id>
bool RepeatsAreRare(const Id* ids, int64_t count) {
  IdTable<Id> counts(count / kStride);
  int64_t repeats = 0;
  uint64_t random = 0;
  for (int64_t start = 0; start + kStride <= count; start += kStride) {
    random = random * 6364136223846793005u + 1442695040888963407u;
    const Id seen = ++counts[ids[start + (random >> 32) % kStride]];
    if (seen == kOften) return false;
    repeats += seen > 1;
  }
  return 64 * repeats <= count / kStride;
}

}  // namespace

template <typename Id, typename Value>
void MergeRepeats(const Id* ids, int64_t count, int64_t width, Value* rows) {
  const bool narrow = width * int64_t{sizeof(Value)} < kWideRowBytes;
  if (count > kLongLookup && narrow && RepeatsAreRare(ids, count)) return;

  // An id that has occurred once maps to 1 + its position. From its second row on, it maps to ~k,
  // where k is its place in `firsts` and its row in `totals`.
  IdTable<Id> table(count);
  std::vector<Value*> firsts;
  std::vector<double> totals;
  for (int64_t e = 0; e < count; ++e) {
    Id& number = table[ids[e]];
    if (number == 0) {
      number = e + 1;
      continue;
    }
    if (number > 0) {
      firsts.push_back(rows + (number - 1) * width);
      totals.insert(totals.end(), firsts.back(), firsts.back() + width);
      number = ~Id(firsts.size() - 1);
    }
    double* total = totals.data() + ~number * width;
    Value* row = rows + e * width;
    for (int64_t i = 0; i < width; ++i) total[i] += row[i], row[i] = 0;
  }
  for (size_t k = 0; k < firsts.size(); ++k) {
    std::copy_n(totals.data() + k * width, width, firsts[k]);
  }
}

template void MergeRepeats(const int32_t*, int64_t, int64_t, float*);
template void MergeRepeats(const int64_t*, int64_t, int64_t, float*);
template void MergeRepeats(const int32_t*, int64_t, int64_t, double*);
template void MergeRepeats(const int64_t*, int64_t, int64_t, double*);

}  // namespace jaxlayers
