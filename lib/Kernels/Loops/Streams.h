//===- Streams.h - Buffers and counters that are linear in some loops -----===//

#ifndef MESHATTN_LIB_KERNELS_LOOPS_STREAMS_H
#define MESHATTN_LIB_KERNELS_LOOPS_STREAMS_H

#include "Kernels/Grid.h"
#include "Kernels/Loops/Loops.h"

namespace meshattn::kernels {

/// An argument of the function, or a target.
struct Stream {
  /// A boolean takes a byte. Narrow floats move as bits, since a processor that
  /// lacks them would convert each in a call.
  mlir::Type stored() const {
    unsigned bits = std::max(8U, element.getIntOrFloatBitWidth());
    return element.isF32() ? element
                           : mlir::IntegerType::get(element.getContext(), bits);
  }
  Expr decode(Expr bits) const {
    return element.isInteger(1) ? bits != 0 : bits.bitcast(element);
  }
  Expr encode(Expr value) const {
    if (!element.isFloat())
      return value.to(element).to(stored());
    if (value.type() != element)
      value = value.to(value.emitter().getF32Type()).to(element);
    return value.bitcast(stored());
  }

  std::string name;
  Access access = Access::Broadcast;
  mlir::Type element;
  /// It has a stride in so many loops.
  unsigned loops;
};

/// A turn of the loops so far.
struct Turn {
  Expr operator[](llvm::StringRef name) const { return (*arguments)[name]; }

  const Arguments *arguments;
  /// Where each stream is.
  Exprs places = {};
  /// The turn of the first loop, which numbers the parts of a split reduction.
  Expr part = {};
};

/// Floats are reduced in f32, and narrow integers in i32.
Expr identityOf(Emitter &emit, tile::Combiner combiner, mlir::Type type);

/// What the kernels of loops share. `turns` are some of the vector loop's, or
/// null for its start.
class Streams {
protected:
  Streams(unsigned kept, unsigned reduced, bool isAlongRows, bool isWide)
      : kept(kept), loops(kept + reduced),
        vectorLoop((isAlongRows ? loops : kept) - 1),
        width(isWide ? kWideTurns : 1) {}

  void addInputs(llvm::StringRef access, mlir::TypeRange types,
                 const Stream &target = {});
  /// Without a `target`, none may read it.
  static mlir::LogicalResult verifyInputs(mlir::Operation *op,
                                          llvm::StringRef access,
                                          mlir::TypeRange types,
                                          mlir::Type target = {});
  mlir::LogicalResult verifyParameters(mlir::Operation *op, bool isSplit) const;

  Signature parameters(bool isSplit) const;
  GridAttr work(mlir::MLIRContext *context) const;
  Extents extents() const;

  /// At a point of the grid, but for its item.
  Turn start(const Arguments &arguments, llvm::ArrayRef<Expr> point) const;
  Turn advance(Turn turn, unsigned loop, Expr turns) const;
  /// What is known of the inputs at the start of the vector loop.
  Exprs enter(const Turn &turn) const;
  /// Those `fixed` values, with the inputs that vary read in their place.
  Exprs read(const Turn &turn, Exprs fixed, Expr turns) const;
  /// The function's values, combined with any `totals`. It takes the inputs,
  /// and then any further `values`.
  Expr apply(mlir::Region &function, Exprs values, Expr turns, Expr totals = {},
             tile::Combiner combiner = {}) const;
  void store(const Turn &turn, size_t number, Expr turns, Expr results) const;

  /// The first `kept` loops are the grid's, and the rest are reduced.
  unsigned kept, loops, vectorLoop;
  int64_t width;
  /// The inputs, and then the targets. An input that is the target has its name
  /// and access.
  llvm::SmallVector<Stream> streams;
  size_t inputs = 0;

private:
  Address address(const Turn &turn, size_t number, Expr turns = {}) const;
};

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_LOOPS_STREAMS_H
