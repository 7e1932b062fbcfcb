#include "Target/Cpu/Cpu.h"
#include "Target/Cpu/Vectors.h"
#include "meshattn/Target/Passes.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/Transforms/WalkPatternRewriteDriver.h"

using namespace mlir;

namespace meshattn::kernels {

#define GEN_PASS_DEF_CPUEXPANDCONVERSIONSPASS
#include "meshattn/Target/Passes.h.inc"

namespace {

/// Expands an `arith.extf` or `arith.truncf` between f32 and `narrow`.
template <typename Op>
struct ExpandConversion : OpRewritePattern<Op> {
  explicit ExpandConversion(Type narrow)
      : OpRewritePattern<Op>(narrow.getContext()), narrow(narrow) {}

  LogicalResult matchAndRewrite(Op op,
                                PatternRewriter &rewriter) const override {
    Emitter emit(op.getContext());
    emit.setListener(rewriter.getListener());
    emit.setLoc(op.getLoc());
    emit.setInsertionPoint(op);
    Expr from = emit.wrap(op.getIn()), to = emit.wrap(op.getOut());
    if (auto vector = dyn_cast<ShapedType>(from.type());
        vector && (!isa<VectorType>(vector) || vector.getRank() != 1))
      return failure();
    if (from.elementType() == narrow && to.elementType().isF32())
      rewriter.replaceOp(op, cpu::widenByBits(from).value());
    else if (from.elementType().isF32() && to.elementType() == narrow)
      rewriter.replaceOp(op, cpu::narrowByBits(from, narrow).value());
    else
      return failure();
    return success();
  }

  Type narrow;
};

struct CpuExpandConversionsPass
    : impl::CpuExpandConversionsPassBase<CpuExpandConversionsPass> {
  void runOnOperation() override {
    LLVM::TargetAttr target = cpu::statedTarget(getOperation());
    if (!target)
      return signalPassFailure();
    RewritePatternSet patterns(&getContext());
    auto expand = [&](Type narrow) {
      patterns.add<ExpandConversion<arith::ExtFOp>,
                   ExpandConversion<arith::TruncFOp>>(narrow);
    };
    expand(BFloat16Type::get(&getContext()));
    LLVM::TargetFeaturesAttr features = target.getFeatures();
    if (!features.contains("+f16c") && !features.contains("+neon"))
      expand(Float16Type::get(&getContext()));
    walkAndApplyPatterns(getOperation(), std::move(patterns));
  }
};

} // namespace
} // namespace meshattn::kernels
