// Checks the sparse kernels against naive loops, with hostile ids and exactly sized buffers.
#include <cstdio>
#include <cstdlib>
#include <limits>
#include <map>
#include <random>
#include <vector>

#include "rows.h"
#include "update.h"

namespace {

using namespace jaxlayers;
using Ints = std::vector<int32_t>;

constexpr int32_t kMax = std::numeric_limits<int32_t>::max();
std::mt19937 generator(0);

void Require(bool condition, const char* what) {
  if (condition) return;
  std::fprintf(stderr, "wrong: %s\n", what);
  std::exit(1);
}

Ints Hostile(int64_t count, int32_t rows) {
  const int32_t edges[] = {-kMax - 1, -1, 0, rows - 1, rows, kMax};
  Ints ids(count);
  for (int32_t& id : ids) id = generator() % 3 ? generator() % (rows + 1u) : edges[generator() % 6];
  return ids;
}

void CheckGroup(int64_t count, int32_t rows) {
  const Ints ids = Hostile(count, rows);
  const int64_t capacity = std::min<int64_t>(count, rows);
  Ints distinct(capacity), starts(capacity + 1), order(count);
  std::vector<uint64_t> scratch(2 * count);
  sparse::Group(ids.data(), count, rows, capacity, distinct.data(), starts.data(), order.data(),
                scratch.data());
  std::map<int32_t, Ints> expected;
  for (int64_t e = 0; e < count; ++e) {
    if (ids[e] >= 0 && ids[e] < rows) expected[ids[e]].push_back(e);
  }
  auto next = expected.begin();
  for (int64_t i = 0; i < capacity; ++i) {
    const Ints run(order.begin() + starts[i], order.begin() + starts[i + 1]);
    const auto [id, entries] =
        next == expected.end() ? std::pair{rows, Ints{}} : std::pair<int32_t, Ints>(*next++);
    Require(distinct[i] == id && run == entries, "a run of equal ids");
  }
}

template <typename T>
void CheckSums(int64_t count, int64_t heads, int64_t width, bool weighted, const Threads& threads) {
  const int32_t rows = 9, runs = 130;
  const Ints sources = Hostile(count, rows), starts = Hostile(runs + 1, count);
  // Small integers, whose sums are exact in any order.
  std::vector<T> weights(count * heads), values(rows * heads * width), out(runs * heads * width);
  for (T& x : weights) x = generator() % 5;
  for (T& x : values) x = generator() % 5;
  sparse::SumRuns<T>({starts.data(), sources.data(), weighted ? weights.data() : nullptr,
                      values.data(), runs, count, rows, heads, width},
                     out.data(), threads);
  for (size_t i = 0; i < out.size(); ++i) {
    const int64_t run = i / (heads * width), column = i % (heads * width);
    T sum = 0;
    for (int64_t e = std::max(starts[run], 0); e < std::min<int64_t>(starts[run + 1], count); ++e) {
      if (sources[e] < 0 || sources[e] >= rows) continue;
      const T weight = weighted ? weights[e * heads + column / width] : 1;
      sum += weight * values[sources[e] * heads * width + column];
    }
    Require(out[i] == sum, "the sum of a run");
  }
}

void CheckTakeAndPut(int64_t count, int32_t rows, int64_t bytes, const Threads& threads) {
  Ints ids = Hostile(count, rows);
  std::vector<bool> seen(rows);
  for (int32_t& id : ids) {
    if (id < 0 || id >= rows) continue;
    if (seen[id])
      id = -1;
    else
      seen[id] = true;
  }
  std::vector<char> table(rows * bytes, 1), from(count * bytes), out(count * bytes, 2);
  for (char& x : from) x = 2 + generator() % 100;
  sparse::Put({ids.data(), count, rows, bytes}, from.data(), table.data(), threads);
  sparse::Take({ids.data(), count, rows, bytes}, table.data(), out.data(), threads);
  for (int64_t i = 0; i < count * bytes; ++i) {
    const int32_t id = ids[i / bytes];
    Require(out[i] == (id >= 0 && id < rows ? from[i] : 0), "a row that was put and taken");
  }
  for (int64_t i = 0; i < rows * bytes; ++i) {
    Require((table[i] != 1) == seen[i / bytes], "which rows changed");
  }
}

// Runs `sums = the sum of a gradient's row; table += 2 * sums`, and then random programs.
void CheckUpdate(int64_t count, int64_t width, const Threads& threads) {
  using namespace sparse;
  const int32_t rows = 900;
  const Ints ids = Hostile(count, rows), sources(count);
  Ints distinct(count), starts(count + 1), order(count);
  std::vector<uint64_t> scratch(2 * count);
  Group(ids.data(), count, rows, count, distinct.data(), starts.data(), order.data(),
        scratch.data());
  std::vector<float> ones(width, 1), sums(rows), table(rows * width), updates(count * width, 7);
  Update update{{{kGradient, 1, 1, 0, 0, 0},
                 {kRowSum, 0, 2, 1, 0, 0},
                 {kStore, 0, 0, 2, 0, 0},
                 {kSpread, 1, 1, 2, 0, 0},
                 {kMul, 1, 2, 1, 0, 0},
                 {kLoad, 1, 1, 1, 0, 0},
                 {kAdd, 1, 3, 1, 2, 0},
                 {kEmit, 1, 0, 2, 0, 0},
                 {kStore, 1, 1, 3, 0, 0}},
                {2},
                {{sums.data(), false}, {table.data(), true}},
                {starts.data(), sources.data(), nullptr, ones.data(), count, count, 1, 1, width},
                distinct.data(),
                rows,
                updates.data()};
  Require(Run(update, threads) == (width > 0), "whether a program ran");
  for (int64_t i = 0; i < rows * width; ++i) {
    const int64_t sum = width * std::count(ids.begin(), ids.end(), i / width);
    Require(sums[i / width] == sum && table[i] == 2 * sum, "an updated row");
  }
  for (int64_t i = 0; i < count * width; ++i) {
    const int32_t id = distinct[i / width];
    Require(updates[i] == (id < rows ? table[id * width] : 0), "an emitted row");
  }

  // With repeated ids, two threads would write one row.
  const Ints bad_starts = Hostile(count + 1, count);
  update.ids = ids.data();
  update.gradient.starts = bad_starts.data();
  for (int trial = 0; trial < 40; ++trial) {
    const auto number = [](int32_t end) {
      return generator() % 30 ? int32_t(generator() % end) : Hostile(1, end)[0];
    };
    update.program.resize(3);
    for (Instruction& in : update.program) {
      in = {number(kOperations), number(2), number(3), number(3), number(3), number(3)};
    }
    Run(update, {1, nullptr});
  }
}

}  // namespace

int main() {
  std::vector<std::thread> helpers;
  const Threads threads{3, [&](std::function<void()> task) { helpers.emplace_back(task); }};
  for (const int64_t count : {0, 1, 17, 700}) {
    for (const int32_t rows : {0, 1, 2, 4095, 4096, 1 << 24, kMax}) CheckGroup(count, rows);
    for (const int64_t width : {0, 1, 43, 150}) {
      CheckUpdate(count, width, threads);
      CheckSums<float>(count, 2, width, true, threads);
      CheckSums<double>(count, 1, width, false, threads);
      for (const int32_t rows : {0, 1, 900}) CheckTakeAndPut(count, rows, 7 * width, threads);
    }
  }
  Require(!helpers.empty(), "no case was large enough for a second thread");
  for (std::thread& helper : helpers) helper.join();
  std::puts("The sparse kernels agree with the naive loops.");
}
