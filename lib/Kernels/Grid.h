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
  /// A `tile.copy` of items of the pointers' element. `bit` is 0 if null.
  void copy(Pointer source, Pointer target, Expr present, Expr bit = {}) const;

  llvm::ArrayRef<Expr> coordinates;
  Expr limit = {};
};

using Extents = std::function<Exprs(const Arguments &)>;
/// Extents that are parameters.
Extents sizes(Names names);

struct Grid {
  std::string name;
  std::vector<Parameter> parameters;
  Extents extents;
  /// As in `#kernel.grid`.
  int64_t bytes;
  Item item = Item::Single;
};
using Program = std::function<void(const Arguments &, Point)>;
std::unique_ptr<Kernel> gridKernel(Grid grid, Program program);

/// A `row` of a buffer that has `inner` units of so many bytes in each.
Pointer unitsOf(const Arguments &arguments, llvm::StringRef name, int64_t unit,
                Expr row);
/// An element of a buffer of i32, as an i64.
Expr integerAt(const Arguments &arguments, llvm::StringRef name, Expr index);

/// A `tile.for` that carries `shares`, from `splatRow`. `step` gives the next.
Expr accumulate(Expr count, Expr shares,
                llvm::function_ref<Expr(Expr indices, Expr shares)> step,
                int64_t width = 1);
/// The dot product of two rows in memory, in f32.
Expr dotRows(Pointer left, Pointer right, Expr count, int64_t width = 1);

/// A `tile.visit`, which may have no `body`.
Expr visit(Expr begin, Expr end, llvm::function_ref<Expr(Expr index)> test,
           llvm::function_ref<void(Expr index, Expr rank)> body = nullptr,
           bool ordered = false);

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_GRID_H
