#include "Loops/Importer.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Dialect/Utils/StaticValueUtils.h"

using namespace mlir;

namespace meshattn::loops {

static Value read(NestBuilder &nest, unsigned loops,
                  tensor::ExtractOp extract) {
  SmallVector<AffineExpr> indices;
  for (auto [index, size] : llvm::zip_equal(
           extract.getIndices(), extract.getTensor().getType().getShape())) {
    int64_t place = getConstantIntValue(index).value_or(-1);
    if (place < 0 || place >= size)
      return {};
    indices.push_back(nest.body.getAffineConstantExpr(place));
  }
  return nest.read(extract.getTensor(),
                   AffineMap::get(loops, 0, indices, extract.getContext()));
}

Value Importer::import(Value value) {
  if (Value known = mapping.lookupOrNull(value))
    return known;
  Operation *op = value.getDefiningOp();
  if (auto index = dyn_cast_or_null<linalg::IndexOp>(op))
    return nest.evaluate(loops.getResult(index.getDim()));
  if (value.getType().isIndex() &&
      !isa<linalg::LinalgOp, tensor::GenerateOp>(
          value.getParentRegion()->getParentOp()) &&
      !isa_and_present<arith::IndexCastOp>(op))
    return value;
  if (auto extract = dyn_cast_or_null<tensor::ExtractOp>(op))
    return read(nest, loops.getNumDims(), extract);
  if (!op || !isa<arith::ArithDialect, math::MathDialect>(op->getDialect()) ||
      !value.getType().isIntOrIndexOrFloat())
    return {};
  for (Value operand : op->getOperands()) {
    Value imported = import(operand);
    if (!imported)
      return {};
    mapping.map(operand, imported);
  }
  nest.body.clone(*op, mapping);
  return mapping.lookup(value);
}

} // namespace meshattn::loops
