// The inner loops of the sums, the dot products and the exponentials. arithmetic.h documents what
// each loop computes, and gather_sum.cc, gather_dot.cc and softmax.cc call the loops.
//
// This file is compiled once for each instruction set. A loop is a template over a `Format` from
// formats.h, which loads the stored dtype and converts it to the type of the sums. A row is covered
// by SIMD vectors of decreasing size. For example, with AVX2 a float32 row of 21 columns is added
// as vectors of 8, 8, 4 and 1 columns.
#include "loops.h"

namespace jaxlayers {
namespace {

constexpr uint64_t kCacheBytes = 512 << 10;
constexpr int64_t kIdsAhead = 96;
constexpr int64_t kStreamAhead = 8 << 10;
// A long dot product is computed this many columns at a time, and those results are added in
// float64. `Dot` spreads the columns over 16 float32 partial sums, so each adds at most 256
// products, which keeps its rounding error small.
constexpr int64_t kDotBlock = 4096;

// Adds a row of `data` to a row of `sums`, passing each SIMD vector of data through scale(values,
// column) first. The last columns, too few to fill a vector of N elements, are added by a recursive
// call with vectors of N / 2.
template <typename Format, int N = kLanes<Format>, typename Scale>
INLINE inline void AddRow(typename Format::Sum* sums, const typename Format::Stored* data,
                          int64_t width, Scale scale, int64_t first = 0) {
  using Sums = Vector<typename Format::Sum, N>;
  int64_t i = 0;
  for (; i + N <= width; i += N) {
    const Sums values = Format::template Load<N>(data + first + i);
    Write(sums + first + i, Read<Sums>(sums + first + i) + scale(values, first + i));
  }
  if constexpr (N > 1) {
    if (i < width) AddRow<Format, N / 2>(sums, data, (width - i) & (N - 1), scale, first + i);
  }
}

constexpr auto kUnscaled = [](auto values, int64_t) INLINE { return values; };

template <typename Format>
void AddById(const Tile& tile, const int32_t* ids, int64_t begin, int64_t end, int64_t last,
             uint32_t num_rows) {
  const auto* data = static_cast<const typename Format::Stored*>(tile.data);
  auto* sums = static_cast<typename Format::Sum*>(tile.sums);
  const auto loop = [=](auto width, auto data_stride, auto sums_stride) {
    const auto add = [=](int64_t i) INLINE {
      // The data is read in sequence, but the hardware prefetcher stops at the end of each memory
      // page, so the data is also prefetched explicitly.
      const uintptr_t ahead = reinterpret_cast<uintptr_t>(data + i * data_stride) + kStreamAhead;
      for (uintptr_t byte = 0; byte < width * sizeof(*data); byte += kLineBytes) {
        __builtin_prefetch(reinterpret_cast<const void*>(ahead + byte));
      }
      // As unsigned, a negative id is huge, and so fails the range check.
      const uint32_t id = ids[i];
      if (__builtin_expect(id < num_rows, 1)) {
        AddRow<Format>(sums + id * sums_stride, data + i * data_stride, width, kUnscaled);
      }
    };
    int64_t i = begin;
    if (num_rows * sums_stride * sizeof(*sums) > kCacheBytes) {
      for (const int64_t stop = end < last - kIdsAhead ? end : last - kIdsAhead; i < stop; ++i) {
        const uint32_t id = ids[i + kIdsAhead];
        // Prefetch the row of sums that a later entry adds to. A row of up to 4 columns rarely
        // crosses a cache line, so only its first line is prefetched.
        if (id < num_rows)
          PrefetchRow(sums + id * sums_stride, width > 4 ? width * sizeof(*sums) : 0);
        add(i);
      }
    }
    for (; i < end; ++i) add(i);
  };
  if (tile.data_stride != tile.width) return loop(tile.width, tile.data_stride, tile.sums_stride);
  WithWidth<1, 2, 3, 4, 5, 6, 7, 8, 16, 32, 64, 128>(
      tile.width, [=](auto width) { loop(width, width, width); });
}

template <typename Format>
void AddByMove(const Tile& reference, const Move* moves, int64_t count) {
  using Sum = typename Format::Sum;
  // A Tile holds the pointers and strides of the data, weights and sums. It is copied so that the
  // compiler can keep those in registers: a write to the sums cannot alias a local variable.
  const Tile tile = reference;
  const auto* data = static_cast<const typename Format::Stored*>(tile.data);
  const auto* weights = static_cast<const Sum*>(tile.weights);
  auto* sums = static_cast<Sum*>(tile.sums);

  const auto loop = [=](auto columns, auto weighted, auto add) INLINE {
    const int64_t bytes = columns * sizeof(*data);
    const auto prefetch = [=](const Move& move) INLINE {
      PrefetchRow(data + move.from * tile.data_stride, bytes);
      if (weighted) __builtin_prefetch(weights + move.entry * tile.weights_stride);
    };
    Pipeline(moves, count, bytes, prefetch, [=](const Move& move) INLINE {
      add(sums + move.to * tile.sums_stride, data + move.from * tile.data_stride,
          weighted ? weights + move.entry * tile.weights_stride : nullptr);
    });
  };
  const auto add_heads = [=](auto heads, auto width) {
    loop(heads * width, Fixed<true>{}, [=](Sum* to, auto* from, const Sum* weight) INLINE {
      for (int64_t head = 0; head < heads; ++head) {
        const auto scale = [w = weight[head]](auto values, int64_t) INLINE { return values * w; };
        AddRow<Format>(to + head * width, from + head * width, width, scale);
      }
    });
  };

  if (!weights) {
    WithWidth<1, 2, 3, 4, 8, 16, 32, 64, 128>(tile.width, [=](auto width) {
      loop(width, Fixed<false>{}, [=](Sum* to, auto* from, const Sum*) INLINE {
        AddRow<Format>(to, from, width, kUnscaled);
      });
    });
  } else if (tile.heads == 1) {
    WithWidth<1, 16, 32, 64, 128>(tile.width, [=](auto width) { add_heads(Fixed<1>{}, width); });
  } else if (tile.width > 1) {
    WithWidth<8, 16, 32>(tile.width, [=](auto width) { add_heads(tile.heads, width); });
  } else {
    // Each head (a group of columns that share a weight) is one column wide, so each column has its
    // own weight. A SIMD vector of data is therefore multiplied by a vector of weights.
    loop(tile.heads, Fixed<true>{}, [=](Sum* to, auto* from, const Sum* weight) INLINE {
      AddRow<Format>(to, from, tile.heads, [=](auto values, int64_t column) INLINE {
        return values * Read<decltype(values)>(weight + column);
      });
    });
  }
}

// Adds data rows to rows of sums, for entries (`moves`) in which equal targets are consecutive. The
// first kVectors SIMD vectors of a target's sums stay in registers until the target changes.
template <typename Format, int kVectors, bool kWeighted>
void AddRuns(const Tile tile, const Move* moves, int64_t count) {
  using Sum = typename Format::Sum;
  constexpr int N = kLanes<Format>;
  const auto* data = static_cast<const typename Format::Stored*>(tile.data);
  const auto* weights = static_cast<const Sum*>(tile.weights);
  const int64_t rest = tile.width % N, bytes = (kVectors * N + rest) * sizeof(*data);
  const auto prefetch = [&](const Move& move) INLINE {
    const auto* row = data + move.from * tile.data_stride;
    constexpr int64_t kBytes = kVectors * N * sizeof(*data);
    PrefetchRow(row, (kBytes + kLineBytes - 1) / kLineBytes * kLineBytes);
    __builtin_prefetch(reinterpret_cast<const char*>(row) + bytes - 1);
    if (kWeighted) __builtin_prefetch(weights + move.entry * tile.weights_stride);
  };
  const int64_t ahead = 1 + kBytesAhead / (bytes < kLineBytes ? kLineBytes : bytes);
  for (int64_t i = 0; i < ahead && i < count; ++i) prefetch(moves[i]);
  for (int64_t i = 0; i < count;) {
    const uint64_t to = moves[i].to;
    Sum* sums = static_cast<Sum*>(tile.sums) + to * tile.sums_stride;
    Vector<Sum, N> held[kVectors];
    for (int v = 0; v < kVectors; ++v) held[v] = Read<Vector<Sum, N>>(sums + v * N);
    do {
      if (i + ahead < count) prefetch(moves[i + ahead]);
      const auto* row = data + moves[i].from * tile.data_stride;
      const Sum weight = kWeighted ? weights[moves[i].entry * tile.weights_stride] : 1;
      const auto scale = [=](auto x, int64_t) INLINE { return kWeighted ? x * weight : x; };
      for (int v = 0; v < kVectors; ++v) held[v] += scale(Format::template Load<N>(row + v * N), 0);
      if (rest) AddRow<Format, N / 2>(sums, row, rest, scale, kVectors * N);
    } while (++i < count && moves[i].to == to);
    for (int v = 0; v < kVectors; ++v) Write(sums + v * N, held[v]);
  }
}

template <typename Format, int kVectors = 8>
void AddByRun(const Tile& tile, const Move* moves, int64_t count) {
  if constexpr (kVectors == 0) {
    AddByMove<Format>(tile, moves, count);
  } else if (tile.heads > 1 || tile.width / kLanes<Format> != kVectors) {
    AddByRun<Format, kVectors - 1>(tile, moves, count);
  } else {
    (tile.weights ? AddRuns<Format, kVectors, true> : AddRuns<Format, kVectors, false>)(tile, moves,
                                                                                        count);
  }
}

// Finishes a dot product. `partial` is a SIMD vector of N partial sums, and `left % N` columns of
// `x` and `y` remain. Each level of recursion adds the upper half of the vector to the lower half,
// and then adds the products of the next N / 2 columns, if that many remain.
template <typename X, typename Y, int N>
INLINE inline typename X::Sum FinishDot(Vector<typename X::Sum, N> partial,
                                        const typename X::Stored* x, const typename Y::Stored* y,
                                        int64_t left) {
  if constexpr (N == 1) {
    return partial[0];
  } else {
    constexpr int H = N / 2;
    auto half = Half<typename X::Sum, N, 0>(partial) + Half<typename X::Sum, N, H>(partial);
    const int64_t taken = left & H;
    if (taken) half += X::template Load<H>(x) * Y::template Load<H>(y);
    return FinishDot<X, Y, H>(half, x + taken, y + taken, left);
  }
}

// Returns the dot product of two rows. The partial sums always fill 64 bytes, in as many SIMD
// vectors (kParts) as that takes, so that every instruction set adds the products in the same
// order.
template <typename X, typename Y>
INLINE inline typename X::Sum Dot(const typename X::Stored* x, const typename Y::Stored* y,
                                  int64_t width) {
  constexpr int N = kLanes<X>, kParts = 64 / kVectorBytes;
  Vector<typename X::Sum, N> parts[kParts] = {};
  int64_t i = 0;
  const auto add = [&](int count) INLINE {
    for (int part = 0; part < count; ++part, i += N) {
      parts[part] += X::template Load<N>(x + i) * Y::template Load<N>(y + i);
    }
  };
  while (i + kParts * N <= width) add(kParts);
  for (int half = kParts / 2; half > 0; half /= 2) {
    for (int part = 0; part < half; ++part) parts[part] += parts[part + half];
    if (width & half * N) add(half);
  }
  return FinishDot<X, Y, N>(parts[0], x + i, y + i, width);
}

// Returns the dot product of two long rows. It takes kDotBlock columns at a time and adds those
// results in float64, so that the rounding error does not grow with the width of the rows.
template <typename X, typename Y>
double WideDot(const typename X::Stored* x, const typename Y::Stored* y, int64_t width) {
  double total = 0;
  for (int64_t i = 0; i < width; i += kDotBlock) {
    total += Dot<X, Y>(x + i, y + i, width - i < kDotBlock ? width - i : kDotBlock);
  }
  return total;
}

template <typename X, typename Y>
void DotByMove(const Factors& factors, const Move* moves, int64_t count) {
  const auto* x = static_cast<const typename X::Stored*>(factors.x);
  const auto* y = static_cast<const typename Y::Stored*>(factors.y);
  auto* dots = static_cast<typename X::Sum*>(factors.dots);
  WithWidth<16, 64>(factors.width, [=, heads = factors.heads](auto width) {
    const int64_t columns = heads * width;
    uint64_t last = -1;
    const auto prefetch = [&](const Move& move) INLINE {
      PrefetchRow(x + move.from * columns, columns * sizeof(*x));
      if (move.to != last) PrefetchRow(y + move.to * columns, columns * sizeof(*y));
      last = move.to;
      __builtin_prefetch(dots + move.entry * heads, 1);
    };
    Pipeline(moves, count, columns * sizeof(*x), prefetch, [=](const Move move) INLINE {
      for (int64_t head = 0; head < heads; ++head) {
        const auto* left = x + move.from * columns + head * width;
        const auto* right = y + move.to * columns + head * width;
        dots[move.entry * heads + head] = width > kDotBlock
                                              ? typename X::Sum(WideDot<X, Y>(left, right, width))
                                              : Dot<X, Y>(left, right, width);
      }
    });
  });
}

template <typename Sum>
void AddSums(void* sums, const void* more, int64_t count) {
  AddRow<Native<Sum>>(static_cast<Sum*>(sums), static_cast<const Sum*>(more), count, kUnscaled);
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

// Returns exp(x), to about one unit in the last place. Each x must be at most 88, or NaN. Results
// that would be subnormal are 0. The C library's exp is not used, because it is not vectorized and
// its bits differ between systems.
template <int N>
INLINE inline Vector<float, N> Exp(Vector<float, N> x) {
  using Floats = Vector<float, N>;
  // Write x = n * ln 2 + r with an integer n, so that exp(x) = 2^n * exp(r). Adding 1.5 * 2^23
  // rounds x / ln 2 to the integer n, and leaves n in the lowest bits of `shifted`.
  const Floats shifted = x * 1.44269504f + 0x1.8p23f, n = shifted - 0x1.8p23f;
  // To compute r = x - n * ln 2 accurately, ln 2 is split into 0x1.63p-1 and a small remainder. The
  // first part has so few bits that its product with n is exact.
  const Floats r = (x - n * 0x1.63p-1f) - n * float(0.6931471805599453 - 0x1.63p-1);
  Floats series = r * (1.f / 5040) + 1.f / 720;
  constexpr float kTerms[] = {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f};
  for (const float term : kTerms) series = series * r + term;
  const auto power = BitCast<Floats>((BitCast<Vector<uint32_t, N>>(shifted) + 127) << 23);
  return x < -87.f ? Floats{} : series * power;
}

void Exponentials(float* out, const float* x, int64_t count, float limit) {
  const auto step = [=](auto zero, int64_t i) INLINE {
    const auto values = Read<decltype(zero)>(x + i);
    const auto finite = values == -__builtin_inff() ? zero : values;
    const auto magnitudes = finite < 0 ? -finite : finite;
    const auto terms = Exp<sizeof(zero) / sizeof(float)>(values);
    Write(out + i, magnitudes <= limit ? terms : zero + __builtin_nanf(""));
  };
  constexpr int N = kLanes<Native<float>>;
  int64_t i = 0;
  for (; i + N <= count; i += N) step(Vector<float, N>{}, i);
  for (; i < count; ++i) step(Vector<float, 1>{}, i);
}

template <typename Format>
Arithmetic Tabulate(Dtype dtype) {
  using Sum = typename Format::Sum;
  Arithmetic table{sizeof(typename Format::Stored),
                   sizeof(Sum),
                   AddById<Format>,
                   AddByMove<Format>,
                   AddByRun<Format>,
                   {},
                   AddSums<Sum>,
                   Round<Format>,
                   INSTRUCTION_SET::ComparisonsFor(dtype),
                   Exponentials};
  if constexpr (sizeof(Sum) == sizeof(double)) {
    table.dot_by_move[int(Dtype::kFloat64)] = DotByMove<Format, Format>;
  } else {
    table.dot_by_move[int(Dtype::kFloat16)] = DotByMove<Format, Float16>;
    table.dot_by_move[int(Dtype::kBfloat16)] = DotByMove<Format, Bfloat16>;
    table.dot_by_move[int(Dtype::kFloat32)] = DotByMove<Format, Native<float>>;
  }
  return table;
}

}  // namespace

Arithmetic INSTRUCTION_SET::ArithmeticFor(Dtype dtype) {
  switch (dtype) {
    case Dtype::kFloat16: return Tabulate<Float16>(dtype);
    case Dtype::kBfloat16: return Tabulate<Bfloat16>(dtype);
    case Dtype::kFloat32: return Tabulate<Native<float>>(dtype);
    case Dtype::kFloat64: return Tabulate<Native<double>>(dtype);
  }
  __builtin_unreachable();
}

}  // namespace jaxlayers
