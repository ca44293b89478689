// Computes the softmax within segments, and its derivative. The work alternates between reductions
// over segments, which GatherSum does, and elementwise passes over all rows. The passes work in
// place in the result, so no temporary array has a row for each entry.
//
// A softmax usually shifts the logits by subtracting each segment's maximum, so that no exponential
// overflows and not all of them underflow. Logits of moderate size need no shift, which saves two
// of four passes. So the first attempt shifts nothing, and gives NaN as the exponential of any
// logit beyond +-kModerate. A segment whose total is NaN needs a shift, and the work is repeated
// only if such a segment exists. The other segments get a shift of 0, so that their bits do not
// depend on the logits of any other segment.
//
// For example, with the logits [0, 0, 100, 100] and the segment ids [0, 0, 1, 1]:
//
//     first attempt:    exponentials [1, 1, NaN, NaN], totals [2, NaN]
//     shifts [0, 100]:  exponentials [1, 1, 1, 1],     totals [2, 2]
//     result:           [0.5, 0.5, 0.5, 0.5]
#include "softmax.h"

#include <cmath>
#include <cstring>

#include "formats.h"
#include "memory.h"

namespace jaxlayers {
namespace {

constexpr int64_t kTaskElements = 2048;
// Logits of up to this magnitude can be exponentiated without subtracting their maximum: the
// exponentials, their sums and their ratios all fit in float32.
constexpr float kModerate = 40;

// Calls body(first, count) in parallel on ranges of rows that together cover all rows of logits.
template <typename Body>
void ForRows(const SoftmaxProblem& p, const Threads& threads, Body body) {
  const int64_t rows = kTaskElements / p.width;
  ParallelFor(threads, CeilDiv(p.entries.count, rows), [&](int64_t task, int64_t) {
    body(task * rows, std::min(rows, p.entries.count - task * rows));
  });
}

// Sets the elements [begin, end) of `out` to compute(load), one SIMD vector at a time. `compute`
// calls load(array) to read an input array at the positions that are being written.
template <typename Compute>
void MapElements(float* out, int64_t begin, int64_t end, Compute compute) {
  const auto step = [=](auto vector, int64_t i) {
    Write(out + i, compute([=](const float* array) { return Read<decltype(vector)>(array + i); }));
  };
  for (; begin + 4 <= end; begin += 4) step(Vector<float, 4>{}, begin);
  for (; begin < end; ++begin) step(Vector<float, 1>{}, begin);
}

// Sets rows[e] = table[ids[e]], where `table` has a row for each of `size` segments, such as the
// segment's maximum or sum. An id out of range gets a row of -inf.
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

// Computes p.out[e] from row e of some input arrays and row targets[e] of `table`, which has a row
// for each segment. It calls compute(load, own) for one SIMD vector at a time: load(array) gives
// that vector's elements of an input array, and `own` holds the matching elements of `table`.
template <typename Compute>
void MapRows(const SoftmaxProblem& p, const float* table, const Threads& threads, Compute compute) {
  ForRows(p, threads, [&](int64_t first, int64_t count) {
    float own[kTaskElements];
    p.entries.Typed([&](auto*, auto* targets, auto*) {
      const auto spread = [&](auto width) {
        Spread(table, p.entries.segments, targets + first, count, width, own);
      };
      switch (p.width) {
        case 1: return spread(std::integral_constant<int64_t, 1>{});
        case 2: return spread(std::integral_constant<int64_t, 2>{});
        case 4: return spread(std::integral_constant<int64_t, 4>{});
        case 8: return spread(std::integral_constant<int64_t, 8>{});
        default: return spread(p.width);
      }
    });
    const int64_t offset = first * p.width;
    MapElements(p.out + offset, 0, count * p.width, [=, &own](auto load) {
      return compute([=](const float* array) { return load(array + offset); }, load(own));
    });
  });
}

}  // namespace

void Softmax(const SoftmaxProblem& p, InstructionSet set, Threads all_threads) {
  const int64_t bytes = p.entries.count * p.width * sizeof(float);
  const int64_t table_size = p.entries.segments * p.width;
  const Threads threads = all_threads.For(bytes);
  AdviseHugePages(p.out, bytes);
  const Scratch scratch(table_size * sizeof(float));
  float* const totals = scratch.get<float>();
  const auto reduce = [&](const float* rows, Operation operation, float* table) {
    GatherSum({p.entries, rows, nullptr, table, 1, 1, p.width, Dtype::kFloat32, Dtype::kFloat32,
               false, operation},
              set, threads);
  };
  const float *values = p.values, *shares = p.shares, *out = p.out;

  if (shares) {
    // This branch computes the derivative. With `shares` the softmax and `values` the tangent of
    // the logits, the result is shares * (values - the segment's sum of shares * values).
    ForRows(p, threads, [&](int64_t first, int64_t count) {
      MapElements(p.out, first * p.width, (first + count) * p.width, [=](auto load) {
        return load(shares) != 0 ? load(shares) * load(values) : decltype(load(shares)){};
      });
    });
    reduce(out, Operation::kSum, totals);
    MapRows(p, totals, threads, [=](auto load, auto mean) {
      return load(shares) != 0 ? load(out) - load(shares) * mean : decltype(mean){};
    });
    return;
  }

  const auto exponentials = set(Dtype::kFloat32).exponentials;
  const auto sum_exponentials = [&](const float* logits, float limit) {
    ForRows(p, threads, [&](int64_t first, int64_t count) {
      exponentials(p.out + first * p.width, logits + first * p.width, count * p.width, limit);
    });
    reduce(out, Operation::kSum, totals);
  };
  const auto is_nan = [](float total) { return std::isnan(total); };
  sum_exponentials(values, kModerate);
  if (std::count_if(totals, totals + table_size, is_nan)) {
    const Scratch more(table_size * sizeof(float));
    float* const shifts = more.get<float>();
    reduce(values, Operation::kMax, shifts);
    for (int64_t i = 0; i < table_size; ++i) shifts[i] = is_nan(totals[i]) ? shifts[i] : 0;
    // Subtract each segment's shift from its logits. The shift is the segment's maximum if a logit
    // was too far from 0 to exponentiate directly, which made the total NaN, and otherwise 0. A
    // logit equal to the shift gives 0, even for +inf, where the subtraction would give NaN. A row
    // whose id is out of range is given the shift -inf by MapRows, and its result is -inf.
    MapRows(p, shifts, threads, [=](auto load, auto shift) {
      const decltype(shift) logit = load(values), zero = {};
      const auto gap = logit == shift ? zero : logit - shift;
      return (logit == -INFINITY) | (shift == -INFINITY) ? zero - INFINITY : gap;
    });
    sum_exponentials(out, INFINITY);
  }
  MapRows(p, totals, threads, [=](auto load, auto total) {
    return (load(out) != 0) & (total != -INFINITY) ? load(out) / total : decltype(total){};
  });
}

}  // namespace jaxlayers
