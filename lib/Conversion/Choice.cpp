#include "Conversion/Choice.h"

#include "Conversion/Strides.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/IR/IRMapping.h"

using namespace mlir;

namespace meshattn {

using namespace attn;

/// Replaces the ops of `chain` with a condition at `place`. It gives `results`.
static Arms branch(Size when, ArrayRef<Operation *> chain,
                   ArrayRef<Value> results, Operation *place) {
  ImplicitLocOpBuilder builder(chain.front()->getLoc(), place);
  Arms arms;
  auto arm = [&](PartialScoring *first) {
    return [&, first](OpBuilder &inner, Location location) {
      IRMapping copies;
      for (Operation *link : chain)
        inner.clone(*link, copies);
      *first = cast<PartialScoring>(copies.lookup(chain.front()));
      scf::YieldOp::create(inner, location,
                           llvm::map_to_vector(results, [&](Value result) {
                             return copies.lookup(result);
                           }));
    };
  };
  Value flag = buildSize(builder, builder.getLoc(), when);
  Value holds = arith::CmpIOp::create(builder, arith::CmpIPredicate::sgt, flag,
                                      buildSize(builder, builder.getLoc(), 0));
  auto choice =
      scf::IfOp::create(builder, holds, arm(&arms.chosen), arm(&arms.other));
  for (auto [number, chosen] : llvm::enumerate(choice.getResults()))
    Value(results[number]).replaceAllUsesWith(chosen);
  for (Operation *link : llvm::reverse(chain))
    link->erase();
  return arms;
}

static std::optional<Arms> branchForward(Size when, PartialAttentionOp op) {
  Operation *merge = onlyMerge<FinalizeOp>(op);
  if (!merge)
    merge = onlyMerge<PackPartialOp>(op);
  if (!merge || merge->getBlock() != op->getBlock())
    return std::nullopt;
  SmallVector<Operation *> chain = {op, merge};
  SmallVector<Value> results(merge->getResults());
  // Either arm's last launch will do the work of a transpose that follows.
  if (Value out = Strided::targetOfRows(results[0]).buffer;
      isa<FinalizeOp>(merge) && out != results[0]) {
    chain.push_back(out.getDefiningOp());
    results[0] = out;
  }
  return branch(when, chain, results, merge);
}

static Arms branchBackward(Size when, Operation *op) {
  SmallVector<Operation *> chain = {op};
  SmallVector<Value> results;
  for (Value sum : op->getResults()) {
    if (sum.hasOneUse() && isa<arith::TruncFOp>(*sum.user_begin())) {
      chain.push_back(*sum.user_begin());
      sum = chain.back()->getResult(0);
    }
    if (!sum.use_empty())
      results.push_back(sum);
  }
  return branch(when, chain, results, op);
}

std::optional<Arms> branchOn(Size when, PartialScoring op) {
  if (auto forward = dyn_cast<PartialAttentionOp>(*op);
      forward && forward.getAfter().empty())
    return branchForward(when, forward);
  if (auto grad = dyn_cast<PartialGradOp>(*op); grad && !isStep(grad))
    return branchBackward(when, grad);
  if (auto totals = dyn_cast<RowTotalsOp>(*op);
      totals && totals.getAfter().empty() &&
      llvm::none_of(op->getUsers(), llvm::IsaPred<RowTotalsOp, scf::ForOp>))
    return branchBackward(when, totals);
  return std::nullopt;
}

bool isStep(PartialGradOp op) {
  return !op.getAfter().empty() ||
         llvm::any_of(op->getResult(PartialGradOp::kKeyGradients).getUsers(),
                      llvm::IsaPred<PartialGradOp, scf::ForOp>);
}

} // namespace meshattn
