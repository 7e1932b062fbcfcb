//===- MatmulTask.h - What the CPU's two ways to a product share ----------===//
//
// Matrices move a vector at a time. One that hangs over an edge is masked, or
// goes through scratch an element at a time, as does one whose elements are not
// neighbours. So the arithmetic sees only whole vectors, padded with zeros.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_CPU_MATMULTASK_H
#define MESHATTN_LIB_TARGET_CPU_MATMULTASK_H

#include "Target/Cpu/Panels.h"
#include "Target/Product.h"

namespace meshattn::kernels::cpu {

/// For many rows: the most that a tile has, its usual columns, and the words of
/// depth that are packed at once.
constexpr int64_t kTileRows = 1056, kTileColumns = 256, kSlabWords = 256;
/// A tile is this wide only with few rows, or with a fraction of a slab.
constexpr int64_t kWidestTile = 2048;
/// Few rows of so many words stay in the L1 cache.
constexpr int64_t kFewRowsWords = 1024;

constexpr int64_t kStripRows = RegisterBlock::kColumns;
/// Whole strips, and whole vectors.
constexpr int64_t kBandRows = 48;

inline Expr roundUp(Expr size, int64_t unit) {
  return ceilDiv(size, unit) * unit;
}

struct MatmulScratch : ScratchPlan {
  MatmulScratch(MatmulWorkAttr work, const RegisterBlock &block);

  Region edge, ahead{}, a{}, b{}, sums{};
};

/// A matrix, and how much of it exists.
struct Bounded : Matrix {
  Bounded transposed() const { return {Matrix::transposed(), columns, rows}; }

  Expr rows, columns;
};

class MatmulTask {
public:
  MatmulTask(MatmulWorkAttr work, const MatmulTile &tile,
             const RegisterBlock &block, const MatmulScratch &scratch,
             Pointer base)
      : emit(tile.rows.emitter()), work(work), tile(tile), block(block),
        scratch(scratch), base(base), panels(block, base, 0) {}

protected:
  /// Gives a piece's row of this number.
  using Piece = llvm::function_ref<Expr(int64_t)>;

  /// `width` elements of a row. Those that do not exist are zeros.
  Expr loadEdge(const Bounded &from, Expr row, Expr column,
                int64_t width) const;
  /// Covers `from` with pieces of `height` by `width`, and gives `body` the
  /// corner of each. `together` whole ones share a turn of the loop.
  void forEachPiece(const Bounded &from, int64_t height, int64_t width,
                    int64_t together,
                    llvm::function_ref<void(Expr, Expr, Piece)> body) const;
  /// Makes each row of `from` a row of words in `scratch.a`.
  void copyRows(const Bounded &from) const;
  /// Sums as `out` holds them.
  Expr rounded(Expr sums) const;
  void writeOut(const Bounded &out, Pointer sums, int64_t stride) const;

  Emitter &emit;
  MatmulWorkAttr work;
  const MatmulTile &tile;
  RegisterBlock block;
  const MatmulScratch &scratch;
  Pointer base;
  Panels panels;

private:
  void storeEdge(const Bounded &to, Expr row, Expr column, Expr values) const;
};

void multiplyPacked(const MatmulTask &task);
void multiplyFewRows(const MatmulTask &task);

} // namespace meshattn::kernels::cpu

#endif // MESHATTN_LIB_TARGET_CPU_MATMULTASK_H
