// The inner loops of maxima and minima, and of the sums over ties that give their derivatives.
#include "loops.h"

namespace jaxlayers {
namespace {

// Covers a row of `width` columns with SIMD vectors of N, then N / 2, ... columns. For each vector
// it calls body(Fixed<n>{}, column), with the vector's size n and its first column.
template <int N, typename Body>
INLINE inline void ForVectors(int64_t width, Body body, int64_t first = 0) {
  int64_t i = 0;
  for (; i + N <= width; i += N) body(Fixed<N>{}, first + i);
  if constexpr (N > 1) {
    if (i < width) ForVectors<N / 2>((width - i) & (N - 1), body, first + i);
  }
}

template <typename Format, bool kLargest>
INLINE inline void CompareRow(typename Format::Sum* extremes, const typename Format::Stored* data,
                              int64_t width) {
  ForVectors<kLanes<Format>>(width, [=](auto lanes, int64_t i) INLINE {
    const auto values = Format::template Load<decltype(lanes){}>(data + i);
    const auto held = Read<Vector<typename Format::Sum, decltype(lanes){}>>(extremes + i);
    // NaN propagates: a stored NaN fails the comparison and stays, and a new NaN is written.
    const auto better =
        kLargest ? (values > held ? values : held) : (values < held ? values : held);
    Write(extremes + i, values != values ? values : better);
  });
}

template <typename Sum, bool kLargest>
void Clear(void* extremes, int64_t count) {
  const Sum none = kLargest ? -__builtin_inf() : __builtin_inf();
  for (int64_t i = 0; i < count; ++i) static_cast<Sum*>(extremes)[i] = none;
}

template <typename Format, bool kLargest>
void CompareByMove(const Tile& reference, const Move* moves, int64_t count) {
  // The tile is copied so that the compiler can keep its fields in registers: a write to the output
  // cannot alias a local variable.
  const Tile tile = reference;
  const auto* data = static_cast<const typename Format::Stored*>(tile.data);
  auto* extremes = static_cast<typename Format::Sum*>(tile.sums);
  WithWidth<1, 4, 8, 64>(tile.width, [=](auto width) {
    const int64_t bytes = width * sizeof(*data);
    const auto prefetch = [=](const Move& move)
                              INLINE { PrefetchRow(data + move.from * tile.data_stride, bytes); };
    Pipeline(moves, count, bytes, prefetch, [=](const Move& move) INLINE {
      CompareRow<Format, kLargest>(extremes + move.to * tile.sums_stride,
                                   data + move.from * tile.data_stride, width);
    });
  });
}

template <typename Sum, bool kLargest>
void Merge(void* extremes, const void* more, int64_t count) {
  CompareRow<Native<Sum>, kLargest>(static_cast<Sum*>(extremes), static_cast<const Sum*>(more),
                                    count);
}

template <typename Format>
void AddTies(const Tile& reference, Keys keys, const Move* moves, int64_t count) {
  using Sum = typename Format::Sum;
  const Tile tile = reference;
  const auto* source_keys = static_cast<const typename Format::Stored*>(keys.source);
  const auto* target_keys = static_cast<const typename Format::Stored*>(keys.target);
  const auto* data = static_cast<const Sum*>(tile.data);
  auto* sums = static_cast<Sum*>(tile.sums);
  WithWidth<64>(tile.width, [=](auto width) {
    const int64_t key_bytes = width * sizeof(*source_keys), data_bytes = width * sizeof(Sum);
    uint64_t last = -1;
    const auto prefetch = [&](const Move& move) INLINE {
      PrefetchRow(source_keys + move.from * tile.data_stride, key_bytes);
      if (data) PrefetchRow(data + move.from * tile.data_stride, data_bytes);
      if (move.to != last) PrefetchRow(target_keys + move.to * tile.data_stride, key_bytes);
      last = move.to;
    };
    const int64_t bytes = key_bytes + (data ? data_bytes : 0);
    Pipeline(moves, count, bytes, prefetch, [=](const Move move) INLINE {
      const int64_t from = move.from * tile.data_stride, to = move.to * tile.data_stride;
      Sum* row = sums + move.to * tile.sums_stride;
      ForVectors<kLanes<Format>>(width, [=](auto lanes, int64_t i) INLINE {
        constexpr int N = decltype(lanes){};
        using Sums = Vector<Sum, N>;
        const Sums terms = data ? Read<Sums>(data + from + i) : Sums{} + 1;
        const Sums source = Format::template Load<N>(source_keys + from + i);
        const Sums target = Format::template Load<N>(target_keys + to + i);
        Write(row + i, Read<Sums>(row + i) + (source == target ? terms : Sums{}));
      });
    });
  });
}

template <typename Format>
Comparisons Tabulate() {
  using Sum = typename Format::Sum;
  return {{Clear<Sum, true>, CompareByMove<Format, true>, Merge<Sum, true>},
          {Clear<Sum, false>, CompareByMove<Format, false>, Merge<Sum, false>},
          AddTies<Format>};
}

}  // namespace

Comparisons INSTRUCTION_SET::ComparisonsFor(Dtype dtype) {
  switch (dtype) {
    case Dtype::kFloat16: return Tabulate<Float16>();
    case Dtype::kBfloat16: return Tabulate<Bfloat16>();
    case Dtype::kFloat32: return Tabulate<Native<float>>();
    case Dtype::kFloat64: return Tabulate<Native<double>>();
  }
  __builtin_unreachable();
}

}  // namespace jaxlayers
