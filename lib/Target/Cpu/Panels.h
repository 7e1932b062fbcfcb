//===- Panels.h - Matrices laid out for the CPU's matrix product ----------===//
//
// A panel is an f32 matrix in scratch, one register block tall and stored by
// columns, so that a column is a few whole vectors:
//
//   panel[column * block.rows() + row]
//
// The product of a panel and any f32 matrix broadcasts that matrix's elements
// one at a time, so it needs no particular layout, and the result is a Fragment
// that can be stored as a panel again.
//
// The operands are really made of words, which move as f32. Where the register
// block is paired, a word holds two steps of the product as bf16, and a panel
// has half the columns. Steps that go along a row are already in that order.
// Steps that go across rows need each two rows interleaved:
//
//   along    a0 a1 | a2 a3 | ..        across    a0 b0 | a1 b1 | ..
//            b0 b1 | b2 b3 | ..
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_CPU_PANELS_H
#define MESHATTN_LIB_TARGET_CPU_PANELS_H

#include "Target/Cpu/Scratch.h"

namespace meshattn::kernels::cpu {

/// Of a cache line.
constexpr int64_t kLineBits = 512;

/// The right operand of a product. Strides count words, and `stepStride` is
/// from one word of steps to the next.
struct Factor {
  Pointer first;
  int64_t stepStride, columnStride;
};

class Panels {
public:
  /// Words of a product in one turn of its loop.
  static constexpr int64_t kUnroll = 4;

  /// `staging` has room for `block.lanes` rows, on their way into or out of a
  /// panel. Those rows, and panels, are a whole number of vectors wide.
  Panels(const RegisterBlock &block, Pointer staging, int64_t stagingStride)
      : emit(staging.address.emitter()), block(block), staging(staging),
        stagingStride(stagingStride) {}

  int64_t rows() const { return block.rows(); }
  /// For a slab of the rows of a matrix in scratch, `width` of their elements,
  /// as a panel whose columns are those rows.
  Panels slab(int64_t width, Region matrix) const;

  /// For panels that have only so many `rows`, as an i64. If those are at most
  /// half of a block's, a product reads no others, and gives zeros for them.
  Panels holding(Expr rows) const;
  /// How many rows a product reads.
  Expr rowsRead() const {
    Expr all = emit.i64(rows());
    return isHalfEmpty.value() ? select(isHalfEmpty, rows() / 2, all) : all;
  }

  Fragment filled(unsigned vectors, unsigned columns, double value) const;
  Fragment load(Pointer panel, unsigned vectors, unsigned columns = 1) const;
  /// One whole column.
  Fragment load(Pointer panel) const { return load(panel, block.vectors); }
  void store(Pointer panel, const Fragment &tile) const;
  void add(Pointer panel, const Fragment &tile) const;

  /// The elements that a product's operand has at `words`. A bf16 is an i16
  /// there, as LLVM cannot move every odd number of bf16.
  Pointer operand(Pointer words) const;
  /// One column of a panel, from a column for each of a word's steps.
  Fragment pack(llvm::ArrayRef<Fragment> steps) const;
  /// Makes a row of words from `size` elements of a row for each step.
  void copyAcross(Pointer to, llvm::ArrayRef<Pointer> steps,
                  int64_t size) const;
  /// Makes rows `[begin, end)` of `rows.along`, which have `size` elements,
  /// ready in `rows.across`. Both bounds are even.
  void pairRows(Pointer scratch, const OperandRows &rows, Expr begin, Expr end,
                int64_t size) const;

  /// Copies `size` elements, converting them to the type of `to`.
  void convertRow(Pointer to, Pointer from, int64_t size) const;
  /// Copies `size` elements that are the i64 `step` apart, as they are.
  void packRow(Pointer to, Pointer from, Expr step, int64_t size) const;
  /// Copies `size` elements to floats or an `operand` in scratch. Zeros fill up
  /// the last vector.
  void copyRow(Pointer to, Pointer from, int64_t size) const;
  /// Likewise if `condition` holds, and otherwise zeros.
  void copyRowIf(Expr condition, Pointer to, Pointer from, int64_t size) const;
  /// Starts `size` elements on their way to the second-level cache, or the
  /// first. They need not exist.
  void prefetchRow(Pointer from, int64_t size, bool toFirst = false) const;
  /// Zeros `size` floats, rounded up to whole vectors.
  void clearRow(Pointer to, int64_t size) const;

  /// Sets one vector of a panel's rows, `size` wide, to what
  /// `fill(lane, row)` leaves in `row`.
  void read(Pointer panel, int64_t size,
            llvm::function_ref<void(Expr, Pointer)> fill) const;
  /// Passes one vector of a panel's rows through `transform`, and then each to
  /// `drain(lane, row)`.
  void write(Pointer panel, int64_t size,
             llvm::function_ref<Fragment(const Fragment &)> transform,
             llvm::function_ref<void(Expr, Pointer)> drain) const;

  /// `columns` columns of a product over `steps` steps. Zeros must fill up both
  /// operands' last word.
  Fragment dot(Pointer panel, const Factor &right, unsigned columns,
               int64_t steps,
               llvm::function_ref<void(Expr)> meanwhile = nullptr) const;
  /// Likewise over a head, whose elements were of `type`.
  Fragment
  dotOverHead(Pointer panel, const Factor &right, unsigned columns,
              int64_t size, mlir::Type type,
              llvm::function_ref<void(Expr)> meanwhile = nullptr) const;
  /// Likewise over a range of steps, which is whole turns of kUnroll words.
  /// `meanwhile` runs in each turn of the loop, and is given its first word.
  Fragment dot(Pointer panel, const Factor &right, unsigned columns, Expr begin,
               Expr end,
               llvm::function_ref<void(Expr)> meanwhile = nullptr) const;
  /// Cuts `size` columns into register blocks, calling `body(first, columns)`.
  void forEachBlock(int64_t size,
                    llvm::function_ref<void(Expr, int64_t)> body) const;
  /// Covers `[begin, end)` in pieces of `width`, and one of what is left.
  void inPieces(int64_t begin, int64_t end, int64_t width,
                llvm::function_ref<void(Expr, int64_t)> body) const;

private:
  Expr loadSome(Pointer row, Expr first, int64_t count) const;
  Fragment byHalves(llvm::function_ref<Fragment(const Panels &)> product) const;
  Fragment addWords(Fragment sums, Pointer panel, const Factor &right,
                    Expr first, int64_t words) const;

  Emitter &emit;
  RegisterBlock block;
  Pointer staging;
  int64_t stagingStride;
  /// From one column of a panel to the next.
  int64_t pitch = block.rows();
  Expr isHalfEmpty;
};

} // namespace meshattn::kernels::cpu

#endif // MESHATTN_LIB_TARGET_CPU_PANELS_H
