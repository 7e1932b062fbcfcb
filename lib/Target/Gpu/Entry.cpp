#include "Target/Gpu/Entry.h"

#include "Target/Gpu/InlinePtx.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

using namespace mlir;

namespace meshattn::kernels::gpu {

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
