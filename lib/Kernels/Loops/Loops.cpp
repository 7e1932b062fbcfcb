//   target[kept...] = combine over reduced... of function(in0[...], in1[...])
//
// Every place in memory is linear in the loops. One loop, the vector loop, goes
// along the rows that the program computes on:
//
//   map             the last kept loop, and nothing is reduced
//   column_reduce   the last kept loop, so each column has a total of its own
//   row_reduce      the last reduced loop, so columns are combined at the end
//
// The order of a reduction depends only on the sizes, so runs are bit-equal.

#include "Kernels/Loops/Streams.h"
#include "Kernels/UserFunction.h"
#include "llvm/Support/xxhash.h"

using namespace mlir;

namespace meshattn::kernels {
namespace {

template <typename Op>
class Loops : Streams {
  static constexpr bool kMaps = std::is_same_v<Op, MapOp>;
  static constexpr bool kAlongRows = std::is_same_v<Op, RowReduceOp>;

public:
  explicit Loops(Op op)
      : Streams(op.getKept(), op.getReduced(), kAlongRows, op.getWide()),
        op(op) {
    Stream target{"target",
                  op.getScatters() ? Access::Strided : Access::Contiguous,
                  op.getType(), kept};
    addInputs(op.getAccess(), op.getFunction().getArgumentTypes(), target);
    streams.push_back(target);
  }

  std::string name() const {
    std::string identity = llvm::formatv(
        "{0} {1} {2} {3} {4} {5} {6} {7} {8}", hashFunction(op.getFunction()),
        op.getAccess(), kMaps ? "" : stringifyReduction(op.getReduction()),
        op.getType(), kept, loops, op.getWide(), op.getSplit(),
        op.getScatters());
    return llvm::formatv("{0}_{1:x-16}", op->getName().stripDialect(),
                         llvm::xxh3_64bits(identity));
  }

  Kernel kernel() const {
    auto own = std::make_shared<Loops>(*this);
    return {std::bind_front(&Loops::name, own), parameters(op.getSplit()),
            work(op.getContext()), extents(),
            std::bind_front(&Loops::build, own)};
  }

  void build(const Arguments &arguments, ArrayRef<Expr> point) const {
    Turn turn = start(arguments, point);
    if (kAlongRows)
      return Point{point}.forEach(
          [&](Expr item) { reduceAlongRow(advance(turn, kept - 1, item)); });
    Exprs fixed = kMaps ? enter(turn) : Exprs();
    auto write = [&](Expr turns) {
      auto add = [&](const Turn &inner, Expr totals) {
        return evaluate(inner, enter(inner), turns, totals);
      };
      store(turn, inputs, turns,
            kMaps ? evaluate(turn, fixed, turns, {})
                  : fold(turn, kept, splat(identity(turn), turns), add));
    };
    Point{point}.forEach(write, width);
  }

  static LogicalResult verify(Op op) {
    Region &function = op.getFunction();
    if (function.empty())
      return op.emitOpError() << "needs a function";
    if (failed(verifyFunction(function, "function")))
      return failure();
    Type target = op.getType();
    Type result = function.front().back().getOperand(0).getType();
    if (result != target && !(result.isFloat() && target.isFloat()))
      return op.emitOpError()
             << "has a function whose result is not of its 'type'";
    if (failed(verifyInputs(op, op.getAccess(), function.getArgumentTypes(),
                            kMaps ? target : Type())))
      return failure();
    Loops own(op);
    if (op.getSplit() && own.vectorLoop == 0)
      return op.emitOpError() << "cannot 'split' over its vector loop";
    return own.verifyParameters(op, op.getSplit());
  }

private:
  /// Of a reduced loop.
  Expr sizeOf(const Turn &turn, unsigned loop) const {
    Expr size = turn[sizeName(loop)];
    if (!op.getSplit() || loop != kept)
      return size;
    Expr isLast = turn.part == turn[sizeName(0)] - 1;
    return select(isLast, size - turn["shortfall"], size);
  }

  /// Carries a row through the reduced loops from `loop` on, but for the vector
  /// loop.
  Expr fold(const Turn &turn, unsigned loop, Expr initial,
            function_ref<Expr(const Turn &, Expr)> body) const {
    if (loop == loops || loop == vectorLoop)
      return body(turn, initial);
    return foldOver(
        0, sizeOf(turn, loop), initial, [&](Expr turns, Expr sofar) {
          return fold(advance(turn, loop, turns), loop + 1, sofar, body);
        });
  }

  void reduceAlongRow(const Turn &turn) const {
    auto addRow = [&](const Turn &inner, Expr earlier) {
      auto add = std::bind_front(&Loops::evaluate, this, inner, enter(inner));
      return kernels::accumulate(sizeOf(inner, vectorLoop), earlier, add,
                                 width);
    };
    Expr shares = fold(turn, kept, splatRow(identity(turn)), addRow);
    store(turn, inputs, {}, reduce(combiner, shares));
  }

  Expr evaluate(const Turn &turn, const Exprs &fixed, Expr turns,
                Expr totals) const {
    return apply(op.getFunction(), read(turn, fixed, turns), turns, totals,
                 combiner);
  }

  Expr identity(const Turn &turn) const {
    return identityOf(turn.arguments->emitter(), combiner, op.getType());
  }

  mutable Op op;
  tile::Combiner combiner =
      *tile::symbolizeCombiner(stringifyReduction(op.getReduction()));
};

} // namespace

LogicalResult MapOp::verifyRegions() { return Loops<MapOp>::verify(*this); }
Kernel MapOp::getKernel() { return Loops(*this).kernel(); }

LogicalResult ColumnReduceOp::verifyRegions() {
  return Loops<ColumnReduceOp>::verify(*this);
}
Kernel ColumnReduceOp::getKernel() { return Loops(*this).kernel(); }

LogicalResult RowReduceOp::verifyRegions() {
  return Loops<RowReduceOp>::verify(*this);
}
Kernel RowReduceOp::getKernel() { return Loops(*this).kernel(); }

} // namespace meshattn::kernels
