// The four steps of a sparse update: group the entries by id, sum each group, read rows of a table,
// and write them. No step reads or writes out of bounds, whatever the ids are.
#pragma once

#include <cstdint>

#include "parallel.h"
#include "runs.h"

namespace jaxlayers::sparse {

// Sorts `count` entries stably by id, and leaves out those whose id is outside [0, rows).
//
// `order`, of length `count`, gets the original position of each sorted entry. `distinct`, of
// length `capacity`, gets each id once, and is padded with `rows`. The entries with the id
// `distinct[i]` are `order[starts[i]]` up to but excluding `order[starts[i + 1]]`. `capacity` must
// be at least the smaller of `count` and `rows`, and `scratch` must hold 2 * count values.
//
// For example, the ids [4, 1, -1, 4] with rows = 9 and capacity = 4 give order = [1, 0, 3, 0],
// distinct = [1, 4, 9, 9] and starts = [0, 1, 3, 3, 3]. The last item of `order` is padding.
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
