//===- Grid.h - Kernels whose items are small and independent -------------===//
//
// Kernels that only move or reduce memory see their work as a grid of runs of
// consecutive items. GridOps.td has their ops, and Work.td their `work`.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_KERNELS_GRID_H
#define MESHATTN_LIB_KERNELS_GRID_H

#include "Dialect/Tile/Builder/Tiles.h"
#include "meshattn/Dialect/Kernel/IR/KernelOps.h"

namespace meshattn::kernels {

/// A `row` of a buffer that has `inner` elements in each.
inline Pointer rowOf(const Arguments &arguments, llvm::StringRef name,
                     mlir::Type element, Expr row) {
  return arguments.buffer(name, element) + row * arguments["inner"];
}

/// An element of a buffer of i32, as an i64.
inline Expr integerAt(const Arguments &arguments, llvm::StringRef name,
                      Expr index) {
  Pointer integers = arguments.buffer(name, index.emitter().getI32Type());
  return integers.load(index).to(index.type());
}

/// A point of the grid. Its last coordinate, the item, is only for its members.
struct Point {
  Point(llvm::ArrayRef<Expr> coordinates, Expr limit = {})
      : coordinates(coordinates), limit(limit) {}

  Expr operator[](size_t axis) const { return coordinates.drop_back()[axis]; }
  /// Leaves out the items from `count` on.
  Point below(Expr count) const { return {coordinates, count}; }

  /// A `tile.along` on one item, or on a row of them if it has a `rowWidth`.
  void forEach(llvm::function_ref<void(Expr)> body,
               int64_t rowWidth = 0) const {
    Expr item = coordinates.back();
    Emitter &emit = item.emitter();
    auto op = tile::AlongOp::create(emit, item, limit, rowWidth ? rowWidth : 1);
    mlir::Type row = mlir::RankedTensorType::get({1, kOpen}, item.type());
    buildRegion(emit, op.getRegion(), rowWidth ? row : item.type(),
                [&](const Exprs &given) {
                  body(given[0]);
                  return Exprs();
                });
  }
  void forRows(llvm::function_ref<void(Expr)> body) const { forEach(body, 1); }

  /// A `tile.copy` from a row of `source` to one of `target`, as `rowOf` finds
  /// them. `bit` is 0 if null.
  void copyRow(const Arguments &arguments, int64_t bytes, Expr from, Expr to,
               Expr present, Expr bit = {}) const {
    Emitter &emit = arguments.emitter();
    mlir::Type unit = emit.getIntegerType(8 * bytes);
    Expr source = rowOf(arguments, "source", unit, from).address;
    Expr target = rowOf(arguments, "target", unit, to).address;
    tile::CopyOp::create(emit, source, target, coordinates.back(), limit,
                         present, bit.value() ? bit : emit.boolean(false),
                         bytes);
  }

  llvm::ArrayRef<Expr> coordinates;
  Expr limit;
};

/// Extents that are parameters.
inline Extents sizes(Names names) {
  return [names = llvm::to_vector(names)](const Arguments &arguments) {
    return llvm::map_to_vector<4>(names,
                                  [&](auto name) { return arguments[name]; });
  };
}

/// `bytes` and `item` are as in its `work`.
inline Kernel gridKernel(mlir::Operation *op, std::string name,
                         const Signature &parameters, Extents extents,
                         Program program, int64_t bytes,
                         Item item = Item::Single) {
  bool blocks = parameters.back().name == "blocks";
  return {[name = std::move(name)] { return name; }, parameters,
          GridAttr::get(op->getContext(), bytes, item, /*grain=*/false, blocks),
          std::move(extents), std::move(program)};
}

/// Gives the next total.
using Fold = llvm::function_ref<Expr(Expr given, Expr total)>;

/// An `scf.for` that carries one value.
inline Expr foldOver(Operand begin, Expr end, Expr initial, Fold step) {
  auto body = [&](Expr at, Exprs total) { return Exprs{step(at, total[0])}; };
  return end.emitter().loop(begin, end, 1, initial, body)[0];
}

/// A `tile.for` on rows of indices that carries `shares`, from `splatRow`.
inline Expr accumulate(Expr count, Expr shares, Fold step, int64_t width = 1) {
  auto body = [&](Expr at, Exprs total) { return Exprs{step(at, total[0])}; };
  Expr all = forTiles(tile::Side::Columns, count, shares, body)[0];
  all.value().getDefiningOp<tile::ForOp>().setWidth(width);
  return all;
}

/// Reduces a `row` in memory. `step` takes one element into one share.
inline Expr reduceRow(tile::Combiner combiner, Pointer row, Expr count,
                      Expr identity, Fold step, int64_t width = 1) {
  auto take = [&](Expr at, Expr own) { return map(step, row.load(at), own); };
  return reduce(combiner, accumulate(count, splatRow(identity), take, width));
}

/// The dot product of two rows in memory, in f32.
inline Expr dotRows(Pointer left, Pointer right, Expr count,
                    int64_t width = 1) {
  auto add = [](Expr a, Expr b, Expr sum) {
    return fma(a.to(sum.type()), b.to(sum.type()), sum);
  };
  auto step = [&](Expr at, Expr sums) {
    return map(add, left.load(at), right.load(at), sums);
  };
  Expr zeros = splatRow(count.emitter().f32(0));
  return reduce(tile::Combiner::Sum, accumulate(count, zeros, step, width));
}

/// `sums + terms`, in the type of the sums.
inline Expr addWidened(Expr terms, Expr sums) {
  return map(std::plus<Expr>(), sums, terms.to(sums.elementType()));
}

/// A `tile.visit`, which may have no `body`.
inline Expr
visit(Expr begin, Expr end, llvm::function_ref<Expr(Expr)> test,
      llvm::function_ref<void(Expr index, Expr rank)> body = nullptr,
      bool ordered = false) {
  Emitter &emit = begin.emitter();
  mlir::Type i64 = emit.getI64Type();
  auto op = tile::VisitOp::create(emit, i64, begin, end, ordered);
  buildRegion(emit, op.getTest(), i64,
              [&](const Exprs &given) { return Exprs{test(given[0])}; });
  buildRegion(emit, op.getRegion(), {i64, i64}, [&](const Exprs &given) {
    if (body)
      body(given[0], given[1]);
    return Exprs();
  });
  return emit.wrap(op);
}

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_GRID_H
