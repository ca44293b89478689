#include "rows.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <vector>

namespace jaxlayers::sparse {
namespace {

constexpr int64_t kRowsPerTask = 64;

// Calls body(first, last), in parallel, for ranges that cover [0, count). `bytes` is the amount of
// memory that the whole job touches, and decides how many threads are used.
template <typename Body>
void ForRanges(const Threads& threads, int64_t count, int64_t bytes, const Body& body) {
  ParallelFor(threads.For(bytes), (count + kRowsPerTask - 1) / kRowsPerTask,
              [&](int64_t task, int64_t) {
                body(task * kRowsPerTask, std::min(count, (task + 1) * kRowsPerTask));
              });
}

template <typename T>
JAXLAYERS_VECTORIZED void SumSome(const Runs<T>& runs, int64_t first, int64_t last, T* out) {
  for (int64_t r = first; r < last; ++r) runs.Sum(r, out + r * runs.heads * runs.width);
}

// Calls copy(i, offset) for each id. `offset` is the byte offset of row ids[i] in `table`, or -1 if
// that id is out of range. The rows of later ids are prefetched meanwhile.
template <typename Copy>
void ForRows(const Rows& rows, const char* table, const Threads& threads, const Copy& copy) {
  constexpr int64_t kAhead = 16, kLine = 64, kMostLines = 8;
  const auto offset = [&](int64_t i) {
    return i < rows.count && Within(rows.ids[i], rows.table_rows) ? rows.ids[i] * rows.row_bytes
                                                                  : -1;
  };
  const int64_t fetched = std::min(rows.row_bytes, kMostLines * kLine);
  ForRanges(threads, rows.count, rows.count * rows.row_bytes, [&](int64_t first, int64_t last) {
    for (int64_t i = first; i < last; ++i) {
      if (const int64_t next = offset(i + kAhead); next >= 0) {
        for (int64_t b = 0; b < fetched; b += kLine) __builtin_prefetch(table + next + b);
      }
      copy(i, offset(i));
    }
  });
}

}  // namespace

void Group(const int32_t* ids, int64_t count, int32_t rows, int64_t capacity, int32_t* distinct,
           int32_t* starts, int32_t* order, uint64_t* scratch) {
  // The ids are sorted by a radix sort, least significant digit first. Valid ids are below `rows`,
  // so the number of bits in `rows` sets the number of passes.
  constexpr int kMostBits = 12;
  const int bits = 32 - __builtin_clz(rows | 1);
  const int passes = (bits + kMostBits - 1) / kMostBits;
  const int digit_bits = (bits + passes - 1) / passes;
  const int32_t mask = (1 << digit_bits) - 1;

  // Each entry is packed into one 64-bit word, with its id in the high 32 bits and its original
  // position in the low 32 bits. A pass of the sort then moves only one word for each entry.
  uint64_t *entries = scratch, *next = scratch + count;
  std::vector<int32_t> slots(passes << digit_bits);
  const auto digit = [=](uint64_t entry, int pass) {
    return (pass << digit_bits) + ((entry >> (32 + pass * digit_bits)) & mask);
  };
  int64_t kept = 0;
  for (int64_t e = 0; e < count; ++e) {
    entries[kept] = uint64_t(ids[e]) << 32 | e;
    kept += Within(ids[e], rows);
  }
  for (int64_t e = 0; e < kept; ++e) {
    for (int pass = 0; pass < passes; ++pass) ++slots[digit(entries[e], pass)];
  }
  for (int pass = 0; pass < passes; ++pass) {
    int32_t* own = &slots[pass << digit_bits];
    std::exclusive_scan(own, own + mask + 1, own, 0);
    for (int64_t e = 0; e < kept; ++e) next[slots[digit(entries[e], pass)]++] = entries[e];
    std::swap(entries, next);
  }

  int64_t found = 0, previous = -1;
  for (int64_t e = 0; e < kept; ++e) {
    const int64_t id = entries[e] >> 32;
    order[e] = int32_t(entries[e]);
    // `found` counts the runs so far. Every entry writes its position to starts[found], but only
    // the first entry of a run advances `found`, so the other entries' writes are overwritten
    // later. This avoids a branch that would often be mispredicted.
    starts[found] = e;
    found += id != previous;
    previous = id;
  }
  for (int64_t i = 0; i < found; ++i) distinct[i] = entries[starts[i]] >> 32;
  std::fill(order + kept, order + count, 0);
  std::fill(distinct + found, distinct + capacity, rows);
  std::fill(starts + found, starts + capacity + 1, kept);
}

template <typename T>
void SumRuns(const Runs<T>& runs, T* out, const Threads& threads) {
  const int64_t rows = std::max(runs.runs, runs.Start(runs.runs) - runs.Start(0));
  ForRanges(threads, runs.runs, rows * runs.heads * runs.width * int64_t{sizeof(T)},
            [&](int64_t first, int64_t last) { SumSome(runs, first, last, out); });
}

template void SumRuns(const Runs<float>&, float*, const Threads&);
template void SumRuns(const Runs<double>&, double*, const Threads&);

void Take(const Rows& rows, const char* table, char* out, const Threads& threads) {
  if (rows.row_bytes == 0) return;
  ForRows(rows, table, threads, [&](int64_t i, int64_t offset) {
    char* to = out + i * rows.row_bytes;
    if (offset < 0) {
      std::memset(to, 0, rows.row_bytes);
    } else {
      std::memcpy(to, table + offset, rows.row_bytes);
    }
  });
}

void Put(const Rows& rows, const char* from, char* table, const Threads& threads) {
  if (rows.row_bytes == 0) return;
  ForRows(rows, table, threads, [&](int64_t i, int64_t offset) {
    if (offset >= 0) std::memcpy(table + offset, from + i * rows.row_bytes, rows.row_bytes);
  });
}

}  // namespace jaxlayers::sparse
