#include "meshattn/Dialect/Exec/Transforms/Passes.h"
#include "meshattn/Dialect/Kernel/IR/Declaration.h"

using namespace mlir;

namespace meshattn::exec {

#define GEN_PASS_DEF_GENERATETILESPASS
#include "meshattn/Dialect/Exec/Transforms/Passes.h.inc"

namespace {

struct GenerateTilesPass : impl::GenerateTilesPassBase<GenerateTilesPass> {

  void runOnOperation() override {
    for (auto op : getOperation().getOps<kernels::Declaration>())
      if (op.getCode().empty())
        op.getCode().emplaceBlock().push_back(op.generateTiles().release());
  }
};

} // namespace
} // namespace meshattn::exec
