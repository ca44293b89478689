// Runs an optimizer's arithmetic on the touched rows, in one pass over them.
#pragma once

#include <cstdint>
#include <vector>

#include "parallel.h"
#include "runs.h"

namespace jaxlayers::sparse {

// In the order of `_OPERATIONS` in bytecode.py. Comparisons give 0 or 1.
enum Operation : int32_t {
  kGradient,  // result = the gradient's rows
  kLoad,      // result = the rows of array a
  kStore,     // the rows of array `result` = a
  kEmit,      // the next rows of `updates` = a
  kSpread,    // result = a, which has one value for each row, in every column
  kRowSum,    // result = the sum of each row of a
  kSelect,    // result = a ? c : b
  kAdd,
  kSub,
  kMul,
  kDiv,
  kMax,
  kMin,
  kLess,
  kLessEqual,
  kEqual,
  kNotEqual,
  kAbs,
  kSign,
  kSqrt,
  kOperations
};

// A register holds a block of rows, which have all the table's columns (`wide`) or just one. The
// first registers hold the scalars.
struct Instruction {
  int32_t operation, wide, result, a, b, c;
};

struct Array {
  float* rows;  // [table_rows, the table's width or 1]
  bool wide;
};

struct Update {
  std::vector<Instruction> program;
  std::vector<float> scalars;
  std::vector<Array> arrays;
  Runs<float> gradient;
  const int32_t* ids;  // [gradient.runs]: distinct, and then padded with `table_rows`
  int64_t table_rows;
  float* updates;  // [gradient.runs, the table's width], or null
};

// Returns false, and does nothing, if the program names a register or an array that it cannot have.
bool Run(const Update& update, const Threads& threads);

}  // namespace jaxlayers::sparse
