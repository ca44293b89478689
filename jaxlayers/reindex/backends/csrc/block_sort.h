// A stable counting sort of the entries by the block of targets that they fall in.
#pragma once

#include <algorithm>
#include <cstdint>

#include "entries.h"
#include "memory.h"
#include "parallel.h"

namespace jaxlayers {

// Each chunk of consecutive entries is sorted by itself, in cache and in one parallel pass. A
// block then has one run of records in each chunk, and these runs, chunk after chunk, list its
// entries in their original order.
class BlockSort {
 public:
  // A record holds a position in its chunk and a row in its block, in this many bits each.
  static constexpr int kBits = 16;

  // Blocks have 2^shift rows.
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

  // Calls take(moves, count) on the block's entries in chunks [begin, end), a batch at a time.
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

  // The targets are read once, into `copy`, because another thread may change them. If the two
  // passes saw different targets, the second would write out of bounds.
  template <typename Id>
  void Sort(const Id* sources, const Id* targets, int64_t chunk, uint64_t* copy) const {
    const int64_t first = chunk * chunk_size_;
    const int64_t size = std::min(chunk_size_, entries_.count - first);
    const uint64_t segments = entries_.segments;
    const int shift = shift_;
    uint32_t* records = records_.get<uint32_t>() + first;
    Id* sorted_sources = sources ? sources_.get<Id>() + first : nullptr;
    uint32_t* bounds = Bounds(chunk);

    // Block b is counted in bounds[b + 2], so after the prefix sum bounds[b + 1] is where it
    // starts. Placing its entries advances that value to its end, and its run is bounds[b] to
    // bounds[b + 1].
    std::fill_n(bounds, blocks_ + 2, 0);
    for (int64_t i = 0; i < size; ++i) {
      const uint64_t id = copy[i] = targets[first + i];
      if (id < segments) ++bounds[(id >> shift) + 2];
      // The second pass writes the records at random, and would otherwise miss the cache.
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
