// The inner loops of the segment-sum, behind a table that hides dtype and instruction set.
#pragma once

#include <cstdint>

namespace jaxlayers {

enum class Dtype { kFloat16, kBfloat16, kFloat32, kFloat64 };

// Rows of `width` data elements, and the table of sums that they are added to. Sums are float64
// for float64 data and float32 otherwise. Strides count elements.
struct Tile {
  const void* data;
  int64_t data_stride;
  void* sums;
  int64_t sums_stride;
  int64_t width;
};

// Says that a row of the data belongs to a row of the sums.
struct Move {
  int64_t from;
  int64_t to;
};

struct Arithmetic {
  int64_t data_bytes;
  int64_t sum_bytes;
  // Adds data row i to the sums' row ids[i], unless that is outside [0, rows).
  void (*add_by_id)(const Tile& tile, const int32_t* ids, int64_t count, uint32_t rows);
  // Carries out the moves in order. They must be in range.
  void (*add_by_move)(const Tile& tile, const Move* moves, int64_t count);
  void (*add_sums)(void* sums, const void* more, int64_t count);
  // Converts sums to the data's dtype, to nearest with ties to even.
  void (*round)(void* out, const void* sums, int64_t count);
};

// Vectors run along a row and never across rows, so every instruction set gives the same sums.
namespace baseline {
Arithmetic ArithmeticFor(Dtype dtype);
}
namespace avx2 {
Arithmetic ArithmeticFor(Dtype dtype);
}
namespace avx512 {
Arithmetic ArithmeticFor(Dtype dtype);
}

// The widest that this processor runs.
Arithmetic BestArithmeticFor(Dtype dtype);

}  // namespace jaxlayers
