#include "meshattn/Dialect/Exec/IR/Exec.h"
#include "meshattn/Dialect/Exec/Transforms/Passes.h"
#include "meshattn/Dialect/Spmd/Transforms/Annotations.h"

#include "mlir/Dialect/MemRef/IR/MemRef.h"

#include <map>

using namespace mlir;

namespace meshattn::exec {

#define GEN_PASS_DEF_PLANBUFFERSPASS
#include "meshattn/Dialect/Exec/Transforms/Passes.h.inc"

namespace {

/// Suits NCCL, vector loads and cache lines alike.
constexpr int64_t kAlignment = 256;

/// From the first op that uses a buffer to the last, both included.
struct Lifetime {
  int64_t first = std::numeric_limits<int64_t>::max();
  int64_t last = -1;
};

/// Numbers a function's ops. A loop's span covers those of its body.
class Timeline {
public:
  explicit Timeline(func::FuncOp function) {
    int64_t now = 0;
    function.walk([&](Operation *op, const WalkStage &stage) {
      if (stage.isBeforeAllRegions())
        spans[op].first = ++now;
      spans[op].last = now;
    });
  }

  /// A buffer that is used in a loop and defined outside lives all through it.
  /// One that a collective has started on lives until the wait.
  Lifetime of(Value buffer) const {
    Lifetime lifetime;
    for (Operation *user : buffer.getUsers()) {
      Lifetime span =
          spans.lookup(buffer.getParentBlock()->findAncestorOpInBlock(*user));
      if (auto collective = dyn_cast<CollectiveOp>(user))
        span.last =
            std::max(span.last, spans.lookup(collective.getWait()).last);
      lifetime.first = std::min(lifetime.first, span.first);
      lifetime.last = std::max(lifetime.last, span.last);
    }
    return lifetime;
  }

private:
  DenseMap<Operation *, Lifetime> spans;
};

/// Makes every returned buffer the one that the caller expects it in.
void placeResults(func::FuncOp function) {
  Operation *exit = function.front().getTerminator();
  OpBuilder builder(exit);
  Timeline timeline(function);
  SmallVector<std::pair<OpOperand *, Value>> copies;
  for (OpOperand &returned : exit->getOpOperands()) {
    unsigned number = returned.getOperandNumber();
    Value buffer = returned.get();
    Value home;
    if (std::optional<unsigned> alias =
            spmd::aliasedArgument(function, number)) {
      home = function.getArgument(*alias);
    } else {
      OpBuilder entry(function.getBody());
      home = ResultOp::create(entry, exit->getLoc(), buffer.getType(), number);
    }
    if (buffer == home)
      continue;
    auto alloc = buffer.getDefiningOp<memref::AllocOp>();
    if (alloc && timeline.of(home).last < timeline.of(buffer).first) {
      buffer.replaceAllUsesWith(home);
      alloc.erase();
    } else {
      copies.emplace_back(&returned, home);
    }
  }

  // An argument that one copy overwrites may be what another has yet to read.
  for (auto [returned, home] : copies) {
    Value source = returned->get();
    if (!llvm::is_contained(llvm::make_second_range(copies), source))
      continue;
    Value saved = memref::AllocOp::create(builder, exit->getLoc(),
                                          cast<MemRefType>(source.getType()));
    memref::CopyOp::create(builder, exit->getLoc(), source, saved);
    returned->set(saved);
  }
  for (auto [returned, home] : copies) {
    memref::CopyOp::create(builder, exit->getLoc(), returned->get(), home);
    returned->set(home);
  }
}

/// Gives each buffer, in order of first use, the lowest gap that it fits.
void placeInWorkspace(func::FuncOp function) {
  Timeline timeline(function);
  SmallVector<std::pair<memref::AllocOp, Lifetime>> buffers;
  function.walk([&](memref::AllocOp alloc) {
    buffers.emplace_back(alloc, timeline.of(alloc));
  });
  llvm::sort(buffers, [](const auto &left, const auto &right) {
    return left.second.first < right.second.first;
  });

  struct Taken {
    int64_t end;
    int64_t until;
  };
  std::map<int64_t, Taken> taken;
  IRRewriter rewriter(function.getContext());
  for (auto [alloc, lifetime] : buffers) {
    std::erase_if(taken, [&](const auto &entry) {
      return entry.second.until < lifetime.first;
    });
    int64_t bytes =
        llvm::divideCeilSigned(bufferBytes(alloc.getType()), kAlignment) *
        kAlignment;
    int64_t offset = 0;
    for (auto [start, range] : taken) {
      if (offset + bytes <= start)
        break;
      offset = range.end;
    }
    if (bytes > 0)
      taken[offset] = {offset + bytes, lifetime.last};
    rewriter.setInsertionPoint(alloc);
    rewriter.replaceOpWithNewOp<WorkspaceOp>(alloc, alloc.getType(), offset);
  }
}

/// Lifetimes are read from uses, so no op may give a buffer a second name.
LogicalResult verifyPlannable(func::FuncOp function) {
  WalkResult walk = function.walk([&](Operation *op) -> WalkResult {
    for (Type type : op->getResultTypes())
      if (isa<ShapedType>(type) && (!isa<memref::AllocOp>(op) ||
                                    !cast<ShapedType>(type).hasStaticShape()))
        return op->emitOpError() << "gives a buffer that cannot be planned; "
                                    "only static allocations can";
    return WalkResult::advance();
  });
  if (walk.wasInterrupted())
    return failure();
  if (!function.getBody().hasOneBlock() ||
      !llvm::all_of(function.getResultTypes(), llvm::IsaPred<MemRefType>))
    return function.emitOpError() << "must be one block that returns memrefs";
  return success();
}

struct PlanBuffersPass : impl::PlanBuffersPassBase<PlanBuffersPass> {
  void runOnOperation() override {
    for (auto function : getOperation().getOps<func::FuncOp>()) {
      if (function.isExternal())
        continue;
      if (failed(verifyPlannable(function)))
        return signalPassFailure();
      placeResults(function);
      placeInWorkspace(function);
    }
  }
};

} // namespace
} // namespace meshattn::exec
