//===- Redo.h - Keeping hidden keys' NaN out of a row ---------------------===//
//
// A product of tiles multiplies each row of V by every query's weight, and zero
// times NaN or infinity is NaN. So one such element spoils its column for the
// whole tile of queries, whether they see its key or not. Scores are hidden by
// selection, which leaves a row's maximum and sum right.
//
// A target therefore looks at one row of each finished tile, before it stores
// anything. Only if that is not finite does it pass the tile's rows to `mend`:
//
//   sum is NaN                                   the row is rightly NaN
//   each such column has a cause that it sees    likewise; this is quick
//   otherwise                                    attend again, a key at a time
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_REDO_H
#define MESHATTN_LIB_TARGET_REDO_H

#include "Target/ForwardSteps.h"

namespace meshattn::kernels {

/// One query of one head, which a single thread attends for again.
class Redo {
public:
  /// The most columns that `mend` takes at once.
  static constexpr int64_t kPieceColumns = 16;

  /// In `head`'s layout a thread holds whole rows. If the keys are split, they
  /// are dealt out in tiles of `tileKeys`, which are whole runs.
  Redo(const ForwardSteps &head, Expr row, Expr tileKeys = {});

  /// Has `lanes` threads share each product, of which this is the i32 `lane`.
  /// `addUp` gives each of them the sum of their shares.
  void share(Expr lane, int64_t lanes, llvm::function_ref<Expr(Expr)> addUp) {
    team = {lane, lanes, addUp};
  }

  /// Some columns of the row: each of `offsets` from the i32 `first` on. They
  /// may lie past its end, unless `isInside`.
  struct Piece {
    Expr first;
    llvm::ArrayRef<int64_t> offsets;
    bool isInside;
  };
  /// If `isDue`, a tile could not hold the row's weights. `mend` then attends
  /// again whatever it is given, and leaves the row's new maximum and sum here.
  struct Recount {
    Expr isDue, max, sum;
  };
  /// What a piece of the accumulator should hold, if it holds `values` and the
  /// row's weights add up to `sum`. The i32 `hint` is the last cause found, to
  /// be tried first for the next piece or row. It starts as -1.
  Exprs mend(const Piece &piece, llvm::ArrayRef<Expr> values, Expr sum,
             Expr &hint, Recount *recount = nullptr) const;
  /// Mends a whole row in memory, and returns the next hint.
  Expr mend(Pointer row, int64_t stride, Expr sum, Expr hint) const;

  /// The piece's accumulator, and then the row's maximum and sum.
  Exprs attend(const Piece &piece) const;

  /// The steps at the row.
  const ForwardSteps steps;

private:
  /// A row of Q, K or V.
  struct Stored {
    Expr load(Expr column, int64_t lanes = 1) const;

    Pointer first;
    /// Null if its elements are neighbours.
    Expr step;
  };
  static Stored rowOf(const ForwardSteps &steps, tile::LoadOp load);

  /// Whether the query may see any key of the run that `key` is in.
  Expr maySee(Expr key) const;
  /// -inf if the key is hidden.
  Expr score(Expr key) const;
  /// Whether each column with a bit in `suspects` has a cause, and the hint.
  Exprs findCauses(const Piece &piece, Expr suspects, Expr hint) const;

  Emitter &emit;
  const ForwardProgram &config;
  /// These are i32.
  Expr query, keyCount, tileKeys;
  struct {
    Expr lane;
    int64_t lanes = 1;
    llvm::function_ref<Expr(Expr)> addUp;
  } team;
};

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_TARGET_REDO_H
