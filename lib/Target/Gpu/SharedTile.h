//===- SharedTile.h - Rows of a tensor in swizzled shared memory ----------===//
//
// A row takes a whole number of 128-byte lines, each of eight 16-byte chunks,
// and chunk c of row r is stored at place c ^ (r % 8):
//
//   row 0   0 1 2 3 4 5 6 7      A copy moves a line at a time, and ldmatrix
//   row 1   1 0 3 2 5 4 7 6      one chunk of eight rows. Either way each of
//   row 2   2 3 0 1 6 7 4 5      the 32 banks is used once.
//
// Whatever a line holds past the end of a row is zero. In a narrow tile, two or
// four rows share a line, and r counts lines.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_GPU_SHAREDTILE_H
#define MESHATTN_LIB_TARGET_GPU_SHAREDTILE_H

#include "Target/Scope.h"

namespace meshattn::kernels::gpu {

constexpr int64_t kLineBytes = 128, kChunkBytes = 16;

inline int64_t bytesOf(mlir::Type element) {
  return element.getIntOrFloatBitWidth() / 8;
}

/// The threads of a block, which move a tile together.
struct Team {
  /// This one, as an i32.
  Expr thread;
  int64_t size;
};

class SharedTile {
public:
  /// `start` is aligned to a line, and a row has `width` elements.
  SharedTile(Pointer start, mlir::Type element, int64_t rows, int64_t width);

  /// A tile whose rows are a power of two of bytes, at least 32, and take no
  /// more room than that.
  static SharedTile narrow(Pointer start, mlir::Type element, int64_t rows,
                           int64_t width);

  /// The bytes from one row to the next.
  static int64_t pitchOf(mlir::Type element, int64_t width);

  /// The same bytes, as rows of a wider type.
  SharedTile as(mlir::Type element) const;

  mlir::Type element() const { return elementType; }
  int64_t rows() const { return rowCount; }
  int64_t width() const { return rowWidth; }

  /// A thread's own place in a tile. Its accesses are at fixed distances from
  /// there, which cost an immediate offset and at most one exclusive or.
  struct Place {
    Expr offset;
  };
  Place place(Expr row, Expr column) const;
  /// `rows` is a multiple of 8, and `columns` shares no bit with the place's
  /// column.
  Pointer at(Place place, int64_t rows = 0, int64_t columns = 0) const;

  /// Starts to copy in the rows from token `first` on. If the i1 `padded`
  /// holds, rows that are not real become zero; otherwise all must be real.
  /// They have arrived after `awaitCopies`.
  void fetch(Team team, const Rows &source, const Tokens &tokens, Expr first,
             Expr padded) const;
  /// A row in global memory. It becomes zero unless the i1 `isReal` holds.
  struct Source {
    Pointer first;
    Expr isReal;
  };
  /// Likewise for rows that lie anywhere. With a `stride` between their
  /// elements, an i64, they need no alignment.
  void gather(Team team, llvm::function_ref<Source(Expr row)> source,
              std::optional<Expr> stride = std::nullopt) const;
  /// Zeroes the rows for which `holds` gives a true i1.
  void clear(Team team, llvm::function_ref<Expr(Expr row)> holds) const;
  /// Copies out the rows of the tokens from `first` up to `end`.
  void write(Team team, const Rows &target, Expr first, Expr end) const;

private:
  struct Share;
  Share shareOf(Team team) const;
  void fetchRow(const Share &share, Expr row, const Source &source,
                std::optional<Expr> stride) const;
  void fetchChunk(Pointer target, Pointer row, Expr column, Expr present,
                  std::optional<Expr> stride = std::nullopt) const;

  Pointer start;
  mlir::Type elementType;
  int64_t rowCount, rowWidth;
  int64_t elementBytes, pitch;
  /// Whether rows in global memory are aligned for 16-byte accesses.
  bool isWide;
};

/// Starts to copy a chunk into shared memory. With a `count`, it reads only so
/// many elements, and the rest become zero.
void startCopy(Pointer target, Pointer source, std::optional<Expr> count);
/// Likewise for one word, which becomes zero unless the i1 `present` holds.
void startWordCopy(Pointer target, Pointer source, Expr present);
/// Makes one group of the copies that this thread has started since the last.
void commitCopies(Emitter &emit);
/// Waits for all but the last `pending` of this thread's groups.
void awaitOwnCopies(Emitter &emit, int64_t pending);
/// Waits for every thread's copies, and for every thread.
void awaitCopies(Emitter &emit);

} // namespace meshattn::kernels::gpu

#endif // MESHATTN_LIB_TARGET_GPU_SHAREDTILE_H
