#include "Conversion/Launch.h"

#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Dialect/Utils/StaticValueUtils.h"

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

Launch::Launch(KernelTable &table, Operation *origin, StringRef kind)
    : table(table), origin(origin), builder(origin) {
  specialize("kind", builder.getStringAttr(kind));
}

Launch &Launch::specialize(StringRef name, Attribute value) {
  descriptor.append(name, value);
  return *this;
}

Launch &Launch::input(StringRef name, Value buffer) {
  inputs.names.push_back(name);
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
  constants.append(builder.getStringAttr(name),
                   builder.getI64IntegerAttr(value));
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

} // namespace meshattn
