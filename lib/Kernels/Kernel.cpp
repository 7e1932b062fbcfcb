#include "meshattn/Kernels/Kernel.h"

#include "meshattn/Dialect/Kernel/IR/Declaration.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlow.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/NVGPU/IR/NVGPUDialect.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/UB/IR/UBOps.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/Dialect/X86Vector/X86VectorDialect.h"
#include "mlir/Target/LLVMIR/Dialect/Builtin/BuiltinToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/GPU/GPUToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/LLVMIR/LLVMToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/NVVM/NVVMToLLVMIRTranslation.h"

using namespace mlir;

namespace meshattn::kernels {
namespace {

template <typename... Dialects>
struct DialectList {
  static void insert(DialectRegistry &registry) {
    registry.insert<Dialects...>();
  }
  static void load(MLIRContext *context) {
    context->loadDialect<Dialects...>();
  }
};

using KernelDialects =
    DialectList<KernelDialect, arith::ArithDialect, cf::ControlFlowDialect,
                func::FuncDialect, mlir::gpu::GPUDialect, LLVM::LLVMDialect,
                math::MathDialect, nvgpu::NVGPUDialect, NVVM::NVVMDialect,
                scf::SCFDialect, ub::UBDialect, vector::VectorDialect,
                x86vector::X86VectorDialect>;

} // namespace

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

void registerKernelDialects(DialectRegistry &registry) {
  KernelDialects::insert(registry);
  registerBuiltinDialectTranslation(registry);
  registerGPUDialectTranslation(registry);
  registerLLVMDialectTranslation(registry);
  registerNVVMDialectTranslation(registry);
}

void loadKernelDialects(MLIRContext *context) { KernelDialects::load(context); }

} // namespace meshattn::kernels
