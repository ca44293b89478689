// Plans and runs GatherSum: cuts the work into pieces, sums the pieces in parallel, and merges
// their results in a fixed order.
//
// The output is divided into blocks of rows. A piece is a task that adds some of one block's
// entries, in their original order. A block with many entries has several pieces, each with partial
// sums of its own, so that several cores can share even a single row with very many entries.
//
// For example, a million entries into 8 rows are one block, cut into up to 64 pieces of consecutive
// entries. A million entries into a million wide rows are many blocks of one piece each, and the
// entries are first sorted by block.
//
// Maxima, minima and sums over ties are planned in the same way, with other inner loops.
#include <algorithm>
#include <cstring>
#include <optional>
#include <vector>

#include "block_sort.h"
#include "hot_rows.h"
#include "kernels.h"
#include "memory.h"
#include "narrow_rows.h"

namespace jaxlayers {
namespace {

// The order of the additions depends on these constants and on no property of the machine, so every
// machine gives the same bits. A block is a range of output rows, and a piece is the entries that
// one task adds into one block.
constexpr int64_t kTileWidth = 2048;           // wider rows are summed this many columns at a time
constexpr int64_t kBlockBytes = 128 << 10;     // size of a block's sums, to fit a core's own cache
constexpr int64_t kSortedBytes = 32 << 10;     // size of a block's sums, if entries come sorted
constexpr int64_t kStreamedBytes = 512 << 10;  // unsorted entries need no sort if the sums fit this
constexpr int64_t kMaxBlocks = 2048;           // more would slow the sort of entries by block
constexpr int64_t kNarrowBytes = 48;           // rows up to this size may be summed without a sort
constexpr int64_t kPieces = 64;                // enough pieces to keep a large machine busy
constexpr int64_t kMinPieceBytes = 256 << 10;  // a smaller piece is not worth merging its sums

constexpr int64_t kMergeWidth = 4096;
constexpr int64_t kScanLength = 1 << 14;

struct Piece {
  int64_t block;
  // A range of entries. If the entries had to be sorted by block, it is instead a range of the
  // chunks that block_sort.h sorted separately, and the piece adds its block's entries from each.
  int64_t begin, end;
  int64_t length;  // the number of entries that this piece adds
  int64_t slot;    // which table of partial sums to fill, or kWhole to write straight to the output
};
constexpr int64_t kWhole = -1;

// A block of output rows whose tables of partial sums, numbered [begin, end), must be added up.
struct Merge {
  int64_t block;
  int64_t begin, end;
};

// Returns `array` advanced by `bytes`, or null if `array` is null.
const void* Advance(const void* array, int64_t bytes) {
  return array ? static_cast<const char*>(array) + bytes : nullptr;
}

class Summation {
 public:
  Summation(const SumProblem& problem, InstructionSet set, const Threads& threads)
      : p_(problem),
        e_(problem.entries),
        math_(set(p_.x_dtype)),
        out_(set(p_.out_dtype)),
        keys_(set(p_.key_dtype)),
        extreme_(p_.operation == Operation::kMax   ? &math_.compare.max
                 : p_.operation == Operation::kMin ? &math_.compare.min
                                                   : nullptr),
        threads_(threads),
        heads_(p_.weights ? p_.heads : 1),
        columns_(p_.heads * p_.width),
        // Wide rows are summed a tile of columns at a time. A head is a range of columns that share
        // one weight. If there are several heads, a tile holds only whole ones.
        tile_width_(heads_ == 1 ? std::min(columns_, kTileWidth)
                                : p_.width * std::clamp<int64_t>(kTileWidth / p_.width, 1, heads_)),
        rounded_(out_.data_bytes != math_.sum_bytes) {}

  void Run() {
    AdviseHugePages(p_.out, p_.outer * e_.segments * columns_ * out_.data_bytes);
    if (e_.sorted()) {
      PlanSorted();
    } else if (ShouldStream()) {
      PlanStreamed();
    } else if (TargetsAscend()) {
      PlanSorted();
    } else {
      PlanUnsorted();
    }
    const Scratch partials(slots_ * p_.outer * block_rows_ * columns_ * math_.sum_bytes);
    partials_ = partials.get();
    SumPieces();
    MergePieces();
    if (p_.poison && e_.sources) Poison();
  }

 private:
  bool ShouldStream() const {
    if (e_.segments > INT32_MAX) return false;
    const bool fits = e_.segments * tile_width_ * math_.sum_bytes <= kStreamedBytes;
    const bool narrow = columns_ * math_.data_bytes <= kNarrowBytes;
    return fits || (narrow && e_.count >= 2 * e_.segments);
  }

  // Returns whether the target ids are already sorted, as they often are. The check is cheap for
  // unsorted ids, because it stops at the first pair that is out of order.
  bool TargetsAscend() const {
    return e_.Typed(
        [&](auto*, auto* targets, auto*) { return std::is_sorted(targets, targets + e_.count); });
  }

  // Plans a sum with no sort: each task adds a range of consecutive entries into its own copy of
  // the whole output.
  void PlanStreamed() {
    block_rows_ = e_.segments;
    // Each piece has its own table of partial sums to clear and to merge. That cost pays off only
    // if the piece adds about 32 entries to each row. A second piece saves the most time, so it is
    // used as soon as there are 8 entries for each output row.
    const int64_t repeats = e_.count / e_.segments;
    const int64_t worthwhile =
        std::min({std::max<int64_t>(repeats / 32, repeats >= 8 ? 2 : 1),
                  e_.count * columns_ * math_.data_bytes / kMinPieceBytes, kPieces / p_.outer});
    int64_t pieces = 1;
    while (2 * pieces <= worthwhile) pieces *= 2;
    AddPieces(0, 0, e_.count, CeilDiv(e_.count, pieces));
  }

  // Plans a sum whose entries are sorted by target. The output is cut into blocks of rows, and the
  // entries of each block are consecutive.
  void PlanSorted() {
    sorted_ = true;
    const int64_t fit = kSortedBytes / (tile_width_ * math_.sum_bytes);
    block_rows_ = std::max<int64_t>(1, std::min(fit, e_.segments / kPieces));
    for (int64_t block = 0, begin = 0; block * block_rows_ < e_.segments; ++block) {
      const int64_t end = FirstPosition(block * block_rows_ + BlockRows(block), begin);
      AddPieces(block, begin, end, PieceLength());
      begin = end;
    }
  }

  // Returns the index of the first entry, from `begin` on, whose target id is at least `target`.
  // The entries must be sorted by target id for the result to be right. If a caller falsely claims
  // that they are, the result still lies between `begin` and the number of entries, so no read goes
  // out of bounds.
  int64_t FirstPosition(int64_t target, int64_t begin) const {
    if (!e_.targets) return target * (e_.count / e_.segments);
    return e_.Typed([&](auto*, auto* targets, auto*) -> int64_t {
      int64_t step = 1;
      while (begin + step < e_.count && targets[begin + step] < target) begin += step, step *= 2;
      const int64_t end = std::min(begin + step, e_.count);
      return std::lower_bound(targets + begin, targets + end, target) - targets;
    });
  }

  // Cuts the output into blocks that fit the cache, and sorts the entries by block, so that each
  // task reads only the entries of its block.
  void PlanUnsorted() {
    int shift = 0;
    while (shift < BlockSort::kBits &&
           ((tile_width_ * math_.sum_bytes << (shift + 1)) <= kBlockBytes ||
            e_.segments >> shift > kMaxBlocks)) {
      ++shift;
    }
    block_rows_ = std::min(int64_t{1} << shift, e_.segments);
    sort_.emplace(e_, shift, threads_);

    const int64_t length = PieceLength();
    for (int64_t block = 0; block * block_rows_ < e_.segments; ++block) {
      const size_t first = pieces_.size();
      pieces_.push_back({block, 0, 0, 0, kWhole});
      for (int64_t chunk = 0; chunk < sort_->chunks(); ++chunk) {
        if (pieces_.back().length >= length) pieces_.push_back({block, chunk, chunk, 0, kWhole});
        pieces_.back().length += sort_->RunLength(block, chunk);
        ++pieces_.back().end;
      }
      EndBlock(first);
    }
  }

  int64_t PieceLength() const {
    const int64_t worthwhile = kMinPieceBytes / (tile_width_ * math_.data_bytes);
    return std::max({32 * block_rows_, worthwhile, p_.outer * e_.count / kPieces});
  }

  void AddPieces(int64_t block, int64_t begin, int64_t end, int64_t length) {
    const size_t first = pieces_.size();
    do {
      const int64_t cut = std::min(begin + length, end);
      pieces_.push_back({block, begin, cut, cut - begin, kWhole});
      begin = cut;
    } while (begin < end);
    EndBlock(first);
  }

  // Decides where the pieces of one block write. They are pieces_[first] and all later ones. A lone
  // piece writes the output. Of several pieces, the first sums into the output, and each of the
  // others into a table of partial sums (a slot) that is merged in later. If the output has a
  // narrower dtype than the sums (`rounded_`), the first piece gets a slot too.
  void EndBlock(size_t first) {
    const int64_t count = pieces_.size() - first;
    if (count == 1) return;
    merges_.push_back({pieces_[first].block, slots_, slots_ + count - !rounded_});
    for (size_t i = first + !rounded_; i < pieces_.size(); ++i) pieces_[i].slot = slots_++;
  }

  void SumPieces() const {
    const int64_t tiles = CeilDiv(columns_, tile_width_);
    const int64_t tasks = pieces_.size() * p_.outer * tiles;
    const bool some_whole = static_cast<int64_t>(pieces_.size()) > slots_;
    const int64_t block_bytes = CeilDiv(block_rows_ * tile_width_ * math_.sum_bytes, 64) * 64;
    const int64_t buffer_bytes = rounded_ && some_whole ? block_bytes : 0;
    int64_t longest = 0;
    for (const Piece& piece : pieces_) longest = std::max(longest, piece.length);
    const int64_t own_bytes = buffer_bytes + HotRows::Bytes(longest, block_rows_, tile_width_);
    const Scratch scratch(std::min(threads_.count, tasks) * own_bytes);
    ParallelFor(threads_, tasks, [&](int64_t task, int64_t worker) {
      char* own = scratch.get() + worker * own_bytes;
      SumPiece(pieces_[task / tiles / p_.outer], task / tiles % p_.outer,
               task % tiles * tile_width_, own, own + buffer_bytes);
    });
  }

  void SumPiece(const Piece& piece, int64_t outer, int64_t column, char* buffer,
                char* hot_memory) const {
    const int64_t rows = BlockRows(piece.block);
    const int64_t width = std::min(tile_width_, columns_ - column);
    char* out = Out(outer, piece.block * block_rows_) + column * out_.data_bytes;
    const bool buffered = piece.slot == kWhole && rounded_;
    char* sums = buffered ? buffer : out;
    if (piece.slot != kWhole) sums = Partial(piece.slot, outer) + column * math_.sum_bytes;

    const int64_t heads = heads_ == 1 ? 1 : width / p_.width;
    const int64_t first_head = heads_ == 1 ? 0 : column / p_.width;
    const int64_t first_source = outer * e_.rows * columns_ + column;
    const int64_t first_target = (outer * e_.segments + piece.block * block_rows_) * columns_;
    const Keys keys{Advance(p_.keys.source, first_source * keys_.data_bytes),
                    Advance(p_.keys.target, (first_target + column) * keys_.data_bytes)};
    const Tile tile{Advance(p_.x, first_source * math_.data_bytes),
                    columns_,
                    sums,
                    buffered ? width : columns_,
                    Advance(p_.weights, first_head * math_.sum_bytes),
                    heads_,
                    heads,
                    width / heads};

    // If this task covers all columns of the output, its rows of sums are contiguous, and are
    // cleared and rounded as one span of memory. Otherwise each row is a span of its own.
    const int64_t spans = width == columns_ ? 1 : rows;
    const int64_t span = rows * width / spans;
    const int64_t sums_step = tile.sums_stride * math_.sum_bytes;
    for (int64_t i = 0; i < spans; ++i) {
      if (extreme_) {
        extreme_->clear(sums + i * sums_step, span);
      } else {
        std::memset(sums + i * sums_step, 0, span * math_.sum_bytes);
      }
    }
    AddEntries(piece, tile, keys, hot_memory);
    for (int64_t i = 0; buffered && i < spans; ++i) {
      out_.round(out + i * columns_ * out_.data_bytes, sums + i * sums_step, span);
    }
  }

  void AddEntries(const Piece& piece, const Tile& tile, Keys keys, char* hot_memory) const {
    const int64_t rows = BlockRows(piece.block);
    // HotRows (hot_rows.h) keeps long sums accurate with float64 totals. A maximum or minimum has
    // no rounding error, so it passes a length of 0, which turns HotRows off.
    HotRows hot(tile, math_.sum_bytes, extreme_ ? 0 : piece.length, rows, hot_memory);
    const auto add = [&](const Move* moves, int64_t count) {
      if (extreme_) {
        extreme_->by_move(tile, moves, count);
      } else if (p_.operation == Operation::kSumTies) {
        keys_.compare.add_ties(tile, keys, moves, count);
      } else {
        (sorted_ ? math_.add_by_run : math_.add_by_move)(tile, moves, count);
      }
      hot.Count(count, [=](int64_t i) { return moves[i].to; });
    };
    if (sort_) {
      sort_->ForMoves(piece.block, piece.begin, piece.end, add);
    } else if (HasNarrowRows()) {
      AddNarrowRows(piece, tile, hot);
    } else if (sorted_ || e_.sources || e_.wide || p_.weights || p_.operation != Operation::kSum) {
      ForMoves(e_, piece.begin, piece.end, piece.block * block_rows_, rows, add);
    } else {
      // This is an unsorted segment sum with no gather and no weights, so add_by_id reads and
      // checks the ids itself. ForMoves would first build a list of the valid entries, which takes
      // longer than these additions.
      const int32_t* ids = static_cast<const int32_t*>(e_.targets);
      for (int64_t begin = piece.begin; begin < piece.end; begin += kBatch) {
        const int64_t end = std::min(begin + kBatch, piece.end);
        math_.add_by_id(tile, ids, begin, end, piece.end, rows);
        hot.Count(end - begin, [=](int64_t i) { return ids[begin + i]; });
      }
    }
    hot.Finish();
  }

  // Returns whether to use the loops of narrow_rows.h, which handle unsorted entries with rows of a
  // few columns. The exception is a segment sum that has no gather, no weights, and an output too
  // large for a core's own cache. There `Arithmetic::add_by_id` is faster, because it prefetches
  // the output rows.
  bool HasNarrowRows() const {
    const bool prefetches = p_.operation == Operation::kSum && !e_.sources && !p_.weights &&
                            e_.segments * columns_ * math_.sum_bytes > 2 * kStreamedBytes;
    return !sorted_ && !e_.wide && heads_ == 1 && !prefetches &&
           p_.operation != Operation::kSumTies && HasNarrowLoop(p_.x_dtype, columns_);
  }

  void AddNarrowRows(const Piece& piece, const Tile& tile, HotRows& hot) const {
    const auto* targets = static_cast<const int32_t*>(e_.targets);
    const auto* weights = static_cast<const float*>(p_.weights);
    const auto run = [&](auto combine) {
      for (int64_t begin = piece.begin; begin < piece.end; begin += kBatch) {
        const int64_t end = std::min(begin + kBatch, piece.end);
        CombineNarrowRows(p_.x_dtype, e_, tile, begin, end, combine);
        hot.Count(end - begin, [=](int64_t i) { return targets[begin + i]; });
      }
    };
    if (p_.operation == Operation::kMax) {
      run([](auto held, auto row, int64_t) { return row != row ? row : row > held ? row : held; });
    } else if (p_.operation == Operation::kMin) {
      run([](auto held, auto row, int64_t) { return row != row ? row : row < held ? row : held; });
    } else if (weights) {
      run([=](auto held, auto row, int64_t entry) { return held + row * weights[entry]; });
    } else {
      run([](auto held, auto row, int64_t) { return held + row; });
    }
  }

  void MergePieces() const {
    const auto combine = extreme_ ? extreme_->merge : math_.add_sums;
    const int64_t spans = CeilDiv(block_rows_ * columns_, kMergeWidth);
    ParallelFor(threads_, merges_.size() * p_.outer * spans, [&](int64_t task, int64_t) {
      const Merge& merge = merges_[task / spans / p_.outer];
      const int64_t outer = task / spans % p_.outer;
      const int64_t first = task % spans * kMergeWidth;
      const int64_t count = std::min(kMergeWidth, BlockRows(merge.block) * columns_ - first);
      if (count <= 0) return;

      char* out = Out(outer, merge.block * block_rows_) + first * out_.data_bytes;
      char* sums = rounded_ ? Partial(merge.begin, outer) + first * math_.sum_bytes : out;
      for (int64_t slot = merge.begin + rounded_; slot < merge.end; ++slot) {
        combine(sums, Partial(slot, outer) + first * math_.sum_bytes, count);
      }
      if (rounded_) out_.round(out, sums, count);
    });
  }

  // Fills an output row with NaN if any entry that targets the row has a source id out of range.
  void Poison() const {
    e_.Typed([&](auto* sources, auto* targets, auto*) {
      using Unsigned = std::make_unsigned_t<std::decay_t<decltype(*sources)>>;
      for (int64_t begin = 0; begin < e_.count; begin += kScanLength) {
        const int64_t end = std::min(begin + kScanLength, e_.count);
        // This loop has no branch, so the compiler checks a vector of indices at a time.
        Unsigned bad = 0;
        for (int64_t k = begin; k < end; ++k) bad |= Unsigned(sources[k]) >= Unsigned(e_.rows);
        for (int64_t k = begin; bad && k < end; ++k) {
          const uint64_t target = targets ? targets[k] : k / (e_.count / e_.segments);
          if (Unsigned(sources[k]) < Unsigned(e_.rows) || target >= uint64_t(e_.segments)) continue;
          // In each of the floating dtypes, a value with every bit set is a NaN.
          for (int64_t outer = 0; outer < p_.outer; ++outer) {
            std::memset(Out(outer, target), 0xff, columns_ * out_.data_bytes);
          }
        }
      }
    });
  }

  int64_t BlockRows(int64_t block) const {
    return std::min(block_rows_, e_.segments - block * block_rows_);
  }
  char* Out(int64_t outer, int64_t row) const {
    return static_cast<char*>(p_.out) + (outer * e_.segments + row) * columns_ * out_.data_bytes;
  }
  char* Partial(int64_t slot, int64_t outer) const {
    return partials_ + (slot * p_.outer + outer) * block_rows_ * columns_ * math_.sum_bytes;
  }

  const SumProblem& p_;
  const Entries& e_;
  const Arithmetic math_, out_, keys_;
  const Extreme* const extreme_;  // null for a sum
  const Threads& threads_;
  const int64_t heads_, columns_, tile_width_;
  const bool rounded_;  // whether the sums are rounded to a narrower dtype for the output

  bool sorted_ = false;  // whether the entries come in the order of their targets
  int64_t block_rows_ = 0;
  std::optional<BlockSort> sort_;
  std::vector<Piece> pieces_;
  std::vector<Merge> merges_;
  int64_t slots_ = 0;
  char* partials_ = nullptr;
};

}  // namespace

void GatherSum(const SumProblem& problem, InstructionSet set, Threads threads) {
  const Entries& entries = problem.entries;
  const int64_t columns = problem.outer * problem.heads * problem.width;
  if (columns == 0 || entries.segments == 0) return;
  const int64_t bytes = (entries.count + entries.segments) * columns * sizeof(float);
  Summation(problem, set, threads.For(bytes)).Run();
}

}  // namespace jaxlayers
