#include "update.h"

#include <cmath>
#include <cstring>

#include "memory.h"

namespace jaxlayers::sparse {
namespace {

// Each register of the bytecode interpreter holds a block of this many table rows: enough to
// amortize decoding an instruction, and few enough for the registers to fit the L1 cache.
constexpr int64_t kRows = 16;
constexpr int64_t kRowsPerTask = 8 * kRows;
constexpr int32_t kMostRegisters = 1 << 16;

// Executes an optimizer's bytecode on one block of rows at a time. Each thread has its own Machine,
// whose registers are slices of `memory`.
class Machine {
 public:
  Machine(const Update& update, float* memory)
      : update_(update), width_(update.gradient.heads * update.gradient.width), memory_(memory) {}

  // Returns the number of floats in a register: kRows rows of `width`, plus one cache line of
  // padding, which keeps the registers from all mapping to the same cache sets.
  static int64_t RegisterSize(int64_t width) { return kRows * (width + 1); }

  float* Register(int64_t number) const { return memory_ + number * RegisterSize(width_); }

  void Execute(const Instruction& in, int64_t first, int64_t count) const {
    switch (in.operation) {
      case kGradient:
        for (int64_t r = 0; r < count; ++r) {
          update_.gradient.Sum(first + r, Register(in.result) + r * width_);
        }
        return;
      case kLoad: return Move<false>(update_.arrays[in.a], Register(in.result), first, count);
      case kStore: return Move<true>(update_.arrays[in.result], Register(in.a), first, count);
      case kEmit:
        if (update_.updates) Copy(Register(in.a), update_.updates + first * width_, count * width_);
        return;
      case kSpread:
        for (int64_t r = 0; r < kRows; ++r) {
          std::fill_n(Register(in.result) + r * width_, width_, Register(in.a)[r]);
        }
        return;
      case kRowSum: return RowSums(Register(in.a), Register(in.result));
      case kSelect: return Map(in, [](float a, float b, float c) { return a != 0 ? c : b; });
      case kAdd: return Map(in, [](float a, float b, float) { return a + b; });
      case kSub: return Map(in, [](float a, float b, float) { return a - b; });
      case kMul: return Map(in, [](float a, float b, float) { return a * b; });
      case kDiv: return Map(in, [](float a, float b, float) { return a / b; });
      case kMax: return Map(in, [](float a, float b, float) { return (a > b) | (a != a) ? a : b; });
      case kMin: return Map(in, [](float a, float b, float) { return (a < b) | (a != a) ? a : b; });
      case kLess: return Map(in, [](float a, float b, float) { return a < b; });
      case kLessEqual: return Map(in, [](float a, float b, float) { return a <= b; });
      case kEqual: return Map(in, [](float a, float b, float) { return a == b; });
      case kNotEqual: return Map(in, [](float a, float b, float) { return a != b; });
      case kAbs: return Map(in, [](float a, float, float) { return std::fabs(a); });
      case kSign: return Map(in, [](float a, float, float) { return a > 0 ? 1 : a < 0 ? -1 : a; });
      case kSqrt: return Map(in, [](float a, float, float) { return std::sqrt(a); });
    }
  }

  void Prefetch(int64_t position) const {
    if (position >= update_.gradient.runs || !Within(update_.ids[position], update_.table_rows)) {
      return;
    }
    for (const Array& array : update_.arrays) {
      const int64_t width = array.wide ? width_ : 1;
      const float* row = array.rows + update_.ids[position] * width;
      // Only the first 128 floats of a row are prefetched, one cache line at a time. The hardware
      // prefetcher fetches the rest of a longer row.
      for (int64_t c = 0; c < std::min<int64_t>(width, 128); c += 16) {
        __builtin_prefetch(row + c, 1, 2);
      }
    }
  }

 private:
  static void Copy(const float* from, float* to, int64_t count) {
    int64_t i = 0;
    for (; i + 16 <= count; i += 16) std::memcpy(to + i, from + i, 16 * sizeof(float));
    for (; i < count; ++i) to[i] = from[i];
  }

  template <bool kToArray>
  void Move(const Array& array, float* block, int64_t first, int64_t count) const {
    const int64_t width = array.wide ? width_ : 1;
    for (int64_t r = 0; r < count; ++r) {
      if (!Within(update_.ids[first + r], update_.table_rows)) continue;
      float *row = array.rows + update_.ids[first + r] * width, *own = block + r * width;
      Copy(kToArray ? own : row, kToArray ? row : own, width);
    }
  }

  void RowSums(const float* row, float* out) const {
    for (int64_t r = 0; r < kRows; ++r, row += width_) {
      float lanes[16] = {}, rest = 0;
      int64_t c = 0;
      for (; c + 16 <= width_; c += 16) {
#pragma omp simd
        for (int i = 0; i < 16; ++i) lanes[i] += row[c + i];
      }
      for (; c < width_; ++c) rest += row[c];
      float four[4];
#pragma omp simd
      for (int i = 0; i < 4; ++i) four[i] = lanes[i] + lanes[i + 4] + lanes[i + 8] + lanes[i + 12];
      out[r] = (four[0] + four[1]) + (four[2] + four[3]) + rest;
    }
  }

  template <typename Function>
  void Map(const Instruction& in, const Function& function) const {
    const int64_t scalars = update_.scalars.size(), steps = in.wide ? width_ : 1;
    const float *a = Register(in.a), *b = Register(in.b), *c = Register(in.c);
    const auto stride = [=](int32_t number) { return number < scalars ? 0 : kRows; };
    const int64_t next_a = stride(in.a), next_b = stride(in.b), next_c = stride(in.c);
    float* out = Register(in.result);
    for (int64_t s = 0; s < steps; ++s, out += kRows, a += next_a, b += next_b, c += next_c) {
#pragma omp simd
      for (int i = 0; i < kRows; ++i) out[i] = function(a[i], b[i], c[i]);
    }
  }

  const Update& update_;
  const int64_t width_;
  float* const memory_;
};

JAXLAYERS_VECTORIZED void RunRows(const Update& update, float* memory, int64_t first,
                                  int64_t last) {
  const Machine machine(update, memory);
  for (size_t s = 0; s < update.scalars.size(); ++s) {
    std::fill_n(machine.Register(s), kRows, update.scalars[s]);
  }
  // Each pass of the loop computes kRows rows, and prefetches the rows for two passes later. It
  // prefetches `share` rows before each instruction, so that the loads overlap the arithmetic.
  const int64_t share = 1 + kRows / (1 + update.program.size());
  for (; first < last; first += kRows) {
    int64_t asked = 0;
    for (const Instruction& in : update.program) {
      for (int64_t i = 0; i < share && asked < kRows; ++i)
        machine.Prefetch(first + 2 * kRows + asked++);
      machine.Execute(in, first, std::min(kRows, last - first));
    }
  }
}

}  // namespace

bool Run(const Update& update, const Threads& threads) {
  const Runs<float>& gradient = update.gradient;
  const int64_t width = gradient.heads * gradient.width, arrays = update.arrays.size();
  int64_t registers = update.scalars.size();
  for (const Instruction& in : update.program) {
    if (!Within(in.operation, kOperations) || (in.operation == kLoad && in.a >= arrays) ||
        (in.operation == kStore && in.result >= arrays)) {
      return false;
    }
    for (const int32_t number : {in.result, in.a, in.b, in.c}) {
      if (!Within(number, kMostRegisters)) return false;
      registers = std::max<int64_t>(registers, number + 1);
    }
  }
  if (width == 0) return false;

  int64_t rows = gradient.runs;
  while (rows > 0 && !Within(update.ids[rows - 1], update.table_rows)) --rows;
  if (update.updates) {
    std::fill(update.updates + rows * width, update.updates + gradient.runs * width, 0);
  }
  // The number of threads grows with the bytes that the update touches. Each row of the table or
  // its state counts four times as much as an entry of the gradient, because reading rows at random
  // is much slower than streaming.
  const Threads workers = threads.For((gradient.count + 4 * rows * arrays) * width * 4);
  const int64_t size = registers * Machine::RegisterSize(width);
  const Scratch memory(workers.count * size * sizeof(float));
  // `memory` holds the bytecode interpreter's registers, each with room for kRows rows. The last
  // rows may not fill a register, but arithmetic runs on all of it, so it must be initialized.
  std::fill_n(memory.get<float>(), workers.count * size, 0);
  ParallelFor(workers, (rows + kRowsPerTask - 1) / kRowsPerTask, [&](int64_t task, int64_t worker) {
    RunRows(update, memory.get<float>() + worker * size, task * kRowsPerTask,
            std::min(rows, (task + 1) * kRowsPerTask));
  });
  return true;
}

}  // namespace jaxlayers::sparse
