// A stable counting sort that groups the entries by block, which is a range of target rows.
//
// The list of entries is cut into chunks, and each chunk is sorted separately. For each entry, the
// sort stores a record of its position in the chunk and its target row within the block. For
// example, with blocks of 4 rows, a chunk with the targets [5, 0, 4, 1] gives:
//
//     block 0: records (position 1, row 0), (position 3, row 1)
//     block 1: records (position 0, row 1), (position 2, row 0)
#pragma once

#include <algorithm>
#include <cstdint>

#include "entries.h"
#include "memory.h"
#include "parallel.h"

namespace jaxlayers {

// Sorts the entries by block, which is a range of target rows. Each chunk of consecutive entries is
// sorted separately, so that it stays in cache and the chunks can be sorted in parallel. In a
// sorted chunk, the entries of one block are consecutive, and are called a run. Reading a block's
// run from each chunk in turn gives the block's entries in their original order.
class BlockSort {
 public:
  // The sort stores a 32-bit record for each entry: the entry's position in its chunk of entries,
  // and its target row within its block of rows. Each of the two takes this many bits.
  static constexpr int kBits = 16;

  // Sorts `entries` by block, where a block is 2^shift consecutive target rows.
  BlockSort(const Entries& entries, int shift, const Threads& threads)
      : entries_(entries),
        shift_(shift),
        blocks_(((entries.segments - 1) >> shift) + 1),
        chunk_size_(std::clamp<int64_t>(kRun * blocks_, 2048, 1 << kBits)),
        chunks_(CeilDiv(entries.count, chunk_size_)),
        records_(entries.count * sizeof(uint32_t)),
        sources_(entries.sources ? entries.count * (entries.wide ? 8 : 4) : 0),
        bounds_(chunks_ * (blocks_ + 2) * sizeof(uint32_t)) {
    const Scratch copies(threads.count * chunk_size_ * sizeof(uint64_t));
    ParallelFor(threads, chunks_, [&](int64_t chunk, int64_t worker) {
      entries.Typed([&](auto* sources, auto* targets, auto*) {
        Sort(sources, targets, chunk, copies.get<uint64_t>() + worker * chunk_size_);
      });
    });
  }

  int64_t chunks() const { return chunks_; }

  int64_t RunLength(int64_t block, int64_t chunk) const {
    return Bounds(chunk)[block + 1] - Bounds(chunk)[block];
  }

  // Calls take(moves, count) on batches of the entries whose targets lie in `block`. A Move holds
  // an entry's source row, its target row within the block, and its index in the unsorted list.
  // Entries with an id out of range are left out. Only the sorted chunks [begin, end) are read.
  template <typename Take>
  void ForMoves(int64_t block, int64_t begin, int64_t end, Take take) const {
    entries_.Typed([&](auto* unsorted, auto*, auto*) {
      const auto* sources = unsorted ? sources_.get<std::decay_t<decltype(*unsorted)>>() : nullptr;
      const uint32_t* records = records_.get<uint32_t>();
      const uint64_t rows = entries_.rows;
      Move moves[kBatch];
      int64_t count = 0;
      for (int64_t chunk = begin; chunk < end; ++chunk) {
        if (chunk + 8 < end) __builtin_prefetch(Bounds(chunk + 8) + block);
        if (chunk + 4 < end) {
          const int64_t ahead = (chunk + 4) * chunk_size_ + Bounds(chunk + 4)[block];
          const int64_t length = std::min(RunLength(block, chunk + 4), kRun);
          for (int64_t i = ahead; i <= ahead + length; i += kRecordsInALine) {
            __builtin_prefetch(records + i);
            if (sources) __builtin_prefetch(sources + i);
          }
        }
        const int64_t first = chunk * chunk_size_, last = first + Bounds(chunk)[block + 1];
        for (int64_t i = first + Bounds(chunk)[block]; i < last;) {
          for (const int64_t stop = std::min(last, i + kBatch - count); i < stop; ++i) {
            const uint64_t entry = first + (records[i] >> kBits);
            const uint64_t from = sources ? sources[i] : entry;
            moves[count] = {from, records[i] & ((1 << kBits) - 1), entry};
            count += !sources || from < rows;
          }
          if (count == kBatch) {
            take(moves, count);
            count = 0;
          }
        }
      }
      take(moves, count);
    });
  }

 private:
  // The entries are sorted in chunks, each long enough to hold about this many entries for each
  // block of output rows.
  static constexpr int64_t kRun = 64;
  static constexpr int64_t kRecordsInALine = 16;

  uint32_t* Bounds(int64_t chunk) const { return bounds_.get<uint32_t>() + chunk * (blocks_ + 2); }

  // Sorts one chunk of entries, with a pass that counts and a pass that places. The targets are
  // read only once, into `copy`, because they may share memory with a NumPy array that another
  // thread writes. If the two passes saw different targets, the second would write out of bounds.
  template <typename Id>
  void Sort(const Id* sources, const Id* targets, int64_t chunk, uint64_t* copy) const {
    const int64_t first = chunk * chunk_size_;
    const int64_t size = std::min(chunk_size_, entries_.count - first);
    const uint64_t segments = entries_.segments;
    const int shift = shift_;
    uint32_t* records = records_.get<uint32_t>() + first;
    Id* sorted_sources = sources ? sources_.get<Id>() + first : nullptr;
    uint32_t* bounds = Bounds(chunk);

    // The first pass counts the entries of block b in bounds[b + 2], so after the prefix sum,
    // bounds[b + 1] is the position where block b starts. The second pass increments bounds[b + 1]
    // for each entry that it places. In the end, block b occupies [bounds[b], bounds[b + 1]).
    std::fill_n(bounds, blocks_ + 2, 0);
    for (int64_t i = 0; i < size; ++i) {
      const uint64_t id = copy[i] = targets[first + i];
      if (id < segments) ++bounds[(id >> shift) + 2];
      // Prefetch `records` for the second pass, whose scattered writes would otherwise miss the
      // cache.
      if (i % kRecordsInALine == 0) __builtin_prefetch(records + i, 1);
    }
    for (int64_t block = 2; block < blocks_ + 2; ++block) bounds[block] += bounds[block - 1];
    for (int64_t i = 0; i < size; ++i) {
      const uint64_t id = copy[i];
      if (id >= segments) continue;
      const uint32_t place = bounds[(id >> shift) + 1]++;
      records[place] = i << kBits | (id & ((1 << shift) - 1));
      if (sources) sorted_sources[place] = sources[first + i];
    }
  }

  const Entries& entries_;
  const int shift_;
  const int64_t blocks_, chunk_size_, chunks_;
  const Scratch records_, sources_, bounds_;
};

}  // namespace jaxlayers
