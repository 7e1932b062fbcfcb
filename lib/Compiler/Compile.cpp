#include "meshattn/Compiler/Compile.h"

#include "Compiler/Entry.h"
#include "Compiler/KernelImages.h"
#include "Compiler/Steps.h"
#include "meshattn/Artifact/Emit.h"
#include "meshattn/Compiler/KernelCache.h"
#include "meshattn/Compiler/Registration.h"
#include "meshattn/Dialect/Exec/IR/Exec.h"
#include "meshattn/Dialect/Exec/Transforms/Passes.h"
#include "meshattn/Dialect/Exec/Transforms/TuneKernels.h"
#include "meshattn/Planner/Planner.h"
#include "mlir/IR/Verifier.h"
#include "mlir/Support/DebugStringHelper.h"

using namespace mlir;

namespace meshattn {

static LogicalResult run(ModuleOp module,
                         function_ref<void(OpPassManager &)> build) {
  PassManager passes(module.getContext());
  build(passes);
  return passes.run(module);
}

static LogicalResult tune(ModuleOp module, const CompileOptions &options) {
  return run(module, [&](OpPassManager &passes) {
    passes.addPass(exec::createTuneKernelsPass(options.target, options.tuning));
  });
}

/// Takes `module`, on planned buffers, to `options.stage`.
static FailureOr<std::string> generate(ModuleOp module, func::FuncOp entry,
                                       const CompileOptions &options,
                                       const Plan &plan) {
  const kernels::Target &target = options.target;
  std::string text;
  llvm::raw_string_ostream out(text);
  if (options.stage == Stage::Kernels) {
    if (failed(run(module, [&](OpPassManager &passes) {
          passes.addPass(exec::createGenerateKernelsPass(
              {target.name().str(), target.processor}));
        })))
      return failure();
    for (auto kernel : module.getOps<exec::KernelOp>()) {
      kernel.getCode().front().front().print(out,
                                             OpPrintingFlags().useLocalScope());
      out << "\n";
    }
    return text;
  }

  FailureOr<llvm::StringMap<std::string>> images =
      buildKernelImages(module, target, options.cache);
  if (failed(images))
    return failure();
  if (options.stage == Stage::Artifact)
    return emitArtifact(entry, target, *images, plan);
  for (auto kernel : module.getOps<exec::KernelOp>())
    out << images->at(kernel.getSymName());
  return text;
}

/// `module` has launches and collectives on tensors.
static FailureOr<std::string> generateSteps(ModuleOp module,
                                            CompileOptions options) {
  // Steps share most of their kernels.
  KernelCache inMemory{CacheOptions()};
  if (!options.cache)
    options.cache = &inMemory;
  options.stage = Stage::Artifact;
  return exportSteps(
      module.lookupSymbol<func::FuncOp>("main"),
      [&](ModuleOp step, func::FuncOp entry) -> FailureOr<std::string> {
        if (failed(run(step, buildBufferPipeline)) ||
            failed(tune(step, options)))
          return failure();
        Plan plan;
        plan.workspaceBytes = exec::workspaceBytes(entry);
        return generate(step, entry, options, plan);
      });
}

FailureOr<Compiled> compile(ModuleOp original, CompileOptions options) {
  if (!options.target.isGpu() && options.target.triple.empty()) {
    llvm::Expected<kernels::Target> target =
        kernels::Target::get("cpu", options.target.processor);
    if (!target)
      return emitError(original.getLoc()) << llvm::toString(target.takeError());
    options.target = std::move(*target);
  }
  if (options.stage == Stage::Ptx && !options.target.isGpu())
    return emitError(original.getLoc())
           << "PTX is for GPU targets, not the CPU";
  if (failed(verify(original)))
    return failure();
  OwningOpRef<ModuleOp> module = original.clone();
  FailureOr<func::FuncOp> entry = findEntry(*module);
  if (failed(entry))
    return failure();
  for (auto function : module->getOps<func::FuncOp>())
    function.setVisibility(function == *entry
                               ? SymbolTable::Visibility::Public
                               : SymbolTable::Visibility::Private);

  Compiled compiled;
  if (failed(run(*module,
                 [&](OpPassManager &passes) {
                   buildShardingPipeline(passes, options.grad);
                 })) ||
      failed(verifyCompilable(*entry)))
    return failure();
  FailureOr<Machine> machine = Machine::of(*module, options.target.isGpu());
  if (failed(machine) ||
      failed(planAttention(*entry, *machine,
                           options.explain || options.stage == Stage::Plan,
                           compiled.plan)) ||
      failed(run(*module, buildPartitionPipeline)))
    return failure();
  if (options.stage == Stage::Partitioned)
    compiled.output = debugString(*module->getOperation());
  if (failed(run(*module, [&](OpPassManager &passes) {
        buildConversionPipeline(passes, options.target.isGpu());
      })))
    return failure();
  // The plan is read from buffers, whatever the stage.
  OwningOpRef<ModuleOp> onValues;
  if (options.stage == Stage::Steps)
    onValues = module->clone();
  if (failed(run(*module, buildBufferPipeline)))
    return failure();
  if (options.stage == Stage::Tunings)
    compiled.output = exec::listTunings(*module, options.target).toJson();
  if (failed(tune(*module, options)))
    return failure();
  compiled.plan.describeCommands(*entry, *machine);
  if (compiled.plan.workspaceBytes > machine->memoryBudget)
    return entry->emitError()
           << "@main needs " << compiled.plan.workspaceBytes
           << " bytes of workspace, but the memory budget is "
           << machine->memoryBudget;
  if (llvm::is_contained({Stage::Plan, Stage::Partitioned, Stage::Tunings},
                         options.stage))
    return compiled;

  FailureOr<std::string> output =
      onValues ? generateSteps(*onValues, options)
               : generate(*module, *entry, options, compiled.plan);
  if (failed(output))
    return failure();
  compiled.output = std::move(*output);
  return compiled;
}

} // namespace meshattn
