// A task takes one long piece of the grid, and steps from run to run without
// dividing. A row is one vector.

#include "Target/Cpu/Cpu.h"
#include "Target/Cpu/Vectors.h"
#include "Target/GridScope.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/SCF/IR/SCF.h"

using namespace mlir;

namespace meshattn::kernels::cpu {
namespace {

constexpr int64_t kLanes = 16;
/// How many totals a task keeps at once, in its first cache.
constexpr int64_t kStripColumns = 1024;
/// A loop of more ops is not worth a second copy for its last vector.
constexpr int64_t kMostCopied = 40;

bool isFold(Operation *op) {
  return isa_and_present<scf::ForOp>(op) && op->getNumResults() == 1 &&
         tile::isTile(op->getResult(0));
}

/// In a `tile.along` on rows, a fold that ends before any write.
scf::ForOp leadingFold(Operation *along) {
  if (!isa<tile::AlongOp>(along) ||
      !tile::isTile(along->getRegion(0).getArgument(0)))
    return {};
  scf::ForOp found;
  along->walk([&](Operation *op) {
    if (isFold(op) && op->getParentOp() == along)
      found = cast<scf::ForOp>(op);
    return found || isa<tile::WriteOp, tile::AddOp, tile::StoreOp>(op)
               ? WalkResult::interrupt()
               : WalkResult::advance();
  });
  return found;
}

class Task final : public GridScope {
public:
  using GridScope::GridScope;

  /// Of `tasks`, if they are not as many as the grid needs.
  void runTask(Expr task, Expr items, Expr tasks) {
    totals = emit.make<LLVM::AllocaOp>(
        emit.getType<LLVM::LLVMPointerType>(), emit.getI64Type(),
        emit.i64(kStripColumns).value(), /*alignment=*/64);
    Exprs sizes = flatten(all(grid.getExtents()));
    // The state is the digits of the next item, and then how many are left.
    auto runNext = [&](Exprs state) {
      Expr left = state.pop_back_val(), begin = state.pop_back_val();
      Expr end = min(begin + left, sizes.back());
      runStretch(state, {begin, end, emit.i64(1)});
      Expr carry = emit.boolean(true);
      for (size_t i = state.size(); i-- > 0;) {
        Expr digit = state[i] + carry.to(emit.getI64Type());
        carry = digit == sizes[i];
        state[i] = select(carry, 0, digit);
      }
      state.append({emit.i64(0), left - (end - begin)});
      return state;
    };
    Expr total = productOf(sizes), step = tasks.value() ? tasks * items : total;
    emit.loop(task * items, total, step, [&](Expr at) {
      Exprs initial = digitsOf(at, sizes);
      initial.push_back(min(total - at, items));
      emit.loopWhile(
          initial, [](Exprs state) { return state.back() > 0; }, runNext);
    });
  }

private:
  Exprs forPacks(Operation *loop, const Items &items, int64_t,
                 const Exprs &initial, Step step) override {
    auto cover = [&](Expr begin, Expr end, const Exprs &from, Expr isFull) {
      return emit.loop(
          begin, end, kLanes, from, [&](Expr at, const Exprs &held) {
            return runPack(
                loop,
                {at, kLanes, isFull.value() ? isFull : at + kLanes <= end, end},
                held, step);
          });
    };
    int64_t ops = 0;
    loop->walk([&](Operation *) { ++ops; });
    if (ops > kMostCopied)
      return cover(items.begin, items.end, initial, {});
    Expr rest = items.begin + (max(items.end - items.begin, 0) & -kLanes);
    Exprs most = cover(items.begin, rest, initial, emit.boolean(true));
    return cover(rest, items.end, most, emit.boolean(false));
  }

  bool runOwn(Operation *op) override {
    if (auto copy = dyn_cast<tile::CopyOp>(op)) {
      runCopy(copy);
      return true;
    }
    if (scf::ForOp nest = leadingFold(op)) {
      runInStrips(cast<tile::AlongOp>(op), nest);
      return true;
    }
    return GridScope::runOwn(op);
  }

  void runCopy(tile::CopyOp op) {
    Items items = itemsBelow(op.getCount());
    Type byte = emit.getI8Type();
    Pointer source{scalar(op.getSource()), byte},
        target{scalar(op.getTarget()), byte};
    Expr begin = items.begin * op.getBytes(), end = items.end * op.getBytes();
    Expr middle = max(begin, min(scalar(op.getPresent()) * op.getBytes(), end));
    emit.when(begin < middle, [&] {
      LLVM::MemcpyOp::create(emit, (target + begin).address,
                             (source + begin).address, middle - begin,
                             /*isVolatile=*/false);
    });
    emit.when(middle < end, [&] {
      LLVM::MemsetOp::create(emit, (target + middle).address,
                             -scalar(op.getBit()).to(byte), end - middle,
                             /*isVolatile=*/false);
    });
  }

  /// Where each item folds some terms, this takes one term for a strip of items
  /// and then the next: the order in which a processor fetches them. It also
  /// finds a term's scalars only once.
  void runInStrips(tile::AlongOp along, scf::ForOp nest) {
    Items whole = itemsBelow(along.getCount(), along.getWidth());
    Pointer strip{totals, getElementTypeOrSelf(nest.getResult(0))};
    emit.loop(whole.begin, whole.end, kStripColumns, [&](Expr first) {
      Items items{first, min(first + kStripColumns, whole.end)};
      // Each emits the rows that it needs, with `total` from the strip.
      auto sweep = [&](Value total, function_ref<void(Pointer)> body) {
        forPacks(along, items, 1, {}, [&](const Exprs &) {
          Pointer place = strip + (pack.first - first);
          if (total)
            bindAll(total, Fragment::of(place.load(0, kLanes)));
          body(place);
          return Exprs();
        });
      };
      auto update = [&](Value total, Value next) {
        sweep(total, [&](Pointer place) { place.store(0, scalar(next)); });
      };
      std::function<void(scf::ForOp)> fold = [&](scf::ForOp loop) {
        Exprs range = flatten(all(loop.getOperands().take_front(3)));
        emit.loop(range[0], range[1], range[2], [&](Expr turn) {
          bindAll(loop.getInductionVar(), Fragment::of(turn));
          runScalars(*loop.getBody());
          Value total = loop.getRegionIterArg(0),
                next = loop.getYieldedValues()[0];
          if (Operation *inner = next.getDefiningOp();
              isFold(inner) && llvm::equal(total.getUsers(), ArrayRef(inner)))
            fold(cast<scf::ForOp>(inner));
          else
            update(total, next);
        });
      };
      update({}, nest.getInitArgs()[0]);
      fold(nest);
      sweep(nest.getResult(0), [&](Pointer) {
        run(nest->getNextNode(), along.getBody()->getTerminator());
      });
    });
  }

  Expr totals;
};

class GridSchedule final : public Schedule {
public:
  explicit GridSchedule(GridAttr work) : work(work) {}

  Resources resources() const override { return {}; }
  Expr blockCount(const Arguments &sizes,
                  ArrayRef<Expr> extents) const override {
    return work.getBlocks() ? sizes["blocks"]
                            : ceilDiv(productOf(extents), taskItems(sizes));
  }
  LogicalResult assignLayouts(tile::KernelOp program) const override {
    return assignGridLayouts(program, kLanes, /*widens=*/false);
  }
  void lower(tile::KernelOp program, const Entry &entry) const override {
    Task(program, entry, VectorLayout())
        .runTask(entry.block, taskItems(entry.arguments),
                 work.getBlocks() ? entry.arguments["blocks"] : Expr());
  }

private:
  Expr taskItems(const Arguments &sizes) const {
    if (work.getGrain())
      return max(sizes["grain"], 1);
    return sizes.emitter().i64(llvm::divideCeilSigned(
        GridAttr::kTaskBytes, std::max<int64_t>(work.getBytes(), 1)));
  }

  GridAttr work;
};

} // namespace

std::unique_ptr<Schedule> scheduleGrid(GridAttr work) {
  return std::make_unique<GridSchedule>(work);
}

} // namespace meshattn::kernels::cpu
