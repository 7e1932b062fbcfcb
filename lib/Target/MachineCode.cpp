#include "Target/MachineCode.h"

#include "llvm/IR/LegacyPassManager.h"
#include "llvm/Passes/PassBuilder.h"

using namespace llvm;

namespace meshattn::kernels {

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
  [[maybe_unused]] bool refused =
      machine.addPassesToEmitFile(generator, stream, nullptr, fileType);
  assert(!refused && "the back end cannot emit this kind of file");
  generator.run(module);
  return std::string(bytes);
}

} // namespace meshattn::kernels
