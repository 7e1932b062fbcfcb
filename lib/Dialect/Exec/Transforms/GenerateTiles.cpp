#include "Target/Target.h"
#include "meshattn/Dialect/Exec/Transforms/Passes.h"

using namespace mlir;

namespace meshattn::exec {

#define GEN_PASS_DEF_GENERATETILESPASS
#include "meshattn/Dialect/Exec/Transforms/Passes.h.inc"

namespace {

struct GenerateTilesPass : impl::GenerateTilesPassBase<GenerateTilesPass> {
  LogicalResult initialize(MLIRContext *context) override {
    kernels::loadKernelDialects(context);
    return success();
  }

  void runOnOperation() override {
    for (auto op : getOperation().getOps<kernels::Declaration>())
      if (op.getCode().empty())
        op.getCode().emplaceBlock().push_back(
            kernels::generateTiles(op).release());
  }
};

} // namespace
} // namespace meshattn::exec
