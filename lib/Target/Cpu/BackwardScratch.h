//===- BackwardScratch.h - What a backward task keeps in scratch ----------===//
//
// A task holds a few bands of keys and one tile of queries, each as operands
// and with the sums of its gradients. Rows that must add nothing are zeroed on
// the way in, and left out on the way back.
//
// A strip is one register block of keys, which lie across the vector lanes. A
// slab is one register block of a row's elements, likewise; the last may be
// narrower. K is held both ways, since dQ's product sums over keys.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_CPU_BACKWARDSCRATCH_H
#define MESHATTN_LIB_TARGET_CPU_BACKWARDSCRATCH_H

#include "Target/BackwardSteps.h"
#include "Target/Cpu/Panels.h"
#include "Target/Cpu/Scratch.h"
#include "Target/Cpu/Stripes.h"

namespace meshattn::kernels::cpu {

/// Enough steps for dQ's product, and whole strips on every vector unit.
constexpr int64_t kBandKeys = 64;
/// Enough keys to pay for copying each tile of Q and dO.
constexpr int64_t kHeldBands = 8;
/// Whole runs of bounds, and whole register blocks.
constexpr int64_t kTileQueries = 192;
static_assert(kTileQueries % kRunLength == 0 &&
              kTileQueries % RegisterBlock::kColumns == 0);

struct BackwardPlan : ScratchPlan {
  BackwardPlan(const AttentionWork &config, const RegisterBlock &block);

  /// A row of these is a strip's panel: `[element][key]`.
  Region k, v, dk, dv;
  /// A row of this is a band's slabs, each a panel: `[key][element]`.
  Region kSlabs;
  /// A row of these is a query.
  OperandRows q, dout;
  Region shift, delta;
  /// The tile's slabs, each a panel: `[query][element]`.
  Region dq;
  /// One strip's panels: `[query][key]`.
  Region weights, grads;
  /// A row of this is a query's `grads` over a whole band.
  Region bandGrads;
  Region staging;
  /// A row of this is an i64.
  Region cursors;
};

class BackwardScratch : public BackwardPlan {
public:
  BackwardScratch(const AttentionWork &config, const RegisterBlock &block,
                  Pointer base);

  Pointer at(Region region, Operand row = 0) const {
    return region.at(base, row);
  }
  /// Where held key `key` is in a region of strips.
  Pointer strip(Region region, Expr key) const;

  struct Slab {
    /// Of a row's elements.
    Expr first;
    int64_t width;
    /// For panels as tall as the slab is wide, in whole vectors.
    Panels panels;
    /// The slab's panel, in a row of `kSlabs` or in `dq`.
    Pointer of(Pointer slabs, int64_t columns) const {
      return slabs + first * columns;
    }
  };
  void forEachSlab(llvm::function_ref<void(const Slab &)> body) const;

  /// These two also clear the sums.
  void loadBand(const BackwardSteps &head, Expr band, Expr firstKey) const;
  void loadTile(const BackwardSteps &head, const Stripe::Piece &tile) const;
  /// Add the sums to the kernel's outputs.
  void flushBand(const BackwardSteps &head, Expr band, Expr firstKey) const;
  void flushTile(const BackwardSteps &head, const Stripe::Piece &tile) const;

  /// Count the rows that have been prefetched, so that they arrive a few lines
  /// at a time, whichever strips are visible.
  enum Cursor : uint8_t { kQueries, kKeys, kCursorCount };
  void rewind(Cursor cursor) const;
  /// Calls `body` with the next number, if that is below `end`.
  void advance(Cursor cursor, int64_t end,
               llvm::function_ref<void(Expr)> body) const;

  Panels panels;

private:
  const AttentionWork &config;
  Emitter &emit;
  RegisterBlock block;
  Pointer base;
};

} // namespace meshattn::kernels::cpu

#endif // MESHATTN_LIB_TARGET_CPU_BACKWARDSCRATCH_H
