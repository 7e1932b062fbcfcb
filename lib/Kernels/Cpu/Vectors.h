//===- Vectors.h - Arithmetic on the processor's vector registers ---------===//
//
// What LLVM would turn into a library call for each lane is written out here,
// in operations that every vector unit has.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_KERNELS_CPU_VECTORS_H
#define MESHATTN_LIB_KERNELS_CPU_VECTORS_H

#include "Kernels/Common/Tile.h"
#include "meshattn/Kernels/Target.h"

namespace meshattn::kernels::cpu {

bool hasFeature(const Target &target, llvm::StringRef feature);

/// The registers that a matrix product accumulates in: `vectors` vectors of
/// `lanes` rows, by `kColumns` columns. They leave room for one column of the
/// left operand and a broadcast element of the right.
struct RegisterBlock {
  static constexpr int64_t kColumns = 6;
  explicit RegisterBlock(const Target &target);
  int64_t rows() const { return vectors * lanes; }

  int64_t lanes;
  unsigned vectors;
};

/// A thread holds whole rows, one in each lane.
class VectorLayout final : public Layout {
public:
  Expr reduceAcrossThreads(Expr value, Combiner) const override {
    return value;
  }
  Expr leadsRow(Emitter &emit) const override { return emit.boolean(true); }
  bool fusesScale() const override { return false; }
  Expr exp2(Expr x, double factor) const override;
  Expr log(Expr x) const override;
  /// One instruction on x86, where the IEEE maximum takes three.
  Expr maximum(Expr left, Expr right) const override {
    return select(left > right, left, right);
  }
};

/// Transposes n vectors of n lanes, where n is a power of two.
Exprs transpose(Exprs vectors);
/// For n such vectors, one whose lane i is the sum of the lanes of vector i.
Expr sumLanes(Exprs vectors);

/// From f16 or bf16 to f32, with integer operations.
Expr widenByBits(Expr value);
/// From f32 to f16 or bf16, rounding to the nearest and ties to even.
Expr narrowByBits(Expr value, mlir::Type element);

} // namespace meshattn::kernels::cpu

#endif // MESHATTN_LIB_KERNELS_CPU_VECTORS_H
