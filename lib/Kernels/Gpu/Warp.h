//===- Warp.h - A warp's tiles and its two matrix products ----------------===//
//
// A warp owns some rows of the block's tile, and holds them as mma.sync holds
// its accumulator. Each 8 x 8 square is spread over the lanes like this:
//
//   column   0 1   2 3   4 5   6 7
//   row 0    l0    l1    l2    l3
//   row 1    l4    l5    l6    l7
//   ...
//   row 7    l28   l29   l30   l31
//
// The left operand of mma.sync has the same layout, so weights go from the
// softmax to the second product without leaving their registers. f32 keeps the
// layout and multiplies with FMAs, as tensor cores would round its operands.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_KERNELS_GPU_WARP_H
#define MESHATTN_LIB_KERNELS_GPU_WARP_H

#include "Kernels/Gpu/SharedTile.h"

namespace meshattn::kernels::gpu {

/// The GPU's arithmetic, for a thread that holds whole rows.
class ThreadLayout : public Layout {
public:
  Expr reduceAcrossThreads(Expr value, Combiner) const override {
    return value;
  }
  Expr leadsRow(Emitter &emit) const override { return emit.boolean(true); }
  bool fusesScale() const override { return false; }
  Expr exp2(Expr x, double factor) const override;
  Expr log(Expr x) const override;
  Expr reciprocal(Expr x) const override;
};

class Warp final : public ThreadLayout {
public:
  /// Each warp has `rows` rows, a multiple of 16, and multiplies `type`.
  Warp(Expr thread, int64_t rows, mlir::Type type);

  /// This thread's rows, if the block's first is `first`.
  Coordinates rows(Expr first) const;
  /// This thread's columns among `width`, a multiple of 8.
  Coordinates columns(int64_t width) const;

  /// A tile of `width` columns, rounded up to what the products take.
  Tile zeros(int64_t width) const;
  /// `queries * transpose(keys)`.
  Tile dot(const SharedTile &queries, const SharedTile &keys) const;
  /// `accumulator * correction`. Once the rows' maxima have settled, every
  /// correction is 1 and this takes only a vote.
  Tile rescale(const Tile &accumulator, const Tile &correction) const;
  /// `accumulator + weights * values`.
  Tile accumulate(const Tile &accumulator, const Tile &weights,
                  const SharedTile &values) const;

  /// Rounds a tile to the type of `target` and stores it there.
  void stage(const Tile &tile, const SharedTile &target) const;
  /// Move a tile between registers and dense f32 rows of `width`. The block's
  /// rows are the tokens from `first` on; those from `end` on do not exist.
  Tile load(const Rows &source, int64_t width, Expr first, Expr end) const;
  void store(const Tile &tile, const Rows &target, int64_t width, Expr first,
             Expr end) const;

  Expr reduceAcrossThreads(Expr value, Combiner combine) const override;
  Expr leadsRow(Emitter &) const override { return (lane & 3) == 0; }
  bool fusesScale() const override { return usesTensorCores(); }

private:
  bool usesTensorCores() const { return !type.isF32(); }
  /// Where this thread's first value is.
  Expr row() const { return firstRow + (lane >> 2); }
  Expr column() const { return (lane & 3) * 2; }

  Tile dotOnTensorCores(const SharedTile &queries,
                        const SharedTile &keys) const;
  Tile addOnTensorCores(const Tile &accumulator, const Tile &weights,
                        const SharedTile &values) const;
  Tile dotWithFmas(const SharedTile &queries, const SharedTile &keys) const;
  Tile weighWithFmas(const Tile &weights, const SharedTile &values,
                     int64_t firstColumn, int64_t width) const;

  Emitter &emit;
  Expr lane, firstRow;
  int64_t rowCount;
  mlir::Type type;
};

} // namespace meshattn::kernels::gpu

#endif // MESHATTN_LIB_KERNELS_GPU_WARP_H
