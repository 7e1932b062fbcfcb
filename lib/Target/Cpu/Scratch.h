//===- Scratch.h - Laying out a task's private memory ---------------------===//

#ifndef MESHATTN_LIB_TARGET_CPU_SCRATCH_H
#define MESHATTN_LIB_TARGET_CPU_SCRATCH_H

#include "Target/Cpu/Vectors.h"
#include "meshattn/Dialect/Tile/IR/Tile.h"
#include "meshattn/Kernels/Kernel.h"

namespace meshattn::kernels::cpu {

/// A matrix in scratch, whose place and row stride count floats.
struct Region {
  int64_t offset, stride;

  Pointer at(Pointer scratch, Operand row = 0) const {
    Emitter &emit = scratch.address.emitter();
    return scratch + offset + row.as(emit, emit.getI64Type()) * stride;
  }
};

/// Rows that `Panels::operand` lays out, as the right operand of a product
/// whose steps go `along` a row, or `across` the rows. Unless the block is
/// paired, the two are one region.
struct OperandRows {
  Region along, across;
};

/// Hands out regions, each of which starts a cache line.
class ScratchPlan {
public:
  explicit ScratchPlan(const RegisterBlock &block) : block(block) {}

  Resources resources() const {
    return {1, static_cast<unsigned>(floats * sizeof(float))};
  }

  /// The layouts of a product's sums, with `side` across the lanes, and of its
  /// operands.
  mlir::Attribute sumsAlong(mlir::MLIRContext *context, tile::Side side) const {
    return tile::LanesAttr::get(context, side, block.lanes);
  }
  mlir::Attribute operandsIn(mlir::MLIRContext *context,
                             tile::Form form) const {
    mlir::Builder types(context);
    return tile::ScratchAttr::get(context, form,
                                  block.isPaired() ? types.getBF16Type()
                                                   : types.getF32Type());
  }

protected:
  Region take(int64_t rows, int64_t stride) {
    Region region{floats, stride};
    floats += llvm::alignToPowerOf2(rows * stride, kLineFloats);
    return region;
  }
  /// An odd number of cache lines spreads a column over all the cache's sets.
  Region takeRows(int64_t rows, int64_t size) {
    return take(rows,
                (llvm::divideCeilSigned(size, kLineFloats) | 1) * kLineFloats);
  }
  OperandRows takeOperandRows(int64_t rows, int64_t size) {
    Region along = takeRows(rows, block.words(size));
    return {along,
            block.isPaired() ? takeRows(block.words(rows), size) : along};
  }
  /// A row of the region is a panel of `size` columns.
  Region takePanels(int64_t tokens, int64_t size) {
    return take(tokens / block.rows(), wholeVectors(size) * block.rows());
  }
  int64_t wholeVectors(int64_t size) const {
    return llvm::divideCeilSigned(size, block.lanes) * block.lanes;
  }

private:
  static constexpr int64_t kLineFloats = 16;

  RegisterBlock block;
  int64_t floats = 0;
};

} // namespace meshattn::kernels::cpu

#endif // MESHATTN_LIB_TARGET_CPU_SCRATCH_H
