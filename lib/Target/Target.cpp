#include "Target/Target.h"

#include "Target/Ampere/Ampere.h"
#include "Target/Cpu/Cpu.h"
#include "Target/Hopper/Hopper.h"
#include "mlir/Conversion/ArithCommon/AttrToLLVMConverter.h"
#include "mlir/Conversion/LLVMCommon/VectorPattern.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "llvm/IR/LegacyPassManager.h"
#include "llvm/Passes/PassBuilder.h"

using namespace llvm;

namespace meshattn::kernels {

Expected<Target> Target::get(StringRef name, StringRef processor) {
  for (Kind kind : {Kind::Cpu, Kind::Sm80, Kind::Sm90}) {
    Target target{kind};
    if (target.name() != name)
      continue;
    if (!target.isGpu())
      return cpu::describe(processor);
    if (!processor.empty())
      return createStringError("processor '" + processor +
                               "' applies only to the cpu target, not to " +
                               name);
    return target;
  }
  return createStringError("unknown target '" + name +
                           "'; the targets are cpu, sm_80 and sm_90");
}

StringRef Target::name() const {
  return std::array{"cpu", "sm_80", "sm_90"}[llvm::to_underlying(kind)];
}

const Backend &Backend::of(const Target &target) {
  if (target.kind == Target::Kind::Sm90)
    return gpu::hopper::backend();
  return target.isGpu() ? gpu::ampere::backend() : cpu::backend();
}

template <typename From, typename To>
using ToIntrinsic =
    mlir::VectorConvertToLLVMPattern<From, To,
                                     mlir::arith::AttrConvertFastMathToLLVM>;

void addScalarIntrinsics(const mlir::LLVMTypeConverter &converter,
                         mlir::RewritePatternSet &patterns) {
  using namespace mlir;
  patterns.add<ToIntrinsic<math::FmaOp, LLVM::FMulAddOp>,
               ToIntrinsic<math::AbsFOp, LLVM::FAbsOp>,
               ToIntrinsic<math::SqrtOp, LLVM::SqrtOp>,
               ToIntrinsic<arith::MinNumFOp, LLVM::MinNumOp>,
               ToIntrinsic<arith::MaxNumFOp, LLVM::MaxNumOp>>(converter,
                                                              /*benefit=*/2);
}

std::string emitMachineCode(Module &module, TargetMachine &machine,
                            StringRef pipeline, CodeGenFileType fileType,
                            function_ref<void(Module &)> prepare) {
  LoopAnalysisManager loops;
  FunctionAnalysisManager functions;
  CGSCCAnalysisManager calls;
  ModuleAnalysisManager modules;
  PassBuilder builder(&machine);
  builder.registerModuleAnalyses(modules);
  builder.registerCGSCCAnalyses(calls);
  builder.registerFunctionAnalyses(functions);
  builder.registerLoopAnalyses(loops);
  builder.crossRegisterProxies(loops, functions, calls, modules);
  ModulePassManager optimizer;
  cantFail(builder.parsePassPipeline(optimizer, pipeline));
  optimizer.run(module, modules);
  if (prepare)
    prepare(module);

  SmallString<0> bytes;
  raw_svector_ostream stream(bytes);
  legacy::PassManager generator;
  if (machine.addPassesToEmitFile(generator, stream, nullptr, fileType))
    llvm_unreachable("the back end cannot emit this kind of file");
  generator.run(module);
  return std::string(bytes);
}

} // namespace meshattn::kernels
