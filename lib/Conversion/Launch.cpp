#include "Conversion/Launch.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Dialect/Utils/StaticValueUtils.h"
#include "mlir/IR/IRMapping.h"
#include "mlir/Support/DebugStringHelper.h"

#include <numeric>

using namespace mlir;

namespace meshattn {

FlatSymbolRefAttr KernelTable::declare(Operation *user,
                                       ArrayRef<NamedAttribute> entries) {
  OpBuilder builder(user->getContext());
  DictionaryAttr descriptor = builder.getDictionaryAttr(entries);
  FlatSymbolRefAttr &symbol = declared[descriptor];
  if (symbol)
    return symbol;
  std::unique_ptr<kernels::Kernel> kernel =
      kernels::Kernel::get(descriptor, [&] { return user->emitError(); });
  if (!kernel)
    return {};
  auto op = symbols.lookup<exec::KernelOp>(kernel->name());
  if (!op || op.getDescriptor() != descriptor) {
    op = exec::KernelOp::create(builder, user->getLoc(), kernel->name(),
                                descriptor);
    Block &body = symbols.getOp()->getRegion(0).front();
    symbols.insert(op, body.findAncestorOpInBlock(*user)->getIterator());
  }
  return symbol = FlatSymbolRefAttr::get(op);
}

Value createDestination(OpBuilder &builder, Location location, Type type) {
  return tensor::EmptyOp::create(builder, location, type, ValueRange());
}

Value createDestination(OpBuilder &builder, Value result, ValueRange inputs) {
  if (auto loop = dyn_cast<scf::ForOp>(result.getParentRegion()->getParentOp()))
    for (OpOperand &use : result.getUses())
      if (use.getOwner() == loop.getBody()->getTerminator())
        if (Value carried = loop.getRegionIterArg(use.getOperandNumber());
            !llvm::is_contained(inputs, carried))
          return carried;
  return createDestination(builder, result.getLoc(), result.getType());
}

Launch::Launch(KernelTable &table, Operation *origin, StringRef kind)
    : table(table), origin(origin), builder(origin) {
  specialize("kind", builder.getStringAttr(kind));
}

Launch &Launch::specialize(StringRef name, Attribute value) {
  descriptor.append(name, value);
  return *this;
}

Launch &Launch::function(StringRef name, Block &body) {
  Operation &exit = body.back();
  OwningOpRef<func::FuncOp> copy = func::FuncOp::create(
      exit.getLoc(), "f",
      builder.getFunctionType(body.getArgumentTypes(), exit.getOperandTypes()));
  auto inside = OpBuilder::atBlockBegin(copy->addEntryBlock());
  IRMapping mapping;
  mapping.map(body.getArguments(), copy->getArguments());
  for (Operation &op : body.without_terminator())
    inside.clone(op, mapping);
  func::ReturnOp::create(inside, exit.getLoc(),
                         mapping.lookup(exit.getOperand(0)));
  return specialize(name,
                    builder.getStringAttr(debugString(*copy->getOperation())));
}

Launch &Launch::input(const Twine &name, Value buffer) {
  inputs.names.push_back(builder.getStringAttr(name));
  inputs.values.push_back(buffer);
  return *this;
}

Launch &Launch::output(StringRef name, Value initial) {
  outputs.names.push_back(name);
  outputs.values.push_back(initial);
  return *this;
}

Launch &Launch::output(StringRef name, Type type) {
  return output(name, createDestination(builder, origin->getLoc(), type));
}

Launch &Launch::scalar(const Twine &name, int64_t value) {
  constants.set(builder.getStringAttr(name), builder.getI64IntegerAttr(value));
  return *this;
}

Launch &Launch::scalar(StringRef name, Value value) {
  if (std::optional<int64_t> constant = getConstantIntValue(value))
    return scalar(name, *constant);
  scalars.names.push_back(name);
  scalars.values.push_back(value);
  return *this;
}

Launch &Launch::real(StringRef name, double value) {
  constants.append(name, builder.getF64FloatAttr(value));
  return *this;
}

Launch &Launch::enable(StringRef name) {
  return specialize(name, builder.getBoolAttr(true));
}

Launch &Launch::runs(int64_t outer, int64_t innerBytes) {
  int64_t unit = std::gcd(innerBytes, 16);
  return specialize("unit", builder.getI64IntegerAttr(unit))
      .scalar("outer", outer)
      .scalar("inner", innerBytes / unit);
}

FailureOr<ValueRange> Launch::build() {
  FlatSymbolRefAttr kernel = table.declare(origin, descriptor);
  if (!kernel)
    return failure();
  return ValueRange(exec::LaunchOp::create(
                        builder, origin->getLoc(),
                        ValueRange(outputs.values).getTypes(),
                        origin->getName().getIdentifier(), kernel,
                        inputs.values, builder.getStrArrayAttr(inputs.names),
                        outputs.values, builder.getStrArrayAttr(outputs.names),
                        scalars.values, builder.getStrArrayAttr(scalars.names),
                        constants.getDictionary(builder.getContext()))
                        .getResults());
}

LogicalResult Launch::replace(Operation *op) {
  FailureOr<ValueRange> results = build();
  if (succeeded(results))
    op->replaceAllUsesWith(*results);
  return results;
}

} // namespace meshattn
