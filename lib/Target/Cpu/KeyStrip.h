//===- KeyStrip.h - The backward pass's steps at a strip of keys ----------===//
//
// Keys lie across the lanes, and in a bias, a mask or a bias's gradient they
// are usually neighbours too. Only their tags can tell, so each strip looks at
// those once, and then moves a query's elements as vectors.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_CPU_KEYSTRIP_H
#define MESHATTN_LIB_TARGET_CPU_KEYSTRIP_H

#include "Target/BackwardSteps.h"
#include "Target/Cpu/PairReads.h"

namespace meshattn::kernels::cpu {

class KeyStrip : BackwardSteps {
public:
  KeyStrip(const BackwardProgram &program, const BackwardSteps &head,
           const Panels &panels, const RegisterBlock &block, Expr firstKey)
      : BackwardSteps(head), columns(vectorsFrom(firstKey, block)),
        panels(panels) {
    llvm::SmallVector<Fragment, 3> tags;
    for (int plane = 0; plane < Tokens::kPlanes; ++plane)
      tags.push_back(keys.tag(tile::Plane(plane), columns));
    staged = [tags, own = program.passing.getHeld()](
                 mlir::Operation *op) -> std::optional<Fragment> {
      auto tag = llvm::dyn_cast<tile::TagOp>(op);
      if (!tag || tag.getTokens() != own)
        return std::nullopt;
      return tags[static_cast<int>(tag.getPlane())];
    };
    Fragment segments = tags[static_cast<int>(tile::Plane::Segment)];
    for (const PairRead &read : PairRead::of(program))
      runs[read.op] = findRun(read, segments, block);
    program.passing.getRegion().walk([&](tile::AddOp add) {
      if (PairAddress::suits(add))
        runs[add] = findRun(PairAddress(add), segments, block);
    });
  }

  /// As `BackwardSteps::weigh` gives them.
  class Steps : public BackwardSteps {
  public:
    Steps(const KeyStrip &strip, const Coordinates &rows,
          const Fragment &products, const Fragment &shift, Expr full)
        : BackwardSteps(strip.at(rows).weigh(rows, {}, products, shift, full)),
          strip(strip) {}

  private:
    bool runOwn(mlir::Operation *op) override {
      auto add = llvm::dyn_cast<tile::AddOp>(op);
      if (!add || !strip.runs.contains(op))
        return false;
      strip.add(*this, add);
      return true;
    }

    const KeyStrip &strip;
  };

  Coordinates columns;

private:
  /// The keys' offsets in some tensor. If they `areNeighbours`, they count up
  /// from the first to `end`, and any lanes after that are padding.
  struct Run {
    Coordinates offsets;
    Expr end, areNeighbours;

    /// Only AVX-512 has masked loads of bytes and halves.
    Fragment load(Pointer row) const {
      const auto &[firsts, lanes] = offsets;
      auto whole = [&] {
        return map([&](Expr at) { return row.load(at, lanes); }, firsts)
            .values();
      };
      auto masked = [&] { return offsets.load(row, end, 0).values(); };
      return firsts.with(end.emitter().choose(
          firsts.values().back() + lanes <= end, whole, masked));
    }
  };

  static Coordinates vectorsFrom(Expr first, const RegisterBlock &block) {
    auto each = [&](unsigned, unsigned at) { return first + at * block.lanes; };
    return {Fragment(1, block.vectors, each), block.lanes};
  }
  static Expr any(Expr lanes) {
    return lanes.bitcast(lanes.emitter().getIntegerType(lanes.lanes())) != 0;
  }

  Run findRun(const PairAddress &address, const Fragment &segments,
              const RegisterBlock &block) const {
    Fragment given = address.offsets(*this, tile::Side::Columns);
    auto greater = [](Expr a, Expr b) { return max(a, b); };
    Expr end = reduceLanes(reduceRows(given, greater).at(0), greater) + 1;
    Coordinates run = vectorsFrom(given.at(0).lane(0), block);
    auto strays = [&](Expr offset, Expr first, Expr segment) {
      Expr wanted = first + laneNumbers(emit, first.type(), block.lanes);
      return (offset != wanted) & ((segment >= 0) | (wanted < end));
    };
    Fragment all = map(strays, given, run.indices, segments);
    return {run, end, !any(reduceRows(all, std::bit_or<Expr>()).at(0))};
  }

  BackwardSteps at(const Coordinates &rows) const {
    BackwardSteps plain = *this;
    plain.bind(loop.getArgument(0), rows);
    BackwardSteps own = plain;
    own.staged = [this, plain](mlir::Operation *op) {
      return runs.contains(op) ? read(plain, llvm::cast<tile::ReadOp>(op))
                               : staged(op);
    };
    return own;
  }

  Fragment read(Scope plain, tile::ReadOp op) const {
    const Run &run = runs.at(op);
    PairAddress address(op);
    mlir::Type element = mlir::getElementTypeOrSelf(op.getType());
    mlir::Type bits = emit.getIntegerType(element.getIntOrFloatBitWidth());
    Fragment rows = address.offsets(plain, tile::Side::Rows);
    auto together = [&] {
      Exprs all;
      for (Expr row : rows.values()) {
        Pointer from = address.start(plain, bits) + row;
        all.append(run.load(from).values());
        // Too many rows are read at once for the core's own prefetcher.
        panels.prefetchRow(from + run.end + panels.rows(), panels.rows());
      }
      return all;
    };
    auto apart = [&] {
      return map([&](Expr some) { return some.bitcast(bits); },
                 plain[op.getResult()])
          .values();
    };
    Fragment like =
        Fragment::filled(rows.rows(), columns.indices.columns(), {});
    return map([&](Expr some) { return some.bitcast(element); },
               like.with(emit.choose(run.areNeighbours, together, apart)));
  }

  void add(Scope plain, tile::AddOp op) const {
    const Run &run = runs.at(op);
    PairAddress address(op);
    Fragment values = plain[op.getValue()];
    auto together = [&] {
      Fragment rows = address.offsets(plain, tile::Side::Rows);
      for (unsigned row = 0; row < values.rows(); ++row) {
        Pointer to = address.start(plain, emit.getF32Type()) + rows.at(row);
        Fragment own = values.row(row);
        Fragment isSet = map([](Expr some) { return some != 0; }, own);
        // A row that is no query has zeros, and another's place.
        emit.when(any(reduceRows(isSet, std::bit_or<Expr>()).at(0)),
                  [&] { run.offsets.store(to, run.end, run.load(to) + own); });
        panels.prefetchRow(to + run.end + panels.rows(), panels.rows());
      }
    };
    emit.when(run.areNeighbours & !plain.scalar(op.getContended()), together,
              [&] { plain.run(op); });
  }

  const Panels &panels;
  llvm::DenseMap<mlir::Operation *, Run> runs;
};

} // namespace meshattn::kernels::cpu

#endif // MESHATTN_LIB_TARGET_CPU_KEYSTRIP_H
