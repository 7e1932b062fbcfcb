#include "Target/BackwardSteps.h"

#include "mlir/Dialect/SCF/IR/SCF.h"

using namespace mlir;

namespace meshattn::kernels {

namespace {
/// The products, in the program's order.
enum Product : uint8_t {
  kScores,
  kWeightGrads,
  kValueGrads,
  kKeyGrads,
  kQueryGrads
};
} // namespace

static Operation *termsOf(tile::LoadOp q) {
  return q && q.getMask() ? q.getMask().getDefiningOp<tile::MapOp>() : nullptr;
}

BackwardProgram::BackwardProgram(tile::KernelOp op)
    : AttentionProgram(op), sumsKeyTerms(!reductions.empty()) {}

LogicalResult BackwardProgram::assignLayouts(const Layouts &layouts) const {
  if (failed(require(dots.size() == 5 && loads.size() == 4 &&
                         stores.size() == 3 && termsOf(q) &&
                         termsOf(q)->getNumResults() == 4 && passing &&
                         isa<scf::ForOp>(passing->getParentOp()) &&
                         passing->getBlock()->getOps<tile::AddOp>().empty() !=
                             sumsKeyTerms,
                     "backward")))
    return failure();
  assign(layouts.queries, layouts.keys, layouts.scores,
         {{q, layouts.q},
          {loads.back(), layouts.dout},
          {k, layouts.kv},
          {v, layouts.kv},
          {dots[kValueGrads], layouts.dv},
          {dots[kKeyGrads], layouts.dk},
          {dots[kQueryGrads], layouts.dq}});
  for (tile::DotOp dot :
       llvm::drop_begin(dots, layouts.holdsKeys ? kQueryGrads : kValueGrads))
    tile::convertLayout(dot.getLeftMutable(), layouts.staged);
  return success();
}

BackwardSteps::BackwardSteps(const BackwardProgram &program,
                             const Arguments &arguments, const Layout &layout,
                             Expr batch, Expr kvHead)
    : AttentionSteps(program, arguments, layout, {batch, kvHead}),
      program(program), loop(program.passing->getRegion(0).front()),
      ofQueries(termsOf(program.q)) {
  auto heads = cast<scf::ForOp>(program.passing->getParentOp());
  firstHead = scalar(heads.getLowerBound());
  endHead = scalar(heads.getUpperBound());
}

BackwardSteps BackwardSteps::ofHead(Expr head) const {
  BackwardSteps own = *this;
  Block &body = *program.passing->getBlock();
  own.bind(body.getArgument(0), Fragment::of(head.to(firstHead.type())));
  own.runScalars(body);
  own.q = own.rows(program.q, program.type);
  own.dout = own.rows(program.loads.back(), program.type);
  return own;
}

Rows BackwardSteps::rowsOf(tile::StoreOp store) const {
  return Scope(*this).rows(store, store.getElement());
}

Pointer BackwardSteps::keySums() const {
  return Scope(*this).start(
      *program.passing->getBlock()->getOps<tile::AddOp>().begin(),
      emit.getF32Type());
}

Fragment BackwardSteps::keyGrads(const Fragment &sums) const {
  Scope own(*this);
  own.bind(program.passing->getParentOp()->getResult(0), sums);
  return own[tile::StoreOp(program.stores[1]).getValue()];
}

Fragment BackwardSteps::queryGrads(const Fragment &products) const {
  Scope own(*this);
  own.bind(program.dots[kQueryGrads]->getResult(0), products);
  return own[tile::StoreOp(program.stores[0]).getValue()];
}

BackwardSteps::QueryTerms BackwardSteps::terms(const Coordinates &rows) const {
  Scope own(*this);
  own.bind(loop.getArgument(0), rows);
  ValueRange all = ofQueries->getResults();
  return {own[all[0]], own[all[1]], own[all[2]], own[all[3]]};
}

BackwardSteps BackwardSteps::weigh(const Coordinates &rows,
                                   const TagSource &tags,
                                   const Fragment &products,
                                   const Fragment &shift, Expr full) const {
  BackwardSteps own = *this;
  own.takeTagsFrom(tags);
  own.bind(loop.getArgument(0), rows);
  own.bind(loop.getArgument(1), Fragment::of(full));
  own.bind(ofQueries->getResult(0), shift);
  own.bind(program.dots[kScores]->getResult(0), products);
  own.run(program.dots[kScores]->getNextNode(), program.dots[kWeightGrads]);
  return own;
}

BackwardSteps::Gradients
BackwardSteps::differentiate(const Coordinates &rows,
                             const Fragment &weightGrads,
                             const Fragment &delta) {
  bind(loop.getArgument(0), rows);
  bind(ofQueries->getResult(1), delta);
  bind(program.dots[kWeightGrads]->getResult(0), weightGrads);
  run(program.dots[kWeightGrads]->getNextNode(), program.dots[kValueGrads]);
  return {(*this)[program.dots[kValueGrads]->getOperand(0)],
          (*this)[program.dots[kKeyGrads]->getOperand(0)],
          program.sumsKeyTerms ? (*this)[program.reductions[0]->getOperand(0)]
                               : Fragment()};
}

} // namespace meshattn::kernels
