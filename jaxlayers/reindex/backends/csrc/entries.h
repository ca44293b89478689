// The list of entries that a kernel works through, and ForMoves, which checks their ids and
// converts them to the `Move` structs that the inner loops take.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arithmetic.h"

namespace jaxlayers {

inline int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Entry e links row sources[e] of a source table, which has `rows` rows, to row targets[e] of a
// target table, which has `segments` rows. There are `count` entries.
struct Entries {
  const void* sources;  // if null, entry e reads row e
  const void* targets;  // if null, each target in turn has a bag of count / segments entries
  // If `order` is not null, `sources` and `targets` are already sorted by target, and their
  // position k holds the entry whose original number is order[k].
  const void* order;
  bool wide;            // whether sources, targets and order are int64, not int32
  int64_t count, rows, segments;

  bool sorted() const { return order || !targets; }

  // Calls body(sources, targets, order) with those pointers cast to int32 or int64.
  template <typename Body>
  auto Typed(Body body) const {
    const auto as = [&](auto id) {
      using Ids = const decltype(id)*;
      return body(static_cast<Ids>(sources), static_cast<Ids>(targets), static_cast<Ids>(order));
    };
    return wide ? as(int64_t{}) : as(int32_t{});
  }
};

// Checked entries (`Move`s) go to the inner loops this many at a time, to fit the L1 cache.
constexpr int64_t kBatch = 512;

// Converts the entries at positions [begin, end) to `Move`s, and calls take(moves, count) on each
// batch of them. A `Move` holds an entry's source row, its target row minus `first`, and its
// number. An entry is left out if its source is out of range or its target is outside
// [first, first + rows).
//
// Each index is read only once, so that it cannot change between its range check and its use. JAX
// may share the indices' memory with a NumPy array that another thread writes.
template <typename Take>
void ForMoves(const Entries entries, int64_t begin, int64_t end, uint64_t first, uint64_t rows,
              Take take) {
  entries.Typed([=](auto* sources, auto* targets, auto* order) {
    Move moves[kBatch];
    const uint64_t num_sources = entries.rows, count = entries.count;
    const int64_t bag_size = targets ? 1 : entries.count / entries.segments;
    int64_t bag = begin / bag_size, left = bag_size - begin % bag_size;
    for (int64_t start = begin; start < end; start += kBatch) {
      Move* next = moves;
      for (int64_t k = start, stop = std::min(start + kBatch, end); k < stop; ++k) {
        // As unsigned, a negative index is huge, and so fails the range check.
        const uint64_t from = sources ? sources[k] : k;
        const uint64_t to = (targets ? targets[k] : bag) - first;
        const uint64_t entry = order ? order[k] : k;
        if (!targets && --left == 0) ++bag, left = bag_size;
        *next = {from, to, entry};
        next += (from < num_sources) & (to < rows) & (entry < count);
      }
      take(moves, next - moves);
    }
  });
}

}  // namespace jaxlayers
