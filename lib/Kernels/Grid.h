//===- Grid.h - Kernels whose items are small and independent -------------===//
//
// Kernels that only move or reduce memory see their work as a grid of runs of
// consecutive items. GridOps.td has their ops, and GridWork.td their `work`.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_KERNELS_GRID_H
#define MESHATTN_LIB_KERNELS_GRID_H

#include "Dialect/Tile/Builder/Tiles.h"
#include "meshattn/Dialect/Kernel/IR/KernelOps.h"
#include "llvm/Support/FormatVariadic.h"

namespace meshattn::kernels {

/// A point of the grid. Its last coordinate, the item, is only for its members.
struct Point {
  Expr operator[](size_t axis) const { return coordinates.drop_back()[axis]; }
  /// Leaves out the items from `count` on.
  Point below(Expr count) const { return {coordinates, count}; }

  /// These two are a `tile.along`, on one item or on a row of them.
  void forEach(llvm::function_ref<void(Expr item)> body) const;
  void forRows(llvm::function_ref<void(Expr items)> body,
               int64_t width = 1) const;
  /// A `tile.copy` from a row of `source` to one of `target`, as `rowOf` finds
  /// them. `bit` is 0 if null.
  void copyRow(const Arguments &arguments, int64_t bytes, Expr from, Expr to,
               Expr present, Expr bit = {}) const;

  llvm::ArrayRef<Expr> coordinates;
  Expr limit = {};
};

/// A parameter's name or a suffix, or else nothing.
inline llvm::StringRef onlyIf(bool holds, llvm::StringRef name) {
  return holds ? name : "";
}

using Extents = std::function<Exprs(const Arguments &)>;
/// Extents that are parameters.
Extents sizes(Names names);

/// A kernel that is no more than these. `bytes` and `item` are as in its
/// `work`.
struct Grid {
  std::string name;
  std::vector<Parameter> parameters;
  Extents extents;
  int64_t bytes;
  Item item = Item::Single;
};
using Program = std::function<void(const Arguments &, Point)>;
std::unique_ptr<Kernel> gridKernel(Grid grid, Program program);

/// A `row` of a buffer that has `inner` elements in each.
Pointer rowOf(const Arguments &arguments, llvm::StringRef name,
              mlir::Type element, Expr row);
/// An element of a buffer of i32, as an i64.
Expr integerAt(const Arguments &arguments, llvm::StringRef name, Expr index);

/// Gives the next total.
using Fold = llvm::function_ref<Expr(Expr given, Expr total)>;
/// An `scf.for` that carries one value.
Expr foldOver(Operand begin, Expr end, Expr initial, Fold step);
/// A `tile.for` on rows of indices. It may carry `shares`, from `splatRow`.
void forColumns(Expr count, llvm::function_ref<void(Expr indices)> body);
Expr accumulate(Expr count, Expr shares, Fold step, int64_t width = 1);
/// Reduces a `row` in memory. `step` takes one element into one share.
Expr reduceRow(tile::Combiner combiner, Pointer row, Expr count, Expr identity,
               Fold step, int64_t width = 1);
/// The dot product of two rows in memory, in f32.
Expr dotRows(Pointer left, Pointer right, Expr count, int64_t width = 1);
/// `sums + terms`, in the type of the sums.
Expr addWidened(Expr terms, Expr sums);

/// A `tile.visit`, which may have no `body`.
Expr visit(Expr begin, Expr end, llvm::function_ref<Expr(Expr index)> test,
           llvm::function_ref<void(Expr index, Expr rank)> body = nullptr,
           bool ordered = false);

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_GRID_H
