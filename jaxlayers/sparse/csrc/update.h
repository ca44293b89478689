// Runs an optimizer's arithmetic on the touched rows of a table, in one pass over those rows.
//
// optim/bytecode.py compiles the optimizer to instructions for a small register machine, and Run
// executes all the instructions on a few rows at a time. For example, take SGD with the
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

// The opcodes of an optimizer's bytecode, whose order must match `_OPERATIONS` in
// optim/bytecode.py. The program runs on a few of the touched table rows at a time, and a register
// holds a value for each of those rows. In the comments below, `result`, `a`, `b` and `c` are the
// fields of an Instruction. Comparisons give 0 or 1.
enum Operation : int32_t {
  kGradient,  // register `result` = the gradient of the table rows being updated
  kLoad,      // register `result` = the rows being updated, read from Update::arrays[a]
  kStore,     // writes register `a` to the rows being updated of Update::arrays[result]
  kEmit,      // writes register `a`, the optimizer's change to these rows, to Update::updates
  kSpread,    // register `result` = the one-column register `a`, broadcast to the table's width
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

// One instruction of an optimizer's bytecode. `result` and the operands `a`, `b` and `c` are
// register numbers, except that kLoad's `a` and kStore's `result` index Update::arrays. A register
// holds values for the few table rows that are updated together. For elementwise arithmetic, `wide`
// says whether each row has all the table's columns or just one. The first registers hold the
// scalars, such as a learning rate, of Update::scalars.
struct Instruction {
  int32_t operation, wide, result, a, b, c;
};

struct Array {
  // The table, or an array of the optimizer's state with a row for each of the table's rows. A row
  // has the table's width if `wide`, and otherwise one element.
  float* rows;
  bool wide;
};

struct Update {
  std::vector<Instruction> program;
  std::vector<float> scalars;
  std::vector<Array> arrays;
  Runs<float> gradient;
  // For each run of `gradient`, the table row that the run's sum updates. The ids are distinct,
  // except for padding at the end, which has the out-of-range id `table_rows`.
  const int32_t* ids;
  int64_t table_rows;
  // Receives the optimizer's change to the table, a row for each of `ids`. Null if not wanted.
  float* updates;
};

// Runs the optimizer's bytecode `update.program` on the rows `update.ids`, and overwrites those
// rows of `update.arrays`, which are the table and the optimizer's state. Returns false, and does
// nothing, if an opcode, a register number or an array index in the program is out of range, or if
// the rows have no columns.
bool Run(const Update& update, const Threads& threads);

}  // namespace jaxlayers::sparse
