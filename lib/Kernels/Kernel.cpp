#include "meshattn/Kernels/Kernel.h"

#include "Kernels/Attention/BackwardConfig.h"
#include "Kernels/Attention/DecodeConfig.h"
#include "Kernels/Attention/ForwardConfig.h"
#include "Kernels/Attention/LargeRows.h"
#include "Kernels/Attention/Merge.h"
#include "Kernels/Attention/Sums.h"
#include "Kernels/Attention/Tags.h"
#include "Kernels/Attention/Unfused.h"
#include "Kernels/Attention/UnfusedBackward.h"
#include "Kernels/Cache/Append.h"
#include "Kernels/Experts/Routing.h"
#include "Kernels/Loops/Loops.h"
#include "Kernels/Matmul/Matmul.h"
#include "Kernels/Movement/Combine.h"
#include "Kernels/Movement/Copies.h"
#include "Kernels/Movement/Tables.h"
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

struct Kind {
  llvm::StringLiteral name;
  std::unique_ptr<Kernel> (*get)(DictionaryAttr, ErrorEmitter);
};

constexpr Kind kKinds[] = {
    {"tags", getTags},
    {"bounds", getBounds},
    {"pack", getPack},
    {"unpack", getUnpack},
    {"spread", getSpread},
    {"combine", getCombine},
    {"merge", getMerge},
    {"partial_pack", getPartialPack},
    {"forward", getForwardKernel},
    {"advance", getAdvance},
    {"append", getAppend},
    {"scores", getScores},
    {"mix", getMix},
    {"decode", getDecodeKernel},
    {"delta", getDelta},
    {"map", getLoops},
    {"column_reduce", getLoops},
    {"row_reduce", getLoops},
    {"constant", getConstant},
    {"lookup", getLookup},
    {"add_rows", getAddRows},
    {"fold", getFold},
    {"head_sums", getHeadSums},
    {"backward", getBackwardKernel},
    {"row_totals", getRowTotals},
    {"large_row_grads", getLargeRowGrads},
    {"bias_grad", getBiasGrad},
    {"score_grads", getScoreGrads},
    {"query_grads", getQueryGrads},
    {"key_grads", getKeyGrads},
    {"matmul", getMatmul},
    {"top_k", getTopK},
    {"admit", getAdmit},
    {"count_choices", getCountChoices},
    {"place_choices", getPlaceChoices},
    {"sum_rows", getSumRows},
};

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
    DialectList<arith::ArithDialect, cf::ControlFlowDialect, func::FuncDialect,
                mlir::gpu::GPUDialect, LLVM::LLVMDialect, math::MathDialect,
                nvgpu::NVGPUDialect, NVVM::NVVMDialect, scf::SCFDialect,
                ub::UBDialect, vector::VectorDialect,
                x86vector::X86VectorDialect>;

std::unique_ptr<Kernel> getTuned(DictionaryAttr descriptor,
                                 ErrorEmitter emitError) {
  NamedAttrList entries(descriptor);
  auto name = dyn_cast_or_null<StringAttr>(entries.erase(kTarget));
  auto values = dyn_cast_or_null<DictionaryAttr>(entries.erase(kTuning));
  auto isInteger = [](NamedAttribute entry) {
    auto value = dyn_cast<IntegerAttr>(entry.getValue());
    return value && value.getType().isSignlessInteger(64);
  };
  if (!name || !values || !llvm::all_of(values, isInteger)) {
    emitError() << "a tuned kernel needs a string '" << kTarget << "' and a '"
                << kTuning << "' that is a dictionary of integers";
    return nullptr;
  }
  llvm::Expected<Target> target = Target::get(name);
  if (!target) {
    emitError() << llvm::toString(target.takeError());
    return nullptr;
  }
  std::unique_ptr<Kernel> plain =
      Kernel::get(entries.getDictionary(descriptor.getContext()), emitError);
  if (!plain)
    return nullptr;
  Tuning changes;
  for (NamedAttribute entry : values)
    changes[entry.getName().str()] =
        cast<IntegerAttr>(entry.getValue()).getInt();
  std::optional tuning = plain->completeTuning(*target, changes, emitError);
  return tuning ? plain->tuned(*target, *tuning, emitError) : nullptr;
}

} // namespace

std::unique_ptr<Kernel> Kernel::get(DictionaryAttr descriptor,
                                    ErrorEmitter emitError) {
  if (descriptor.contains(kTarget) || descriptor.contains(kTuning))
    return getTuned(descriptor, emitError);
  auto name = descriptor.getAs<StringAttr>("kind");
  for (const Kind &kind : kKinds)
    if (name && name == kind.name)
      return kind.get(descriptor, emitError);
  InFlightDiagnostic error = emitError();
  error << "kernel " << descriptor << " needs a 'kind' among ";
  llvm::interleaveComma(kKinds, error,
                        [&](const Kind &kind) { error << kind.name; });
  return nullptr;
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
