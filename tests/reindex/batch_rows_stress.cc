// Checks batch_rows.h against naive loops, with hostile ids and with one thread and several.
// Buffers have their exact size, so that a sanitizer sees any step outside them.
#include <cstdio>
#include <cstdlib>
#include <limits>
#include <random>
#include <vector>

#include "batch_rows.h"

namespace {

using namespace jaxlayers;

std::mt19937_64 generator(0);

template <typename Kernel>
void OnThreads(int count, Kernel kernel) {
  std::vector<std::thread> pool;
  kernel(Threads{count, [&](std::function<void()> task) { pool.emplace_back(task); }});
  for (std::thread& thread : pool) thread.join();
}

// The values are small whole numbers, so every order of additions gives exactly the same sum.
template <typename Value>
std::vector<Value> Draw(int64_t size) {
  std::vector<Value> values(size);
  for (Value& value : values) value = int(generator() % 201) - 100;
  return values;
}

template <typename Id, typename Value>
void Stress(int32_t count, int64_t rows, int64_t width, int threads) {
  using Limits = std::numeric_limits<Id>;
  constexpr int64_t kSpare = 2;
  const Id hostile[] = {Limits::min(), -3, -2, -1, 0, Id(rows - 1), Id(rows), Limits::max()};
  std::vector<Id> ids(count);
  for (Id& id : ids) id = generator() % 3 ? generator() % (rows + 1) : hostile[generator() % 8];

  const auto table = Draw<Value>(rows * width), spare = Draw<Value>(kSpare * width);
  const auto batch = Draw<Value>(count * width);
  std::vector<Value> expected_rows(batch.size()), expected_totals = table;
  for (int64_t i = 0; i < count * width; ++i) {
    const int64_t id = ids[i / width], column = i % width;
    if (id >= 0 && id < rows) {
      expected_rows[i] = table[id * width + column];
      expected_totals[id * width + column] += batch[i];
    } else if (id < 0 && id >= -kSpare) {
      expected_rows[i] = spare[~id * width + column];
    }
  }

  std::vector<Value> taken = batch, totals = table;
  OnThreads(threads, [&](Threads pool) {
    TakeRows({reinterpret_cast<const char*>(table.data()),
              reinterpret_cast<const char*>(spare.data()), reinterpret_cast<char*>(taken.data()),
              count, rows, kSpare, int64_t(width * sizeof(Value))},
             ids.data(), pool);
    AddRows(AddProblem<Value>{batch.data(), totals.data(), count, rows, width}, ids.data(), pool);
  });
  if (taken == expected_rows && totals == expected_totals) return;
  std::printf("wrong %s: %d ids for [%ld, %ld]\n", taken == expected_rows ? "totals" : "rows",
              count, long(rows), long(width));
  std::exit(1);
}

}  // namespace

int main() {
  for (int64_t width = 1; width <= 70; ++width) {
    for (const int32_t count : {0, 1, 300}) {
      for (const int64_t rows : {0, 1, 40, 2500}) {
        Stress<int32_t, float>(count, rows, width, 1);
        Stress<int64_t, double>(count, rows, width, 1);
      }
    }
  }
  // These batches are large enough to be split over threads.
  Stress<int64_t, float>(20000, 3000, 55, 4);
  Stress<int32_t, double>(20000, 200000, 19, 3);
  std::printf("the batches of rows are right\n");
}
