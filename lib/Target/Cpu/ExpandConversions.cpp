#include "Dialect/Tile/Transforms/Elementary.h"
#include "Target/Cpu/Cpu.h"
#include "meshattn/Target/Passes.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/Transforms/WalkPatternRewriteDriver.h"

#include <bit>

using namespace mlir;

namespace meshattn::kernels {

#define GEN_PASS_DEF_CPUEXPANDCONVERSIONSPASS
#include "meshattn/Target/Passes.h.inc"

namespace {

using namespace elementary;

constexpr int64_t kInfinityBits = 0x7f800000;
/// How much shorter an f16's mantissa is, and its bias less, as f32 bits.
constexpr int64_t kF16Shift = 13;
constexpr int64_t kF16Rebias = (kExponentBias - 15) << kMantissaBits;

Expr widenByBits(Expr value) {
  Emitter &emit = value.emitter();
  Expr bits = value.bitcast(emit.getI16Type()).zeroExtend(emit.getI32Type());
  if (value.elementType().isBF16())
    return floatOf(bits << 16);
  Expr size = bits & 0x7fff;
  Expr normal = select(size >= 0x7c00, (size << kF16Shift) | kInfinityBits,
                       (size << kF16Shift) + kF16Rebias);
  Expr subnormal = bitsOf(size.to(emit.getF32Type()) * 0x1p-24);
  return floatOf(select(size < 0x400, subnormal, normal) |
                 ((bits & 0x8000) << 16));
}

Expr shiftToNearestEven(Expr bits, int64_t by) {
  return (bits + ((1 << (by - 1)) - 1) + ((bits >> by) & 1)) >> by;
}

/// It rounds to the nearest, and ties to even.
Expr narrowByBits(Expr value, Type element) {
  Expr size = bitsOf(value) & 0x7fffffff;
  Expr narrow;
  if (element.isBF16()) {
    narrow = shiftToNearestEven(size, 16);
  } else {
    // The floats just above 1/2 are as far apart as the subnormal f16s.
    Expr subnormal = bitsOf(floatOf(size) + 0.5) - std::bit_cast<int32_t>(0.5F);
    narrow =
        select(floatOf(size) < 0x1p-14, subnormal,
               min(shiftToNearestEven(size - kF16Rebias, kF16Shift), 0x7c00));
  }
  // All ones is a NaN in both types.
  narrow = select(size > kInfinityBits, 0x7fff, narrow) |
           ((bitsOf(value) >> 16) & 0x8000);
  return narrow.to(value.emitter().getI16Type()).bitcast(element);
}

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
      rewriter.replaceOp(op, widenByBits(from).value());
    else if (from.elementType().isF32() && to.elementType() == narrow)
      rewriter.replaceOp(op, narrowByBits(from, narrow).value());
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
