//===- ForwardSteps.h - A forward program, cut at its products ------------===//
//
// A schedule owns the loops, the two products and the movement of rows, and
// runs:
//
//   ForwardSteps head(program, arguments, layout, point);
//   state = head.at(rows).initial();
//   acc = program.accumulates ? rows of head.acc : 0;
//   for each tile of keys that head.classify finds visible:
//     pair = head.at(rows, tags).atKeys(columns);
//     scores = pair.score(dot(q, k), full);
//     decay = pair.raise(state, pair.peak(scores));
//     acc = acc * decay + dot(pair.apply(pair.weigh(state, scores)), v);
//   rows of head.result = head.at(rows).finish(state).output(acc);
//
// It must zero the rows of V that are not `keys.isReal`, and their scales.
// Padded rows of Q and K may hold anything. For hidden rows that hold NaN, see
// Redo.h.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_FORWARDSTEPS_H
#define MESHATTN_LIB_TARGET_FORWARDSTEPS_H

#include "Target/Attention.h"

namespace meshattn::kernels {

struct ForwardProgram : AttentionProgram {
  explicit ForwardProgram(tile::KernelOp op);

  /// A tile's rows and keys, where its sums are, and where Q, K and V are.
  /// Weights pass through `weights` on their way to V, unless that is null.
  struct Layouts {
    int64_t rows, keys;
    mlir::Attribute sums, q, k, v, weights = {};
  };
  /// Fails after a diagnostic if the program is of another form.
  mlir::LogicalResult assignLayouts(const Layouts &layouts) const;

  /// If the cache is quantized, the scales of K and of V.
  llvm::SmallVector<tile::ReadOp> scales;
};

/// A value for each row. Until `total`, `sum` is this thread's share.
struct SoftmaxState {
  Fragment max, sum;

  /// To carry the state through a loop or a branch, as for a Fragment.
  Exprs values() const { return flatten({max, sum}); }
  SoftmaxState with(llvm::ArrayRef<Expr> values) const {
    return {max.with(values), sum.with(values.drop_front(max.rows()))};
  }
};

class ForwardSteps : public AttentionSteps {
public:
  ForwardSteps(const ForwardProgram &program, const Arguments &arguments,
               const Layout &layout, llvm::ArrayRef<Expr> point);

  /// These also emit what depends on nothing else. Without `tags`, those are
  /// read from memory.
  ForwardSteps at(const Coordinates &rows, const TagSource &tags = {}) const;
  ForwardSteps atKeys(const Coordinates &columns) const;
  /// With tags, or with scale number `which`, from where the schedule has them.
  ForwardSteps withTags(const TagSource &tags) const;
  ForwardSteps withScale(unsigned which, const Fragment &scales) const;

  /// The queries of the rows.
  Coordinates queryIndices() const;
  /// Where a load's or a store's row is, for one row or one key.
  Pointer rowOf(const Terms &terms, mlir::Type element, unsigned row = 0) const;

  /// The state before any key: the incoming partial's, or that of empty rows.
  SoftmaxState initial() const;
  /// `full` is an i1 that holds only if `classify` said so of tiles that
  /// contain this one.
  Fragment score(const Fragment &products, Expr full) const;
  /// The greatest score of each row that this thread holds, or `earlier`.
  Fragment peak(const Fragment &scores,
                const std::optional<Fragment> &earlier = {}) const;
  /// These raise the maximum to a peak, or to another state's maximum, and
  /// return what to multiply the accumulator by.
  Fragment raise(SoftmaxState &state, const Fragment &peak) const;
  Fragment raiseTo(SoftmaxState &state, const Fragment &max) const;
  /// Returns the weights of some of a tile's scores, and adds them to `sum`.
  Fragment weigh(SoftmaxState &state, const Fragment &scores) const;
  /// What multiplies V.
  Fragment apply(const Fragment &weights) const;

  /// Adds up the threads' shares.
  SoftmaxState total(const SoftmaxState &state) const;
  /// Writes the rows' statistics, if any i1 `writes` holds, and returns the
  /// steps
  /// that `output` is for.
  ForwardSteps finish(const SoftmaxState &state, Expr writes = {}) const;
  /// What belongs in `result`, still as f32, for some columns of accumulator.
  Fragment output(const Fragment &accumulator) const;

  /// If exponents are fused, the magnitude of a row's maximum past which its
  /// rounding may take the weights out of their type's range.
  std::optional<double> scoreLimit() const;

  using Scope::layout;
  const ForwardProgram &program;
  const Arguments &arguments;
  Exprs point;
  /// As i64. There may be no rows.
  Expr rowCount, kvHead;
  /// Unless it decodes. `acc` is the incoming partial's, if there is one.
  Rows q, acc, result;

private:
  /// The value of `wanted`, given these others.
  Fragment derive(mlir::Value wanted,
                  llvm::ArrayRef<std::pair<mlir::Value, Fragment>> given) const;
  Fragment decay(SoftmaxState &state, const Fragment &max) const;

  mlir::Block &loop;
  tile::DotOp products, mixed;
  tile::ReduceOp peaks, sums;
  tile::StoreOp store;
};

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_TARGET_FORWARDSTEPS_H
