
#include "Dialect/Tile/Transforms/Elementary.h"
#include "Target/Gpu/Entry.h"
#include "Target/Gpu/ForwardWork.h"
#include "Target/Gpu/Warp.h"
#include "Target/Redo.h"

using namespace mlir;

namespace meshattn::kernels::gpu {

/// For each row. A sum that is not finite may be from an earlier maximum, far
/// below 0.
static Fragment isOutOfRange(const ForwardSteps &head,
                             const SoftmaxState &state) {
  std::optional<double> limit = head.scoreLimit();
  auto test = [&](Expr max, Expr sum) {
    if (!limit)
      return max.emitter().boolean(false);
    return isFinite(max) & ((abs(max) > *limit) | !isFinite(sum));
  };
  return map(test, state.max, state.sum);
}

/// Left alone, ptxas computes what the rare path has in common with others at
/// the kernel's start, and spills it. So each size has a `zero` added that it
/// cannot foresee.
static Arguments disguise(const ForwardSteps &head, Expr zero) {
  Arguments arguments = head.arguments;
  for (StringRef name :
       tile::KernelOp(head.program.op).getNames().getAsValueRange<StringAttr>())
    if (arguments[name].type().isInteger(64))
      arguments.add(name, arguments[name] + zero.to(arguments[name].type()));
  return arguments;
}

// Registers have no index, so each turn takes the first piece of a thread's
// values and puts it last. That keeps the code to one piece's.
static Exprs mendPieces(const Patch &patch, const ForwardSteps &head,
                        Expr firstRow, const Running &state, int64_t width,
                        Expr tileKeys) {
  Emitter &emit = patch.lane.emitter();
  const Fragment &accumulator = state.accumulator;
  SoftmaxState total = head.total(state.softmax);
  const Fragment &sums = total.sum;
  Fragment isOut = isOutOfRange(head, total);
  int64_t held = accumulator.columns();
  while (held % width != 0)
    width -= heldColumns(kStep);
  int64_t pieces = held / width;
  auto offsets = llvm::map_to_vector(llvm::seq(width), [&](int64_t index) {
    return patch.columnOffset(index);
  });
  auto turn = [&](Expr index, Exprs values) {
    Expr hint = values.pop_back_val();
    Running known = state.with(values);
    Expr offset = emit.i32(0), sum = sums.at(0);
    Redo::Recount recount{isOut.at(0), {}, {}};
    for (unsigned row = 1; row < sums.rows(); ++row) {
      Expr isReached = index >= row * pieces;
      offset = select(isReached, patch.rowOffset(row), offset);
      sum = select(isReached, sums.at(row), sum);
      recount.isDue = select(isReached, isOut.at(row), recount.isDue);
    }
    Redo::Piece piece{
        patch.column() + index % pieces * patch.columnOffset(width), offsets,
        patch.columnStrip.count == patch.columnStrip.total};
    Exprs next(llvm::drop_begin(known.accumulator.values(), width));
    ThreadLayout layout;
    Arguments arguments = disguise(head, state.softmax.sum.at(0) < 0);
    Redo redo({head.program, arguments, layout, head.point},
              firstRow + (patch.row() + offset), tileKeys);
    next.append(redo.mend(piece, ArrayRef(values).take_front(width), sum, hint,
                          &recount));
    auto renew = [&](const Fragment &earlier, Expr fresh) {
      for (unsigned row = 0; row < earlier.rows(); ++row)
        next.push_back(select(recount.isDue & (index / pieces == row), fresh,
                              earlier.at(row)));
    };
    renew(known.softmax.max, recount.max);
    renew(known.softmax.sum,
          select(head.layout.leadsRow(emit), recount.sum, 0));
    next.push_back(hint);
    return next;
  };
  Exprs values = state.values();
  values.push_back(emit.i32(-1));
  values = emit.loop(emit.i32(0), pieces * sums.rows(), 1, values, turn);
  keepLastLoopRolled(emit);
  values.pop_back();
  return values;
}

Running mend(const Patch &patch, const ForwardSteps &head, Expr firstRow,
             const Running &state, int64_t width, Expr tileKeys) {
  const Fragment &accumulator = state.accumulator;
  Expr probe = accumulator.at(0, 0);
  for (unsigned index = 1; index < accumulator.columns(); ++index)
    if (patch.columnOffset(index) < patch.columnStrip.total)
      probe = probe + accumulator.at(0, index);
  Expr isSpoilt = !isFinite(probe);
  Fragment isOut = isOutOfRange(head, state.softmax);
  for (Expr each : isOut.values())
    isSpoilt = isSpoilt | each;
  return state.with(probe.emitter().choose(
      inAnyLane(isSpoilt),
      [&] { return mendPieces(patch, head, firstRow, state, width, tileKeys); },
      [&] { return state.values(); }));
}

} // namespace meshattn::kernels::gpu
