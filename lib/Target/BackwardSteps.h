//===- BackwardSteps.h - A backward program, cut at its products ----------===//
//
// A schedule owns the loops, the five products and the movement of rows, and
// runs:
//
//   BackwardSteps group(program, arguments, layout, batch, kvHead);
//   for each head h from group.firstHead up to group.endHead:
//     head = group.ofHead(h);
//     for each pair of tiles that head.classify finds visible:
//       terms = head.terms(rows);
//       pair = head.weigh(rows, tags, dot(q, k), terms.shift, full);
//       grads = pair.differentiate(rows, dot(dout, v), terms.delta);
//       dv += dot(transpose(grads.weights), dout);
//       dk += dot(transpose(grads.products), q);
//       rows of head.dq() += head.queryGrads(dot(grads.products, k));
//   rows of group.dk() += group.keyGrads(dk), and of group.dv() += dv;
//
// One that computes the transposed scores passes `Fragment::transposed`, which
// emits nothing. It must zero each row of K and V that is not `keys.isReal`,
// and each of Q and dO that is not `lendsRows`, and `capNonFinite` in its K and
// V.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_BACKWARDSTEPS_H
#define MESHATTN_LIB_TARGET_BACKWARDSTEPS_H

#include "Target/Attention.h"

namespace meshattn::kernels {

struct BackwardProgram : AttentionProgram {
  explicit BackwardProgram(tile::KernelOp op);

  /// A tile's queries and keys, where the products' results are, and where the
  /// loads are. The weights and their scores' gradients pass through `staged`
  /// on their way to dQ, and to dK and dV too unless it `holdsKeys`.
  struct Layouts {
    int64_t queries, keys;
    mlir::Attribute scores, dk, dv, dq, q, dout, kv, staged;
    bool holdsKeys;
  };
  /// Fails after a diagnostic if the program is of another form.
  mlir::LogicalResult assignLayouts(const Layouts &layouts) const;

  /// Whether each key has a further sum over its pairs, to add to `keySums`.
  bool sumsKeyTerms;
};

class BackwardSteps : public AttentionSteps {
public:
  /// All indices are local, as i32 or i64.
  BackwardSteps(const BackwardProgram &program, const Arguments &arguments,
                const Layout &layout, Expr batch, Expr kvHead);
  /// What follows `Rows dv()` needs a head.
  BackwardSteps ofHead(Expr head) const;

  Rows dk() const { return rowsOf(program.stores[1]); }
  Rows dv() const { return rowsOf(program.stores[2]); }
  Fragment keyGrads(const Fragment &sums) const;
  /// The query heads, as i64. There may be none, with `endHead` the lesser.
  Expr firstHead, endHead;

  Rows q, dout;
  Rows dq() const { return rowsOf(program.stores[0]); }
  Pointer keySums() const;

  /// The two f32 that the steps need of each query, and two i1: whether its
  /// rows of Q and dO are loaded, and whether its row of dQ is added to.
  struct QueryTerms {
    Fragment shift, delta, lendsRows, contributes;
  };
  QueryTerms terms(const Coordinates &rows) const;

  /// From products of queries and keys. `full` is an i1 that holds only if
  /// `classify` said so of tiles that contain this one.
  BackwardSteps weigh(const Coordinates &rows, const TagSource &tags,
                      const Fragment &products, const Fragment &shift,
                      Expr full) const;
  struct Gradients {
    /// The left factors of dV, and of dK and dQ.
    Fragment weights, products;
    /// Empty, unless the program `sumsKeyTerms`.
    Fragment keyTerms;
  };
  /// For the steps that `weigh` gave. `weightGrads` are the products of dO and
  /// V.
  Gradients differentiate(const Coordinates &rows, const Fragment &weightGrads,
                          const Fragment &delta);
  Fragment queryGrads(const Fragment &products) const;

private:
  Rows rowsOf(tile::StoreOp store) const;

  const BackwardProgram &program;
  mlir::Block &loop;
  /// The map that gives `QueryTerms`.
  mlir::Operation *ofQueries;
};

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_TARGET_BACKWARDSTEPS_H
