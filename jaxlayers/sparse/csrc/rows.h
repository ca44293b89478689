// The four steps of a sparse update: group the entries by id, sum each group, read rows of a table,
// and write them. No step reads or writes out of bounds, whatever the ids are.
#pragma once

#include <cstdint>

#include "parallel.h"
#include "runs.h"

namespace jaxlayers::sparse {

// Sorts `count` entries stably by id, and leaves out those outside [0, rows).
//
// `order[count]` gets the entries' positions, and `distinct[capacity]` each id once, padded with
// `rows`. The entries of `distinct[i]` are `order[starts[i]]` up to `order[starts[i + 1]]`.
// `capacity` is at least the smaller of `count` and `rows`, and `scratch` holds 2 * count values.
void Group(const int32_t* ids, int64_t count, int32_t rows, int64_t capacity, int32_t* distinct,
           int32_t* starts, int32_t* order, uint64_t* scratch);

// Writes to `out` one row for each distinct id: the sum of that id's entries.
template <typename T>
void SumRuns(const Runs<T>& runs, T* out, const Threads& threads);

struct Rows {
  const int32_t* ids;
  int64_t count, table_rows, row_bytes;
};

// out[i] = table[ids[i]], or zeros for an id out of range.
void Take(const Rows& rows, const char* table, char* out, const Threads& threads);

// table[ids[i]] = from[i] for each id in range. No id in range may repeat.
void Put(const Rows& rows, const char* from, char* table, const Threads& threads);

}  // namespace jaxlayers::sparse
