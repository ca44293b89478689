// Sums the rows of each repeated id in float64, before XLA's scatter adds them to a gradient.
//
// XLA's scatter adds one row at a time, into a gradient that many lookups may share, such as the
// lookups in the steps of a scan. Even a few hundred repeats in each lookup would make a long
// float32 sum, which drifts. After the merge, each lookup has at most one nonzero row for each id.
// For example, with the ids [7, 3, 7], the rows [[1], [2], [4]] become [[5], [2], [0]].
//
// Finding the repeated ids takes about as long as scattering narrow rows does. So a lookup of many
// narrow rows is left unchanged if a sample of its ids shows that repeats are rare.
#include <algorithm>
#include <vector>

#include "kernels.h"

namespace jaxlayers {
namespace {

constexpr int64_t kLongLookup = 4096, kWideRowBytes = 64;
// RepeatsAreRare samples one id from each group of kStride, at a pseudo-random offset, and calls an
// id frequent if the sample holds it kOften times. The chance of missing an id that occurs 2,000
// times is under 1e-9.
constexpr int64_t kStride = 64, kOften = 4;

// A hash table from ids to numbers other than 0, with linear probing. It is at most a third full.
template <typename Id>
class IdTable {
 public:
  explicit IdTable(int64_t capacity) {
    while (int64_t{1} << bits_ < 3 * capacity) ++bits_;
    slots_.resize(size_t{1} << bits_);
  }

  // Returns a reference to the number stored for `id`. For a new id that number is 0, which marks
  // an empty slot, so the caller must set it to a nonzero value.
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

// Samples the ids, and returns true if no id occurs kOften times in the sample and at most one in
// 64 of the sampled ids repeats an earlier sampled id.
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

  // `table` maps an id that has occurred once to 1 + its position. From the id's second occurrence
  // on, `table` maps it to the negative number ~k, where firsts[k] points to the id's first row and
  // row k of `totals` holds the float64 sum of its rows.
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
