// Neighbouring threads take neighbouring items, so that their accesses
// coalesce. Where an item is itself a loop over memory, a team of them takes
// it, to the same end: a warp, or four threads for a short one.

#include "Target/Ampere/Ampere.h"
#include "Target/Gpu/Threads.h"
#include "Target/GridScope.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "llvm/ADT/TypeSwitch.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;

namespace meshattn::kernels::gpu::ampere {
namespace {

constexpr int64_t kBlockThreads = 256;
/// Threads stride over the grid, so more blocks than this gain nothing.
constexpr int64_t kMaxBlocks = 1 << 20;

int64_t teamOf(GridAttr work) {
  if (work.getItem() == Item::Single)
    return 1;
  return work.getItem() == Item::Short ? 4 : kWarpSize;
}

/// A thread finds its run by dividing, and shares that among a few small items.
int64_t threadItems(GridAttr work) {
  return teamOf(work) == 1 && work.getBytes() <= 128 ? 4 : 1;
}

class Thread final : public GridScope {
public:
  using GridScope::GridScope;

  /// A run is cut into parts. One is an item for a team, or some for a warp, or
  /// for fewer lanes if the run is short and they do not visit together.
  void runThread(Expr thread, Expr threads, GridAttr work) {
    team = itemTeam = teamOf(work);
    if (itemTeam == 1 && !grid.getOps<tile::VisitOp>().empty())
      team = kWarpSize;
    int64_t partItems = itemTeam > 1 ? 1 : kWarpSize * threadItems(work);
    Exprs sizes = flatten(all(grid.getExtents()));
    Expr length = std::exchange(sizes.back(), ceilDiv(sizes.back(), partItems));
    Expr lanes = team > 1 ? emit.i64(team) : min(length, kWarpSize);
    Expr parts = productOf(sizes), end = parts * lanes;
    // Whole warps shuffle, so teams past the end repeat the last item.
    if (team > 1)
      end = (end + (kWarpSize - 1)) & -kWarpSize;
    emit.loop(thread, end, threads, [&](Expr at) {
      Expr part = emit.make<arith::DivUIOp>(at.value(), lanes.value());
      member = at - part * lanes;
      Exprs digits = digitsOf(team > 1 ? min(part, parts - 1) : part, sizes);
      Expr first = digits.pop_back_val() * partItems;
      runStretch(digits, itemTeam > 1
                             ? Items{first, first + 1, emit.i64(1)}
                             : Items{first + member,
                                     min(first + partItems, length), lanes});
    });
  }

private:
  Exprs forPacks(Operation *loop, const Items &items, int64_t width,
                 Exprs initial, Step step) override {
    return emit.loop(
        items.begin, items.end, items.step, initial,
        [&](Expr at, const Exprs &held) {
          return runPack(
              loop, {at, width, emit.boolean(true), {}, /*isAligned=*/true},
              held, step);
        });
  }
  int64_t lanesOf(Value row) override {
    return llvm::divideCeilSigned(GridScope::lanesOf(row), itemTeam);
  }
  Expr acrossTeam(Expr value, Combiner step) override {
    return reduceAcrossLanes(value, team, step);
  }

  bool runOwn(Operation *op) override {
    if (isa<tile::WriteOp, tile::AddOp>(op) && team > 1) {
      llvm::SaveAndRestore<int64_t> alone(team, 1);
      emit.when(member == 0, [&] { run(op); });
    } else if (isa<tile::AlongOp>(op)) {
      llvm::SaveAndRestore owners(team, itemTeam);
      GridScope::runOwn(op);
    } else if (auto map = dyn_cast<tile::MapOp>(op)) {
      runByLanes(map);
    } else if (auto copy = dyn_cast<tile::CopyOp>(op)) {
      runCopy(copy);
    } else if (isa<tile::VisitOp>(op) && team == kWarpSize) {
      runByVotes(cast<tile::VisitOp>(op));
    } else {
      return GridScope::runOwn(op);
    }
    return true;
  }

  /// Vectors are only for moving: a thread's arithmetic is on scalars.
  void runByLanes(tile::MapOp op) {
    Exprs inputs = flatten(all(op.getInputs()));
    SmallVector<Exprs> results(op.getNumResults());
    for (int64_t lane = 0; lane < lanesOf(op.getResult(0)); ++lane) {
      auto own = llvm::map_to_vector(inputs, [&](Expr input) {
        return Fragment::of(input.lanes() == 1 ? input : input.lane(lane));
      });
      for (auto [result, value] : llvm::zip(results, run(op.getRegion(), own)))
        result.push_back(value.at(0));
    }
    for (auto [result, lanes] : llvm::zip(op.getResults(), results))
      bindAll(result, Fragment::of(join(lanes)));
  }

  void runCopy(tile::CopyOp op) {
    Items items = itemsBelow(op.getCount());
    int64_t bytes = op.getBytes(), words = llvm::divideCeil(bytes, kWordBytes);
    Type word = emit.getIntegerType(8 * bytes / words);
    Pointer source{scalar(op.getSource()), word},
        target{scalar(op.getTarget()), word};
    emit.loop(items.begin, items.end, items.step, [&](Expr item) {
      Exprs value = emit.choose(
          item < scalar(op.getPresent()),
          [&] { return Exprs{source.load(item * words, words, bytes)}; },
          [&] {
            return Exprs{(-scalar(op.getBit()).to(word)).broadcast(words)};
          });
      target.store(item * words, value[0], bytes);
    });
  }

  /// Each lane tests an index. All then visit each in turn, or each its own.
  void runByVotes(tile::VisitOp op) {
    Expr begin = scalar(op.getBegin()), end = scalar(op.getEnd());
    auto count = [&](Expr bits) {
      return emit.make<LLVM::CtPopOp>(bits.value()).to(end.type());
    };
    auto vote = [&](Expr first, const Exprs &passed) {
      llvm::SaveAndRestore<int64_t> alone(team, 1);
      Expr own = first + member;
      Expr passes = run(op.getTest(), Fragment::of(min(own, end - 1)))[0].at(0);
      passes = passes & (own < end);
      Expr votes = ballot(passes);
      auto visit = [&](Expr lane) {
        Expr rank = passed[0] + count(votes & ((1 << lane) - 1));
        run(op.getRegion(),
            {Fragment::of(first + lane.to(end.type())), Fragment::of(rank)});
      };
      auto visitNext = [&](const Exprs &left) {
        team = kWarpSize;
        visit(emit.make<LLVM::CountTrailingZerosOp>(left[0].value(),
                                                    /*is_zero_poison=*/true));
        return Exprs{left[0] & (left[0] - 1)};
      };
      if (op.getOrdered())
        emit.loopWhile(
            votes, [](Exprs left) { return left[0] != 0; }, visitNext);
      else
        emit.when(passes, [&] { visit(member.to(votes.type())); });
      return Exprs{passed[0] + count(votes)};
    };
    bindAll(op.getCount(), Fragment::of(emit.loop(begin, end, kWarpSize,
                                                  emit.i64(0), vote)[0]));
  }

  /// How many threads share an item.
  int64_t itemTeam = 1;
};

class GridSchedule final : public Schedule {
public:
  explicit GridSchedule(GridAttr work) : work(work) {}

  Resources resources() const override { return {kBlockThreads}; }
  Expr blockCount(const Arguments &sizes,
                  ArrayRef<Expr> extents) const override {
    if (work.getBlocks())
      return sizes["blocks"];
    int64_t items = kBlockThreads * threadItems(work) / teamOf(work);
    return min(ceilDiv(productOf(extents), items), kMaxBlocks);
  }
  LogicalResult assignLayouts(tile::KernelOp program) const override {
    return assignGridLayouts(program, teamOf(work), /*widens=*/true);
  }
  void lower(tile::KernelOp program, const Entry &entry) const override {
    Type i64 = entry.emit.getI64Type();
    Expr first = entry.block.to(i64) * kBlockThreads;
    Expr thread = first + entry.thread.to(i64);
    Expr threads = entry.blocks.to(i64) * kBlockThreads;
    Thread(program, entry, ThreadLayout()).runThread(thread, threads, work);
  }

private:
  GridAttr work;
};

} // namespace

std::unique_ptr<Schedule> scheduleGrid(GridAttr work) {
  return std::make_unique<GridSchedule>(work);
}

} // namespace meshattn::kernels::gpu::ampere
