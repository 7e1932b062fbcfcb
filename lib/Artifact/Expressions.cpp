#include "Artifact/Expressions.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Utils/StaticValueUtils.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace meshattn {

using format::Operator;

uint32_t Expressions::add(Operator op, int64_t left, uint32_t right) {
  auto [entry, isNew] = known.try_emplace({op, left, right}, table.size());
  if (isNew)
    table.emplace_back(left, right, op);
  return entry->second;
}

uint32_t Expressions::constant(int64_t value) {
  return add(Operator::Constant, value);
}

uint32_t Expressions::memberIndex(spmd::GroupAttr group) {
  uint32_t index = constant(0);
  spmd::Axes axes = mesh.resolve(group);
  for (spmd::Digit digit : axes.digits()) {
    uint32_t size = constant(digit.size);
    uint32_t stride = constant(digit.stride);
    uint32_t coordinate = add(
        Operator::Mod, add(Operator::Div, add(Operator::Rank), stride), size);
    index = add(Operator::Add, add(Operator::Mul, index, size), coordinate);
  }
  return index;
}

bool Expressions::define(Operation *op) {
  if (op->getNumResults() != 1 || !op->getResult(0).getType().isIndex())
    return false;
  Value result = op->getResult(0);
  auto binary = [&](Operator kind) {
    return add(kind, of(op->getOperand(0)), of(op->getOperand(1)));
  };
  std::optional<uint32_t> expression =
      TypeSwitch<Operation *, std::optional<uint32_t>>(op)
          .Case([&](arith::ConstantOp) {
            return constant(*getConstantIntValue(result));
          })
          .Case([&](spmd::IndexOp op) { return memberIndex(op.getGroup()); })
          .Case([&](arith::AddIOp) { return binary(Operator::Add); })
          .Case([&](arith::SubIOp) { return binary(Operator::Sub); })
          .Case([&](arith::MulIOp) { return binary(Operator::Mul); })
          .Default(std::nullopt);
  if (expression)
    values[result] = *expression;
  return expression.has_value();
}

} // namespace meshattn
