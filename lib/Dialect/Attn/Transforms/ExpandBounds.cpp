#include "meshattn/Dialect/Attn/IR/Attn.h"
#include "meshattn/Dialect/Attn/Transforms/Passes.h"

using namespace mlir;

namespace meshattn::attn {

#define GEN_PASS_DEF_EXPANDBOUNDSPASS
#include "meshattn/Dialect/Attn/Transforms/Passes.h.inc"

namespace {

struct ExpandBoundsPass : impl::ExpandBoundsPassBase<ExpandBoundsPass> {
  void runOnOperation() override {
    SmallVector<BoundsOp> all;
    getOperation().walk([&](BoundsOp op) { all.push_back(op); });
    for (BoundsOp bounds : all) {
      for (Operation *user : llvm::to_vector(bounds->getUsers())) {
        auto op = dyn_cast<GlobalAttention>(user);
        if (!op)
          continue;
        op.getBoundsMutable().clear();
        op.getQPositionsMutable().assign(
            bounds.getQPositionsMutable().getAsOperandRange());
        op.getKvPositionsMutable().assign(
            bounds.getKvPositionsMutable().getAsOperandRange());
        op.getQSegmentsMutable().assign(
            bounds.getQSegmentsMutable().getAsOperandRange());
        op.getKvSegmentsMutable().assign(
            bounds.getKvSegmentsMutable().getAsOperandRange());
        op.getKvLengthsMutable().assign(
            bounds.getKvLengthsMutable().getAsOperandRange());
      }
      if (bounds->use_empty())
        bounds.erase();
    }
  }
};

} // namespace
} // namespace meshattn::attn
