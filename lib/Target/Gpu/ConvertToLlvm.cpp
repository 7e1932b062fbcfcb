#include "Target/Target.h"
#include "meshattn/Target/Passes.h"
#include "mlir/Conversion/ArithToLLVM/ArithToLLVM.h"
#include "mlir/Conversion/ControlFlowToLLVM/ControlFlowToLLVM.h"
#include "mlir/Conversion/GPUToNVVM/GPUToNVVMPass.h"
#include "mlir/Conversion/LLVMCommon/ConversionTarget.h"
#include "mlir/Conversion/LLVMCommon/TypeConverter.h"
#include "mlir/Conversion/MathToLLVM/MathToLLVM.h"
#include "mlir/Conversion/NVGPUToNVVM/NVGPUToNVVM.h"
#include "mlir/Conversion/UBToLLVM/UBToLLVM.h"
#include "mlir/Conversion/VectorToLLVM/ConvertVectorToLLVM.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/NVGPU/IR/NVGPUDialect.h"
#include "mlir/Dialect/Vector/Transforms/LoweringPatterns.h"
#include "mlir/Transforms/DialectConversion.h"

using namespace mlir;

namespace meshattn::kernels {

#define GEN_PASS_DEF_NVPTXCONVERTTOLLVMPASS
#include "meshattn/Target/Passes.h.inc"

namespace {

LogicalResult convertToNvvm(mlir::gpu::GPUModuleOp module) {
  MLIRContext *context = module.getContext();
  LLVMTypeConverter converter(context);
  configureGpuToNVVMTypeConverter(converter);

  RewritePatternSet patterns(context);
  // The lowest benefit lets LLVM's instructions win over calls to libdevice.
  populateGpuToNVVMConversionPatterns(converter, patterns, /*benefit=*/0);
  addScalarIntrinsics(converter, patterns);
  populateNVGPUToNVVMConversionPatterns(converter, patterns);
  arith::populateArithToLLVMConversionPatterns(converter, patterns);
  cf::populateControlFlowToLLVMConversionPatterns(converter, patterns);
  populateMathToLLVMConversionPatterns(converter, patterns);
  populateVectorToLLVMConversionPatterns(converter, patterns);
  vector::populateVectorBroadcastLoweringPatterns(patterns);
  ub::populateUBToLLVMConversionPatterns(converter, patterns);

  LLVMConversionTarget target(*context);
  target.addLegalDialect<NVVM::NVVMDialect>();
  target.addLegalOp<mlir::gpu::GPUModuleOp>();
  return applyFullConversion(module, target, std::move(patterns));
}

/// A `gpu.func` cannot say that an argument is a grid constant, and its
/// conversion forgets which are passed by value.
void restoreByValue(LLVM::LLVMFuncOp function, ArrayAttr arguments) {
  for (auto [index, attributes] :
       llvm::enumerate(arguments.getAsRange<DictionaryAttr>())) {
    if (!attributes.contains(LLVM::LLVMDialect::getByValAttrName()))
      continue;
    function.setArgAttrs(index, attributes);
    function.setArgAttr(index, NVVM::NVVMDialect::getGridConstantAttrName(),
                        UnitAttr::get(function.getContext()));
  }
}

struct NvptxConvertToLlvmPass
    : impl::NvptxConvertToLlvmPassBase<NvptxConvertToLlvmPass> {
  void runOnOperation() override {
    llvm::StringMap<ArrayAttr> arguments;
    for (auto function : getOperation().getOps<mlir::gpu::GPUFuncOp>())
      if (function.isKernel())
        arguments[function.getName()] = function.getArgAttrsAttr();
    if (failed(convertToNvvm(getOperation())))
      return signalPassFailure();
    for (auto function : getOperation().getOps<LLVM::LLVMFuncOp>())
      if (ArrayAttr own = arguments.lookup(function.getName()))
        restoreByValue(function, own);
  }
};

} // namespace
} // namespace meshattn::kernels
