//===- GridScope.h - What all targets do alike for `#kernel.grid` ---------===//
//
// A thread holds its part of a row as one value: a vector, or a scalar.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_GRIDSCOPE_H
#define MESHATTN_LIB_TARGET_GRIDSCOPE_H

#include "Target/Schedule.h"
#include "meshattn/Dialect/Kernel/IR/Declaration.h"

namespace meshattn::kernels {

/// Rows lie across `lanes`, each of which has a loop's `width` if `widens`.
mlir::LogicalResult assignGridLayouts(tile::KernelOp program, int64_t lanes,
                                      bool widens);
/// Splits `index` into its digits in the mixed radix `extents`, major first.
Exprs digitsOf(Expr index, llvm::ArrayRef<Expr> extents);
Expr productOf(llvm::ArrayRef<Expr> factors);

class GridScope : public Scope {
public:
  GridScope(tile::KernelOp program, const Entry &entry, const Layout &layout)
      : Scope(program, entry.arguments, layout),
        grid(*program.getOps<tile::GridOp>().begin()) {}

protected:
  /// Some items, as i64: every `step`th from `begin` up to `end`.
  struct Items {
    Expr begin, end, step;
  };
  /// The consecutive indices that a thread has of a loop's row.
  struct Pack {
    Expr first;
    int64_t lanes;
    /// Unless this i1 holds, those from `end` on are absent.
    Expr isFull, end;
    /// Whether consecutive elements are aligned as one.
    bool isAligned = false;
  };
  using Step = llvm::function_ref<Exprs(const Exprs &)>;

  /// Emits the program for some items of the run at `coordinates`.
  void runStretch(llvm::ArrayRef<Expr> coordinates, const Items &items);
  /// Those of them that are below any `count`, for points of `width` items.
  Items itemsBelow(mlir::Value count, int64_t width = 1);
  bool runOwn(mlir::Operation *op) override;

  /// Covers `items` of a `tile.along` or `tile.for`, through `runPack`.
  virtual Exprs forPacks(mlir::Operation *loop, const Items &items,
                         int64_t width, Exprs initial, Step step) = 0;
  Exprs runPack(mlir::Operation *loop, const Pack &own, const Exprs &carried,
                Step step);
  /// How many of a row's elements a thread holds.
  virtual int64_t lanesOf(mlir::Value row) { return tile::shapeOf(row)[1]; }
  /// Combines `value` over the team.
  virtual Expr acrossTeam(Expr value, Combiner) { return value; }

  tile::GridOp grid;
  /// How many threads run this code together, and which of them this is.
  int64_t team = 1;
  Expr member;
  /// Those of the loop that is being emitted.
  mlir::Value indices;
  Pack pack;

private:
  Exprs eitherWay(llvm::function_ref<Exprs(bool isFull)> body);
  /// A team deals out the elements of a row that has a fixed width.
  Coordinates columnsOf(mlir::Value row);
  Expr loadRow(Pointer first, mlir::Value row);
  Expr move(const Terms &terms, mlir::Type element, Expr stored = {});

  Items stretch;
};

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_TARGET_GRIDSCOPE_H
