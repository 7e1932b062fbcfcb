// A task takes a block of one head's queries through all the keys, in strips.
// Tasks share nothing, so results do not depend on the number of threads.

#include "Target/Cpu/Strips.h"
#include "Target/Redo.h"

using namespace mlir;

namespace meshattn::kernels::cpu {
namespace {

class ForwardTask final : StripTask {
public:
  /// It prefetches the first `ahead` tokens of the head that comes `next`.
  ForwardTask(const AttentionTask &task, const ForwardSteps &head,
              Expr firstRow, Expr rows, const ForwardSteps &next, Expr ahead)
      : StripTask(task, head, firstRow, min(head.rowCount - firstRow, rows)),
        next(next), ahead(ahead) {}

  void run() const {
    if (config.accumulates)
      emit.loop(0, ceilDiv(rowCount, block.rows()) * block.rows(), block.lanes,
                [&](Expr row) {
                  panels.read(panel(settled.acc, row), valueSize,
                              [&](Expr lane, Pointer to) {
                                stage(head.acc, valueSize, row + lane, to);
                              });
                });
    rewind(farCursor);
    Bounds bounds =
        fold(0, rowCount, block.rows(), noBounds(emit),
             [&](Expr row, Bounds known) { return known.join(boundsAt(row)); });
    Expr shift = attend(bounds, emit.i64(0), emit.i64(1));
    emit.loop(0, rowCount, block.lanes, [&](Expr row) { finish(shift, row); });
  }

private:
  ForwardSteps rowsFrom(Expr row, unsigned vectors) const override {
    return head.at(indicesFrom(row, vectors));
  }
  Bounds boundsAt(Expr row) const override {
    return head.queries.bounds(firstRow + row, block.rows());
  }
  void stageQuery(Expr row, Pointer to) const override {
    stage(head.q, headSize, row, to);
  }
  void prefetchBeyond() const override {
    advance(farCursor, ahead, [&](Expr token) {
      prefetchRows(next.k, next.v, min(token, head.keys.count() - 1));
      prefetchRows(next.q, next.result, min(token, head.rowCount - 1));
    });
  }
  /// The token to prefetch while a row moves.
  Expr after(Expr row) const {
    return firstRow + min(row + block.lanes, rowCount - 1);
  }

  void stage(const Rows &from, int64_t size, Expr row, Pointer to) const {
    Expr token = firstRow + row;
    panels.prefetchRow(from[after(row)], size);
    panels.copyRowIf(head.queries.isReal(token), to, from[token], size);
  }

  /// Takes what hidden keys have spoilt out of a strip, from `row` on.
  void mend(Pointer acc, Pointer sums, Expr row) const {
    int64_t rows = block.rows();
    Expr probe = fold(0, valueSize * rows, rows, emit.f32(0),
                      [&](Expr at, Expr sum) { return sum + acc.load(at); });
    auto mendRow = [&](Expr place, Expr hint) {
      return Redo(head, firstRow + row + place)
          .mend(acc + place, rows, sums.load(place), hint);
    };
    emit.when(!isFinite(probe), [&] {
      fold(0, min(rowCount - row, rows), 1, emit.i32(-1), mendRow);
    });
  }

  /// The finished partial is `shift` floats after the recent one.
  void finish(Expr shift, Expr row) const {
    auto finished = [&](Region region) { return panel(region, row) + shift; };
    Pointer acc = finished(recent.acc), sums = finished(recent.sum);
    emit.when(row % block.rows() == 0, [&] { mend(acc, sums, row); });
    ForwardSteps ended = rowsFrom(row, 1).finish(
        {panels.load(finished(recent.max), 1), panels.load(sums, 1)});
    auto output = [&](const Fragment &part) { return ended.output(part); };
    panels.write(acc, valueSize, output, [&](Expr lane, Pointer from) {
      Expr token = firstRow + row + lane;
      panels.prefetchRow(head.result[after(row + lane)], valueSize);
      emit.when(row + lane < rowCount, [&] {
        panels.convertRow(head.result[token], from, valueSize);
      });
    });
  }

  const ForwardSteps &next;
  Expr ahead;
};

struct Forward final : AttentionSchedule<StripScratch> {
  using AttentionSchedule::AttentionSchedule;

  /// The queries of a task. Each gathers all of its keys, so tasks are shorter
  /// than they might be only to fill the cores.
  Expr rowsOfTask(const Arguments &sizes) const {
    Expr queries = max(sizes["queries"], 1);
    Expr slices = sizes["batch"] * sizes["heads"];
    Expr pieces = ceilDiv(queries, taskRows);
    for (auto [tasks, rows] : {std::pair(64, 256), {16, 128}, {4, 32}})
      pieces = max(pieces, piecesFor(tasks, slices, queries, rows));
    return ceilDiv(queries, pieces * kStripRows) * kStripRows;
  }

  Blocks blocksOf(const Arguments &sizes) const {
    return {sizes, sizes["batch"] * sizes["heads"] *
                       ceilDiv(sizes["queries"], rowsOfTask(sizes))};
  }

  Expr blockCount(const Arguments &sizes, ArrayRef<Expr>) const override {
    return blocksOf(sizes).count();
  }

  LogicalResult assignLayouts(tile::KernelOp op) const override {
    return ForwardProgram(op).assignLayouts(
        {taskRows, tileKeys, alongRows, inPanels, inRows, inRows, inPanels});
  }

  void lower(tile::KernelOp op, const Entry &entry) const override {
    // A head's tasks are consecutive, to find its keys in the cache, and its
    // last queries come first, as under a causal mask they take longest.
    const Arguments &sizes = entry.arguments;
    Expr rows = rowsOfTask(sizes), heads = sizes["heads"];
    Expr pieces = ceilDiv(sizes["queries"], rows);
    ForwardProgram program(op);
    blocksOf(sizes).forEachTask(entry.block, [&](Expr task, Expr next) {
      auto stepsOf = [&](Expr slice) {
        return ForwardSteps(program, sizes, layout,
                            {slice / heads, slice % heads});
      };
      Expr tokens = min(max(sizes["queries"], sizes["keys"]), tileKeys);
      Expr ahead = select(next / pieces == task / pieces, 0, tokens);
      Expr firstRow = (pieces - 1 - task % pieces) * rows;
      ForwardTask({*this, entry.scratch}, stepsOf(task / pieces), firstRow,
                  rows, stepsOf(next / pieces), ahead)
          .run();
    });
  }
};

} // namespace

std::unique_ptr<Schedule> scheduleForward(const AttentionPlan &plan) {
  return std::make_unique<Forward>(inStripsOf(kStripRows, plan));
}

} // namespace meshattn::kernels::cpu
