//===- Product.h - What the matrix product's schedules share --------------===//
//
// A block or task owns one tile of `out`. The program's grid is only a way to
// find that tile, and a schedule need see no batch or group.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_PRODUCT_H
#define MESHATTN_LIB_TARGET_PRODUCT_H

#include "Target/Schedule.h"
#include "meshattn/Dialect/Kernel/IR/Declaration.h"

namespace meshattn::kernels {

/// Strides and indices are i64.
struct Matrix {
  Pointer at(Operand row, Operand column) const {
    return first + (row * rowStride + column * columnStride);
  }
  Matrix from(Operand row, Operand column) const {
    return {at(row, column), rowStride, columnStride};
  }
  Matrix transposed() const { return {first, columnStride, rowStride}; }

  Pointer first;
  Expr rowStride, columnStride;
};

/// The ops of a product's program, outermost first. Any that it lacks is null.
struct MatmulProgram {
  explicit MatmulProgram(tile::KernelOp kernel);

  tile::KernelOp kernel;
  tile::GridOp grid;
  tile::ForOp rows, columns, depth;
  tile::StoreOp store;
  tile::DotOp dot;
  tile::LoadOp a, b;
};

/// Where a block's tile starts, among the rows and columns of its point of the
/// grid. Where `m` is grouped, some blocks start past the last row.
struct MatmulPlace {
  /// Has the point bound.
  Scope scope;
  Expr row, column;
  /// The size of a whole tile.
  Expr rows, columns;
};

/// One tile's own product. Its sizes are i64, and only `depth` may be 0.
struct MatmulTile {
  Matrix a, b, out;
  Expr rows, columns, depth;
};

class MatmulSchedule : public Schedule {
public:
  Expr blockCount(const Arguments &sizes,
                  llvm::ArrayRef<Expr> extents) const final;
  mlir::LogicalResult assignLayouts(tile::KernelOp kernel) const final;

  /// `blockCount`, in the kernel.
  Expr tileCount(MatmulProgram program, const Arguments &arguments) const;
  MatmulPlace placeOf(MatmulProgram program, const Arguments &arguments,
                      Expr block) const;
  /// Runs `body` on the tile of the entry's block, if it has one.
  void withTile(MatmulProgram program, const Entry &entry,
                llvm::function_ref<void(const MatmulTile &)> body) const;

protected:
  /// Blocks go down `band` tiles before they go across.
  MatmulSchedule(MatmulWorkAttr work, std::unique_ptr<Layout> arithmetic,
                 int64_t band)
      : work(work), arithmetic(std::move(arithmetic)), band(band) {}

  /// The rows and columns of a launch's tiles: at most those that are stated.
  /// The launch has `matrices` of `m` by `n`.
  virtual std::array<Expr, 2> tileSize(const Arguments &, Expr matrices) const {
    return {matrices.emitter().i64(rows), matrices.emitter().i64(columns)};
  }

  MatmulWorkAttr work;
  // What a schedule states.
  int64_t rows = 0, columns = 0, depth = 0;
  mlir::Attribute aLayout, bLayout, sumLayout;

private:
  struct Cut;
  Cut cut(const Arguments &sizes, llvm::ArrayRef<Expr> extents) const;
  Exprs extentsOf(MatmulProgram program, const Arguments &arguments) const;

  std::unique_ptr<Layout> arithmetic;
  int64_t band;
};

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_TARGET_PRODUCT_H
