#include "Conversion/Launch.h"
#include "meshattn/Conversion/Passes.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;

namespace meshattn {

#define GEN_PASS_DEF_CONVERTARITHTOEXECPASS
#include "meshattn/Conversion/Passes.h.inc"

namespace {

/// An op, and the ops that only it uses, as a function of scalars.
class Expression {
public:
  explicit Expression(Operation *root) : builder(root->getContext()) {
    builder.setInsertionPointToStart(&body);
    func::ReturnOp::create(builder, root->getLoc(), compute(root));
  }

  Block body;
  SmallVector<Value> inputs;
  SmallVector<Operation *> ops;

private:
  Value compute(Operation *op) {
    ops.push_back(op);
    Type type = getElementTypeOrSelf(op->getResult(0));
    if (auto constant = dyn_cast<arith::ConstantOp>(op))
      return arith::ConstantOp::create(
          builder, op->getLoc(),
          cast<SplatElementsAttr>(constant.getValue())
              .getSplatValue<TypedAttr>());
    SmallVector<Value> operands;
    for (Value operand : op->getOperands()) {
      Operation *maker = operand.getDefiningOp();
      if (maker && isElementwise(maker) && operand.hasOneUse() &&
          maker->getBlock() == op->getBlock() && ops.size() < kMostFused) {
        operands.push_back(compute(maker));
        continue;
      }
      inputs.push_back(operand);
      operands.push_back(
          body.addArgument(getElementTypeOrSelf(operand), op->getLoc()));
    }
    return builder
        .create(op->getLoc(), op->getName().getIdentifier(), operands, type)
        ->getResult(0);
  }

  static constexpr size_t kMostFused = 8;
  OpBuilder builder;
};

struct ConvertArithToExecPass
    : impl::ConvertArithToExecPassBase<ConvertArithToExecPass> {
  void runOnOperation() override {
    KernelTable table(getOperation());
    SmallVector<Operation *> left;
    getOperation().walk([&](Operation *op) {
      if (isElementwise(op))
        left.push_back(op);
    });
    SetVector<Operation *> done;
    for (Operation *root : llvm::reverse(left)) {
      if (done.contains(root))
        continue;
      Expression expression(root);
      Value result = root->getResult(0);
      Launch launch(table, root, "elementwise");
      for (auto [number, input] : llvm::enumerate(expression.inputs))
        launch.input("in" + Twine(number), input);
      OpBuilder builder(root);
      launch.function("function", expression.body)
          .output("target",
                  createDestination(builder, result, expression.inputs))
          .scalar("count", cast<ShapedType>(result.getType()).getNumElements());
      if (failed(launch.replace(root)))
        return signalPassFailure();
      done.insert_range(expression.ops);
    }
    for (Operation *op : done)
      op->dropAllReferences();
    for (Operation *op : done)
      op->erase();
  }
};

} // namespace

bool isElementwise(Operation *op) {
  if (!isa<arith::AddFOp, arith::TruncFOp, arith::ConstantOp>(op) ||
      !isa<RankedTensorType>(op->getResult(0).getType()) ||
      !isa<FloatType>(getElementTypeOrSelf(op->getResult(0))))
    return false;
  auto constant = dyn_cast<arith::ConstantOp>(op);
  return !constant || isa<SplatElementsAttr>(constant.getValue());
}

} // namespace meshattn
