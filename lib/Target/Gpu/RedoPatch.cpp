#include "Target/Gpu/RedoPatch.h"

#include "Dialect/Tile/Transforms/Elementary.h"
#include "Target/Gpu/Entry.h"
#include "Target/Gpu/Warp.h"

using namespace mlir;

namespace meshattn::kernels::gpu {

/// For each row. A sum that is not finite may be from an earlier maximum, far
/// below 0.
static Fragment isOutOfRange(const ForwardHead &head,
                             const SoftmaxState &state) {
  std::optional<double> limit = head.scoreLimit();
  auto test = [&](Expr max, Expr sum) {
    if (!limit)
      return max.emitter().boolean(false);
    return isFinite(max) & ((abs(max) > *limit) | !isFinite(sum));
  };
  return map(test, state.max, state.sum);
}

// Registers have no index, so each turn takes the first piece of a thread's
// values and puts it last. That keeps the code to one piece's.
static Exprs mendPieces(const Patch &patch, const ForwardHead &head,
                        const Running &state, int64_t width,
                        RedoSource source) {
  Emitter &emit = patch.lane.emitter();
  const Fragment &accumulator = state.accumulator;
  SoftmaxState total = head.softmax.total(state.softmax);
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
    source(ThreadLayout(), patch.row() + offset, [&](const Redo &redo) {
      next.append(redo.mend(piece, ArrayRef(values).take_front(width), sum,
                            hint, &recount));
    });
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

Running mend(const Patch &patch, const ForwardHead &head, const Running &state,
             int64_t width, RedoSource source) {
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
      [&] { return mendPieces(patch, head, state, width, source); },
      [&] { return state.values(); }));
}

/// Left alone, ptxas computes what the rare path has in common with others at
/// the kernel's start, and spills it. So each size has a `zero` added that it
/// cannot foresee.
static Arguments disguise(const ForwardConfig &config, Arguments arguments,
                          Expr zero) {
  for (const Parameter &parameter : config.parameters())
    if (parameter.kind == Parameter::Kind::Integer)
      arguments.add(parameter.name, arguments[parameter.name] + zero);
  return arguments;
}

Running mend(const Patch &patch, const ForwardConfig &config,
             const ForwardHead &head, Expr firstQuery, const Running &state,
             int64_t width) {
  auto source = [&](const Layout &layout, Expr row,
                    function_ref<void(const Redo &)> use) {
    Expr zero = (state.softmax.sum.at(0) < 0).to(head.batch.type());
    Arguments arguments = disguise(config, head.arguments, zero);
    ForwardHead own(config, arguments, layout, head.batch, head.head);
    use({config, own, firstQuery + row});
  };
  return mend(patch, head, state, width, source);
}

} // namespace meshattn::kernels::gpu
