#include "Target/E4M3.h"
#include "meshattn/Target/Passes.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/NVGPU/IR/NVGPUDialect.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/Iterators.h"
#include "mlir/Transforms/WalkPatternRewriteDriver.h"

#include <numbers>

using namespace mlir;

namespace meshattn::kernels {

#define GEN_PASS_DEF_NVPTXSELECTINSTRUCTIONSPASS
#include "meshattn/Target/Passes.h.inc"

namespace {

/// Returns the rows of a two-dimensional vector.
SmallVector<Value> rowsOf(OpBuilder &builder, Value matrix) {
  SmallVector<Value> rows;
  for (int64_t i = 0; i < cast<VectorType>(matrix.getType()).getDimSize(0); ++i)
    rows.push_back(
        builder.createOrFold<vector::ExtractOp>(matrix.getLoc(), matrix, i));
  return rows;
}

Value callIntrinsic(OpBuilder &builder, StringRef name, Value operand) {
  return LLVM::CallIntrinsicOp::create(builder, operand.getLoc(),
                                       operand.getType(),
                                       builder.getStringAttr(name), operand)
      .getResult(0);
}

/// Upstream cannot lower a bf16 product, whose operands NVVM takes as i32.
LogicalResult lowerProduct(nvgpu::MmaSyncOp op, PatternRewriter &rewriter) {
  if (op.getMmaShapeAsArray() != std::array<int64_t, 3>{16, 8, 16} ||
      op.getMatrixA().getType().getElementTypeBitWidth() != 16 ||
      !op.getType().getElementType().isF32())
    return failure();
  Location loc = op.getLoc();
  bool isBf16 = op.getMatrixA().getType().getElementType().isBF16();
  auto registersOf = [&](Value matrix) {
    SmallVector<Value> registers = rowsOf(rewriter, matrix);
    if (isBf16)
      for (Value &pair : registers)
        pair =
            LLVM::BitcastOp::create(rewriter, loc, rewriter.getI32Type(), pair);
    return registers;
  };
  SmallVector<Value> sums;
  for (int64_t i = 0; i < 4; ++i)
    sums.push_back(rewriter.createOrFold<vector::ExtractOp>(
        loc, op.getMatrixC(), ArrayRef<int64_t>{i / 2, i % 2}));
  NVVM::MMATypes type = isBf16 ? NVVM::MMATypes::bf16 : NVVM::MMATypes::f16;
  SmallVector<Value> left = registersOf(op.getMatrixA());
  SmallVector<Value> right = registersOf(op.getMatrixB());
  Value product = NVVM::MmaOp::create(
      rewriter, loc,
      LLVM::LLVMStructType::getLiteral(
          op.getContext(), SmallVector<Type>(4, rewriter.getF32Type())),
      left, right, sums, op.getMmaShapeAsArray(), std::nullopt, std::nullopt,
      std::array{type, type},
      std::array{NVVM::MMALayout::row, NVVM::MMALayout::col});
  for (int64_t i = 0; i < 4; ++i)
    sums[i] = LLVM::ExtractValueOp::create(rewriter, loc, product, i);
  rewriter.replaceOpWithNewOp<vector::FromElementsOp>(op, op.getType(), sums);
  return success();
}

/// LLVM would select once for each term of a conjunction, though a GPU's
/// comparisons combine for free.
LogicalResult selectOnce(arith::SelectOp op, PatternRewriter &rewriter) {
  if (!op.getType().isF32() ||
      !op.getCondition().getDefiningOp<arith::AndIOp>())
    return failure();
  Value whole =
      LLVM::FreezeOp::create(rewriter, op.getLoc(), op.getCondition());
  rewriter.modifyOpInPlace(op, [&] { op.getConditionMutable().set(whole); });
  return success();
}

LogicalResult approximateExp2(math::Exp2Op op, PatternRewriter &rewriter) {
  if (!op.getType().isF32())
    return failure();
  rewriter.replaceOp(op, callIntrinsic(rewriter, "llvm.nvvm.ex2.approx.ftz.f32",
                                       op.getOperand()));
  return success();
}

LogicalResult approximateLog(math::LogOp op, PatternRewriter &rewriter) {
  if (!op.getType().isF32())
    return failure();
  Value log2 =
      callIntrinsic(rewriter, "llvm.nvvm.lg2.approx.f", op.getOperand());
  Value ln2 = arith::ConstantOp::create(
      rewriter, op.getLoc(),
      rewriter.getF32FloatAttr(std::numbers::ln2_v<float>));
  rewriter.replaceOpWithNewOp<arith::MulFOp>(op, log2, ln2);
  return success();
}

LogicalResult approximateTanh(math::TanhOp op, PatternRewriter &rewriter) {
  if (!op.getType().isF32() || op.getFastmath() != arith::FastMathFlags::afn)
    return failure();
  rewriter.replaceOpWithNewOp<LLVM::TanhOp>(op, op.getOperand(),
                                            LLVM::FastmathFlags::afn);
  return success();
}

/// The first GPU to convert fp8 itself is sm_89.
template <typename Op>
LogicalResult convertByBits(Op op, PatternRewriter &rewriter) {
  Emitter emit(op.getContext());
  emit.setLoc(op.getLoc());
  emit.setInsertionPoint(op);
  Expr from = emit.wrap(op.getIn());
  Type to = getElementTypeOrSelf(op.getType());
  if (isa<Float8E4M3FNType>(from.elementType()) && to.isF32())
    rewriter.replaceOp(
        op, widenE4M3(from, [&](Expr half) { return half.to(to); }).value());
  else if (from.elementType().isF32() && isa<Float8E4M3FNType>(to))
    rewriter.replaceOp(op, narrowToE4M3(from, to).value());
  else
    return failure();
  return success();
}

/// Takes a product's sums straight from its registers.
LogicalResult foldExtract(vector::ExtractOp op, PatternRewriter &rewriter) {
  SmallVector<Value> folded;
  if (failed(rewriter.tryFold(op, folded)))
    return failure();
  if (!folded.empty())
    rewriter.replaceOp(op, folded);
  return success();
}

struct NvptxSelectInstructionsPass
    : impl::NvptxSelectInstructionsPassBase<NvptxSelectInstructionsPass> {
  void runOnOperation() override {
    RewritePatternSet patterns(&getContext());
    patterns.add(approximateExp2)
        .add(approximateLog)
        .add(approximateTanh)
        .add(convertByBits<arith::ExtFOp>)
        .add(convertByBits<arith::TruncFOp>)
        .add(foldExtract)
        .add(lowerProduct)
        .add(selectOnce);
    walkAndApplyPatterns(getOperation(), std::move(patterns));
    // Two-dimensional vectors only ever carried fragments to and from products.
    getOperation()->walk<WalkOrder::PostOrder, ReverseIterator>(
        [](Operation *op) {
          if (op->getNumRegions() == 0 && isOpTriviallyDead(op))
            op->erase();
        });
  }
};

} // namespace
} // namespace meshattn::kernels
