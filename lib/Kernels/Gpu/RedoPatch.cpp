#include "Kernels/Gpu/RedoPatch.h"

#include "Kernels/Gpu/Backend.h"
#include "Kernels/Gpu/Warp.h"

using namespace mlir;

namespace meshattn::kernels::gpu {

// Registers have no index, so each turn takes the first piece of a thread's
// values and puts it last. That keeps the code to one piece's.
static Exprs mendPieces(const Patch &patch, const Tile &accumulator,
                        const Tile &sums, RedoSource source) {
  Emitter &emit = patch.lane.emitter();
  int64_t held = accumulator.columns(), width = Redo::kPieceColumns;
  while (held % width != 0)
    width -= heldColumns(kStep);
  int64_t pieces = held / width;
  auto offsets = llvm::map_to_vector(llvm::seq(width), [&](int64_t index) {
    return patch.columnOffset(index);
  });
  auto turn = [&](Expr index, Exprs values) {
    Expr hint = values.pop_back_val();
    Expr offset = emit.i32(0), sum = sums.at(0);
    for (unsigned row = 1; row < sums.rows(); ++row) {
      Expr isReached = index >= row * pieces;
      offset = select(isReached, patch.rowOffset(row), offset);
      sum = select(isReached, sums.at(row), sum);
    }
    Redo::Piece piece{
        patch.column() + index % pieces * patch.columnOffset(width), offsets,
        patch.columnStrip.count == patch.columnStrip.total};
    Exprs next(llvm::drop_begin(values, width));
    source(ThreadLayout(), patch.row() + offset, [&](const Redo &redo) {
      next.append(
          redo.mend(piece, ArrayRef(values).take_front(width), sum, hint));
    });
    next.push_back(hint);
    return next;
  };
  Exprs values = accumulator.values();
  values.push_back(emit.i32(-1));
  values = emit.loop(emit.i32(0), pieces * sums.rows(), 1, values, turn);
  keepLastLoopRolled(emit);
  values.pop_back();
  return values;
}

Tile mend(const Patch &patch, const Softmax &softmax, const Running &state,
          RedoSource source) {
  const Tile &accumulator = state.accumulator;
  Expr probe = accumulator.at(0, 0);
  for (unsigned index = 1; index < accumulator.columns(); ++index)
    if (patch.columnOffset(index) < patch.columnStrip.total)
      probe = probe + accumulator.at(0, index);
  return accumulator.with(probe.emitter().choose(
      inAnyLane(!isFinite(probe)),
      [&] {
        return mendPieces(patch, accumulator, softmax.total(state.softmax).sum,
                          source);
      },
      [&] { return accumulator.values(); }));
}

Tile mend(const Patch &patch, const ForwardConfig &config,
          const ForwardHead &head, Expr firstQuery, const Running &state) {
  return mend(patch, head.softmax, state,
              [&](const Layout &layout, Expr row,
                  function_ref<void(const Redo &)> use) {
                ForwardHead own(config, head.arguments, layout, head.batch,
                                head.head);
                use({config, own, firstQuery + row});
              });
}

} // namespace meshattn::kernels::gpu
