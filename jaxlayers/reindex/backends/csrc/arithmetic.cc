#include "arithmetic.h"

#include "formats.h"

namespace jaxlayers {
namespace {

constexpr int64_t kLineBytes = 64;
constexpr uint64_t kCacheBytes = 512 << 10;
// The processor cannot guess which rows come next, so they are prefetched this far ahead.
constexpr int64_t kBytesAhead = 6 << 10;
constexpr int64_t kIdsAhead = 96;

template <typename Format>
constexpr int kLanes = kVectorBytes / sizeof(typename Format::Sum);

template <typename Format, int N = kLanes<Format>>
__attribute__((always_inline)) inline void AddRow(typename Format::Sum* sums,
                                                  const typename Format::Stored* data,
                                                  int64_t width) {
  using Sums = Vector<typename Format::Sum, N>;
  int64_t i = 0;
  for (; i + N <= width; i += N) {
    Write(sums + i, Read<Sums>(sums + i) + Format::template Load<N>(data + i));
  }
  if constexpr (N > 1) {
    if (i < width) AddRow<Format, N / 2>(sums + i, data + i, (width - i) & (N - 1));
  }
}

// A Tile with its types. A kWidth other than 0 fixes the width, so that a row needs no loop.
template <typename Format, int kWidth>
struct Rows {
  explicit Rows(const Tile& tile)
      : data(static_cast<const typename Format::Stored*>(tile.data)),
        sums(static_cast<typename Format::Sum*>(tile.sums)),
        data_stride(kWidth ? kWidth : tile.data_stride),
        sums_stride(kWidth ? kWidth : tile.sums_stride),
        width(kWidth ? kWidth : tile.width) {}

  __attribute__((always_inline)) void Add(int64_t from, int64_t to) const {
    AddRow<Format>(sums + to * sums_stride, data + from * data_stride, width);
  }

  const typename Format::Stored* const data;
  typename Format::Sum* const sums;
  const int64_t data_stride, sums_stride, width;
};

template <typename Format, typename Loop>
void WithRows(const Tile& tile, Loop loop) {
  switch (tile.data_stride == tile.width ? tile.width : 0) {
    case 1: return loop(Rows<Format, 1>(tile));
    case 2: return loop(Rows<Format, 2>(tile));
    case 3: return loop(Rows<Format, 3>(tile));
    case 4: return loop(Rows<Format, 4>(tile));
    case 8: return loop(Rows<Format, 8>(tile));
    case 16: return loop(Rows<Format, 16>(tile));
    case 32: return loop(Rows<Format, 32>(tile));
    case 64: return loop(Rows<Format, 64>(tile));
    case 128: return loop(Rows<Format, 128>(tile));
    default: return loop(Rows<Format, 0>(tile));
  }
}

template <typename Format>
void AddById(const Tile& tile, const int32_t* ids, int64_t count, uint32_t num_rows) {
  WithRows<Format>(tile, [=](const auto rows) {
    const auto add = [&](int64_t i) __attribute__((always_inline)) {
      // A negative id turns into a large one.
      const uint32_t id = ids[i];
      if (__builtin_expect(id < num_rows, 1)) rows.Add(i, id);
    };
    int64_t i = 0;
    if (num_rows * rows.sums_stride * sizeof(*rows.sums) > kCacheBytes) {
      for (; i + kIdsAhead < count; ++i) {
        const uint32_t id = ids[i + kIdsAhead];
        if (id < num_rows) __builtin_prefetch(rows.sums + id * rows.sums_stride, 1);
        add(i);
      }
    }
    for (; i < count; ++i) add(i);
  });
}

template <typename Format>
void AddByMove(const Tile& tile, const Move* moves, int64_t count) {
  WithRows<Format>(tile, [=](const auto rows) {
    const int64_t row_bytes = rows.width * sizeof(*rows.data);
    const int64_t ahead = 1 + kBytesAhead / (row_bytes < kLineBytes ? kLineBytes : row_bytes);
    for (int64_t i = -ahead; i < count; ++i) {
      if (i + ahead < count) {
        const char* row =
            reinterpret_cast<const char*>(rows.data + moves[i + ahead].from * rows.data_stride);
        for (int64_t byte = 0; byte < row_bytes; byte += kLineBytes) __builtin_prefetch(row + byte);
        if (row_bytes % kLineBytes) __builtin_prefetch(row + row_bytes - 1);
      }
      if (i >= 0) rows.Add(moves[i].from, moves[i].to);
    }
  });
}

template <typename Sum>
void AddSums(void* sums, const void* more, int64_t count) {
  AddRow<Native<Sum>>(static_cast<Sum*>(sums), static_cast<const Sum*>(more), count);
}

template <typename Format>
void Round(void* out, const void* sums, int64_t count) {
  using Sum = typename Format::Sum;
  constexpr int N = kLanes<Format>;
  auto* to = static_cast<typename Format::Stored*>(out);
  const auto* from = static_cast<const Sum*>(sums);
  int64_t i = 0;
  for (; i + N <= count; i += N) Format::template Store<N>(to + i, Read<Vector<Sum, N>>(from + i));
  for (; i < count; ++i) Format::template Store<1>(to + i, Read<Vector<Sum, 1>>(from + i));
}

template <typename Format>
Arithmetic Tabulate() {
  using Sum = typename Format::Sum;
  return {sizeof(typename Format::Stored),
          sizeof(Sum),
          AddById<Format>,
          AddByMove<Format>,
          AddSums<Sum>,
          Round<Format>};
}

}  // namespace

Arithmetic INSTRUCTION_SET::ArithmeticFor(Dtype dtype) {
  switch (dtype) {
    case Dtype::kFloat16: return Tabulate<Float16>();
    case Dtype::kBfloat16: return Tabulate<Bfloat16>();
    case Dtype::kFloat32: return Tabulate<Native<float>>();
    case Dtype::kFloat64: return Tabulate<Native<double>>();
  }
  __builtin_unreachable();
}

}  // namespace jaxlayers
