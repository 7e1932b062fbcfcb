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

#include "Kernels/Attention/Decode.h"
#include "Target/NonFinite.h"

namespace meshattn::kernels {

/// One query of one head, which a single thread attends for again.
class Redo {
public:
  /// The most columns that `mend` takes at once.
  static constexpr int64_t kPieceColumns = 16;

  /// In `head`'s layout a thread holds whole rows.
  Redo(const ForwardConfig &config, const ForwardHead &head, Expr query);
  /// For the keys of a cache that fall to `split`, in tiles of `tileKeys`.
  Redo(const DecodeConfig &config, const ForwardHead &head, Expr query,
       Expr split, Expr tileKeys);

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

private:
  /// A key's row of K or V.
  struct Stored {
    Expr load(Expr column, int64_t lanes = 1) const;
    Expr scaled(Expr value) const { return scale ? value * *scale : value; }

    Pointer first;
    std::optional<Expr> stride, scale;
  };
  Stored keyRow(Expr key) const;
  Stored valueRow(Expr key) const;
  Stored cached(const CacheTensor &tensor, const CacheTensor &scales,
                Expr key) const;

  /// Whether the query may see any key of the run that `key` is in.
  Expr maySee(Expr key) const;
  /// -inf if the key is hidden.
  Expr score(Expr key) const;
  /// Whether each column with a bit in `suspects` has a cause, and the hint.
  Exprs findCauses(const Piece &piece, Expr suspects, Expr hint) const;
  /// The piece's accumulator, and then the row's maximum and sum.
  Exprs attend(const Piece &piece) const;

  Emitter &emit;
  const ForwardConfig &config;
  const ForwardHead &head;
  /// These are i32.
  Expr query, keyCount;
  /// Null unless the keys are a cache's.
  const DecodeConfig *decode = nullptr;
  Expr split, tileKeys;
};

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_TARGET_REDO_H
