#include "Compiler/KernelImages.h"

#include "Compiler/Threads.h"
#include "meshattn/Dialect/Exec/IR/Exec.h"
#include "mlir/AsmParser/AsmParser.h"
#include "mlir/Support/DebugStringHelper.h"
#include "llvm/Support/Threading.h"

#include <atomic>

using namespace mlir;

namespace meshattn {
namespace {

struct Job {
  exec::KernelOp op;
  std::string descriptor;
  std::string key;
  FailureOr<std::string> image = failure();
  std::string error;
};

/// Works in a context of its own. A context never frees what it has seen, and
/// a kernel's lowering would be most of what the caller's held.
void build(Job &job, const kernels::Target &target) {
  DialectRegistry registry;
  kernels::registerKernelDialects(registry);
  MLIRContext context(registry, MLIRContext::Threading::DISABLED);
  kernels::loadKernelDialects(&context);
  ScopedDiagnosticHandler handler(&context, [&](Diagnostic &diagnostic) {
    if (job.error.empty() &&
        diagnostic.getSeverity() == DiagnosticSeverity::Error)
      job.error = diagnostic.str();
  });
  std::unique_ptr<kernels::Kernel> kernel = kernels::Kernel::get(
      cast<DictionaryAttr>(parseAttribute(job.descriptor, &context)),
      [&] { return emitError(UnknownLoc::get(&context)); });
  if (OwningOpRef<ModuleOp> code = kernel->generate(&context, target))
    job.image = kernels::compileImage(*code, target);
}

} // namespace

FailureOr<llvm::StringMap<std::string>>
buildKernelImages(ModuleOp module, const kernels::Target &target,
                  KernelCache *cache) {
  llvm::StringMap<std::string> images;
  std::vector<Job> jobs;
  for (auto op : module.getOps<exec::KernelOp>()) {
    std::string descriptor = debugString(op.getDescriptor());
    std::string key = KernelCache::key(descriptor, target);
    if (auto image = cache ? cache->lookup(key) : std::nullopt)
      images[op.getSymName()] = std::move(*image);
    else
      jobs.push_back({op, descriptor, key});
  }
  if (jobs.empty())
    return images;

  // The longest descriptors are attention's, which take longest to build.
  llvm::sort(jobs, [](const Job &left, const Job &right) {
    return left.descriptor.size() > right.descriptor.size();
  });
  std::atomic<size_t> next = 0;
  size_t cores = llvm::hardware_concurrency().compute_thread_count();
  bool hasRun = runOnThreads(std::min(cores, jobs.size()), [&] {
    for (size_t number = next++; number < jobs.size(); number = next++)
      build(jobs[number], target);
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
