// Declares the inner loops. There is a table of function pointers to them for each dtype and
// instruction set, so that the code that plans the work is compiled only once.
#pragma once

#include <cstdint>

namespace jaxlayers {

enum class Dtype { kFloat16, kBfloat16, kFloat32, kFloat64 };

// The arrays that an inner loop works on: a range of columns of the input table (`data`), and the
// same columns of the table of sums that input rows are added to. A row has `heads` groups of
// `width` columns, and each entry has one weight for each group. Sums and weights are float64 for
// float64 data and float32 otherwise. Strides are the distances between rows, in elements.
struct Tile {
  const void* data;
  int64_t data_stride;
  void* sums;
  int64_t sums_stride;
  // Each entry has `heads` weights, one for each group of `width` columns in a row. If there are no
  // weights, this is null and `heads` is 1.
  const void* weights;
  int64_t weights_stride;
  int64_t heads, width;
};

// The arrays of the dot-product loops. A row of the tables `x` and `y` has `heads` groups of
// `width` columns. The output `dots` has a row for each entry, with one dot product for each group.
struct Factors {
  const void* x;
  const void* y;
  void* dots;
  int64_t heads, width;
};

// A move is an entry whose ids have been checked: entry number `entry` links the row `from` of one
// table to the row `to` of another, and all three numbers are in range.
struct Move {
  uint64_t from, to, entry;
};

// The two tables that a sum over ties compares: an element is added only if its value in `source`
// equals the value of its target row in `target`, such as the segment's maximum. `source` has the
// layout of `Tile::data`. `target` has the same row stride, and a row for each row of `Tile::sums`.
struct Keys {
  const void* source;
  const void* target;
};

// The inner loops of one reduction, which is either the maximum or the minimum. A NaN in the data
// makes the result NaN. The running extremes are stored in `Tile::sums`, in the type of the sums.
struct Extreme {
  // Sets `count` extremes to their initial value: -inf for a maximum, and +inf for a minimum.
  void (*clear)(void* extremes, int64_t count);
  void (*by_move)(const Tile& tile, const Move* moves, int64_t count);
  void (*merge)(void* extremes, const void* more, int64_t count);
};

struct Comparisons {
  Extreme max, min;
  // Adds data rows to rows of sums, but only the elements that are ties: those whose value in
  // `keys.source` equals the target row's value in `keys.target`. The keys have the dtype that was
  // passed to ComparisonsFor, and `tile.data` has the type of the sums. If `tile.data` is null,
  // each tie adds 1.
  void (*add_ties)(const Tile& tile, Keys keys, const Move* moves, int64_t count);
};

struct Arithmetic {
  int64_t data_bytes;
  int64_t sum_bytes;
  // For i in [begin, end), adds data row i to row ids[i] of the sums, unless that id is outside [0,
  // rows). The loop applies no weights. To prefetch, it may read ids as far as ids[last - 1].
  void (*add_by_id)(const Tile& tile, const int32_t* ids, int64_t begin, int64_t end, int64_t last,
                    uint32_t rows);
  // For each `Move` (a checked entry) in order, adds row `from` of the data, times the entry's
  // weights, to row `to` of the sums.
  void (*add_by_move)(const Tile& tile, const Move* moves, int64_t count);
  // Adds weighted data rows to rows of sums, with the same bits as add_by_move. Of the two, this
  // loop is the faster when entries with equal targets are consecutive.
  void (*add_by_run)(const Tile& tile, const Move* moves, int64_t count);
  // For each `Move` (a checked entry), writes the dot products of row `from` of `factors.x` and row
  // `to` of `factors.y`. x has the dtype that was passed to ArithmeticFor. Index `dot_by_move` with
  // the `Dtype` of y. Either both dtypes are float64 or neither is.
  void (*dot_by_move[4])(const Factors& factors, const Move* moves, int64_t count);
  void (*add_sums)(void* sums, const void* more, int64_t count);
  // Rounds sums to the nearest value of the dtype that was passed to ArithmeticFor. A sum halfway
  // between two values goes to the even one.
  void (*round)(void* out, const void* sums, int64_t count);
  Comparisons compare;
  // Writes exp(x) for each x, always in float32. -inf gives 0. Any other x outside [-limit, limit]
  // gives NaN, which tells the softmax to subtract each segment's maximum and try again. exp
  // overflows above 88, so a caller that passes a higher `limit` must pass no x above 88.
  void (*exponentials)(float* out, const float* x, int64_t count, float limit);
};

// A function that returns one instruction set's inner loops for a dtype. All instruction sets give
// the same bits, for three reasons: a SIMD vector holds columns of one row and never several rows,
// a dot product keeps the same number of partial sums whatever the width of the vectors, and fused
// multiply-add is not used.
using InstructionSet = Arithmetic (*)(Dtype dtype);
namespace baseline {
Arithmetic ArithmeticFor(Dtype dtype);
Comparisons ComparisonsFor(Dtype dtype);
}  // namespace baseline
namespace avx2 {
Arithmetic ArithmeticFor(Dtype dtype);
Comparisons ComparisonsFor(Dtype dtype);
}  // namespace avx2
namespace avx512 {
Arithmetic ArithmeticFor(Dtype dtype);
Comparisons ComparisonsFor(Dtype dtype);
}  // namespace avx512

// Returns the loops of the widest instruction set that this processor has.
Arithmetic BestArithmeticFor(Dtype dtype);

}  // namespace jaxlayers
