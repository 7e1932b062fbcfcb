#include "Compiler/KernelImages.h"

#include "Compiler/Pipeline.h"
#include "Compiler/Threads.h"
#include "Target/Target.h"
#include "meshattn/Compiler/KernelCache.h"
#include "meshattn/Dialect/Exec/IR/Exec.h"
#include "mlir/IR/Verifier.h"
#include "mlir/Parser/Parser.h"
#include "llvm/Support/Threading.h"

#include <atomic>

using namespace mlir;

namespace meshattn {
namespace {

struct Job {
  kernels::Declaration op;
  std::string text;
  std::string key;
  FailureOr<std::string> image = failure();
  std::string error;
};

/// Works in a context of its own. A context never frees what it has seen, and
/// a kernel's lowering would be most of what the caller's held.
void build(Job &job, const CompileOptions &options) {
  TimingScope timing;
  if (options.timing)
    timing = options.timing->nest(job.op.getSymName());
  DialectRegistry registry;
  kernels::registerKernelDialects(registry);
  MLIRContext context(registry, MLIRContext::Threading::DISABLED);
  kernels::loadKernelDialects(&context);
  ScopedDiagnosticHandler handler(&context, [&](Diagnostic &diagnostic) {
    if (job.error.empty() &&
        diagnostic.getSeverity() == DiagnosticSeverity::Error)
      job.error = diagnostic.str();
  });

  TimingScope step = timing.nest("Generate");
  auto declared = parseSourceString<ModuleOp>(job.text, &context);
  if (!declared)
    return;
  auto declaration = *declared->getOps<kernels::Declaration>().begin();
  OwningOpRef<ModuleOp> code = declaration.generateTiles();
  if (failed(verify(*code)))
    return;
  step.stop();

  const kernels::Backend &backend = kernels::Backend::of(options.target);
  auto passes = PassManager::on<ModuleOp>(&context);
  kernels::buildTileLowering(passes, options.target);
  backend.buildLowering(passes);
  // Kernels are long, and the tests verify them after each pass.
  passes.enableVerifier(false);
  if (failed(instrument(passes, options, timing)) || failed(passes.run(*code)))
    return;
  step = timing.nest("Emit machine code");
  job.image = backend.emitImage(*code);
}

} // namespace

FailureOr<llvm::StringMap<std::string>>
buildKernelImages(ModuleOp module, const CompileOptions &options) {
  KernelCache *cache = options.cache;
  llvm::StringMap<std::string> images;
  std::vector<Job> jobs;
  for (auto op : module.getOps<kernels::Declaration>()) {
    std::string text = op.getText();
    std::string key = KernelCache::key(text, options.target);
    if (auto image = cache ? cache->lookup(key) : std::nullopt)
      images[op.getSymName()] = std::move(*image);
    else
      jobs.push_back({op, text, key});
  }
  if (jobs.empty())
    return images;

  // Attention's kernels take longest to build.
  llvm::partition(jobs, [](const Job &job) {
    return isa<kernels::AttentionDeclaration>(*job.op);
  });
  std::atomic<size_t> next = 0;
  size_t cores = options.instrument
                     ? 1
                     : llvm::hardware_concurrency().compute_thread_count();
  bool hasRun = runOnThreads(std::min(cores, jobs.size()), [&] {
    for (size_t number = next++; number < jobs.size(); number = next++)
      build(jobs[number], options);
  });
  if (!hasRun)
    return module.emitError(kNoThread);

  for (Job &job : jobs) {
    if (failed(job.image))
      return job.op.emitError() << "cannot build kernel " << job.op.getSymName()
                                << ": " << job.error;
    if (cache)
      cache->store(job.key, *job.image);
    images[job.op.getSymName()] = std::move(*job.image);
  }
  return images;
}

} // namespace meshattn
