// Declares the inner loops. There is a table of function pointers to them for each dtype and
// instruction set, so that the code that plans the work is compiled only once.
#pragma once

#include <cstdint>

namespace jaxlayers {

enum class Dtype { kFloat16, kBfloat16, kFloat32, kFloat64 };

// Rows of `heads * width` data elements, and the table of sums that they are added to. Sums and
// weights are float64 for float64 data and float32 otherwise. Strides count elements.
struct Tile {
  const void* data;
  int64_t data_stride;
  void* sums;
  int64_t sums_stride;
  const void* weights;  // null if there are no weights, and `heads` is then 1
  int64_t weights_stride;
  int64_t heads, width;
};

// Two tables whose rows have `heads * width` elements, and a row of `heads` dots for each entry.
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

// The keys of a sum over ties. Source keys are laid out as a tile's data, and target keys have the
// same stride but a row for each row of its sums.
struct Keys {
  const void* source;
  const void* target;
};

// The loops that find a maximum, or those that find a minimum. A NaN replaces any other value. The
// extremes are kept where a tile has its sums, and in the same type.
struct Extreme {
  // Writes the extreme of no values, which is an infinity.
  void (*clear)(void* extremes, int64_t count);
  void (*by_move)(const Tile& tile, const Move* moves, int64_t count);
  void (*merge)(void* extremes, const void* more, int64_t count);
};

struct Comparisons {
  Extreme max, min;
  // Adds only the elements whose source key equals their target key. The keys have this table's
  // dtype, and the tile's data has the type of the sums. Null data stands for ones.
  void (*add_ties)(const Tile& tile, Keys keys, const Move* moves, int64_t count);
};

struct Arithmetic {
  int64_t data_bytes;
  int64_t sum_bytes;
  // For i in [begin, end), adds data row i to the sums' row ids[i], unless that is outside
  // [0, rows). It takes no weights, and reads ahead as far as ids[last - 1].
  void (*add_by_id)(const Tile& tile, const int32_t* ids, int64_t begin, int64_t end, int64_t last,
                    uint32_t rows);
  // For each move in order, adds the data row `from`, times the entry's weights, to the row `to`.
  void (*add_by_move)(const Tile& tile, const Move* moves, int64_t count);
  // Gives the same bits as add_by_move, and is faster if the moves to a row are consecutive.
  void (*add_by_run)(const Tile& tile, const Move* moves, int64_t count);
  // Takes the dots of x, which has this table's dtype, and y, whose dtype is the index into this
  // array. Either both are float64 or neither is.
  void (*dot_by_move[4])(const Factors& factors, const Move* moves, int64_t count);
  void (*add_sums)(void* sums, const void* more, int64_t count);
  // Converts sums to this dtype, to nearest with ties to even.
  void (*round)(void* out, const void* sums, int64_t count);
  Comparisons compare;
  // Writes exp(x) for each float32 x, whatever this table's dtype. -inf gives 0, and any other x
  // outside [-limit, limit] gives NaN. No x within those limits may be above 88.
  void (*exponentials)(float* out, const float* x, int64_t count, float limit);
};

// Every instruction set gives the same bits: vectors run along a row and never across rows, a dot
// has the same lanes on all, and no product is fused with its addition.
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
