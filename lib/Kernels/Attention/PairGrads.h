//===- PairGrads.h - The backward pass on one query and one key -----------===//
//
// BackwardHead's steps on tiles of one element, for kernels whose threads each
// own what they add to. They mean exactly what the fused kernel does, and also
// take the rows that it leaves out.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_KERNELS_ATTENTION_PAIRGRADS_H
#define MESHATTN_LIB_KERNELS_ATTENTION_PAIRGRADS_H

#include "Kernels/Attention/Backward.h"
#include "Kernels/Parallel.h"

namespace meshattn::kernels {

/// `exp(score - max)`, which is at most 1, and is 1 even if both are -inf.
Expr relativeWeight(const Layout &layout, Expr score, Expr max);

/// A row's greatest score, the sum of its weights relative to that, and the
/// mean under them of the products of dO and V. As f32.
struct RowTotals {
  Expr max, sum, mean;

  /// Of no keys.
  static RowTotals empty(Emitter &emit);
  /// Where the parameter `totals` has those of a query in part number `part`.
  static Pointer place(const BackwardHead &head, Expr query, Operand part = 0);
  static RowTotals load(Pointer place);
  void store(Pointer place) const;

  /// Of these keys and the others. The sum and the mean keep their type.
  RowTotals join(const Layout &layout, const RowTotals &other) const;

  Exprs values() const { return {max, sum, mean}; }
  static RowTotals of(llvm::ArrayRef<Expr> values) {
    return {values[0], values[1], values[2]};
  }
};

struct PairConfig : BackwardConfig {
  static PairConfig of(auto op) {
    return {BackwardConfig::of(op), op.getSinks()};
  }
  bool sinks = false;
};

/// A kernel that takes the inputs and scalars of `backward`.
class BackwardPass : public ParallelKernel {
public:
  std::string name() const final;

protected:
  /// An item may be a long sum, so a CPU task takes only `taskItems`.
  BackwardPass(llvm::StringRef kind, PairConfig config, int64_t taskItems)
      : ParallelKernel(kTaskBytes / taskItems), config(std::move(config)),
        kind(kind) {}

  /// The parameters of a kernel that calls `rowOf`.
  std::vector<Parameter> withTotals(llvm::ArrayRef<Parameter> own) const;

  /// A weight is `exp(score - max) / sum`. `sum` is 0 if the row adds nothing.
  struct Row {
    Expr query, max, sum, delta;
  };
  Row rowOf(const BackwardHead &head, Expr query) const;

  /// Of a query and a key, and of its cotangent and the key's value.
  Expr product(const BackwardHead &head, const Span &span, Expr query,
               Expr key) const;
  Expr weightGrad(const BackwardHead &head, const Span &span, Expr query,
                  Expr key) const;

  /// As f32.
  struct PairGrads {
    /// After dropout.
    Expr weight;
    /// Of the product of the query and the key, of the bias, and of the slope.
    Expr product, bias, slope;
  };
  /// All are exactly 0 for a pair that has no weight, whatever its rows hold.
  PairGrads gradsOf(const BackwardHead &head, const Span &span, const Row &row,
                    Expr key) const;

  PairConfig config;

private:
  llvm::StringRef kind;
};

/// Adds f32 `terms` to as many elements of any float type.
void addTo(Pointer sums, Expr terms);

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_ATTENTION_PAIRGRADS_H
