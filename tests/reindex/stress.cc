// Runs the kernel on hostile ids, in every dtype and instruction set, with one thread and several.
// Buffers have their exact size, so that a sanitizer sees any step outside them.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <random>
#include <thread>
#include <vector>

#include "segment_sum.h"

namespace jaxlayers {
namespace {

using Bytes = std::vector<char>;
std::mt19937_64 generator(0);
int checks = 0;

void Check(bool holds, const char* what, const Problem& p) {
  ++checks;
  if (holds) return;
  std::printf("%s: [%ld, %ld, %ld, %ld] into %ld\n", what, long(p.batch), long(p.outer),
              long(p.count), long(p.width), long(p.segments));
  std::exit(1);
}

std::vector<Arithmetic> InstructionSets(Dtype dtype) {
  std::vector<Arithmetic> sets{baseline::ArithmeticFor(dtype)};
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) sets.push_back(avx2::ArithmeticFor(dtype));
  if (__builtin_cpu_supports("avx512bw")) sets.push_back(avx512::ArithmeticFor(dtype));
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

Bytes Run(Problem p, const Arithmetic& math, int threads) {
  const int64_t size = p.batch * p.outer * p.segments * p.width;
  Bytes out(size * (p.rounded ? math.data_bytes : math.sum_bytes), 0x55);
  p.out = out.data();
  std::vector<std::thread> pool;
  SegmentSum(p, math, {threads, [&](std::function<void()> task) { pool.emplace_back(task); }});
  for (std::thread& thread : pool) thread.join();
  return out;
}

template <typename Id>
void Stress(Problem p, Dtype dtype) {
  using Limits = std::numeric_limits<Id>;
  const int64_t hostile[] = {-1,
                             p.segments,
                             -p.segments - 1,
                             Limits::min(),
                             Limits::max(),
                             Limits::min() + int64_t{1},
                             sizeof(Id) == 8 ? int64_t{1} << 32 : 1 << 30};
  std::vector<Id> ids(p.batch * p.count);
  for (Id& id : ids) {
    const int kind = p.segments ? generator() % 8 : 0;
    id = kind == 0  ? hostile[generator() % 7]
         : kind < 4 ? p.segments - 1
                    : generator() % p.segments;
  }

  const std::vector<Arithmetic> sets = InstructionSets(dtype);
  const int64_t size = p.batch * p.outer * p.count * p.width;
  std::vector<double> doubles(size);
  for (double& value : doubles) value = int64_t(generator() % 2001 - 1000) / 997.0;
  const std::vector<float> floats(doubles.begin(), doubles.end());
  Bytes data(size * sets[0].data_bytes);
  const void* values = dtype == Dtype::kFloat64 ? (const void*)doubles.data() : floats.data();
  sets[0].round(data.data(), values, size);

  p.data = data.data();
  p.ids = ids.data();
  p.wide_ids = sizeof(Id) == 8;
  const Bytes out = Run(p, sets[0], 1);
  for (const Arithmetic& math : sets) Check(Run(p, math, 5) == out, "other bits", p);

  std::vector<double> sums(p.batch * p.outer * p.segments * p.width), bounds(sums.size());
  for (int64_t i = 0; i < size; ++i) {
    const int64_t row = i / p.width, plane = row / p.count;
    const int64_t id = ids[plane / p.outer * p.count + row % p.count];
    if (id < 0 || id >= p.segments) continue;
    const int64_t to = (plane * p.segments + id) * p.width + i % p.width;
    sums[to] += Value(data, i, dtype);
    bounds[to] += 1e-6;
  }
  const Dtype out_dtype = p.rounded || dtype == Dtype::kFloat64 ? dtype : Dtype::kFloat32;
  bool close = true;
  for (size_t i = 0; i < sums.size(); ++i) {
    const double rounding = p.rounded ? std::abs(sums[i]) / 256 : 0;
    close &= std::abs(Value(out, i, out_dtype) - sums[i]) <= bounds[i] + rounding;
  }
  Check(close, "wrong sums", p);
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
  const Problem p{patterns.data(), &id, nullptr, 1, 1, 1, 1, 1 << 16, false, false};
  for (const Arithmetic& math : InstructionSets(dtype)) {
    std::vector<uint16_t> rounded(probes.size()), back(1 << 16);
    math.round(rounded.data(), probes.data(), probes.size());
    Check(rounded == expected, "wrong rounding", p);
    const Bytes loaded = Run(p, math, 1);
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

  // batch, outer, count, segments, width
  std::vector<std::vector<int64_t>> shapes = {
      {0, 1, 5, 3, 2},          {1, 1, 0, 3, 2},
      {1, 1, 5, 0, 2},          {1, 1, 5, 3, 0},            // empty
      {2, 2, 20000, 3, 17},     {1, 1, 2200000, 2, 1},      // streamed, in pieces
      {1, 1, 400000, 45000, 3},                             // streamed, with prefetching
      {2, 2, 40000, 9001, 17},  {1, 1, 70000, 3000000, 1},  // sorted, one with a hot block
      {1, 2, 130, 3, 2100},     {1, 1, 2100, 70, 2049},     // in tiles of columns
      {3000, 2, 3, 4, 5}};
  for (int64_t width = 1; width <= 130; width += width < 34 ? 1 : 2) {
    shapes.push_back({1, 1, 50, 7, width});
  }
  for (const auto& s : shapes) {
    for (const Dtype dtype :
         {Dtype::kFloat16, Dtype::kBfloat16, Dtype::kFloat32, Dtype::kFloat64}) {
      const bool half = dtype == Dtype::kFloat16 || dtype == Dtype::kBfloat16;
      Problem p{nullptr, nullptr, nullptr, s[0], s[1], s[2], s[3], s[4], false, half};
      Stress<int32_t>(p, dtype);
      p.rounded = false;
      if (dtype == Dtype::kBfloat16 || p.count < 1000) Stress<int64_t>(p, dtype);
    }
  }
  std::printf("%d checks hold\n", checks);
}
