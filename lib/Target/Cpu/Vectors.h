//===- Vectors.h - Arithmetic on the processor's vector registers ---------===//
//
// What LLVM would turn into a library call for each lane is written out here,
// in operations that every vector unit has.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_CPU_VECTORS_H
#define MESHATTN_LIB_TARGET_CPU_VECTORS_H

#include "Target/Fragment.h"
#include "meshattn/Kernels/Target.h"

namespace meshattn::kernels::cpu {

/// Names a processor that holds bf16 in pairs, but has only x86's baseline
/// instructions, so that any such machine can test that layout.
constexpr llvm::StringLiteral kEmulatedBf16 = "emulated-bf16";

/// The registers that a matrix product accumulates in: `vectors` vectors of
/// `lanes` rows, by `kColumns` columns. They leave room for one column of the
/// left operand and a broadcast element of the right.
struct RegisterBlock {
  static constexpr int64_t kColumns = 6;
  /// For operands that are widened to f32.
  explicit RegisterBlock(const Target &target);
  /// For the fastest product of operands of these types.
  RegisterBlock(const Target &target, mlir::Type left, mlir::Type right);

  /// With at most so many rows, and then as many columns as make 16 vectors of
  /// sums, which hide the latency of either product instruction.
  RegisterBlock withRows(int64_t most) const;

  int64_t rows() const { return vectors * lanes; }
  /// Whether a load or a store of any type can leave out some lanes.
  bool hasMasks() const { return lanes == 16; }
  bool isPaired() const { return wordSteps == 2; }
  /// How many words hold `steps` steps.
  int64_t words(int64_t steps) const {
    return llvm::divideCeilSigned(steps, wordSteps);
  }
  /// The word that holds `step`.
  Expr wordOf(Expr step) const { return isPaired() ? step >> 1 : step; }

  /// Gives values as a product's operands hold them: as f32, or in a paired
  /// block as the i16 bits of a bf16. That rounds an f32, which must be a whole
  /// vector.
  Expr toOperand(Expr values) const;
  /// A word for each lane of `wordSteps` consecutive steps.
  Expr packAcross(llvm::ArrayRef<Expr> steps) const;
  /// The words of a vector whose lanes are consecutive steps. Two i16 make one.
  Expr packAlong(Expr steps) const;
  /// Adds the products of each lane's words to `sums`.
  Expr multiplyAdd(Expr left, Expr right, Expr sums) const {
    return isPaired() ? multiplyPairs(left, right, sums)
                      : fma(left, right, sums);
  }
  /// Likewise for words that hold two bf16, or two i16 if `sums` are integers.
  Expr multiplyPairs(Expr left, Expr right, Expr sums) const;

  int64_t lanes;
  unsigned vectors;
  int64_t columns = kColumns;
  /// The steps of a product that an operand holds in a word of 32 bits: one as
  /// f32, or two as bf16, with the earlier in the low half. Either way a word
  /// moves as an f32.
  int64_t wordSteps = 1;
  /// Without them, pairs are emulated.
  bool hasPairInstructions;
  /// Those for pairs of i16.
  bool hasVnni;
  bool isAmd;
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
  void add(Pointer to, Expr value, Expr contended) const override;
  /// One instruction on x86, where the IEEE maximum takes three.
  Expr maximum(Expr left, Expr right) const override {
    return select(left > right, left, right);
  }
};

/// Whether two addresses do, as an i1.
Expr differ(Pointer left, Pointer right);

/// Transposes n vectors of n lanes, where n is a power of two.
Exprs transpose(Exprs vectors);
/// For n such vectors, one whose lane i is the sum of the lanes of vector i.
Expr sumLanes(Exprs vectors);

} // namespace meshattn::kernels::cpu

#endif // MESHATTN_LIB_TARGET_CPU_VECTORS_H
