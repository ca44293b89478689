// A stable counting sort of the ids by the block of output rows that they fall in.
#pragma once

#include <algorithm>
#include <cstdint>

#include "memory.h"
#include "segment_sum.h"

namespace jaxlayers {

// Each chunk of consecutive ids is sorted by itself, in cache and in one parallel pass. A block's
// rows, in their original order, are then its run in each chunk, chunk after chunk.
class BlockSort {
 public:
  // An entry holds a position in its chunk and a row in its block, in this many bits each.
  static constexpr int kBits = 16;

  // Blocks have 2^shift rows.
  BlockSort(const Problem& problem, int shift, const Threads& threads)
      : problem_(problem),
        shift_(shift),
        blocks_(((problem.segments - 1) >> shift) + 1),
        chunk_size_(std::clamp<int64_t>(16 * blocks_, 2048, 1 << kBits)),
        chunks_((problem.count + chunk_size_ - 1) / chunk_size_),
        entries_(problem.batch * problem.count * sizeof(uint32_t)),
        bounds_(problem.batch * chunks_ * (blocks_ + 2) * sizeof(uint32_t)) {
    const Scratch copies(threads.count * chunk_size_ * sizeof(uint64_t));
    ParallelFor(threads, problem.batch * chunks_, [&](int64_t task, int64_t worker) {
      const auto sort = problem.wide_ids ? &BlockSort::Sort<int64_t> : &BlockSort::Sort<int32_t>;
      (this->*sort)(task / chunks_, task % chunks_, copies.get<uint64_t>() + worker * chunk_size_);
    });
  }

  int64_t blocks() const { return blocks_; }
  int64_t chunks() const { return chunks_; }

  int64_t RunLength(int64_t batch, int64_t block, int64_t chunk) const {
    const uint32_t* bounds = Bounds(batch, chunk);
    return bounds[block + 1] - bounds[block];
  }

  // Calls take(moves, count) on the block's rows in chunks [begin, end), some at a time.
  template <typename Take>
  void ForMoves(int64_t batch, int64_t block, int64_t begin, int64_t end, Take take) const {
    constexpr int64_t kCapacity = 1024;
    Move moves[kCapacity];
    int64_t count = 0;
    for (int64_t chunk = begin; chunk < end; ++chunk) {
      if (chunk + 8 < end) __builtin_prefetch(Bounds(batch, chunk + 8) + block);
      if (chunk + 4 < end) {
        __builtin_prefetch(Entries(batch, chunk + 4) + Bounds(batch, chunk + 4)[block]);
      }
      const uint32_t* entries = Entries(batch, chunk);
      const uint32_t* bounds = Bounds(batch, chunk);
      const int64_t first = chunk * chunk_size_;
      for (uint32_t i = bounds[block], last = bounds[block + 1]; i < last; ++i) {
        moves[count++] = {first + (entries[i] >> kBits), entries[i] & ((1 << kBits) - 1)};
        if (count == kCapacity) {
          take(moves, count);
          count = 0;
        }
      }
    }
    take(moves, count);
  }

 private:
  uint32_t* Entries(int64_t batch, int64_t chunk) const {
    return entries_.get<uint32_t>() + batch * problem_.count + chunk * chunk_size_;
  }
  uint32_t* Bounds(int64_t batch, int64_t chunk) const {
    return bounds_.get<uint32_t>() + (batch * chunks_ + chunk) * (blocks_ + 2);
  }

  // The ids are read once, into `copy`: JAX may share their memory with a NumPy array that another
  // thread writes, and both passes must see the same values to stay in bounds.
  template <typename Id>
  void Sort(int64_t batch, int64_t chunk, uint64_t* copy) const {
    const int64_t first = chunk * chunk_size_;
    const Id* ids = static_cast<const Id*>(problem_.ids) + batch * problem_.count + first;
    const int64_t size = std::min(chunk_size_, problem_.count - first);
    const uint64_t segments = problem_.segments;
    const int shift = shift_;
    uint32_t* entries = Entries(batch, chunk);
    uint32_t* bounds = Bounds(batch, chunk);

    // Counts go two places up and cursors one, so the cursors end as the bounds of the runs.
    std::fill_n(bounds, blocks_ + 2, 0);
    for (int64_t i = 0; i < size; ++i) {
      const uint64_t id = copy[i] = static_cast<int64_t>(ids[i]);
      if (id < segments) ++bounds[(id >> shift) + 2];
    }
    for (int64_t block = 2; block < blocks_ + 2; ++block) bounds[block] += bounds[block - 1];
    for (int64_t i = 0; i < size; ++i) {
      const uint64_t id = copy[i];
      if (id < segments)
        entries[bounds[(id >> shift) + 1]++] = i << kBits | (id & ((1 << shift) - 1));
    }
  }

  const Problem& problem_;
  const int shift_;
  const int64_t blocks_, chunk_size_, chunks_;
  const Scratch entries_, bounds_;
};

}  // namespace jaxlayers
