#include "meshattn/Dialect/Exec/IR/Exec.h"
#include "meshattn/Dialect/Exec/Transforms/Passes.h"

#include "mlir/Dialect/SCF/IR/SCF.h"

using namespace mlir;

namespace meshattn::exec {

#define GEN_PASS_DEF_VERIFYCOLLECTIVESPASS
#include "meshattn/Dialect/Exec/Transforms/Passes.h.inc"

namespace {

/// The `spmd.index` that `op`'s operands depend on and that differs within
/// `group`; null if there is none. What a loop or a condition carries is taken
/// to depend on all that is in it.
Operation *findDivergence(Operation *op, const spmd::Mesh &mesh,
                          const spmd::Axes &group) {
  SetVector<Value> values;
  auto add = [&](Operation *user) {
    for (Value operand : user->getOperands())
      if (!isa<ShapedType>(operand.getType()))
        values.insert(operand);
  };
  add(op);
  for (size_t next = 0; next < values.size(); ++next) {
    Value value = values[next];
    if (auto index = value.getDefiningOp<spmd::IndexOp>())
      if (!mesh.resolve(index.getGroup()).isIndependentOf(group))
        return index;
    if (Operation *definition = value.getDefiningOp())
      definition->walk(add);
    else if (scf::ForOp loop = scf::getForInductionVarOwner(value))
      add(loop);
    else
      value.getParentBlock()->getParentOp()->walk(add);
  }
  return nullptr;
}

LogicalResult verifyCollective(CollectiveOp op, const spmd::Mesh &mesh) {
  StringRef kind = stringifyCollectiveKind(op.getKind());
  for (Operation *parent = op->getParentOp();
       !parent->hasTrait<OpTrait::IsIsolatedFromAbove>();
       parent = parent->getParentOp())
    if (findDivergence(parent, mesh, mesh.resolve(op.getGroup())))
      return op.emitError()
             << "this " << kind << " would hang: it is inside an '"
             << parent->getName()
             << "' that differs between the members of its group, "
             << op.getGroup();
  if (!op.getEvent())
    return success();
  Operation *wait = op.getWait();
  if (!wait)
    return op.emitError() << "this " << kind
                          << " is started, but no 'exec.wait " << *op.getEvent()
                          << "' follows in its block";
  for (Operation *next = op->getNextNode(); next != wait;
       next = next->getNextNode()) {
    if (op.conflictsWith(next))
      return next->emitOpError()
             << "touches a buffer of the " << kind << " with event "
             << *op.getEvent() << " before its wait";
    WalkResult reused = next->walk([&](CollectiveOp other) -> WalkResult {
      if (other.getEvent() == op.getEvent())
        return other.emitError() << "event " << *op.getEvent()
                                 << " is started again before its wait";
      return WalkResult::advance();
    });
    if (reused.wasInterrupted())
      return failure();
  }
  return success();
}

struct VerifyCollectivesPass
    : impl::VerifyCollectivesPassBase<VerifyCollectivesPass> {
  void runOnOperation() override {
    spmd::Mesh mesh = spmd::Mesh::of(getOperation());
    DenseSet<Operation *> awaited;
    WalkResult walk = getOperation().walk([&](Operation *op) -> WalkResult {
      if (auto collective = dyn_cast<CollectiveOp>(op)) {
        awaited.insert(collective.getWait());
        return verifyCollective(collective, mesh);
      }
      if (isa<WaitOp>(op) && !awaited.contains(op))
        return op->emitOpError() << "has no start before it in its block";
      return WalkResult::advance();
    });
    if (walk.wasInterrupted())
      signalPassFailure();
    markAllAnalysesPreserved();
  }
};

} // namespace
} // namespace meshattn::exec
