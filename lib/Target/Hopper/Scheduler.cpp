#include "Target/Hopper/Scheduler.h"

#include "Target/Hopper/Roles.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

using namespace mlir;

namespace meshattn::kernels::gpu::hopper {

Exprs forEachItem(const Entry &entry, Pointer counter, Expr count,
                  ArrayRef<Expr> initial,
                  function_ref<Exprs(Expr, Exprs)> body) {
  Emitter &emit = count.emitter();
  auto claim = [&] {
    return Exprs{emit.make<LLVM::AtomicRMWOp>(
        LLVM::AtomicBinOp::add, counter.address, emit.i32(1),
        LLVM::AtomicOrdering::monotonic, /*syncscope=*/"device")};
  };
  // The item goes last among the values.
  Exprs values(initial);
  values.push_back(entry.block);
  values = emit.loopWhile(
      values, [&](const Exprs &held) { return held.back() < count; },
      [&](Exprs held) {
        Expr item = held.pop_back_val();
        Exprs next = body(item, held);
        Exprs claimed = emit.choose(entry.thread % kWarpSize == 0, claim,
                                    [&] { return Exprs{emit.i32(0)}; });
        next.push_back(entry.blocks + uniform(claimed[0]));
        return next;
      });
  values.pop_back();
  return values;
}

} // namespace meshattn::kernels::gpu::hopper
