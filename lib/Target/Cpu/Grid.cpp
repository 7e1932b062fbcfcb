// A task takes one long piece of the grid, and steps from run to run without
// dividing. A row is a vector, and the last of a loop is masked.

#include "Target/Cpu/Cpu.h"
#include "Target/Cpu/Vectors.h"
#include "Target/GridScope.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/SCF/IR/SCF.h"

using namespace mlir;

namespace meshattn::kernels::cpu {
namespace {

constexpr int64_t kLanes = 16;
/// A wider row fetches several lines of each term that its items fold, and
/// gives AVX-512 several chains of arithmetic to overlap. Many ops are not
/// worth it.
constexpr int64_t kWideLanes = 64, kMostWidened = 256;
/// A loop that maps more ops is not worth a second copy for its last vector.
constexpr int64_t kMostCopied = 32;

/// What adds up the shares that `loop` carries from a splat, or null.
tile::ReduceOp totalOf(Operation *loop) {
  auto own = dyn_cast<tile::ForOp>(loop);
  if (!own || own.getNumResults() != 1 || !own->hasOneUse() ||
      !own.getInits()[0].getDefiningOp<tile::SplatOp>())
    return {};
  return dyn_cast<tile::ReduceOp>(*own->user_begin());
}

class Task final : public GridScope {
public:
  Task(tile::KernelOp program, const Entry &entry, const Layout &layout,
       bool widens)
      : GridScope(program, entry, layout), widens(widens) {}

  /// Of `tasks`, if they are not as many as the grid needs.
  void runTask(Expr task, Expr items, Expr tasks) {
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
  Exprs forPacks(Operation *loop, const Items &items, int64_t, Exprs held,
                 Step step) override {
    Expr begin = items.begin;
    auto cover = [&](Expr end, int64_t lanes, std::optional<bool> isFull) {
      auto body = [&](Expr at, const Exprs &own) {
        Expr full = isFull ? emit.boolean(*isFull) : at + lanes <= end;
        return runPack(loop, {at, lanes, full, end}, own, step);
      };
      return held =
                 emit.loop(std::exchange(begin, end), end, lanes, held, body);
    };
    int64_t ops = 0;
    loop->walk([&](tile::MapOp map) {
      ops += std::ssize(map.getBody()->getOperations());
    });
    auto coverWhole = [&](int64_t lanes) {
      cover(begin + (max(items.end - begin, 0) & -lanes), lanes, true);
    };
    bool folds =
        held.empty() && !loop->getRegion(0).getOps<scf::ForOp>().empty();
    if (ops <= kMostWidened && held.empty() && (folds || widens)) {
      coverWhole(kWideLanes);
    } else if (tile::ReduceOp total = totalOf(loop);
               total && ops <= kMostWidened && widens) {
      held[0] = held[0].lane(0).broadcast(kWideLanes);
      coverWhole(kWideLanes);
      for (int64_t half = kWideLanes / 2; half >= kLanes; half /= 2)
        held[0] = combine(total.getCombiner(), someLanes(held[0], 0, half),
                          someLanes(held[0], half, half));
    }
    if (ops > kMostCopied)
      return cover(items.end, kLanes, std::nullopt);
    coverWhole(kLanes);
    return cover(items.end, kLanes, false);
  }

  bool runOwn(Operation *op) override {
    if (auto copy = dyn_cast<tile::CopyOp>(op)) {
      runCopy(copy);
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

  bool widens;
};

class GridSchedule final : public Schedule {
public:
  GridSchedule(GridAttr work, const Target &target)
      : work(work), block(target) {}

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
    // Those with a grain are a model's own maps and reductions.
    Task(program, entry, VectorLayout(),
         work.getGrain() && block.lanes == kLanes)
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
  RegisterBlock block;
};

} // namespace

std::unique_ptr<Schedule> scheduleGrid(GridAttr work, const Target &target) {
  return std::make_unique<GridSchedule>(work, target);
}

} // namespace meshattn::kernels::cpu
