// Keeps the sums of hot rows, which are output rows with very many terms, accurate.
//
// A float32 sum drifts as it grows. So the terms of each row are counted, by sampling, and after
// about 512 terms the row's sum is added to a float64 total and reset to zero. For example, a row
// that receives 5,120 terms is reset about ten times. At the end, its total is added back to the
// row.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "arithmetic.h"

namespace jaxlayers {

// A float32 sum loses up to 3e-8 of its value for each term, and stops growing after 2^24 equal
// terms. So when a row of sums has received about 512 terms, this class adds the row to a float64
// total and resets the row to zero.
//
// Counting every term would be slow for narrow rows. So only one term in each kStride is counted,
// at a pseudo-random offset that is the same on every call. The sample may miss a row for a while,
// but a row needs 3,000 terms without a reset to lose 1e-4 of its value, and the chance of being
// missed for that long is under 1e-9.
class HotRows {
 public:
  // Returns the scratch bytes that this class needs while `length` entries are summed into a table
  // of `rows` rows and `columns` columns.
  static int64_t Bytes(int64_t length, int64_t rows, int64_t columns) {
    if (length < kShortest) return 0;
    const int64_t bytes = Capacity(length, rows) * (columns + 1) * 8 + rows * 5;
    return (bytes + 63) / 64 * 64;
  }

  HotRows(const Tile& tile, int64_t sum_bytes, int64_t length, int64_t rows, char* memory)
      : tile_(tile), columns_(tile.heads * tile.width), wide_(sum_bytes == 8), rows_(rows) {
    if (length < kShortest) return;
    const int64_t capacity = Capacity(length, rows);
    totals_ = reinterpret_cast<double*>(memory);
    hot_ = reinterpret_cast<uint64_t*>(totals_ + capacity * columns_);
    slots_ = reinterpret_cast<uint32_t*>(hot_ + capacity);
    counts_ = reinterpret_cast<uint8_t*>(slots_ + rows);
    std::memset(counts_, 0, rows);
  }

  // Counts a sample of the `count` terms that were just added, and moves the sum of any row that
  // has received about 512 terms into its float64 total. row_of(i) returns the row that term i was
  // added to, or an id out of range if the term was dropped.
  template <typename RowOf>
  void Count(int64_t count, RowOf row_of) {
    if (!counts_) return;
    for (; next_ < count; next_ += kStride) {
      random_ = random_ * 6364136223846793005u + 1442695040888963407u;
      const int64_t offset = (random_ >> 32) % kStride;
      const uint64_t row = row_of(next_);
      next_ += offset - offset_, offset_ = offset;
      if (row < rows_ && (++counts_[row] & ~kHasSlot) == kCounts) Move(row);
    }
    next_ -= count;
  }

  // Completes each row that had many terms, by adding back the float64 total into which Count moved
  // its earlier partial sums.
  void Finish() const {
    for (uint32_t slot = 0; slot < used_; ++slot) {
      ForColumns(hot_[slot], [](double& total, auto& sum) { sum = total + sum; });
    }
  }

 private:
  static constexpr int64_t kStride = 64, kCounts = 8, kShortest = 1024;
  static constexpr uint8_t kHasSlot = 128;

  static int64_t Capacity(int64_t length, int64_t rows) {
    return std::min(rows, length / (kStride * kCounts) + 1);
  }

  void Move(uint64_t row) {
    if (!(counts_[row] & kHasSlot)) {
      std::fill_n(totals_ + used_ * columns_, columns_, 0.0);
      hot_[used_] = row;
      slots_[row] = used_++;
    }
    counts_[row] = kHasSlot;
    ForColumns(row, [](double& total, auto& sum) { total += sum, sum = 0; });
  }

  template <typename Body>
  void ForColumns(uint64_t row, Body body) const {
    double* totals = totals_ + slots_[row] * columns_;
    const auto loop = [&](auto* sums) {
      for (int64_t i = 0; i < columns_; ++i) body(totals[i], sums[row * tile_.sums_stride + i]);
    };
    wide_ ? loop(static_cast<double*>(tile_.sums)) : loop(static_cast<float*>(tile_.sums));
  }

  const Tile& tile_;
  const int64_t columns_;
  const bool wide_;
  const uint64_t rows_;
  double* totals_ = nullptr;   // a row of float64 totals for each output row with many terms
  uint64_t* hot_ = nullptr;    // the output row that each float64 total belongs to
  uint32_t* slots_ = nullptr;  // for each output row that has a float64 total, that total's index
  // For each output row, how many of its terms were counted since its sum last moved to its float64
  // total. Only one term in kStride is counted. The bit kHasSlot is set if the row has a total.
  uint8_t* counts_ = nullptr;
  uint32_t used_ = 0;
  // To find the rows with many terms cheaply, Count looks at one pseudo-random term in each group
  // of kStride consecutive terms. `next_` is the position of the next such term, and `offset_` is
  // that term's offset in its group.
  int64_t next_ = 0, offset_ = 0;
  uint64_t random_ = 0;
};

}  // namespace jaxlayers
