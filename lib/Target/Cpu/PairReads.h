//===- PairReads.h - A bias or a mask, transposed for a strip -------------===//
//
// Such a tensor has an element for each pair of a row and a key, and usually
// its keys are neighbours, where a strip has its rows across the lanes. So the
// strip's part is moved into a panel, a transposed square at a time, and the
// program's read is served from there.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_CPU_PAIRREADS_H
#define MESHATTN_LIB_TARGET_CPU_PAIRREADS_H

#include "Target/Cpu/AttentionTask.h"
#include "mlir/Dialect/SCF/IR/SCF.h"

namespace meshattn::kernels::cpu {

/// An address that is a term for a pair's row plus one for its key.
class PairAddress {
public:
  static bool suits(const Terms &terms) {
    auto varies = [&](tile::Side side) {
      return llvm::any_of(terms.indices,
                          [&](mlir::Value index) { return isOf(side, index); });
    };
    return llvm::none_of(terms.indices, tile::isMatrix) &&
           varies(tile::Side::Rows) && varies(tile::Side::Columns);
  }
  explicit PairAddress(const Terms &terms) : terms(terms) {}

  /// The i64 offsets of the rows, or of the keys, that `steps` are at.
  Fragment offsets(Scope steps, tile::Side side) const {
    Emitter &emit = steps.scalar(terms.base).emitter();
    Fragment sums = Fragment::of(emit.i64(0));
    for (auto [index, stride] : llvm::zip_longest(terms.indices, terms.strides))
      if (isOf(side, *index)) {
        Expr by = stride ? steps.scalar(*stride) : emit.i64(1);
        sums =
            map([&](Expr sum, Expr at) { return sum + at.to(by.type()) * by; },
                sums, steps[*index]);
      }
    return sums;
  }

  /// What those count from.
  Pointer start(Scope steps, mlir::Type element) const {
    Pointer first = steps.start(terms, element);
    mlir::Value last = terms.indices.back();
    if (terms.indices.size() == terms.strides.size() || tile::isTile(last))
      return first;
    return first + steps.scalar(last).to(first.address.emitter().getI64Type());
  }

private:
  static bool isOf(tile::Side side, mlir::Value index) {
    return tile::isTile(index) &&
           (tile::shapeOf(index)[0] == 1) == (side == tile::Side::Columns);
  }

  Terms terms;
};

/// A `tile.read` at such an address.
class PairRead : public PairAddress {
public:
  /// Any further ones are gathered an element at a time.
  static constexpr size_t kMost = 2;

  static std::vector<PairRead> of(const AttentionProgram &program) {
    std::vector<PairRead> found;
    program.passing.getRegion().walk([&](tile::ReadOp read) {
      if (found.size() < kMost && suits(read) && !read.getEnd() &&
          mlir::getElementTypeOrSelf(read.getType()).getIntOrFloatBitWidth() <=
              32)
        found.push_back(PairRead(read, program.passing.getRegion()));
    });
    return found;
  }

  /// To the elements' bits.
  Pointer start(const Scope &steps) const {
    return PairAddress::start(steps, bits);
  }

  /// Fills a square of `panel`, whose i32 words hold the elements' bits. `rows`
  /// and `keys` have a vector's worth of offsets.
  static void moveSquare(const RegisterBlock &block, Pointer panel,
                         Pointer first, Pointer rows, Pointer keys) {
    Emitter &emit = panel.address.emitter();
    auto widen = [&](Expr some) {
      return first.bytes() == 4 ? some : some.zeroExtend(panel.element);
    };
    Expr firstKey = keys.load();
    Expr apart = keys.load(0, block.lanes) ^
                 (firstKey + laneNumbers(emit, keys.element, block.lanes));
    auto transposed = [&] {
      Exprs square;
      for (int64_t row = 0; row < block.lanes; ++row) {
        Pointer from = first + firstKey + rows.load(row);
        square.push_back(widen(from.load(0, block.lanes)));
        // Too many rows are read at once for the core's own prefetcher.
        Panels(block, panel, 0).prefetchRow(from + kKeysAhead, 1);
      }
      for (auto [key, column] : llvm::enumerate(transpose(square)))
        panel.store(key * block.rows(), column);
    };
    auto gathered = [&] {
      emit.loop(0, block.lanes, 1, [&](Expr key) {
        Pointer from = first + keys.load(key), to = panel + key * block.rows();
        emit.loop(0, block.lanes, 1, [&](Expr row) {
          to.store(row, widen(from.load(rows.load(row))));
        });
      });
    };
    emit.when(reduceLanes(apart, std::bit_or<Expr>()) == 0, transposed,
              gathered);
  }

  /// The elements that some of a panel's words hold.
  Expr elementsOf(Expr words) const {
    return words.to(bits).bitcast(mlir::getElementTypeOrSelf(op.getType()));
  }

  mutable tile::ReadOp op;
  /// Whether only a tile that is not full reads it.
  bool isForMask = false;

private:
  static constexpr int64_t kKeysAhead = 192;

  /// The second argument of the `loop` says that its tile is full.
  PairRead(tile::ReadOp op, mlir::Region &loop) : PairAddress(op), op(op) {
    for (auto branch : loop.getOps<mlir::scf::IfOp>())
      isForMask |= branch.getCondition() == loop.getArgument(1) &&
                   branch.getElseRegion().isAncestor(op->getParentRegion());
  }

  mlir::Type bits = mlir::IntegerType::get(
      op.getContext(),
      mlir::getElementTypeOrSelf(op.getType()).getIntOrFloatBitWidth());
};

} // namespace meshattn::kernels::cpu

#endif // MESHATTN_LIB_TARGET_CPU_PAIRREADS_H
