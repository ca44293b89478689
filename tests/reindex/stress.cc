// Runs the kernels on hostile ids, in every dtype and instruction set, with one thread and several.
// Buffers have their exact size, so that a sanitizer sees any step outside them.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <map>
#include <numeric>
#include <random>
#include <thread>
#include <vector>

#include "kernels.h"
#include "softmax.h"

namespace jaxlayers {
namespace {

using Bytes = std::vector<char>;
std::mt19937_64 generator(0);
int checks = 0;

struct Shape {
  int64_t outer, count, rows, segments, heads, width;
};

// How the entries are given.
enum class Form { kRowsInTurn, kIndexed, kBags, kAscending, kSorted, kFalselySorted };

void Check(bool holds, const char* what, const Shape& s) {
  ++checks;
  if (holds) return;
  std::printf("%s: %ld entries from [%ld, %ld, %ld, %ld] into %ld\n", what, long(s.count),
              long(s.outer), long(s.rows), long(s.heads), long(s.width), long(s.segments));
  std::exit(1);
}

std::vector<InstructionSet> InstructionSets() {
  std::vector<InstructionSet> sets{baseline::ArithmeticFor};
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) sets.push_back(avx2::ArithmeticFor);
  if (__builtin_cpu_supports("avx512bw")) sets.push_back(avx512::ArithmeticFor);
#endif
  return sets;
}

// The value of a 16-bit float, by its definition.
double Decode(uint16_t bits, Dtype dtype) {
  const int fraction_bits = dtype == Dtype::kFloat16 ? 10 : 7;
  const int top = 0x7fff >> fraction_bits;
  const int exponent = bits >> fraction_bits & top, fraction = bits & ((1 << fraction_bits) - 1);
  const double magnitude = exponent == top
                               ? (fraction ? NAN : INFINITY)
                               : std::ldexp(fraction + (exponent ? 1 << fraction_bits : 0),
                                            std::max(exponent, 1) - top / 2 - fraction_bits);
  return bits >> 15 ? -magnitude : magnitude;
}

template <typename T>
T At(const Bytes& bytes, int64_t i) {
  return reinterpret_cast<const T*>(bytes.data())[i];
}

double Value(const Bytes& bytes, int64_t i, Dtype dtype) {
  if (dtype == Dtype::kFloat64) return At<double>(bytes, i);
  return dtype == Dtype::kFloat32 ? At<float>(bytes, i) : Decode(At<uint16_t>(bytes, i), dtype);
}

Dtype SumDtype(Dtype dtype) { return dtype == Dtype::kFloat64 ? dtype : Dtype::kFloat32; }

// Random numbers in a dtype, and their exact values. Sums of `whole` numbers have no rounding
// error, so they show a single lost term even among the hundreds of thousands of a hot row.
struct Numbers {
  Numbers(int64_t size, Dtype dtype, bool whole = false) : whole(whole), values(size) {
    for (double& value : values) {
      value = whole ? int64_t(generator() % 5) - 2 : (int64_t(generator() % 2001) - 1000) / 997.0;
    }
    const std::vector<float> floats(values.begin(), values.end());
    const Arithmetic math = baseline::ArithmeticFor(dtype);
    bytes.resize(size * math.data_bytes);
    math.round(bytes.data(), dtype == Dtype::kFloat64 ? (void*)values.data() : floats.data(), size);
    for (int64_t i = 0; i < size; ++i) values[i] = Value(bytes, i, dtype);
  }
  bool whole;
  std::vector<double> values;
  Bytes bytes;
};

template <typename Problem, typename Kernel>
Bytes Run(Kernel kernel, Problem p, int64_t bytes, InstructionSet set, int threads) {
  Bytes out(bytes, 0x55);
  p.out = out.data();
  std::vector<std::thread> pool;
  kernel(p, set, {threads, [&](std::function<void()> task) { pool.emplace_back(task); }});
  for (std::thread& thread : pool) thread.join();
  return out;
}

Bytes Sum(const SumProblem& p, InstructionSet set, int threads) {
  const int64_t size = p.outer * p.entries.segments * p.heads * p.width;
  return Run(GatherSum, p, size * set(p.out_dtype).data_bytes, set, threads);
}

Bytes Dot(const DotProblem& p, InstructionSet set, int threads) {
  return Run(GatherDot, p, p.entries.count * p.heads * set(p.x_dtype).sum_bytes, set, threads);
}

// One in eight is out of range, and three in eight hit the last row.
template <typename Id>
std::vector<Id> HostileIds(int64_t count, int64_t size) {
  using Limits = std::numeric_limits<Id>;
  const int64_t hostile[] = {-1,
                             size,
                             -size - 1,
                             Limits::min(),
                             Limits::max(),
                             Limits::min() + int64_t{1},
                             sizeof(Id) == 8 ? int64_t{1} << 32 : 1 << 30};
  std::vector<Id> ids(count);
  for (Id& id : ids) {
    const int kind = size ? generator() % 8 : 0;
    id = kind == 0 ? hostile[generator() % 7] : kind < 4 ? size - 1 : generator() % size;
  }
  return ids;
}

// Entries in their own order, and in the form that the kernels get.
template <typename Id>
struct List {
  List(const Shape& s, Form form)
      : sources(HostileIds<Id>(s.count, s.rows)), targets(HostileIds<Id>(s.count, s.segments)) {
    if (form == Form::kRowsInTurn) std::iota(sources.begin(), sources.end(), 0);
    for (int64_t e = 0; form == Form::kBags && e < s.count; ++e) {
      targets[e] = e / (s.count / s.segments);
    }
    if (form == Form::kAscending) std::sort(targets.begin(), targets.end());
    given_sources = sources, given_targets = targets, order = HostileIds<Id>(s.count, s.count);
    if (form == Form::kSorted) {
      SortOrder(targets.data(), s.count, s.segments, order.data());
      bool stable = true;
      for (int64_t k = 0; k < s.count; ++k) {
        given_sources[k] = sources[order[k]];
        given_targets[k] = std::min<uint64_t>(targets[order[k]], s.segments);
        stable &= !k || std::pair(given_targets[k - 1], order[k - 1]) <
                            std::pair(given_targets[k], order[k]);
      }
      Check(stable, "wrong order", s);
    }
    entries = {form == Form::kRowsInTurn ? nullptr : given_sources.data(),
               form == Form::kBags ? nullptr : given_targets.data(),
               form >= Form::kSorted ? order.data() : nullptr,
               sizeof(Id) == 8,
               s.count,
               s.rows,
               s.segments};
  }
  bool HasSource(int64_t e) const { return sources[e] >= 0 && sources[e] < entries.rows; }
  bool HasTarget(int64_t e) const { return targets[e] >= 0 && targets[e] < entries.segments; }

  std::vector<Id> sources, targets, given_sources, given_targets, order;
  Entries entries;
};

template <typename Id>
void StressSum(const Shape& s, Form form, const List<Id>& list, const Numbers& x, Dtype dtype) {
  const bool weighted = generator() % 3, poison = generator() % 4 == 0;
  const Dtype out_dtype = dtype == Dtype::kFloat64 ? dtype : Dtype(generator() % 3);
  const Numbers weights(weighted * s.count * s.heads, SumDtype(dtype), x.whole);
  const SumProblem p{list.entries, x.bytes.data(), weighted ? weights.bytes.data() : nullptr,
                     nullptr,      s.outer,        s.heads,
                     s.width,      dtype,          out_dtype,
                     poison};
  const Bytes out = Sum(p, baseline::ArithmeticFor, 1);
  for (const auto set : InstructionSets()) Check(Sum(p, set, 5) == out, "other sums' bits", s);
  if (form == Form::kFalselySorted) return;

  const int64_t columns = s.heads * s.width;
  std::vector<double> sums(s.outer * s.segments * columns), bounds(sums.size(), 1e-7);
  for (int64_t outer = 0; outer < s.outer; ++outer) {
    for (int64_t e = 0; e < s.count; ++e) {
      if (!list.HasTarget(e) || !(poison || list.HasSource(e))) continue;
      for (int64_t i = 0; i < columns; ++i) {
        const int64_t to = (outer * s.segments + list.targets[e]) * columns + i;
        const double weight = weighted ? weights.values[e * s.heads + i / s.width] : 1;
        sums[to] += list.HasSource(e)
                        ? weight * x.values[(outer * s.rows + list.sources[e]) * columns + i]
                        : NAN;
        // An addition may lose half a unit in the last place of the sum so far. Hot rows are moved
        // to float64 every few hundred terms, so that sum stays below about 1,000.
        if (!x.whole) bounds[to] += 1e-6 + 0x1p-24 * std::min(std::abs(sums[to]), 1000.0);
      }
    }
  }
  bool close = true;
  for (size_t i = 0; i < sums.size(); ++i) {
    const double got = Value(out, i, out_dtype);
    const double rounding = out_dtype == SumDtype(dtype) ? 0 : std::abs(sums[i]) / 256;
    const bool overflows = out_dtype == Dtype::kFloat16 && std::abs(sums[i]) > 65000;
    close &= std::isnan(sums[i]) ? std::isnan(got)
                                 : overflows || std::abs(got - sums[i]) <= bounds[i] + rounding;
  }
  Check(close, "wrong sums", s);
}

// Finds the extremes of a table with some NaNs, and then counts or sums the elements that tie.
template <typename Id>
void StressExtreme(const Shape& s, Form form, const List<Id>& list, Numbers x, Dtype dtype) {
  const int64_t element_bytes = baseline::ArithmeticFor(dtype).data_bytes;
  for (size_t i = 5; i < x.values.size(); i += 1009) {
    std::memset(&x.bytes[i * element_bytes], 0xff, element_bytes);
    x.values[i] = NAN;
  }
  const bool largest = generator() % 2, poison = generator() % 4 == 0, count = generator() % 2;
  SumProblem p{list.entries, x.bytes.data(), nullptr, nullptr, s.outer,
               s.heads,      s.width,        dtype,   dtype,   poison};
  p.operation = largest ? Operation::kMax : Operation::kMin;
  const Bytes extremes = Sum(p, baseline::ArithmeticFor, 1);

  const Numbers terms(count ? 0 : x.values.size(), SumDtype(dtype), true);
  SumProblem q = p;
  q.operation = Operation::kSumTies, q.poison = false;
  q.x = count ? nullptr : terms.bytes.data(), q.x_dtype = q.out_dtype = SumDtype(dtype);
  q.keys = {x.bytes.data(), extremes.data()}, q.key_dtype = dtype;
  const Bytes ties = Sum(q, baseline::ArithmeticFor, 1);

  // Instruction sets may round a NaN to different NaNs.
  const auto same = [](double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); };
  const int64_t columns = s.heads * s.width, size = s.outer * s.segments * columns;
  for (const auto set : InstructionSets()) {
    const Bytes other = Sum(p, set, 5);
    bool equal = true;
    for (int64_t i = other == extremes ? size : 0; i < size; ++i) {
      equal &= same(Value(other, i, dtype), Value(extremes, i, dtype));
    }
    Check(equal, "other extremes", s);
    Check(Sum(q, set, 5) == ties, "other ties' bits", s);
  }
  if (form == Form::kFalselySorted) return;

  // Calls body(to, from) for each element of each entry. `from` is -1 for a source out of range.
  const auto for_elements = [&](auto body) {
    for (int64_t outer = 0; outer < s.outer; ++outer) {
      for (int64_t e = 0; e < s.count; ++e) {
        for (int64_t i = 0; list.HasTarget(e) && i < columns; ++i) {
          body((outer * s.segments + list.targets[e]) * columns + i,
               list.HasSource(e) ? (outer * s.rows + list.sources[e]) * columns + i : -1);
        }
      }
    }
  };
  std::vector<double> best(size, largest ? -INFINITY : INFINITY), sums(size);
  for_elements([&](int64_t to, int64_t from) {
    if (from < 0 && !poison) return;
    const double value = from < 0 ? NAN : x.values[from];
    if (std::isnan(value) || (largest ? value > best[to] : value < best[to])) best[to] = value;
  });
  for_elements([&](int64_t to, int64_t from) {
    if (from < 0 || x.values[from] != best[to]) return;
    sums[to] += count ? 1 : terms.values[from];
  });
  bool right = true, exact = true;
  for (int64_t i = 0; i < size; ++i) {
    right &= same(Value(extremes, i, dtype), best[i]);
    exact &= Value(ties, i, SumDtype(dtype)) == sums[i];
  }
  Check(right, "wrong extremes", s);
  Check(exact, "wrong sums of ties", s);
}

// The logits lie in [0, largest]. The kernel shifts a segment only if it has one above 40.
void StressSoftmax(const Shape& s, int largest) {
  const List<int32_t> list(s, Form::kRowsInTurn);
  const int64_t size = s.count * s.width;
  std::vector<float> logits(size), tangent(size);
  for (float& x : logits) x = generator() % 9 ? generator() % (97 * largest) / 97.f : -INFINITY;
  for (float& x : tangent) x = generator() % 200 / 97.f - 1;
  const auto run = [&](const float* values, const float* shares) {
    const auto kernel = [](auto p, InstructionSet set, Threads threads) {
      Softmax({p.entries, p.values, p.shares, reinterpret_cast<float*>(p.out), p.width}, set,
              threads);
    };
    const struct {
      Entries entries;
      const float *values, *shares;
      char* out;
      int64_t width;
    } p{list.entries, values, shares, nullptr, s.width};
    const Bytes out = Run(kernel, p, size * 4, baseline::ArithmeticFor, 1);
    for (const auto set : InstructionSets()) {
      Check(Run(kernel, p, size * 4, set, 5) == out, "other shares' bits", s);
    }
    return out;
  };
  const Bytes shares = run(logits.data(), nullptr);
  const Bytes slopes = run(tangent.data(), reinterpret_cast<const float*>(shares.data()));

  const auto slot = [&](int64_t i) { return list.targets[i / s.width] * s.width + i % s.width; };
  const auto counts = [&](int64_t i) { return list.HasTarget(i / s.width) && logits[i] >= 0; };
  std::vector<double> totals(s.segments * s.width), moments(totals.size());
  for (int64_t i = 0; i < size; ++i) {
    if (!counts(i)) continue;
    totals[slot(i)] += std::exp(double{logits[i]});
    moments[slot(i)] += std::exp(double{logits[i]}) * tangent[i];
  }
  bool close = true;
  for (int64_t i = 0; i < size; ++i) {
    const double share = counts(i) ? std::exp(double{logits[i]}) / totals[slot(i)] : 0;
    const double slope = counts(i) ? share * (tangent[i] - moments[slot(i)] / totals[slot(i)]) : 0;
    close &= std::abs(At<float>(shares, i) - share) <= 2e-5 * share + 1e-37;
    close &= std::abs(At<float>(slopes, i) - slope) <= 5e-5 * share + 1e-37;
  }
  Check(close, "wrong softmax", s);
}

// Merging keeps the sum of each id, and leaves it one row that is not zero.
template <typename Id, typename Value>
void StressRepeats(int64_t count, int64_t size, int64_t width) {
  const std::vector<Id> ids = HostileIds<Id>(count, size);
  std::vector<Value> rows(count * width);
  for (Value& value : rows) value = 1 + generator() % 7;
  std::vector<Value> merged = rows;
  MergeRepeats(ids.data(), count, width, merged.data());
  std::map<std::pair<Id, int64_t>, std::pair<double, int64_t>> change_and_terms;
  for (int64_t i = 0; i < count * width; ++i) {
    auto& [change, terms] = change_and_terms[{ids[i / width], i % width}];
    change += merged[i] - rows[i], terms += merged[i] != 0;
  }
  bool right = true;
  for (const auto& [_, each] : change_and_terms) right &= each.first == 0 && each.second == 1;
  Check(right, "wrong merge of repeats", {1, count, count, size, 1, width});
}

template <typename Id>
void StressDot(const Shape& s, Form form, const List<Id>& list, const Numbers& x, Dtype dtype) {
  const Dtype y_dtype = dtype == Dtype::kFloat64 ? dtype : Dtype(generator() % 3);
  const Numbers y(s.segments * s.heads * s.width, y_dtype);
  const DotProblem p{list.entries, x.bytes.data(), y.bytes.data(), nullptr,
                     s.heads,      s.width,        dtype,          y_dtype};
  const Bytes out = Dot(p, baseline::ArithmeticFor, 1);
  // A false order may name an entry twice, and threads would then race for it.
  const int threads = form == Form::kFalselySorted ? 1 : 5;
  for (const auto set : InstructionSets())
    Check(Dot(p, set, threads) == out, "other dots' bits", s);
  if (form == Form::kFalselySorted) return;

  bool close = true;
  for (int64_t i = 0; i < s.count * s.heads; ++i) {
    const int64_t e = i / s.heads, head = i % s.heads;
    double dot = 0;
    for (int64_t j = 0; list.HasSource(e) && list.HasTarget(e) && j < s.width; ++j) {
      dot += x.values[(list.sources[e] * s.heads + head) * s.width + j] *
             y.values[(list.targets[e] * s.heads + head) * s.width + j];
    }
    close &= std::abs(Value(out, i, SumDtype(dtype)) - dot) <= 1e-6 * s.width;
  }
  Check(close, "wrong dots", s);
}

template <typename Id>
void Stress(Shape s, Form form, Dtype dtype) {
  if (form == Form::kRowsInTurn) s.rows = s.count;
  if (form == Form::kBags) s.count = s.segments ? s.count / s.segments * s.segments : 0;
  if (s.count == 0 && form != Form::kRowsInTurn) return;
  const List<Id> list(s, form);
  const Numbers x(s.outer * s.rows * s.heads * s.width, dtype, generator() % 2);
  if (s.count) StressSum(s, form, list, x, dtype);
  // Comparisons see a row as one head, so the shapes with many heads would add nothing.
  if (s.count && s.heads <= 2) StressExtreme(s, form, list, x, dtype);
  if (s.outer == 1) StressDot(s, form, list, x, dtype);
}

// Every 16-bit pattern loads as its value, and every gap between two rounds to nearest, ties to
// even.
void CheckConversions(Dtype dtype) {
  std::vector<uint16_t> patterns(1 << 16), expected;
  std::vector<float> probes;
  for (int bits = 0; bits < 1 << 16; ++bits) {
    patterns[bits] = bits;
    const double low = Decode(bits, dtype);
    double high = Decode(bits + 1, dtype);
    if (!std::isfinite(low)) continue;
    if (std::isinf(high)) high = 2 * low - Decode(bits - 1, dtype);
    const float tie = (low + high) / 2;
    probes.insert(probes.end(), {std::nextafterf(tie, low), tie, std::nextafterf(tie, high)});
    expected.insert(expected.end(),
                    {uint16_t(bits), uint16_t(bits + bits % 2), uint16_t(bits + 1)});
  }
  const int32_t id = 0;
  const Shape p{1, 1, 1, 1, 1, 1 << 16};
  const Entries entry{nullptr, &id, nullptr, false, 1, 1, 1};
  for (const InstructionSet set : InstructionSets()) {
    const Arithmetic math = set(dtype);
    std::vector<uint16_t> rounded(probes.size()), back(1 << 16);
    math.round(rounded.data(), probes.data(), probes.size());
    Check(rounded == expected, "wrong rounding", p);
    for (const uint32_t nan : {0x7f800001u, 0xffffffffu}) {
      math.round(back.data(), &nan, 1);
      Check(std::isnan(Decode(back[0], dtype)), "a NaN was rounded away", p);
    }
    const Bytes loaded = Sum(
        {entry, patterns.data(), nullptr, nullptr, 1, 1, 1 << 16, dtype, Dtype::kFloat32, false},
        set, 1);
    math.round(back.data(), loaded.data(), 1 << 16);
    for (const uint16_t bits : patterns) {
      const double value = Decode(bits, dtype);
      for (const double got : {double(At<float>(loaded, bits)), Decode(back[bits], dtype)}) {
        Check(std::isnan(value) ? std::isnan(got) : got == value, "wrong conversion", p);
      }
    }
  }
}

}  // namespace
}  // namespace jaxlayers

int main() {
  using namespace jaxlayers;
  CheckConversions(Dtype::kFloat16);
  CheckConversions(Dtype::kBfloat16);

  for (const int64_t count : {0, 63, 64, 5000, 40000}) {
    StressRepeats<int32_t, float>(count, 50, 1);
    StressRepeats<int64_t, double>(count, 5000, 3);
  }

  for (const int64_t width : {1, 2, 3, 4, 8, 64}) {
    for (const int64_t segments : {0, 1, 300}) {
      for (const int top : {30, 42, 92}) StressSoftmax({1, 2501, 2501, segments, 1, width}, top);
    }
  }
  StressSoftmax({1, 150000, 150000, 9000, 1, 4}, 42);

  // outer, count, rows, segments, heads, width
  std::vector<Shape> shapes = {{0, 5, 4, 3, 1, 2},  // empty
                               {1, 5, 0, 3, 1, 2},
                               {1, 5, 4, 0, 1, 2},
                               {1, 5, 4, 3, 1, 0},
                               {2, 20000, 99, 3, 1, 17},  // streamed, in pieces
                               {1, 600000, 9, 2, 1, 1},
                               {1, 400000, 50, 45000, 1, 3},  // streamed, with prefetching
                               {2, 40000, 700, 9001, 2, 9},   // sorted by block, with a hot one
                               {1, 70000, 50, 3000000, 1, 1},
                               {2, 130, 9, 3, 1, 2100},  // in tiles of columns
                               {1, 1100, 9, 70, 1, 2049},
                               {1, 1100, 9, 70, 5, 500},
                               {1, 30, 9, 7, 2, 2100},
                               {1, 30, 9, 7, 2100, 1},
                               {1, 9, 4, 3, 1, 8200}};  // a dot in blocks
  for (int64_t width = 1; width <= 130; width += width < 34 ? 1 : 2) {
    shapes.insert(shapes.end(),
                  {{1, 50, 9, 7, 1, width}, {1, 20, 9, 7, 3, width}, {1, 20, 9, 7, width, 1}});
  }
  for (const Shape& s : shapes) {
    for (int form = 0; form <= int(Form::kFalselySorted); ++form) {
      // Small shapes take every dtype, and large ones take turns.
      const bool small = s.count < 1000 && s.segments < 1000;
      for (int turn = 0; turn < (small ? 4 : 1); ++turn) {
        const Dtype dtype = Dtype(small ? turn : generator() % 4);
        Stress<int32_t>(s, Form(form), dtype);
        if (small || generator() % 2) Stress<int64_t>(s, Form(form), dtype);
      }
    }
  }
  std::printf("%d checks hold\n", checks);
}
