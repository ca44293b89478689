// Computes the dot product of each entry's source row and target row. The dot products do not
// depend on each other, so the entries are cut into ranges of kBatch, which run as parallel tasks.
#include <cstring>

#include "kernels.h"
#include "memory.h"

namespace jaxlayers {

void GatherDot(const DotProblem& p, InstructionSet set, Threads threads) {
  const Entries& entries = p.entries;
  const Arithmetic math = set(p.x_dtype);
  const int64_t out_bytes = entries.count * p.heads * math.sum_bytes;
  if (out_bytes == 0) return;
  AdviseHugePages(p.out, out_bytes);
  std::memset(p.out, 0, out_bytes);
  if (p.width == 0 || entries.segments == 0) return;

  const Factors factors{p.x, p.y, p.out, p.heads, p.width};
  const auto dot = math.dot_by_move[int(p.y_dtype)];
  const int64_t bytes = entries.count * p.heads * p.width * math.sum_bytes;
  ParallelFor(threads.For(bytes), CeilDiv(entries.count, kBatch), [&](int64_t task, int64_t) {
    ForMoves(entries, task * kBatch, std::min((task + 1) * kBatch, entries.count), 0,
             entries.segments, [&](const Move* moves, int64_t n) { dot(factors, moves, n); });
  });
}

}  // namespace jaxlayers
