// Reads a batch of rows from a table, and adds a batch of rows into a table. The loop of
// `message_sum` calls these functions for each batch of edges, so their cost must depend only on
// the size of the batch, and never on the size of the table.
#pragma once

#include <cstdint>

#include "parallel.h"

namespace jaxlayers {

// The arguments of TakeRows, which sets row i of `out` to row ids[i] of `table`. A negative id
// reads from a second table instead: row ~ids[i] of `spare`, so -1 reads its row 0. An id that is
// in the range of neither table gives zeros.
struct TakeProblem {
  const char* table;  // [rows, row_bytes]
  const char* spare;  // [spare_rows, row_bytes]
  char* out;          // [count, row_bytes]
  int64_t count, rows, spare_rows, row_bytes;
};
template <typename Id>
void TakeRows(const TakeProblem& problem, const Id* ids, Threads threads);

// Adds row i of `batch` to row ids[i] of `totals`, unless that id is out of range. The rows that
// share an id are summed first, so each total is rounded once however often its id occurs.
template <typename Value>
struct AddProblem {
  const Value* batch;  // [count, width]
  Value* totals;       // [rows, width]
  int32_t count;
  int64_t rows, width;
};
template <typename Id, typename Value>
void AddRows(const AddProblem<Value>& problem, const Id* ids, Threads threads);

}  // namespace jaxlayers
