//===- Strips.h - Many rows of one KV head, through its keys --------------===//
//
// Rows lie across the vector lanes, so both products broadcast their right
// operand and the softmax never moves a value between lanes:
//
//   for each tile of keys that the task sees      gathered into scratch
//     for each strip of rows that sees it         one register block tall
//       scores[key][row]  = sum over d of q[d][row] * k[key][d]
//       scores[key][row]  = exp(scores[key][row] - max[row])
//       acc[d][row]       = acc[d][row] * correction[row]
//                           + sum over keys of scores[key][row] * v[key][d]
//
// A long chain of f32 additions drifts, so sums have three levels: a tile's
// terms, the recent tiles', and the settled rest.
//
// The forward pass and decoding differ only in what their rows are.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_CPU_STRIPS_H
#define MESHATTN_LIB_TARGET_CPU_STRIPS_H

#include "Target/Cpu/PairReads.h"
#include "Target/Cpu/Slots.h"

namespace meshattn::kernels::cpu {

struct StripScratch : AttentionPlan {
  /// Enough rows to pay for gathering each tile. Wide heads have fewer of both,
  /// to keep the rows' sums and two tiles near the second-level cache.
  int64_t taskRows = fitting(512 << 10, block.words(headSize) + valueSize,
                             /*unit=*/256, /*most=*/512);
  int64_t tileKeys = fitting(192 << 10, block.words(headSize + valueSize),
                             kTileUnit, /*most=*/192);
  int64_t strips = taskRows / block.rows();

  /// A mergeable partial for each of the task's rows.
  struct Partial {
    Region acc, max, sum;
  };
  Partial takePartial() {
    return {takePanels(taskRows, valueSize), take(strips, block.rows()),
            take(strips, block.rows())};
  }

  /// A row of these is a strip's panel: `[element][row]`.
  Region q = takePanels(taskRows, block.words(headSize));
  Partial recent = takePartial(), settled = takePartial();
  /// A row of these is a key, and of `v` a word of keys.
  Region k = takeRows(tileKeys, block.words(headSize)),
         v = takeRows(block.words(tileKeys), valueSize),
         scores = take(tileKeys, block.rows());
  /// The tile's scales of K and of V.
  Region scales = take(2, tileKeys);
  Region tables = take(1, SlotTables::floats(tileKeys));
  /// A row of these is one read's panel: `[key][row]`.
  Region pairs = take(PairRead::kMost, tileKeys *block.rows());
  /// The i64 offsets of a strip's rows, and of a tile's keys, in one of those.
  Region rowOffsets = take(block.rows(), 2), keyOffsets = take(tileKeys, 2);
  Region staging = takeRows(block.lanes, config.widest()),
         zeros = takeRows(1, config.widest());
  /// The next tile's next key to prefetch, as an i64.
  Region cursor = take(1, 2);
  /// Likewise the next task's next token.
  Region farCursor = take(1, 2);
  /// For each strip, an i64 that says whether its queries are in `q`. Many see
  /// none of the keys that a later step of a ring or a fetch brings.
  Region hasQueries = take(strips, 2);
};

/// Rows are i64, and count from the task's first.
class StripTask : public AttentionTask<StripScratch> {
public:
  StripTask(const AttentionTask &task, const ForwardSteps &head, Expr firstRow,
            Expr rowCount)
      : AttentionTask(task), head(head), firstRow(firstRow),
        rowCount(rowCount) {}
  virtual ~StripTask() = default;

protected:
  /// The steps at `vectors` vectors of rows from `row` on.
  virtual ForwardSteps rowsFrom(Expr row, unsigned vectors) const = 0;
  /// Those of the strip from `row` on.
  virtual Bounds boundsAt(Expr row) const = 0;
  /// Copies a row of Q to an operand. It may be past the last of a strip.
  virtual void stageQuery(Expr row, Pointer to) const = 0;
  /// Runs now and then under the products, once the next tile is on its way.
  virtual void prefetchBeyond() const {}

  /// Takes the rows, which have these `bounds`, through every `splits`-th tile
  /// from number `split` on. Any incoming sums are in `settled.acc`. Returns
  /// how many floats after the recent partial the finished one is.
  Expr attend(const Bounds &bounds, Expr split, Expr splits) const;

  /// The steps at one row. Past the last, they are at that.
  ForwardSteps rowAt(Expr row) const {
    return head.at({Fragment::of(firstRow + min(row, rowCount - 1))});
  }
  /// The indices of `vectors` vectors of rows.
  Coordinates indicesFrom(Expr row, unsigned vectors) const {
    auto first = [&](unsigned vector, unsigned) {
      return firstRow + row + vector * block.lanes;
    };
    return {Fragment(vectors, 1, first), block.lanes};
  }

  const ForwardSteps &head;
  const ForwardProgram &program = head.program;
  Expr firstRow, rowCount;

private:
  /// A tile of keys from `first` on, whose slots are listed in `table`.
  struct Tile {
    Expr first, table;
    RunRange keys;
  };

  SoftmaxState loadState(const Partial &partial, Expr row) const;
  void storeState(const Partial &to, Expr row, const SoftmaxState &own) const;
  void start(Expr row) const;
  void settle(Expr isFirst) const;
  void accumulate(Pointer acc, const Fragment &by, const Fragment &sums) const;

  RunRange runsSeenBy(const Bounds &rows, Expr firstKey) const;
  Tile tileAfter(const Tile &tile, const Bounds &bounds, Expr step) const;
  TileRows rowsIn(const Tile &tile, int tensor, const Terms &terms) const;
  void prefetchKey(const Tile &tile) const;
  void gather(const Tile &tile) const;
  void stagePairs(Expr row, Expr firstKey, const RunRange &keys) const;
  ForwardSteps stepsAt(Expr row, Expr firstKey, Expr key, unsigned count) const;
  void attendTile(const Tile &tile, const Tile &next) const;
  void attendStrip(Expr row, Expr firstKey, const RunRange &keys,
                   llvm::function_ref<void(Expr)> meanwhile) const;

  std::vector<PairRead> pairReads = PairRead::of(program);
  SlotTables slots{integers(tables), tileKeys};
};

} // namespace meshattn::kernels::cpu

#endif // MESHATTN_LIB_TARGET_CPU_STRIPS_H
