// A softmax alternates between reductions over segments and passes over all rows. GatherSum does
// the reductions. The passes work in place in the result, so no other array has a row per entry.
#include "softmax.h"

#include <cmath>
#include <cstring>

#include "formats.h"
#include "memory.h"

namespace jaxlayers {
namespace {

constexpr int64_t kTaskElements = 2048;

// exp(x) for x <= 0 or NaN, to about one unit in the last place. Results that would be subnormal
// are 0. The C library's exp is not vectorized, and its bits differ between systems.
template <int N>
Vector<float, N> Exp(Vector<float, N> x) {
  using Floats = Vector<float, N>;
  // x = n ln 2 + r. Adding 1.5 * 2^23 rounds x / ln 2 to the integer n, in the lowest bits.
  const Floats shifted = x * 1.44269504f + 0x1.8p23f, n = shifted - 0x1.8p23f;
  // The first part of ln 2 has so few bits that its product with n is exact.
  const Floats r = (x - n * 0x1.63p-1f) - n * float(0.6931471805599453 - 0x1.63p-1);
  Floats series = r * (1.f / 5040) + 1.f / 720;
  for (const float term : {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f})
    series = series * r + term;
  const auto power = BitCast<Floats>((BitCast<Vector<uint32_t, N>>(shifted) + 127) << 23);
  return x < -87.f ? Floats{} : series * power;
}

// Copies the table's row for each id to `rows`. An id out of range gets a row of -inf.
template <typename Id, typename Width>
void Spread(const float* table, uint64_t size, const Id* ids, int64_t count, Width width,
            float* rows) {
  for (int64_t e = 0; e < count; ++e) {
    const uint64_t id = ids[e];
    if (id < size) {
      std::memcpy(rows + e * width, table + id * width, width * sizeof(float));
    } else {
      std::fill_n(rows + e * width, int64_t{width}, -INFINITY);
    }
  }
}

// Sets each vector of the result to compute(load, own). load(array) reads the same place of an
// array [count, width], and `own` holds the values that `table`, if any, has for those segments.
template <typename Compute>
void MapRows(const SoftmaxProblem& p, const float* table, const Threads& threads, Compute compute) {
  const Entries& entries = p.entries;
  const int64_t rows = kTaskElements / p.width;
  ParallelFor(threads, CeilDiv(entries.count, rows), [&](int64_t task, int64_t) {
    const int64_t first = task * rows, count = std::min(rows, entries.count - first);
    float own[kTaskElements] = {};
    entries.Typed([&](auto*, auto* targets, auto*) {
      const auto spread = [&](auto width) {
        if (table) Spread(table, entries.segments, targets + first, count, width, own);
      };
      switch (p.width) {
        case 1: return spread(std::integral_constant<int64_t, 1>{});
        case 2: return spread(std::integral_constant<int64_t, 2>{});
        case 4: return spread(std::integral_constant<int64_t, 4>{});
        case 8: return spread(std::integral_constant<int64_t, 8>{});
        default: return spread(p.width);
      }
    });
    const int64_t offset = first * p.width, size = count * p.width;
    float* const out = p.out + offset;
    const auto step = [=, &own](auto vector, int64_t i) {
      using Floats = decltype(vector);
      const auto load = [=](const float* array) { return Read<Floats>(array + offset + i); };
      Write(out + i, compute(load, Read<Floats>(own + i)));
    };
    int64_t i = 0;
    for (; i + 4 <= size; i += 4) step(Vector<float, 4>{}, i);
    for (; i < size; ++i) step(Vector<float, 1>{}, i);
  });
}

}  // namespace

void Softmax(const SoftmaxProblem& p, InstructionSet set, Threads all_threads) {
  const int64_t bytes = p.entries.count * p.width * sizeof(float);
  const Threads threads = all_threads.For(bytes);
  AdviseHugePages(p.out, bytes);
  const Scratch scratch(p.entries.segments * p.width * sizeof(float));
  float* const table = scratch.get<float>();
  const auto reduce = [&](const float* rows, Operation operation) {
    GatherSum({p.entries, rows, nullptr, table, 1, 1, p.width, Dtype::kFloat32, Dtype::kFloat32,
               false, operation},
              set, threads);
  };
  const float *values = p.values, *shares = p.shares, *out = p.out;

  if (shares) {
    // The tangent is share * (tangent - the segment's sum of share * tangent).
    MapRows(p, nullptr, threads, [=](auto load, auto zero) {
      return load(shares) != 0 ? load(shares) * load(values) : zero;
    });
    reduce(out, Operation::kSum);
    MapRows(p, table, threads, [=](auto load, auto mean) {
      return load(shares) != 0 ? load(out) - load(shares) * mean : decltype(mean){};
    });
    return;
  }
  reduce(values, Operation::kMax);
  MapRows(p, table, threads, [=](auto load, auto largest) {
    const decltype(largest) logit = load(values), zero = {};
    const auto term = Exp<sizeof(zero) / sizeof(float)>(logit == largest ? zero : logit - largest);
    return (logit == -INFINITY) | (largest == -INFINITY) ? zero : term;
  });
  reduce(out, Operation::kSum);
  MapRows(p, table, threads, [=](auto load, auto total) {
    return load(out) != 0 ? load(out) / total : decltype(total){};
  });
}

}  // namespace jaxlayers
