#include "meshattn/Dialect/Kernel/IR/Declaration.h"

#include "Kernels/UserFunction.h"

using namespace mlir;

namespace meshattn::kernels {

LogicalResult verifyDeclaration(Operation *op) {
  // ODS would keep a misspelt flag, and the kernel would lack its feature.
  for (NamedAttribute unknown : op->getDiscardableAttrs())
    return op->emitOpError() << "has no '" << unknown.getName().strref() << "'";
  auto declaration = cast<Declaration>(op);
  if (!declaration.getTargetAttr() != !declaration.getTuningAttr())
    return op->emitOpError() << "needs both a 'target' and a 'tuning', or none";
  return success(!declaration.getTargetAttr() || declaration.getEntry());
}

std::string Declaration::getText() {
  OwningOpRef<Declaration> copy = llvm::cast<Declaration>((*this)->clone());
  SymbolTable::setSymbolName(*copy, "kernel");
  copy->getCode().getBlocks().clear();
  return canonicalText(*copy);
}

Declaration Declaration::cloneTuned(const Target &target,
                                    const Tuning &tuning) {
  OpBuilder builder(*this);
  NamedAttrList values;
  for (const auto &[name, value] : tuning)
    values.set(name, builder.getI64IntegerAttr(value));
  auto copy = llvm::cast<Declaration>(builder.clone(**this));
  copy.getCode().getBlocks().clear();
  copy->setAttr("target", builder.getStringAttr(target.name()));
  copy->setAttr("tuning", values.getDictionary(getContext()));
  return copy;
}

FlatSymbolRefAttr Declaration::enterOnce(SymbolTable &symbols) {
  std::string name = getEntry()->first;
  if (auto known = symbols.lookup<Declaration>(name);
      known && known.getText() == getText()) {
    erase();
    return FlatSymbolRefAttr::get(known);
  }
  SymbolTable::setSymbolName(*this, name);
  return FlatSymbolRefAttr::get(symbols.insert(*this));
}

} // namespace meshattn::kernels
