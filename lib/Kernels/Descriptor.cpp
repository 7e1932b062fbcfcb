#include "Kernels/Descriptor.h"

#include "Dialect/Tile/Transforms/ScalarOps.h"
#include "mlir/IR/BuiltinTypes.h"

using namespace mlir;

namespace meshattn::kernels {

std::optional<bool> readOption(DictionaryAttr descriptor, StringRef name,
                               ErrorEmitter emitError) {
  if (!descriptor.contains(name))
    return false;
  if (auto flag = descriptor.getAs<BoolAttr>(name))
    return flag.getValue();
  emitError() << "kernel " << descriptor << " needs '" << name
              << "' to be true or false";
  return std::nullopt;
}

bool isKernelFloat(Type type) {
  return isa<Float32Type, Float16Type, BFloat16Type>(type);
}

Type readFloatType(DictionaryAttr descriptor, ErrorEmitter emitError) {
  auto type = descriptor.getAs<TypeAttr>("type");
  if (type && isKernelFloat(type.getValue()))
    return type.getValue();
  emitError() << "kernel " << descriptor
              << " needs a 'type' of f32, f16 or bf16";
  return {};
}

Type readElementType(DictionaryAttr descriptor, ErrorEmitter emitError) {
  Builder builder(descriptor.getContext());
  auto type = descriptor.getAs<TypeAttr>("type");
  if (type && importType(builder, type.getValue()))
    return type.getValue();
  emitError() << "kernel " << descriptor
              << " needs a 'type' of f32, f16, bf16, i1, i8, i32 or i64";
  return {};
}

unsigned readUnit(DictionaryAttr descriptor, ErrorEmitter emitError) {
  auto attribute = descriptor.getAs<IntegerAttr>("unit");
  uint64_t unit = attribute ? attribute.getValue().getLimitedValue() : 0;
  if (llvm::isPowerOf2_64(unit) && unit <= 16)
    return unit;
  emitError() << "kernel " << descriptor
              << " needs a 'unit' of 1, 2, 4, 8 or 16 bytes";
  return 0;
}

std::vector<Parameter> signature(Names inputs, Names outputs, Names integers,
                                 Names moreIntegers) {
  using enum Parameter::Kind;
  std::vector<Parameter> all;
  auto add = [&](Parameter::Kind kind, Names names) {
    for (StringRef name : names)
      all.push_back({name.str(), kind});
  };
  add(Input, inputs);
  add(Output, outputs);
  add(Integer, integers);
  add(Integer, moreIntegers);
  return all;
}

} // namespace meshattn::kernels
