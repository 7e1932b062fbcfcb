#include "Target/Gpu/InlinePtx.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "llvm/ADT/StringExtras.h"

using namespace mlir;

namespace meshattn::kernels::gpu {

static std::string constraintOf(Type type) {
  if (type.isF32())
    return "f";
  return type.isInteger(32) ? "r" : "l";
}

Exprs inlinePtx(Emitter &emit, const Twine &text, ArrayRef<Type> results,
                ArrayRef<Expr> operands, ArrayRef<Expr> initial) {
  SmallVector<std::string> constraints;
  SmallVector<Value> inputs;
  for (Type type : results)
    constraints.push_back("=" + constraintOf(type));
  for (Value operand : operands) {
    constraints.push_back(constraintOf(operand.getType()));
    inputs.push_back(operand);
  }
  for (auto [index, value] : llvm::enumerate(initial)) {
    constraints.push_back(std::to_string(index));
    inputs.push_back(value);
  }
  constraints.push_back("~{memory}");

  SmallVector<Type> returned(results);
  if (results.size() > 1)
    returned = {LLVM::LLVMStructType::getLiteral(emit.getContext(), results)};
  auto statement = LLVM::InlineAsmOp::create(
      emit, returned, inputs, text.str(), llvm::join(constraints, ","),
      /*has_side_effects=*/true, /*is_align_stack=*/false,
      LLVM::tailcallkind::TailCallKind::None, LLVM::AsmDialectAttr(),
      ArrayAttr());
  if (results.size() <= 1)
    return emit.wrapAll(statement->getResults());
  Exprs values;
  for (int64_t index : llvm::seq(std::ssize(results)))
    values.push_back(emit.wrap(
        LLVM::ExtractValueOp::create(emit, statement.getRes(), index)));
  return values;
}

} // namespace meshattn::kernels::gpu
