//===- RunRange.h - The part of a tile that some tokens need --------------===//

#ifndef MESHATTN_LIB_TARGET_CPU_RUNRANGE_H
#define MESHATTN_LIB_TARGET_CPU_RUNRANGE_H

#include "Dialect/Tile/Builder/Tiles.h"
#include "Target/Cpu/Vectors.h"

namespace meshattn::kernels::cpu {

/// Leaves out the invisible runs at either end of a tile. Tokens are i64, and
/// count from the tile's first.
struct RunRange {
  /// `classify` takes the first token of each run below `length`.
  static RunRange find(Expr length,
                       llvm::function_ref<TileClass(Expr)> classify) {
    Emitter &emit = length.emitter();
    auto extend = [&](Expr token, const Exprs &known) -> Exprs {
      TileClass pair = classify(token);
      return {select(pair.visible, min(known[0], token), known[0]),
              select(pair.visible, token + kRunLength, known[1]),
              known[2] | (pair.full.to(token.type()) << runOf(token))};
    };
    Exprs found = emit.loop(0, length, kRunLength,
                            {length, emit.i64(0), emit.i64(0)}, extend);
    return {found[0], found[1], found[2]};
  }

  Expr isVisible() const { return end > 0; }
  /// Whether the run of `token` needs no mask.
  Expr isFull(Expr token) const {
    return ((fullRuns >> runOf(token)) & 1) != 0;
  }
  /// The range, widened to whole register blocks.
  Expr blockBegin() const { return begin - begin % RegisterBlock::kColumns; }
  Expr blockEnd() const {
    return ceilDiv(end, RegisterBlock::kColumns) * RegisterBlock::kColumns;
  }

  /// Whole runs. If none is visible, `begin` is the tile's length and `end` 0.
  Expr begin, end;
  /// A bit for each run.
  Expr fullRuns;

private:
  static Expr runOf(Expr token) {
    return token >> llvm::ConstantLog2<kRunLength>();
  }
};

} // namespace meshattn::kernels::cpu

#endif // MESHATTN_LIB_TARGET_CPU_RUNRANGE_H
