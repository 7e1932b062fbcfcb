//===- Panels.h - Matrices laid out for the CPU's matrix product ----------===//
//
// A panel is an f32 matrix in scratch, one register block tall and stored by
// columns, so that a column is a few whole vectors:
//
//   panel[column * block.rows() + row]
//
// The product of a panel and any f32 matrix broadcasts that matrix's elements
// one at a time, so it needs no particular layout, and the result is a Tile
// that can be stored as a panel again.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_KERNELS_CPU_PANELS_H
#define MESHATTN_LIB_KERNELS_CPU_PANELS_H

#include "Kernels/Cpu/Vectors.h"

namespace meshattn::kernels::cpu {

/// Of a cache line.
constexpr int64_t kLineBits = 512;

/// The right operand of a product. Strides count floats.
struct Factor {
  Pointer first;
  int64_t stepStride, columnStride;
};

class Panels {
public:
  /// Steps of a product in one turn of its loop.
  static constexpr int64_t kUnroll = 4;

  /// `staging` has room for `block.lanes` rows, on their way into or out of a
  /// panel. Those rows, and panels, are a whole number of vectors wide.
  Panels(const RegisterBlock &block, Pointer staging, int64_t stagingStride)
      : emit(staging.address.emitter()), block(block), staging(staging),
        stagingStride(stagingStride) {}

  int64_t rows() const { return block.rows(); }
  /// For panels that have only the vectors that `rows` rows need.
  Panels narrowed(int64_t rows) const;

  Tile filled(unsigned vectors, unsigned columns, double value) const;
  Tile load(Pointer panel, unsigned vectors, unsigned columns = 1) const;
  /// One whole column.
  Tile load(Pointer panel) const { return load(panel, block.vectors); }
  void store(Pointer panel, const Tile &tile) const;
  void add(Pointer panel, const Tile &tile) const;

  /// Copies `size` elements, converting them to the type of `to`.
  void convertRow(Pointer to, Pointer from, int64_t size) const;
  /// Copies `size` elements to scratch if `condition` holds, and otherwise
  /// zeros. Zeros also fill up the last vector.
  void copyRowIf(Expr condition, Pointer to, Pointer from, int64_t size) const;
  /// Adds `size` floats to those at `to`.
  void addRow(Pointer to, Pointer from, int64_t size) const;
  /// Starts `size` elements on their way to the second-level cache. They need
  /// not exist.
  void prefetchRow(Pointer from, int64_t size) const;
  /// Zeros `size` floats, rounded up to whole vectors.
  void clearRow(Pointer to, int64_t size) const;

  /// Sets one vector of a panel's rows, `size` wide, to what
  /// `fill(lane, row)` leaves in `row`.
  void read(Pointer panel, int64_t size,
            llvm::function_ref<void(Expr, Pointer)> fill) const;
  /// Passes one vector of a panel's rows through `transform`, and then each to
  /// `drain(lane, row)`.
  void write(Pointer panel, int64_t size,
             llvm::function_ref<Tile(const Tile &)> transform,
             llvm::function_ref<void(Expr, Pointer)> drain) const;

  /// `columns` columns of a product over `steps` steps.
  Tile dot(Pointer panel, const Factor &right, unsigned columns,
           int64_t steps) const;
  /// Likewise over a range of steps, whose length is a multiple of kUnroll.
  /// `meanwhile` runs in each turn of the loop, and is given its first step.
  Tile dot(Pointer panel, const Factor &right, unsigned columns, Expr begin,
           Expr end, llvm::function_ref<void(Expr)> meanwhile = nullptr) const;
  /// Cuts `size` columns into register blocks, calling `body(first, columns)`.
  void forEachBlock(int64_t size,
                    llvm::function_ref<void(Expr, int64_t)> body) const;
  /// Covers `[begin, end)` in pieces of `width`, and one of what is left.
  void inPieces(int64_t begin, int64_t end, int64_t width,
                llvm::function_ref<void(Expr, int64_t)> body) const;

private:
  Tile addSteps(Tile sums, Pointer panel, const Factor &right, Expr first,
                int64_t steps) const;

  Emitter &emit;
  RegisterBlock block;
  Pointer staging;
  int64_t stagingStride;
};

} // namespace meshattn::kernels::cpu

#endif // MESHATTN_LIB_KERNELS_CPU_PANELS_H
