// Reads a batch of rows from a table, and adds a batch of rows into one. A loop over the edges of a
// graph calls these in each step, so their cost follows the batch and never the size of the table.
#pragma once

#include <cstdint>

#include "parallel.h"

namespace jaxlayers {

// Row i of `out` is row ids[i] of `table`. A negative id reads row ~ids[i] of `spare`, and an id
// that is in the range of neither gives zeros.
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
