// Finds the ids that occur very often from a sample, and sums their rows in float64.
//
// As in hot_rows.h, one id in each kStride is counted, at a pseudo-random place. The chance of
// missing an id with the 3,000 rows that could cost a float32 sum 1e-4 is under 1e-9.
#include <algorithm>
#include <vector>

#include "kernels.h"

namespace jaxlayers {
namespace {

constexpr int64_t kStride = 64, kHotCount = 8;

// A hash table from ids to positive numbers, with linear probing. It is at most a quarter full.
template <typename Id>
class IdTable {
 public:
  struct Slot {
    Id id;
    uint32_t value;  // 0 while the slot is free
  };

  explicit IdTable(int64_t capacity) {
    while (int64_t{1} << bits_ < 4 * capacity) ++bits_;
    slots_.resize(size_t{1} << bits_);
  }

  // Returns the slot that holds `id`, or the free slot where it belongs.
  Slot& Find(Id id) {
    size_t i = uint64_t(id) * 0x9e3779b97f4a7c15u >> (64 - bits_);
    while (slots_[i].value && slots_[i].id != id) i = (i + 1) & (slots_.size() - 1);
    return slots_[i];
  }

 private:
  int bits_ = 8;
  std::vector<Slot> slots_;
};

template <typename Id>
std::vector<Id> HotIds(const Id* ids, int64_t count) {
  IdTable<Id> counts(count / kStride);
  std::vector<Id> hot;
  uint64_t random = 0;
  for (int64_t start = 0; start + kStride <= count; start += kStride) {
    random = random * 6364136223846793005u + 1442695040888963407u;
    const Id id = ids[start + (random >> 32) % kStride];
    auto& slot = counts.Find(id);
    slot.id = id;
    if (slot.value < kHotCount && ++slot.value == kHotCount) hot.push_back(id);
  }
  return hot;
}

}  // namespace

template <typename Id, typename Value>
void MergeRepeats(const Id* ids, int64_t count, int64_t width, Value* rows) {
  const std::vector<Id> hot = HotIds(ids, count);
  if (hot.empty()) return;
  IdTable<Id> numbers(8 * hot.size());
  for (size_t i = 0; i < hot.size(); ++i) numbers.Find(hot[i]) = {hot[i], uint32_t(i + 1)};

  std::vector<double> totals(hot.size() * width);
  std::vector<int64_t> firsts(hot.size(), -1);
  // Hot and other ids alternate unpredictably, so each batch first lists its hot entries with no
  // branch on that.
  for (int64_t end = count; end > 0; end -= kBatch) {
    Move moves[kBatch];
    Move* next = moves;
    for (int64_t e = end - 1; e >= std::max<int64_t>(end - kBatch, 0); --e) {
      const uint64_t number = numbers.Find(ids[e]).value;
      *next = {uint64_t(e), number - 1, uint64_t(e)};
      next += number != 0;
    }
    for (const Move* move = moves; move < next; ++move) {
      firsts[move->to] = move->from;
      for (int64_t i = 0; i < width; ++i) {
        totals[move->to * width + i] += rows[move->from * width + i];
        rows[move->from * width + i] = 0;
      }
    }
  }
  for (size_t i = 0; i < hot.size(); ++i) {
    if (firsts[i] >= 0) std::copy_n(totals.begin() + i * width, width, rows + firsts[i] * width);
  }
}

template void MergeRepeats(const int32_t*, int64_t, int64_t, float*);
template void MergeRepeats(const int64_t*, int64_t, int64_t, float*);
template void MergeRepeats(const int32_t*, int64_t, int64_t, double*);
template void MergeRepeats(const int64_t*, int64_t, int64_t, double*);

}  // namespace jaxlayers
