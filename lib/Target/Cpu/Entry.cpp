#include "Target/Cpu/Entry.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

using namespace mlir;

namespace meshattn::kernels::cpu {

OwningOpRef<ModuleOp>
buildKernel(MLIRContext *context, const Kernel &kernel,
            function_ref<void(Emitter &, const Entry &)> body) {
  Emitter emit(context);
  OwningOpRef<ModuleOp> code = ModuleOp::create(emit.getLoc());
  emit.setInsertionPointToStart(code->getBody());
  Type address = LLVM::LLVMPointerType::get(context);
  Type i64 = emit.getI64Type();
  auto function = func::FuncOp::create(
      emit, kernel.name(), emit.getFunctionType({address, i64, address}, {}));
  emit.setInsertionPointToStart(function.addEntryBlock());

  Exprs given = emit.wrapAll(function.getArguments());
  Entry entry{emit, {}, given[1], {}, {}, {given[2], emit.getF32Type()}};
  for (auto [index, parameter] : llvm::enumerate(kernel.parameters())) {
    Type type = address;
    if (parameter.kind == Parameter::Kind::Integer)
      type = i64;
    else if (parameter.kind == Parameter::Kind::Real)
      type = emit.getF64Type();
    entry.arguments.add(parameter.name, Pointer{given[0], type}.load(
                                            index, 1, sizeof(int64_t)));
  }
  body(emit, entry);
  func::ReturnOp::create(emit);
  return code;
}

} // namespace meshattn::kernels::cpu
