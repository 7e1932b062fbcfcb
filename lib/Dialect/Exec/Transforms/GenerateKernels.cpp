#include "meshattn/Dialect/Exec/Transforms/GenerateKernels.h"

#include "Target/Target.h"
#include "meshattn/Dialect/Exec/IR/Exec.h"
#include "meshattn/Dialect/Exec/Transforms/Passes.h"

using namespace mlir;

namespace meshattn::exec {

#define GEN_PASS_DEF_GENERATEKERNELSPASS
#include "meshattn/Dialect/Exec/Transforms/Passes.h.inc"

namespace {

struct GenerateKernelsPass
    : impl::GenerateKernelsPassBase<GenerateKernelsPass> {
  using Base::Base;

  LogicalResult initialize(MLIRContext *context) override {
    kernels::loadKernelDialects(context);
    return success();
  }

  void runOnOperation() override {
    llvm::Expected<kernels::Target> machine =
        given ? *given : kernels::Target::get(target, processor);
    if (!machine) {
      getOperation().emitError(llvm::toString(machine.takeError()));
      return signalPassFailure();
    }
    for (auto op : getOperation().getOps<kernels::Declaration>())
      if (op.getCode().empty()) {
        auto code = kernels::generateKernel(op, *machine);
        if (!code)
          return signalPassFailure();
        op.getCode().emplaceBlock().push_back(code.release());
      }
  }

  std::optional<kernels::Target> given;
};

} // namespace

std::unique_ptr<Pass> createGenerateKernelsPass(kernels::Target target) {
  auto pass = std::make_unique<GenerateKernelsPass>(
      GenerateKernelsPassOptions{target.name().str(), target.processor});
  pass->given = std::move(target);
  return pass;
}

} // namespace meshattn::exec
