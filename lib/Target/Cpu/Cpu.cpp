#include "Target/Cpu/Cpu.h"

#include "Target/Cpu/AttentionTask.h"
#include "meshattn/Target/Passes.h"
#include "mlir/Conversion/ArithToLLVM/ArithToLLVM.h"
#include "mlir/Conversion/ControlFlowToLLVM/ControlFlowToLLVM.h"
#include "mlir/Conversion/FuncToLLVM/ConvertFuncToLLVM.h"
#include "mlir/Conversion/LLVMCommon/ConversionTarget.h"
#include "mlir/Conversion/SCFToControlFlow/SCFToControlFlow.h"
#include "mlir/Conversion/UBToLLVM/UBToLLVM.h"
#include "mlir/Conversion/VectorToLLVM/ConvertVectorToLLVM.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/X86Vector/Transforms.h"
#include "mlir/Target/LLVMIR/Export.h"

using namespace mlir;

namespace meshattn::kernels {
#define GEN_PASS_DEF_CPUCONVERTTOLLVMPASS
#include "meshattn/Target/Passes.h.inc"
} // namespace meshattn::kernels

namespace meshattn::kernels::cpu {

LLVM::TargetAttr statedTarget(ModuleOp code) {
  auto target = code->getAttrOfType<LLVM::TargetAttr>(
      LLVM::LLVMDialect::getTargetAttrName());
  if (!target)
    emitError(code.getLoc()) << "a CPU kernel's module needs an 'llvm.target'";
  return target;
}

namespace {

struct ConvertPass : impl::CpuConvertToLlvmPassBase<ConvertPass> {
  void runOnOperation() override {
    MLIRContext *context = &getContext();
    LLVMTypeConverter converter(context);
    RewritePatternSet patterns(context);
    addScalarIntrinsics(converter, patterns);
    populateVectorToLLVMConversionPatterns(converter, patterns);
    populateX86VectorLegalizeForLLVMExportPatterns(converter, patterns);
    populateFuncToLLVMConversionPatterns(converter, patterns);
    ub::populateUBToLLVMConversionPatterns(converter, patterns);
    arith::populateArithToLLVMConversionPatterns(converter, patterns);
    cf::populateControlFlowToLLVMConversionPatterns(converter, patterns);
    LLVMConversionTarget target(*context);
    target.addLegalOp<ModuleOp>();
    if (failed(
            applyFullConversion(getOperation(), target, std::move(patterns))))
      signalPassFailure();
  }
};

struct CpuBackend final : Backend {
  MaybeSchedule schedule(Attribute work, const Target &target) const override {
    if (auto grid = dyn_cast<GridAttr>(work))
      return scheduleGrid(grid);
    if (auto product = dyn_cast<MatmulWorkAttr>(work))
      return scheduleMatmul(product, target);
    if (!isa<AttentionWorkAttr>(work))
      return llvm::createStringError("no schedule is for its work");
    AttentionWork own(work);
    if (own.has(Trait::Decodes))
      return scheduleDecode({own, RegisterBlock(target)});
    AttentionPlan plan(own, {target, own.type, own.type});
    if (!own.has(Trait::Differentiates))
      return scheduleForward(plan);
    if (own.writes)
      return llvm::createStringError("it has 'writes', which only a GPU takes");
    return scheduleBackward(plan);
  }

  /// One function, called once for each task, with the parameters in an array.
  void buildEntry(ModuleOp code, const ScheduledKernel &kernel,
                  const Target &target, Emitter &emit,
                  function_ref<void(const Entry &)> body) const override {
    SmallVector<StringAttr> features;
    for (const std::string &feature : target.features)
      features.push_back(emit.getStringAttr("+" + feature));
    code->setAttr(LLVM::LLVMDialect::getTargetAttrName(),
                  emit.getAttr<LLVM::TargetAttr>(
                      emit.getStringAttr(target.triple),
                      emit.getStringAttr(target.processor),
                      emit.getAttr<LLVM::TargetFeaturesAttr>(features)));
    Type address = LLVM::LLVMPointerType::get(code.getContext());
    auto function = func::FuncOp::create(
        emit, kernel.name,
        emit.getFunctionType({address, emit.getI64Type(), address}, {}));
    emit.setInsertionPointToStart(function.addEntryBlock());
    Exprs given = emit.wrapAll(function.getArguments());
    Entry entry{emit, {}, given[1], {}, {}, {given[2], emit.getF32Type()}};
    for (auto [index, parameter] : llvm::enumerate(kernel.parameters)) {
      Pointer all{given[0], parameter.type(address)};
      entry.arguments.add(parameter.name, all.load(index, 1, sizeof(int64_t)));
    }
    body(entry);
    func::ReturnOp::create(emit);
  }

  void buildLowering(OpPassManager &passes) const override {
    passes.addPass(createCpuExpandConversionsPass());
    passes.addPass(createSCFToControlFlowPass());
    passes.addPass(createCpuConvertToLlvmPass());
  }

  FailureOr<std::string> emitImage(ModuleOp code) const override {
    LLVM::TargetAttr target = statedTarget(code);
    llvm::LLVMContext context;
    auto module = target ? translateModuleToLLVMIR(code, context) : nullptr;
    if (!module)
      return failure();
    llvm::Expected<std::string> image = buildSharedObject(*module, target);
    if (!image)
      return code.emitError("cannot link a kernel: ")
             << llvm::toString(image.takeError());
    return *image;
  }
};

} // namespace

const Backend &backend() {
  static const CpuBackend instance;
  return instance;
}

} // namespace meshattn::kernels::cpu
