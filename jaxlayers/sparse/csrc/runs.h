// Sums a run, which is all the entries that share an id, to give one row of a table's gradient.
#pragma once

#include <algorithm>
#include <cstdint>

// JAXLAYERS_VECTORIZED compiles a function, with all that it calls, once for each of several x86
// instruction sets. All the versions give bit-identical results.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define JAXLAYERS_VECTORIZED __attribute__((flatten, target_clones("avx512f", "avx2", "default")))
#else
#define JAXLAYERS_VECTORIZED
#endif

namespace jaxlayers::sparse {

inline bool Within(int64_t id, int64_t rows) { return id >= 0 && id < rows; }

// A table's gradient as unsummed entries, sorted by id. Row r of the gradient is the sum of
// weights[e] * values[sources[e]] over the entries e of run r: starts[r] <= e < starts[r + 1]. Each
// row consists of `heads` parts of `width` columns, and an entry has one weight for each part.
template <typename T>
struct Runs {
  const int32_t* starts;   // [runs + 1]: the first entry of each run, then the end of the last
  const int32_t* sources;  // [count]: the row of `values` that each entry reads
  const T* weights;        // [count, heads], or null for ones
  const T* values;         // [rows, heads, width]
  int64_t runs, count, rows, heads, width;

  int64_t Start(int64_t run) const { return std::clamp<int64_t>(starts[run], 0, count); }

  void Sum(int64_t run, T* out) const {
    const int64_t begin = Start(run), end = Start(run + 1);
    for (int64_t head = 0; head < heads; ++head, out += width) {
      int64_t c = 0;
      for (; c + 64 <= width; c += 64) SumColumns<64>(begin, end, head, c, out + c);
      for (; c + 16 <= width; c += 16) SumColumns<16>(begin, end, head, c, out + c);
      for (; c + 4 <= width; c += 4) SumColumns<4>(begin, end, head, c, out + c);
      for (; c < width; ++c) SumColumns<1>(begin, end, head, c, out + c);
    }
  }

 private:
  // A long run is summed 256 entries at a time, and those partial sums are added in float64. A
  // single float32 total would grow so large that rounding lost the later entries.
  template <int kColumns>
  void SumColumns(int64_t begin, int64_t end, int64_t head, int64_t column, T* out) const {
    constexpr int64_t kBlock = 256;
    if (end - begin <= kBlock) return SumBlock<kColumns>(begin, end, head, column, out);
    double total[kColumns] = {};
    for (int64_t first = begin; first < end; first += kBlock) {
      SumBlock<kColumns>(first, std::min(first + kBlock, end), head, column, out);
      for (int c = 0; c < kColumns; ++c) total[c] += out[c];
    }
    for (int c = 0; c < kColumns; ++c) out[c] = total[c];
  }

  template <int kColumns>
  void SumBlock(int64_t begin, int64_t end, int64_t head, int64_t column, T* out) const {
    constexpr int64_t kAhead = 12, kPerLine = 64 / sizeof(T);
    const auto row = [&](int64_t e) {
      return values + (sources[e] * heads + head) * width + column;
    };
    T sum[kColumns];
    for (int c = 0; c < kColumns; ++c) sum[c] = 0;
    for (int64_t e = begin; e < end; ++e) {
      if (e + kAhead < count && Within(sources[e + kAhead], rows)) {
        for (int c = 0; c < kColumns; c += kPerLine) __builtin_prefetch(row(e + kAhead) + c);
      }
      if (!Within(sources[e], rows)) continue;
      const T* from = row(e);
      const T weight = weights ? weights[e * heads + head] : 1;
      for (int c = 0; c < kColumns; ++c) sum[c] += weight * from[c];
    }
    for (int c = 0; c < kColumns; ++c) out[c] = sum[c];
  }
};

}  // namespace jaxlayers::sparse
