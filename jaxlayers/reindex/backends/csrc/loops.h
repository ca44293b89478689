// Building blocks of the inner loops in arithmetic.cc and comparisons.cc. This header is compiled
// once for each instruction set. Everything in it has internal linkage, so that the linker cannot
// substitute one instruction set's copy of a function for another's.
#pragma once

#include "arithmetic.h"
#include "formats.h"

#define INLINE __attribute__((always_inline))

namespace jaxlayers {
namespace {

constexpr int64_t kLineBytes = 64;
// The hardware cannot predict which rows a gather reads next, so the loops prefetch about this many
// bytes of rows ahead of the row that they are working on.
constexpr int64_t kBytesAhead = 6 << 10;

template <typename Format>
constexpr int kLanes = kVectorBytes / sizeof(typename Format::Sum);

template <int64_t kValue>
struct Fixed {
  constexpr operator int64_t() const { return kValue; }
};

// Calls loop(width). A width that is one of kWidths is passed as a compile-time constant, so that
// the compiler unrolls the loop over a row.
template <int64_t... kWidths, typename Loop>
INLINE inline void WithWidth(int64_t width, Loop loop) {
  if (!((width == kWidths && (loop(Fixed<kWidths>{}), true)) || ...)) loop(width);
}

INLINE inline void PrefetchRow(const void* start, int64_t bytes) {
  const char* row = static_cast<const char*>(start);
  __builtin_prefetch(row);
  for (int64_t byte = kLineBytes; byte < bytes; byte += kLineBytes) __builtin_prefetch(row + byte);
  if (bytes % kLineBytes) __builtin_prefetch(row + bytes - 1);
}

// Calls work(move) for each of `moves`, which are entries whose ids are known to be in range, and
// calls prefetch(move) a number of entries earlier. `bytes` is the size of the row that an entry
// reads, and sets the prefetch distance.
template <typename Prefetch, typename Work>
INLINE inline void Pipeline(const Move* moves, int64_t count, int64_t bytes, Prefetch prefetch,
                            Work work) {
  const int64_t ahead = 1 + kBytesAhead / (bytes < kLineBytes ? kLineBytes : bytes);
  for (int64_t i = -ahead; i < count; ++i) {
    if (i + ahead < count) prefetch(moves[i + ahead]);
    if (i >= 0) work(moves[i]);
  }
}

}  // namespace
}  // namespace jaxlayers
