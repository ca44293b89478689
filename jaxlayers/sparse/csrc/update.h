// Runs an optimizer's arithmetic on the touched rows of a table, in one pass over those rows.
//
// optim/bytecode.py compiles the optimizer to instructions for a small register machine, and Run
// executes all the instructions on one block of rows after another. For example, take SGD with the
// scalar -0.1 in register r0, and a table row [1, 1] whose gradient is [10, 20]:
//
//   kGradient  r1            r1 = [10, 20]
//   kMul       r2, r1, r0    r2 = [-1, -2]
//   kLoad      r3, table     r3 = [1, 1]
//   kAdd       r4, r3, r2    r4 = [0, -1]
//   kStore     table, r4     the table's row becomes [0, -1]
#pragma once

#include <cstdint>
#include <vector>

#include "parallel.h"
#include "runs.h"

namespace jaxlayers::sparse {

// The opcodes, whose order must match `_OPERATIONS` in optim/bytecode.py. In the comments below,
// `result`, `a`, `b` and `c` are the fields of an Instruction. Comparisons give 0 or 1.
enum Operation : int32_t {
  kGradient,  // register `result` = the gradient's rows for the current block of ids
  kLoad,      // register `result` = the current ids' rows of the array with the index `a`
  kStore,     // the current ids' rows of the array with the index `result` = register `a`
  kEmit,      // the current block's rows of the output `updates` = register `a`
  kSpread,    // register `result` = register `a`, with each row's one value in every column
  kRowSum,    // register `result` = the sum of each row of register `a`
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

// One instruction of the bytecode. `result` and the operands `a`, `b` and `c` are register numbers,
// except that kLoad and kStore each name one array. A register holds a block of rows. For
// elementwise arithmetic, `wide` says whether those rows have all the table's columns or just one.
// The first registers hold Update::scalars.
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

// Runs `update.program` on the rows `update.ids`, and overwrites those rows of `update.arrays`.
// Returns false, and does nothing, if an opcode, a register number or an array index in the program
// is out of range, or if the rows have no columns.
bool Run(const Update& update, const Threads& threads);

}  // namespace jaxlayers::sparse
