#include "Target/Cpu/MatmulTask.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

using namespace mlir;

namespace meshattn::kernels::cpu {

MatmulScratch::MatmulScratch(MatmulWorkAttr work, const RegisterBlock &block)
    : ScratchPlan(block), edge(take(1, block.lanes)) {
  if (work.getFewRows()) {
    a = takeRows(kFewRows, kFewRowsWords);
    sums = takeRows(kFewRows, kWidestTile);
    return;
  }
  ahead = take(1, 16);
  a = work.getATransposed() ? take(kSlabWords, kBandRows)
                            : takeRows(kBandRows, kSlabWords);
  b = take(1, kTileColumns * kSlabWords + kWidestTile * (block.lanes + 1));
  sums = take(kTileRows, kTileColumns);
}

/// A processor may have no way to move a narrow float but as an integer.
static Pointer asBits(Pointer pointer) {
  return pointer.as(
      pointer.address.emitter().getIntegerType(8 * pointer.bytes()));
}

static Expr firstLanes(Expr count, int64_t lanes) {
  Emitter &emit = count.emitter();
  return emit.make<LLVM::BitcastOp>(
      withLanes(emit.getI1Type(), lanes),
      ((1 << count) - 1).to(emit.getIntegerType(lanes)).value());
}

Expr MatmulTask::loadEdge(const Bounded &from, Expr row, Expr column,
                          int64_t width) const {
  Pointer first = asBits(from.at(row, column));
  Expr count =
      select(row < from.rows, max(min(from.columns - column, width), 0), 0);
  Expr zeros = emit.constant(withLanes(first.element, width), 0);
  auto together = [&]() -> Exprs {
    if (!block.hasMasks())
      return {first.load(0, width)};
    return {emit.make<LLVM::MaskedLoadOp>(zeros.type(), first.address,
                                          firstLanes(count, width), zeros,
                                          first.bytes())};
  };
  auto apart = [&]() -> Exprs {
    Pointer edge = scratch.edge.at(base).as(first.element);
    edge.store(0, zeros);
    emit.loop(0, count, 1, [&](Expr i) {
      edge.store(i, first.load(i * from.columnStride));
    });
    return {edge.load(0, width)};
  };
  Expr isRun = from.columnStride == 1;
  return emit
      .choose(block.hasMasks() ? isRun : isRun & (count == width), together,
              apart)[0]
      .bitcast(from.first.element);
}

void MatmulTask::storeEdge(const Bounded &to, Expr row, Expr column,
                           Expr values) const {
  Pointer first = asBits(to.at(row, column));
  Expr count = min(to.columns - column, values.lanes());
  values = values.bitcast(first.element);
  auto together = [&] {
    if (!block.hasMasks())
      return first.store(0, values);
    LLVM::MaskedStoreOp::create(emit, values, first.address,
                                firstLanes(count, values.lanes()),
                                first.bytes());
  };
  auto apart = [&] {
    Pointer edge = scratch.edge.at(base).as(first.element);
    edge.store(0, values);
    emit.loop(0, count, 1,
              [&](Expr i) { first.store(i * to.columnStride, edge.load(i)); });
  };
  Expr isRun = to.columnStride == 1;
  emit.when(block.hasMasks() ? isRun : isRun & (count == values.lanes()),
            together, apart);
}

void MatmulTask::forEachPiece(
    const Bounded &from, int64_t height, int64_t width, int64_t together,
    function_ref<void(Expr, Expr, Piece)> body) const {
  int64_t stride = together * width;
  emit.loop(0, from.rows, height, [&](Expr row) {
    Expr whole = select((from.columnStride == 1) & (row + height <= from.rows),
                        from.columns / stride * stride, 0);
    emit.loop(0, whole, stride, [&](Expr column) {
      for (int64_t done = 0; done < stride; done += width)
        body(row, column + done, [&](int64_t line) {
          return (from.at(row + line, 0) + column).load(done, width);
        });
    });
    auto finish = [&](const Bounded &own) {
      emit.loop(whole, from.columns, width, [&](Expr column) {
        body(row, column, [&](int64_t line) {
          return loadEdge(own, row + line, column, width);
        });
      });
    };
    if (!block.hasMasks())
      return finish(from);
    // With a constant stride, no load branches.
    Bounded runs = from;
    runs.columnStride = emit.i64(1);
    emit.when(
        from.columnStride == 1, [&] { finish(runs); }, [&] { finish(from); });
  });
}

void MatmulTask::copyRows(const Bounded &from) const {
  forEachPiece(from, 1, block.lanes * block.wordSteps, 1,
               [&](Expr row, Expr step, Piece piece) {
                 scratch.a.at(base, row).store(block.wordOf(step),
                                               block.packAlong(piece(0)));
               });
}

Expr MatmulTask::rounded(Expr sums) const {
  Type type = work.getOut();
  return block.isPaired() && type.isBF16() ? block.toOperand(sums).bitcast(type)
                                           : sums.to(type);
}

void MatmulTask::writeOut(const Bounded &out, Pointer sums,
                          int64_t stride) const {
  emit.loop(0, out.columns, block.lanes, [&](Expr column) {
    emit.loop(0, out.rows, 1, [&](Expr row) {
      storeEdge(out, row, column,
                rounded(sums.load(row * stride + column, block.lanes)));
    });
  });
}

} // namespace meshattn::kernels::cpu
