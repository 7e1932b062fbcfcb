//===- Parallel.h - One loop nest for CPU tasks and GPU threads -----------===//
//
// Kernels that only move or reduce memory see their work as a grid of runs,
// each a stretch of consecutive items. A CPU task takes one long piece of the
// grid and steps from run to run without dividing. On a GPU, neighbouring
// threads take neighbouring items, so that their accesses coalesce. Where an
// item is itself a sum over memory, a whole warp takes it, to the same end.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_KERNELS_PARALLEL_H
#define MESHATTN_LIB_KERNELS_PARALLEL_H

#include "Target/Fragment.h"
#include "meshattn/Kernels/Kernel.h"

namespace meshattn::kernels {

/// Enough work to hide the cost of starting a task.
constexpr int64_t kTaskBytes = 128 << 10;

/// The items of one run that fall to this task or thread.
class Span {
public:
  /// Without a step, the items are consecutive. With a lane, `team`
  /// neighbouring threads have these items.
  Span(Expr begin, Expr end, std::optional<Expr> step = std::nullopt,
       std::optional<Expr> lane = std::nullopt, int64_t team = 32)
      : begin(begin), end(end), step(step), lane(lane), team(team) {}

  /// Leaves out the items from `limit` on.
  Span below(Expr limit) const {
    return {begin, min(end, limit), step, lane, team};
  }

  /// For a CPU task, whose items are consecutive: the first, and the one after
  /// the last.
  std::optional<std::pair<Expr, Expr>> stretch() const;
  /// The thread's place in its warp, if the warp shares these items.
  std::optional<Expr> warpLane() const { return lane; }

  /// The target's arithmetic, where one task or thread holds a whole row.
  const Layout &layout() const;
  /// How many consecutive elements one instruction of the target takes.
  int64_t lanes() const;

  void forEach(llvm::function_ref<void(Expr item)> body) const;
  /// Passes `lanes` items at once where they are consecutive.
  void
  forEachVector(llvm::function_ref<void(Expr item, int64_t lanes)> body) const;
  /// Copies items of `bytes` each, which are aligned to their size. Those from
  /// `present` on are not read. They become zero, or all ones where the i1
  /// `setsBits` holds.
  void copy(Expr target, Expr source, unsigned bytes, Expr present,
            std::optional<Expr> setsBits = {}) const;

  /// A sum of `count` terms, in `type`, for one item. `add` returns its `sum`
  /// plus the terms from `index` on, one for each lane of `sum`. A warp's
  /// threads share the terms, and round their shares to f32.
  Expr sum(Expr count, mlir::Type type,
           llvm::function_ref<Expr(Expr index, Expr sum)> add) const;
  /// Combines the lanes of `shares`, and then the threads that share an item.
  Expr reduce(Expr shares, Combiner combine) const;
  /// Visits, in order, the indices below `count` that pass `test`. A warp's
  /// threads share the tests, and all visit each index.
  void forEachWhere(Expr count, llvm::function_ref<Expr(Expr index)> test,
                    llvm::function_ref<void(Expr index)> body) const;
  /// The dot product of two rows, in f32.
  Expr dot(Pointer left, Pointer right, Expr count) const;
  /// The same, faster, for rows that start at a multiple of 16 bytes if their
  /// size is one.
  Expr alignedDot(Pointer left, Pointer right, Expr count) const;
  /// Runs `body` in one of the threads that have an item.
  void once(llvm::function_ref<void()> body) const;

  using Table = llvm::function_ref<Expr(Expr index)>;
  /// Gives `use` a few f32 values that all items share. A task, which has many
  /// items, computes each of the `count` once; a thread computes them on
  /// demand.
  void withTable(Expr count, Table compute,
                 llvm::function_ref<void(Table)> use) const;

private:
  Expr begin, end;
  std::optional<Expr> step, lane;
  int64_t team;
};

/// A kernel whose items are independent of one another.
class ParallelKernel : public Kernel {
public:
  Resources resources(const Target &target) const final;
  int64_t blockCount(const Target &target,
                     IntegerLookup integer) const override;
  mlir::OwningOpRef<mlir::ModuleOp> generate(mlir::MLIRContext *context,
                                             const Target &target) const final;

protected:
  /// What takes an item on a GPU. A busy thread takes no other. A quad is four
  /// threads, which share sums and dot products but nothing else.
  enum class Owner : uint8_t { Thread, BusyThread, Quad, Warp };

  /// `itemBytes`, the memory that an item stands for, sets the size of a task.
  explicit ParallelKernel(int64_t itemBytes, Owner owner = Owner::Thread)
      : itemBytes(itemBytes), owner(owner) {}

  /// The extents of the grid, major first, and then the items in a run.
  Exprs extents(const Arguments &arguments) const override = 0;
  /// Their product, for a launch.
  virtual int64_t itemCount(IntegerLookup integer) const = 0;
  /// The number of blocks, if the caller chooses it and not `blockCount`.
  virtual std::optional<Expr> chosenBlocks(const Arguments &arguments) const {
    return std::nullopt;
  }
  /// The parameter that gives the items of a CPU task, if `itemBytes` cannot.
  virtual llvm::StringRef grain() const { return {}; }
  /// Handles `span` of the run at `coordinates` in the grid.
  virtual void emitRun(Emitter &emit, const Arguments &arguments,
                       llvm::ArrayRef<Expr> coordinates,
                       const Span &span) const = 0;

private:
  int64_t itemsPerBlock(const Target &target) const;
  int64_t itemsPerThread() const;
  int64_t teamSize() const;
  void emitTask(Emitter &emit, const Arguments &arguments, Expr task,
                Expr items) const;
  void emitThread(Emitter &emit, const Arguments &arguments, Expr thread,
                  Expr threads) const;
  void emitTeam(Emitter &emit, const Arguments &arguments, Expr thread,
                Expr threads) const;

  int64_t itemBytes;
  Owner owner;
};

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_PARALLEL_H
