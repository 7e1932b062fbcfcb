#include "Target/Gpu/Entry.h"

#include "Target/Gpu/InlinePtx.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

using namespace mlir;

namespace meshattn::kernels::gpu {

static void passTensorMapByValue(mlir::gpu::GPUFuncOp function,
                                 unsigned argument) {
  constexpr int64_t kBytes = 128, kAlignment = 64;
  Builder builder(function);
  function.setArgAttr(
      argument, LLVM::LLVMDialect::getByValAttrName(),
      TypeAttr::get(LLVM::LLVMArrayType::get(builder.getI8Type(), kBytes)));
  function.setArgAttr(argument, LLVM::LLVMDialect::getAlignAttrName(),
                      builder.getI64IntegerAttr(kAlignment));
}

OwningOpRef<ModuleOp>
buildKernel(MLIRContext *context, const Kernel &kernel, Resources resources,
            function_ref<void(Emitter &, const Entry &)> body) {
  Emitter emit(context);
  OwningOpRef<ModuleOp> code = ModuleOp::create(emit.getLoc());
  (*code)->setAttr(mlir::gpu::GPUDialect::getContainerModuleAttrName(),
                   emit.getUnitAttr());
  emit.setInsertionPointToStart(code->getBody());
  emit.setInsertionPointToStart(
      mlir::gpu::GPUModuleOp::create(emit, kernel.name()).getBody());

  std::vector<Parameter> parameters = kernel.parameters();
  bool takesMaps = parameters.back().kind == Parameter::Kind::TensorMap;

  // An external array of no size is how PTX names dynamic shared memory.
  LLVM::GlobalOp scratch;
  if (resources.scratchBytes)
    scratch = LLVM::GlobalOp::create(
        emit, LLVM::LLVMArrayType::get(emit.getI8Type(), 0),
        /*isConstant=*/false, LLVM::Linkage::External, "scratch", Attribute(),
        /*alignment=*/takesMaps ? 1024 : 128, kSharedSpace);

  SmallVector<Type> types;
  for (const Parameter &parameter : parameters) {
    if (parameter.kind == Parameter::Kind::Integer)
      types.push_back(emit.getI64Type());
    else if (parameter.kind == Parameter::Kind::Real)
      types.push_back(emit.getF64Type());
    else if (parameter.kind == Parameter::Kind::TensorMap)
      types.push_back(LLVM::LLVMPointerType::get(context));
    else
      types.push_back(LLVM::LLVMPointerType::get(context, kGlobalSpace));
  }
  auto function = mlir::gpu::GPUFuncOp::create(emit, kernel.name(),
                                               emit.getFunctionType(types, {}));
  function->setAttr(mlir::gpu::GPUDialect::getKernelFuncAttrName(),
                    emit.getUnitAttr());
  function.setKnownBlockSize(
      ArrayRef<int32_t>{static_cast<int32_t>(resources.threads), 1, 1});
  emit.setInsertionPointToStart(&function.getBody().front());

  Entry entry{emit};
  for (auto [parameter, value] : zip(parameters, function.getArguments())) {
    entry.arguments.add(parameter.name, emit.wrap(value));
    if (parameter.kind == Parameter::Kind::TensorMap)
      passTensorMapByValue(function, value.getArgNumber());
  }
  auto x = mlir::gpu::Dimension::x;
  Type i32 = emit.getI32Type();
  entry.block = emit.make<mlir::gpu::BlockIdOp>(x).to(i32);
  entry.blocks = emit.make<mlir::gpu::GridDimOp>(x).to(i32);
  entry.thread = emit.make<mlir::gpu::ThreadIdOp>(x).to(i32);
  if (scratch)
    entry.scratch = {emit.wrap(LLVM::AddressOfOp::create(emit, scratch)),
                     emit.getI8Type()};
  body(emit, entry);
  mlir::gpu::ReturnOp::create(emit);
  return code;
}

void allowAllRegisters(Emitter &emit) {
  emit.getBlock()
      ->getParent()
      ->getParentOfType<mlir::gpu::GPUFuncOp>()
      ->setAttr(NVVM::NVVMDialect::getMinctasmAttrName(),
                emit.getI32IntegerAttr(1));
}

void barrier(Emitter &emit) { mlir::gpu::BarrierOp::create(emit); }

// LLVM has only atom, which also returns the old value.
void reduceInto(Pointer target, Expr value) {
  Emitter &emit = value.emitter();
  if (value.lanes() == 1)
    inlinePtx(emit, "red.global.add.f32 [$0], $1;", {},
              {target.address, value});
  else
    inlinePtx(emit, "red.global.add.v2.f32 [$0], {$1, $2};", {},
              {target.address, value.lane(0), value.lane(1)});
}

} // namespace meshattn::kernels::gpu
