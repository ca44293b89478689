// Cuts a segment-sum into pieces, sums them in parallel and merges them in a fixed order.
//
// The output is divided into blocks of rows. A piece adds some of the data, in its original order,
// into the sums of one block. A block with much to add has several pieces, each with partial sums
// of its own, so that a hot row spreads over the cores.
#include "segment_sum.h"

#include <algorithm>
#include <cstring>
#include <optional>
#include <vector>

#include "block_sort.h"
#include "memory.h"

namespace jaxlayers {
namespace {

// These constants, and no property of the machine, fix the order of the sums.
constexpr int64_t kTileWidth = 2048;           // wider rows are summed a tile of columns at a time
constexpr int64_t kBlockBytes = 128 << 10;     // sums that stay in a core's own cache
constexpr int64_t kStreamedBytes = 512 << 10;  // a table up to this size is one block
constexpr int64_t kMaxBlocks = 2048;           // more would leave the sort's runs too short
constexpr int64_t kNarrowBytes = 32;           // rows that share cache lines are read in order
constexpr int64_t kPieces = 64;                // enough to keep a large machine busy
constexpr int64_t kMinPieceBytes = 256 << 10;  // less is not worth a merge
constexpr int64_t kMaxPieceRows = 1 << 20;     // keeps float32 sums far from where they stall

constexpr int64_t kBytesPerThread = 1 << 20;  // less is done before a thread has woken
constexpr int64_t kMergeWidth = 4096;

int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

struct Piece {
  int64_t batch, block;
  int64_t begin, end;  // rows of the data when streaming, chunks when sorted
  int64_t slot;        // which partial sums are its own, or kWhole for a block's only piece
};
constexpr int64_t kWhole = -1;

// A block whose pieces have the slots [begin, end).
struct Merge {
  int64_t batch, block;
  int64_t begin, end;
};

class Summation {
 public:
  Summation(const Problem& problem, const Arithmetic& arithmetic, const Threads& threads)
      : p_(problem),
        math_(arithmetic),
        threads_(threads),
        out_bytes_(p_.rounded ? math_.data_bytes : math_.sum_bytes),
        tile_width_(std::min(p_.width, kTileWidth)) {}

  void Run() {
    AdviseHugePages(p_.out, p_.batch * p_.outer * p_.segments * p_.width * out_bytes_);
    if (ShouldStream()) {
      PlanStreamed();
    } else {
      PlanSorted();
    }
    const Scratch partials(slots_ * p_.outer * block_rows_ * p_.width * math_.sum_bytes);
    partials_ = partials.get();
    SumPieces();
    MergePieces();
  }

 private:
  bool ShouldStream() const {
    if (p_.wide_ids || p_.segments > INT32_MAX) return false;
    const bool fits = p_.segments * tile_width_ * math_.sum_bytes <= kStreamedBytes;
    const bool narrow = p_.width * math_.data_bytes <= kNarrowBytes;
    return fits || (narrow && p_.count >= 2 * p_.segments);
  }

  // One block, no sort: each piece is a stretch of the data.
  void PlanStreamed() {
    block_rows_ = p_.segments;
    // Partial sums cost a pass to clear and a pass to merge, so each must take many rows for each
    // of its own. The first split gains most, and is made sooner.
    const int64_t repeats = p_.count / p_.segments;
    const int64_t worthwhile = std::min({std::max<int64_t>(repeats / 32, repeats >= 8 ? 2 : 1),
                                         p_.count * p_.width * math_.data_bytes / kMinPieceBytes,
                                         kPieces / (p_.batch * p_.outer)});
    int64_t pieces = 1;
    while (2 * pieces <= worthwhile) pieces *= 2;
    pieces = std::max(pieces, p_.count / std::max(kMaxPieceRows, 32 * p_.segments));

    const int64_t length = CeilDiv(p_.count, pieces);
    std::vector<int64_t> cuts;
    for (int64_t cut = 0; cut < p_.count; cut += length) cuts.push_back(cut);
    cuts.push_back(p_.count);
    for (int64_t batch = 0; batch < p_.batch; ++batch) AddBlock(batch, 0, cuts);
  }

  // Blocks that fit the cache: each piece gathers its rows from all over the data.
  void PlanSorted() {
    int shift = 0;
    while (shift < BlockSort::kBits &&
           ((tile_width_ * math_.sum_bytes << (shift + 1)) <= kBlockBytes ||
            p_.segments >> shift > kMaxBlocks)) {
      ++shift;
    }
    block_rows_ = std::min(int64_t{1} << shift, p_.segments);
    sort_.emplace(p_, shift, threads_);

    const int64_t share = p_.batch * p_.outer * p_.count / kPieces;
    const int64_t length = std::max(32 * block_rows_, std::min(share, kMaxPieceRows));
    std::vector<int64_t> cuts;
    for (int64_t batch = 0; batch < p_.batch; ++batch) {
      for (int64_t block = 0; block < sort_->blocks(); ++block) {
        cuts.assign(1, 0);
        int64_t rows = 0;
        for (int64_t chunk = 0; chunk < sort_->chunks(); ++chunk) {
          if (rows >= length) {
            cuts.push_back(chunk);
            rows = 0;
          }
          rows += sort_->RunLength(batch, block, chunk);
        }
        cuts.push_back(sort_->chunks());
        AddBlock(batch, block, cuts);
      }
    }
  }

  void AddBlock(int64_t batch, int64_t block, const std::vector<int64_t>& cuts) {
    const int64_t count = cuts.size() - 1;
    if (count > 1) merges_.push_back({batch, block, slots_, slots_ + count});
    for (int64_t i = 0; i < count; ++i) {
      pieces_.push_back({batch, block, cuts[i], cuts[i + 1], count > 1 ? slots_++ : kWhole});
    }
  }

  void SumPieces() const {
    const int64_t tiles = CeilDiv(p_.width, tile_width_);
    const int64_t tasks = pieces_.size() * p_.outer * tiles;
    const bool some_whole = static_cast<int64_t>(pieces_.size()) > slots_;
    const int64_t block_bytes = CeilDiv(block_rows_ * tile_width_ * math_.sum_bytes, 64) * 64;
    const int64_t buffer_bytes = p_.rounded && some_whole ? block_bytes : 0;
    const Scratch buffers(std::min(threads_.count, tasks) * buffer_bytes);
    ParallelFor(threads_, tasks, [&](int64_t task, int64_t worker) {
      SumPiece(pieces_[task / tiles / p_.outer], task / tiles % p_.outer,
               task % tiles * tile_width_, buffers.get() + worker * buffer_bytes);
    });
  }

  void SumPiece(const Piece& piece, int64_t outer, int64_t column, char* buffer) const {
    const int64_t rows = BlockRows(piece.block);
    const int64_t width = std::min(tile_width_, p_.width - column);
    const int64_t first = (piece.batch * p_.outer + outer) * p_.count + (sort_ ? 0 : piece.begin);
    const char* data =
        static_cast<const char*>(p_.data) + (first * p_.width + column) * math_.data_bytes;
    char* out = Out(piece.batch, outer, piece.block) + column * out_bytes_;

    const bool buffered = piece.slot == kWhole && p_.rounded;
    char* sums = buffered ? buffer : out;
    if (piece.slot != kWhole) sums = Partial(piece.slot, outer) + column * math_.sum_bytes;
    const Tile tile{data, p_.width, sums, buffered ? width : p_.width, width};

    // Rows as wide as the output's lie end to end, and pass as one.
    const int64_t spans = width == p_.width ? 1 : rows;
    const int64_t span = rows * width / spans;
    const int64_t sums_step = tile.sums_stride * math_.sum_bytes;
    for (int64_t i = 0; i < spans; ++i)
      std::memset(sums + i * sums_step, 0, span * math_.sum_bytes);

    if (sort_) {
      sort_->ForMoves(piece.batch, piece.block, piece.begin, piece.end,
                      [&](const Move* moves, int64_t n) { math_.add_by_move(tile, moves, n); });
    } else {
      const int32_t* ids = static_cast<const int32_t*>(p_.ids) + piece.batch * p_.count;
      math_.add_by_id(tile, ids + piece.begin, piece.end - piece.begin, rows);
    }

    for (int64_t i = 0; buffered && i < spans; ++i) {
      math_.round(out + i * p_.width * out_bytes_, sums + i * sums_step, span);
    }
  }

  void MergePieces() const {
    const int64_t spans = CeilDiv(block_rows_ * p_.width, kMergeWidth);
    ParallelFor(threads_, merges_.size() * p_.outer * spans, [&](int64_t task, int64_t) {
      const Merge& merge = merges_[task / spans / p_.outer];
      const int64_t outer = task / spans % p_.outer;
      const int64_t first = task % spans * kMergeWidth;
      const int64_t count = std::min(kMergeWidth, BlockRows(merge.block) * p_.width - first);
      if (count <= 0) return;

      char* sums = Partial(merge.begin, outer) + first * math_.sum_bytes;
      for (int64_t slot = merge.begin + 1; slot < merge.end; ++slot) {
        math_.add_sums(sums, Partial(slot, outer) + first * math_.sum_bytes, count);
      }
      char* out = Out(merge.batch, outer, merge.block) + first * out_bytes_;
      if (p_.rounded) {
        math_.round(out, sums, count);
      } else {
        std::memcpy(out, sums, count * out_bytes_);
      }
    });
  }

  int64_t BlockRows(int64_t block) const {
    return std::min(block_rows_, p_.segments - block * block_rows_);
  }
  char* Out(int64_t batch, int64_t outer, int64_t block) const {
    const int64_t row = (batch * p_.outer + outer) * p_.segments + block * block_rows_;
    return static_cast<char*>(p_.out) + row * p_.width * out_bytes_;
  }
  char* Partial(int64_t slot, int64_t outer) const {
    return partials_ + (slot * p_.outer + outer) * block_rows_ * p_.width * math_.sum_bytes;
  }

  const Problem& p_;
  const Arithmetic& math_;
  const Threads& threads_;
  const int64_t out_bytes_, tile_width_;

  int64_t block_rows_ = 0;
  std::optional<BlockSort> sort_;
  std::vector<Piece> pieces_;
  std::vector<Merge> merges_;
  int64_t slots_ = 0;
  char* partials_ = nullptr;
};

}  // namespace

void SegmentSum(const Problem& problem, const Arithmetic& arithmetic, Threads threads) {
  const int64_t columns = problem.batch * problem.outer * problem.width;
  if (columns == 0 || problem.segments == 0) return;
  if (problem.count == 0) {
    const int64_t out_bytes = problem.rounded ? arithmetic.data_bytes : arithmetic.sum_bytes;
    std::memset(problem.out, 0, columns * problem.segments * out_bytes);
    return;
  }
  const int64_t bytes = (problem.count + problem.segments) * columns * arithmetic.sum_bytes;
  threads.count = std::max<int64_t>(1, std::min<int64_t>(threads.count, bytes / kBytesPerThread));
  Summation(problem, arithmetic, threads).Run();
}

}  // namespace jaxlayers
