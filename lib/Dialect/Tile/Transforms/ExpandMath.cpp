#include "meshattn/Dialect/Tile/Transforms/Passes.h"

#include "Dialect/Tile/Transforms/ScalarOps.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/IRMapping.h"

using namespace mlir;

namespace meshattn::tile {

#define GEN_PASS_DEF_TILEEXPANDMATHPASS
#include "meshattn/Dialect/Tile/Transforms/Passes.h.inc"

namespace {

struct TileExpandMathPass : impl::TileExpandMathPassBase<TileExpandMathPass> {
  void runOnOperation() override {
    getOperation()->walk<WalkOrder::PreOrder>([&](KernelOp program) {
      expand(program);
      return WalkResult::skip();
    });
  }

  void expand(KernelOp program) {
    kernels::Emitter emit(&getContext());
    program.walk<WalkOrder::PreOrder>([&](Operation *op) {
      auto apply = dyn_cast<ApplyOp>(op);
      if (!apply && (!isa<math::MathDialect>(op->getDialect()) ||
                     isa<math::FmaOp, math::AbsFOp, math::CtPopOp>(op)))
        return WalkResult::advance();
      // A schedule has asked for its machine's own.
      if (auto tanh = dyn_cast<math::TanhOp>(op);
          tanh && tanh.getFastmath() == arith::FastMathFlags::afn)
        return WalkResult::advance();
      IRMapping values;
      SmallVector<Operation *> steps = {op};
      ValueRange results = op->getResults();
      if (apply) {
        values.map(apply.getBody()->getArguments(), apply.getInputs());
        steps = llvm::to_vector(
            llvm::make_pointer_range(apply.getBody()->without_terminator()));
        results = apply.getBody()->back().getOperands();
      }
      emit.setInsertionPoint(op);
      for (Operation *step : steps) {
        if (llvm::Error error = kernels::checkReplayable(step)) {
          step->emitError("a kernel ") << toString(std::move(error));
          signalPassFailure();
          return WalkResult::interrupt();
        }
        kernels::Exprs operands;
        for (Value operand : step->getOperands())
          operands.push_back(emit.wrap(values.lookupOrDefault(operand)));
        values.map(step->getResult(0), replay(emit, step, operands).value());
      }
      op->replaceAllUsesWith(llvm::map_to_vector(
          results, [&](Value result) { return values.lookup(result); }));
      op->erase();
      return WalkResult::skip();
    });
  }
};

} // namespace
} // namespace meshattn::tile
