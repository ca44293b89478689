// Loops for rows of a few elements. The loops for wider rows first build a list of the entries
// whose ids are in range (`Move`s). For narrow rows that would take longer than the arithmetic, so
// these loops check an entry's ids and combine its row in one step.
//
// Rows of a few elements gain nothing from wider SIMD vectors, so these loops are compiled only for
// the baseline instruction set, and not for AVX2 or AVX-512.
#pragma once

#include "entries.h"
#include "formats.h"

namespace jaxlayers {
namespace {

// For each entry in [begin, end) whose ids are in range, replaces the target's row with
// combine(target row, source row, entry number). The ids must be int32, `entries.targets` must not
// be null, and `entries.order` must be null.
template <typename Format, int kWidth, typename Combine>
void CombineNarrowRows(const Entries& entries, const Tile& tile, int64_t begin, int64_t end,
                       Combine combine) {
  using Sum = typename Format::Sum;
  constexpr int N = std::min<int>(kWidth, kVectorBytes / sizeof(Sum));
  const auto* sources = static_cast<const int32_t*>(entries.sources);
  const auto* targets = static_cast<const int32_t*>(entries.targets);
  const auto* data = static_cast<const typename Format::Stored*>(tile.data);
  auto* sums = static_cast<Sum*>(tile.sums);
  const uint64_t rows = entries.rows, segments = entries.segments;
  for (int64_t e = begin; e < end; ++e) {
    // As unsigned, a negative index is huge, and so fails the range check.
    const uint64_t from = sources ? sources[e] : e, to = targets[e];
    if (__builtin_expect(from >= rows || to >= segments, 0)) continue;
    for (int i = 0; i < kWidth; i += N) {
      Sum* held = sums + to * kWidth + i;
      const auto row = Format::template Load<N>(data + from * kWidth + i);
      Write(held, combine(Read<Vector<Sum, N>>(held), row, e));
    }
  }
}

// Returns whether CombineNarrowRows supports rows of this dtype and width.
inline bool HasNarrowLoop(Dtype dtype, int64_t width) {
  const bool usual = dtype == Dtype::kFloat32 || dtype == Dtype::kBfloat16;
  return usual && (width == 1 || width == 2 || width == 4 || width == 8);
}

template <typename Combine>
void CombineNarrowRows(Dtype dtype, const Entries& entries, const Tile& tile, int64_t begin,
                       int64_t end, Combine combine) {
  const auto run = [&](auto format) {
    using Format = decltype(format);
    switch (tile.width) {
      case 1: return CombineNarrowRows<Format, 1>(entries, tile, begin, end, combine);
      case 2: return CombineNarrowRows<Format, 2>(entries, tile, begin, end, combine);
      case 4: return CombineNarrowRows<Format, 4>(entries, tile, begin, end, combine);
      default: return CombineNarrowRows<Format, 8>(entries, tile, begin, end, combine);
    }
  };
  dtype == Dtype::kFloat32 ? run(Native<float>{}) : run(Bfloat16{});
}

}  // namespace
}  // namespace jaxlayers
