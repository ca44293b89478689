// Implements TakeRows, which gathers a batch of rows from a table, and AddRows, which adds a batch
// of rows into a table.
//
// AddRows does not sort the ids. A hash table links the positions that share an id into a list: for
// the ids [7, 3, 7], the lists are 0 -> 2 for table row 7, and 1 for table row 3. The batch rows of
// each list are summed in order and added to the list's table row. No two lists have the same table
// row, so threads can process different lists without locks.
#include "batch_rows.h"

#include <cstring>
#include <utility>
#include <vector>

#include "entries.h"
#include "loops.h"

namespace jaxlayers {
namespace {

constexpr int64_t kRowsPerTask = 256;
// The hardware cannot predict which table row comes next, so rows are prefetched this many ahead.
constexpr int64_t kRowsAhead = 16;
// The rows that share an id are summed this many at a time, and those sums are added in float64.
constexpr int kPiece = 32;
// The multiplier of Fibonacci hashing, which is 2**64 over the golden ratio.
constexpr uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;

// Calls work(i) for each i in [0, count), and prefetch(i) a little earlier on the same thread. Mark
// both lambdas INLINE, because GCC deletes a call that is not inlined if the callee only
// prefetches.
template <typename Prefetch, typename Work>
void ForRows(const Threads& threads, int64_t count, Prefetch prefetch, Work work) {
  ParallelFor(threads, CeilDiv(count, kRowsPerTask), [=](int64_t task, int64_t) {
    const int64_t begin = task * kRowsPerTask, end = std::min(begin + kRowsPerTask, count);
    for (int64_t i = begin; i < end; ++i) {
      if (i + kRowsAhead < count) prefetch(i + kRowsAhead);
      work(i);
    }
  });
}

// Linked lists of positions in an array of ids. There is one list for each distinct id in range.
struct Lists {
  std::vector<uint64_t> rows;  // the id at each position
  std::vector<int32_t> next;   // the next position with the same id, or `count` if there is none
  std::vector<int32_t> heads;  // the first position of each list
};

// Links the positions of equal ids into lists, using a hash table with linear probing. The code
// does not branch on whether an id has occurred before, because that branch would be unpredictable.
template <typename Id>
Lists LinkEqualIds(const Id* ids, int32_t count, uint64_t rows) {
  // The hash table gets at least 8 slots for each of the `count` ids, so that collisions are rare.
  // If a slot for each of the `rows` possible ids takes less room, it gets those instead, and an id
  // is then its own slot's index.
  int bits = 1;
  while (uint64_t{1} << bits < std::min<uint64_t>(8 * int64_t{count}, rows)) ++bits;
  const uint64_t mask = (uint64_t{1} << bits) - 1;
  // A slot of the hash table holds the earliest position found so far for its id, or `count` while
  // the slot is empty.
  std::vector<int32_t> slots(mask + 1, count);
  std::vector<uint8_t> is_head(count + 1);
  Lists lists{std::vector<uint64_t>(count + 1), std::vector<int32_t>(count),
              std::vector<int32_t>(count)};
  for (int32_t i = count - 1; i >= 0; --i) {
    const uint64_t row = ids[i];  // As unsigned, a negative id is out of range.
    if (row >= rows) continue;
    // An empty slot holds the position `count`. Storing this id at rows[count] as a sentinel lets
    // one comparison stop the search at either this id's slot or an empty slot.
    lists.rows[i] = lists.rows[count] = row;
    uint64_t slot = rows <= mask + 1 ? row : row * kGoldenRatio >> (64 - bits);
    while (lists.rows[slots[slot]] != row) slot = (slot + 1) & mask;
    const int32_t later = std::exchange(slots[slot], i);
    lists.next[i] = later;
    is_head[later] = false;
    is_head[i] = true;
  }
  int32_t found = 0;
  for (int32_t i = 0; i < count; ++i) {
    lists.heads[found] = i;
    found += is_head[i];
  }
  lists.heads.resize(found);
  return lists;
}

// Sums kColumns columns of the rows of `batch` at positions i, next[i], next[next[i]] and so on
// until `end`, and adds the result to `total`. The running sums stay in registers.
template <int kColumns, typename Value>
INLINE inline void AddList(const Value* batch, int64_t width, const int32_t* next, int32_t i,
                           int32_t end, Value* total) {
  constexpr int kStep = std::min<int>(kColumns, kVectorBytes / sizeof(Value));
  using Lanes = Vector<Value, kStep>;
  Lanes piece[kColumns / kStep];
  const auto sum_piece = [&]() INLINE {
    for (int c = 0; c < kColumns; c += kStep) piece[c / kStep] = Read<Lanes>(batch + i * width + c);
    for (int n = 1; (i = next[i]) != end && n < kPiece; ++n) {
      const Value* row = batch + i * width;
      for (int c = 0; c < kColumns; c += kStep) piece[c / kStep] += Read<Lanes>(row + c);
    }
  };
  sum_piece();
  if (i == end) {
    for (int c = 0; c < kColumns; c += kStep) {
      Write(total + c, Read<Lanes>(total + c) + piece[c / kStep]);
    }
    return;
  }
  double sums[kColumns];
  std::copy_n(total, kColumns, sums);
  for (;; sum_piece()) {
    for (int c = 0; c < kColumns; ++c) sums[c] += piece[c / kStep][c % kStep];
    if (i == end) break;
  }
  std::copy_n(sums, kColumns, total);
}

}  // namespace

template <typename Id>
void TakeRows(const TakeProblem& p, const Id* ids, Threads threads) {
  // Returns the address of the row for ids[i], or null if the id is out of range. A negative id
  // reads a second table, `spare`, which holds the rows that `message_sum` uses for invalid edges:
  // -1 is its row 0, -2 its row 1, and so on. The id is read only once, because the ids may share
  // memory with a NumPy array that another thread could change between the range check and the use.
  const auto find = [p, ids](int64_t i) INLINE -> const char* {
    const uint64_t id = ids[i];
    if (id < uint64_t(p.rows)) return p.table + id * p.row_bytes;
    return ~id < uint64_t(p.spare_rows) ? p.spare + ~id * p.row_bytes : nullptr;
  };
  WithWidth<4, 8, 12, 16, 32, 64, 128, 256>(p.row_bytes, [&](auto bytes) {
    ForRows(
        threads.For(p.count * bytes), p.count,
        [=](int64_t i) INLINE {
          if (const char* row = find(i)) PrefetchRow(row, bytes);
        },
        [=, out = p.out](int64_t i) INLINE {
          const char* row = find(i);
          row ? std::memcpy(out + i * bytes, row, bytes) : std::memset(out + i * bytes, 0, bytes);
        });
  });
}

template <typename Id, typename Value>
void AddRows(const AddProblem<Value>& p, const Id* ids, Threads threads) {
  const Lists lists = LinkEqualIds(ids, p.count, p.rows);
  const int32_t *heads = lists.heads.data(), *next = lists.next.data();
  const uint64_t* rows = lists.rows.data();
  const int64_t bytes = p.width * sizeof(Value);
  ForRows(
      threads.For(p.count * bytes), lists.heads.size(),
      [=](int64_t i) INLINE {
        PrefetchRow(p.totals + rows[heads[i]] * p.width, bytes);
        PrefetchRow(p.batch + heads[i] * p.width, bytes);
      },
      [=](int64_t i) INLINE {
        Value* total = p.totals + rows[heads[i]] * p.width;
        int64_t done = 0;
        const auto add_blocks = [&](auto columns) INLINE {
          for (; done + columns <= p.width; done += columns) {
            AddList<columns>(p.batch + done, p.width, next, heads[i], p.count, total + done);
          }
        };
        add_blocks(Fixed<32>{});
        add_blocks(Fixed<16>{});
        add_blocks(Fixed<4>{});
        add_blocks(Fixed<2>{});
        add_blocks(Fixed<1>{});
      });
}

template void TakeRows(const TakeProblem&, const int32_t*, Threads);
template void TakeRows(const TakeProblem&, const int64_t*, Threads);
template void AddRows(const AddProblem<float>&, const int32_t*, Threads);
template void AddRows(const AddProblem<float>&, const int64_t*, Threads);
template void AddRows(const AddProblem<double>&, const int32_t*, Threads);
template void AddRows(const AddProblem<double>&, const int64_t*, Threads);

}  // namespace jaxlayers
