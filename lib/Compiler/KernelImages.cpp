#include "Compiler/KernelImages.h"

#include "meshattn/Dialect/Exec/IR/Exec.h"
#include "mlir/AsmParser/AsmParser.h"
#include "mlir/Support/DebugStringHelper.h"
#include "llvm/Support/ThreadPool.h"

using namespace mlir;

namespace meshattn {
namespace {

struct Job {
  exec::KernelOp op;
  std::string descriptor;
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
  job.image =
      kernels::compileImage(*kernel->generate(&context, target), target);
}

} // namespace

FailureOr<llvm::StringMap<std::string>>
buildKernelImages(ModuleOp module, const kernels::Target &target) {
  std::vector<Job> jobs;
  for (auto op : module.getOps<exec::KernelOp>())
    jobs.push_back({op, debugString(op.getDescriptor())});

  // The longest descriptors are attention's, which take longest to build.
  llvm::sort(jobs, [](const Job &left, const Job &right) {
    return left.descriptor.size() > right.descriptor.size();
  });
  llvm::DefaultThreadPool pool;
  for (Job &job : jobs)
    pool.async([&] { build(job, target); });
  pool.wait();

  llvm::StringMap<std::string> images;
  for (Job &job : jobs) {
    if (failed(job.image))
      return job.op.emitError() << "cannot build kernel " << job.op.getSymName()
                                << ": " << job.error;
    images[job.op.getSymName()] = std::move(*job.image);
  }
  return images;
}

} // namespace meshattn
