#include "Dialect/Tile/Transforms/Elementary.h"
#include "Target/Gpu/ForwardWork.h"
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
static void mendPieces(const Patch &patch, const ForwardSteps &head, Expr first,
                       Running &state, int64_t width, Expr tileKeys) {
  Emitter &emit = patch.lane.emitter();
  Expr anySum = state.softmax.sum.at(0), hint = emit.i32(-1);
  SoftmaxState total = head.total(state.softmax);
  const Fragment &sums = total.sum;
  Fragment isOut = isOutOfRange(head, total);
  int64_t held = state.accumulator.columns();
  while (held % width != 0)
    width -= heldColumns(kStep);
  int64_t pieces = held / width;
  auto offsets = llvm::map_to_vector(llvm::seq(width), [&](int64_t index) {
    return patch.columnOffset(index);
  });
  auto turn = [&](Expr index) {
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
    ArrayRef<Expr> values = state.accumulator.values();
    Exprs next(values.drop_front(width));
    ThreadLayout layout;
    Arguments arguments = disguise(head, anySum < 0);
    Redo redo({head.program, arguments, layout, head.point},
              first + (patch.row() + offset), tileKeys);
    next.append(
        redo.mend(piece, values.take_front(width), sum, hint, &recount));
    state.accumulator = state.accumulator.with(next);
    auto renew = [&](Fragment &rows, Expr fresh) {
      rows = Fragment(rows.rows(), 1, [&](unsigned row, unsigned) {
        return select(recount.isDue & (index / pieces == row), fresh,
                      rows.at(row));
      });
    };
    renew(state.softmax.max, recount.max);
    renew(state.softmax.sum,
          select(head.layout.leadsRow(emit), recount.sum, 0));
  };
  Variables(emit, state, hint).loop(emit.i32(0), pieces * sums.rows(), 1, turn);
  keepLastLoopRolled(emit);
}

void Running::mend(const Patch &patch, const ForwardSteps &head, Expr first,
                   int64_t width, Expr tileKeys) {
  Expr probe = accumulator.at(0, 0);
  for (unsigned index = 1; index < accumulator.columns(); ++index)
    if (patch.columnOffset(index) < patch.columnStrip.total)
      probe = probe + accumulator.at(0, index);
  Expr isSpoilt = !isFinite(probe);
  Fragment isOut = isOutOfRange(head, softmax);
  for (Expr each : isOut.values())
    isSpoilt = isSpoilt | each;
  Variables(probe.emitter(), *this).when(inAnyLane(isSpoilt), [&] {
    mendPieces(patch, head, first, *this, width, tileKeys);
  });
}

} // namespace meshattn::kernels::gpu
