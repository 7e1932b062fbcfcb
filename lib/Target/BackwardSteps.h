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
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/SCF/IR/SCF.h"

namespace meshattn::kernels {

struct BackwardProgram : AttentionProgram {
  using AttentionProgram::AttentionProgram;

  /// The products, in the program's order.
  enum Product : uint8_t { kScores, kWeightGrads, kDv, kDk, kDq };

  /// A tile's queries and keys, where the products' results are, and where the
  /// loads are. The weights and their scores' gradients pass through `staged`
  /// on their way to dQ, and to dK and dV too unless it `holdsKeys`.
  struct Layouts {
    int64_t queries, keys;
    mlir::Attribute scores, dk, dv, dq, q, dout, kv, staged;
    bool holdsKeys, mayFinalize = false;
  };
  /// Fails after a diagnostic if the program is of another form.
  mlir::LogicalResult assignLayouts(const Layouts &layouts) const {
    std::string store = writes ? "store" : "store.adds";
    std::string outline =
        "grid batch kv_heads{for keys{load.finite k %0;load.finite v %0;for 0 "
        "0{for_visible %0 %1 %2( 0)?{"
        "load q %0;load dout %0;dot.right_transposed load "
        "load;dot.right_transposed load load;(add;)*"
        "dot.left_transposed load %3;dot.left_transposed load %2;dot "
        "load;store.adds dq %0;"
        "(reduce.sum %4;)? dot dot( reduce)?}(add;)?}" +
        store + " dk %0;" + store + " dv %0;}}";
    auto isRight = [&] {
      return terms && terms->getNumResults() == 4 &&
             loads[3].getMask() == q.getMask() &&
             passing->getBlock()->getOps<tile::AddOp>().empty() != sumsKeyTerms;
    };
    if (failed(require("backward", outline, isRight)))
      return mlir::failure();
    if (finalizes && !layouts.mayFinalize)
      return op->emitOpError("has 'finalizes', which only a CPU takes");
    assign(layouts.queries, layouts.keys, layouts.scores,
           {{q, layouts.q},
            {loads.back(), layouts.dout},
            {k, layouts.kv},
            {v, layouts.kv},
            {dots[kDv], layouts.dv},
            {dots[kDk], layouts.dk},
            {dots[kDq], layouts.dq}});
    for (auto dot : llvm::drop_begin(dots, layouts.holdsKeys ? kDq : kDv))
      tile::convertLayout(dot.getLeftMutable(), layouts.staged);
    return mlir::success();
  }

  /// Whether all that it does with the products of dO and V is to subtract
  /// delta, so that a schedule may start their sums from there instead.
  bool onlySubtractsDelta() const {
    auto onlyUse = [](mlir::Value tile) -> mlir::Value {
      auto map = tile.hasOneUse()
                     ? llvm::dyn_cast<tile::MapOp>(*tile.user_begin())
                     : nullptr;
      if (!map)
        return {};
      return map.getRegion().getArgument(tile.use_begin()->getOperandNumber());
    };
    mlir::Value grad = onlyUse(dots[kWeightGrads]);
    mlir::Value delta = onlyUse(terms->getResult(1));
    if (!grad || !delta || !grad.hasOneUse() || !delta.hasOneUse())
      return false;
    auto difference = llvm::dyn_cast<mlir::arith::SubFOp>(*grad.user_begin());
    return difference && difference.getRhs() == delta;
  }

  /// Whether each key has a further sum over its pairs, to add to `keySums`.
  bool sumsKeyTerms = !reductions.empty();
  /// The map that gives `QueryTerms`.
  tile::MapOp terms =
      q && q.getMask() ? q.getMask().getDefiningOp<tile::MapOp>() : nullptr;
};

class BackwardSteps : public AttentionSteps {
  using enum BackwardProgram::Product;
  const BackwardProgram &program;
  mlir::scf::ForOp heads = passing->getParentOfType<mlir::scf::ForOp>();

  Rows rowsOf(tile::StoreOp store) const {
    return Scope(*this).rows(store, store.getElement());
  }

public:
  /// All indices are local, as i32 or i64.
  BackwardSteps(const BackwardProgram &program, const Arguments &arguments,
                const Layout &layout, Expr batch, Expr kvHead)
      : AttentionSteps(program, arguments, layout, {batch, kvHead}),
        program(program) {}

  Rows dk() const { return rowsOf(program.stores[1]); }
  Rows dv() const { return rowsOf(program.stores[2]); }
  Fragment keyGrads(const Fragment &sums) const {
    return derive(program.stores[1].getValue(), {{heads->getResult(0), sums}});
  }
  /// The query heads, as i64. There may be none, with `endHead` the lesser.
  Expr firstHead = scalar(heads.getLowerBound()),
       endHead = scalar(heads.getUpperBound());

  /// All that follows needs a head.
  BackwardSteps ofHead(Expr head) const {
    BackwardSteps own = *this;
    own.bind(own.heads.getInductionVar(),
             Fragment::of(head.to(firstHead.type())));
    own.runScalars(*passing->getBlock());
    own.q = own.rows(program.q, program.type);
    own.dout = own.rows(program.loads.back(), program.type);
    return own;
  }

  Rows q, dout;
  Rows dq() const { return rowsOf(program.stores[0]); }
  Pointer keySums() const {
    auto adds = passing->getBlock()->getOps<tile::AddOp>();
    return Scope(*this).start(*adds.begin(), emit.getF32Type());
  }

  /// The two f32 that the steps need of each query, and two i1: whether its
  /// rows of Q and dO are loaded, and whether its row of dQ is added to.
  struct QueryTerms {
    Fragment shift, delta, lendsRows, contributes;
  };
  QueryTerms terms(const Coordinates &rows) const {
    Scope own(*this);
    own.bind(loop.getArgument(0), rows);
    mlir::ValueRange all = program.terms->getResults();
    return {own[all[0]], own[all[1]], own[all[2]], own[all[3]]};
  }

  /// From products of queries and keys. `full` is an i1 that holds only if
  /// `classify` said so of tiles that contain this one.
  BackwardSteps weigh(const Coordinates &rows, const TagSource &tags,
                      const Fragment &products, const Fragment &shift,
                      Expr full) const {
    BackwardSteps own = *this;
    own.takeTagsFrom(tags);
    own.bind(loop.getArgument(0), rows);
    own.bind(loop.getArgument(1), Fragment::of(full));
    own.bind(program.terms->getResult(0), shift);
    own.bind(program.dots[kScores], products);
    own.run(program.dots[kScores]->getNextNode(), program.dots[kWeightGrads]);
    return own;
  }

  /// For one side of a branch on the i1 that `weigh` took.
  BackwardSteps knowing(bool full) const {
    BackwardSteps own = *this;
    own.bind(loop.getArgument(1), Fragment::of(emit.boolean(full)));
    return own;
  }

  struct Gradients {
    /// The left factors of dV, and of dK and dQ.
    Fragment weights, products;
    /// Empty, unless the program `sumsKeyTerms`.
    Fragment keyTerms;
  };
  /// For the steps that `weigh` gave, from products of dO and V.
  Gradients differentiate(const Coordinates &rows, const Fragment &weightGrads,
                          const Fragment &delta) {
    bind(loop.getArgument(0), rows);
    bind(program.terms->getResult(1), delta);
    bind(program.dots[kWeightGrads], weightGrads);
    run(program.dots[kWeightGrads]->getNextNode(), program.dots[kDv]);
    Scope &own = *this;
    return {own[program.dots[kDv].getLeft()], own[program.dots[kDk].getLeft()],
            program.sumsKeyTerms ? own[program.reductions[0].getInput()]
                                 : Fragment()};
  }
  Fragment queryGrads(const Fragment &sums) const {
    return derive(program.stores[0].getValue(), {{program.dots[kDq], sums}});
  }
};

/// Replaces each NaN and infinity in `bytes` of floats by a large number of its
/// sign, whose products do not overflow in f32. The memory is whole, aligned
/// vectors of `vectorBytes`, which `threads` share out. This is the i32
/// `thread`.
inline void capNonFinite(Pointer floats, int64_t bytes, int64_t vectorBytes,
                         Expr thread, int64_t threads) {
  Emitter &emit = thread.emitter();
  auto type = llvm::cast<mlir::FloatType>(floats.element);
  unsigned width = type.getWidth();
  uint32_t sign = 1U << (width - 1);
  uint32_t unit = 1U << (type.getFPMantissaWidth() - 1), infinity = sign - unit;
  // 2^64, or the greatest f16.
  uint32_t large = std::min(infinity - 1, (127 + 64) * unit);
  auto inEach = [&](uint32_t bits) {
    return static_cast<int32_t>(width == 32 ? bits : bits << 16 | bits);
  };
  // An exponent of all ones carries into the place of the sign.
  auto carries = [&](Expr words) {
    return (words & inEach(infinity)) + inEach(unit);
  };

  Pointer words = floats.as(emit.getI32Type());
  int64_t lanes = vectorBytes / 4, end = bytes / 4, step = threads * lanes;
  auto look = [&](Expr at, Expr known) {
    return known | carries(words.load(at, lanes, vectorBytes));
  };
  Expr any =
      fold(thread * lanes, end, step, emit.i32(0).broadcast(lanes), look);
  emit.when((reduceLanes(any, std::bit_or()) & inEach(sign)) != 0, [&] {
    emit.loop(thread * lanes, end, step, [&](Expr at) {
      Expr own = words.load(at, lanes, vectorBytes);
      Expr marks = carries(own) & inEach(sign);
      Expr magnitudes = marks - (marks >> (width - 1));
      words.store(at, own ^ ((own ^ inEach(large)) & magnitudes), vectorBytes);
    });
    keepLastLoopRolled(emit);
  });
}

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_TARGET_BACKWARDSTEPS_H
