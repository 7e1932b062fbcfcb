#include "Target/Redo.h"

using namespace mlir;

namespace meshattn::kernels {

static Expr asI32(Expr value) { return value.to(value.emitter().getI32Type()); }

/// `body`'s value if `condition` holds, and otherwise `fallback`.
static Expr valueIf(Expr condition, function_ref<Expr()> body, Expr fallback) {
  return condition.emitter().choose(
      condition, [&] { return Exprs{body()}; },
      [&] { return Exprs{fallback}; })[0];
}

/// Keys are walked downwards, and a run that cannot be seen is one step.
static Expr stepFrom(Expr key, Expr maySee) {
  return select(maySee, 1, (key & (kRunLength - 1)) + 1);
}

Redo::Redo(const ForwardSteps &head, Expr row, Expr tileKeys)
    : steps(head.at({Fragment::of(row)})), emit(row.emitter()),
      config(head.program), query(asI32(steps.queryIndices().indices.at(0))),
      keyCount(asI32(head.keys.count())), tileKeys(tileKeys) {}

Expr Redo::Stored::load(Expr column, int64_t lanes) const {
  return first
      .load(step.value() ? column.to(step.type()) * step : column, lanes)
      .to(column.emitter().getF32Type());
}

Redo::Stored Redo::rowOf(const ForwardSteps &steps, tile::LoadOp load) {
  return {steps.rowOf(load, load.getType().getElementType()),
          load.getStep() ? Scope(steps).scalar(load.getStep()) : Expr()};
}

Expr Redo::maySee(Expr key) const {
  Expr visible =
      steps.classify(steps.queries.boundsOf(query), steps.keys.bounds(key, 1))
          .visible;
  tile::ForVisibleOp loop = config.passing;
  if (!loop.getParts())
    return visible;
  Scope own(steps);
  return visible &
         (key / asI32(tileKeys) % asI32(own.scalar(loop.getParts())) ==
          asI32(own.scalar(loop.getPart())));
}

Expr Redo::score(Expr key) const {
  ForwardSteps pair = steps.atKeys({Fragment::of(key)});
  Stored q = rowOf(pair, config.q), k = rowOf(pair, config.k);
  int64_t lanes = config.strided ? 1 : 4;
  while (config.headSize % lanes != 0)
    lanes /= 2;
  auto add = [&](Expr column, const Exprs &sums) {
    return Exprs{fma(q.load(column, lanes), k.load(column, lanes), sums[0])};
  };
  Expr sums =
      emit.loop(team.addUp ? team.lane * lanes : emit.i32(0), config.headSize,
                team.lanes * lanes, emit.f32(0).broadcast(lanes), add)[0];
  keepLastLoopRolled(emit);
  Expr product = reduceLanes(sums, std::plus<Expr>());
  return pair
      .score(Fragment::of(team.addUp ? team.addUp(product) : product),
             emit.boolean(false))
      .at(0);
}

Exprs Redo::findCauses(const Piece &piece, Expr suspects, Expr hint) const {
  // A turn settles the first suspect column or moves on, and round from the
  // first key to the last. `left` keys have yet to be tried for that column,
  // and `seen` is known to be visible.
  auto turn = [&](const Exprs &state) -> Exprs {
    Expr columns = state[0], left = state[1], key = state[2], seen = state[3];
    Expr lowest = columns & (0 - columns), offset = emit.i32(0);
    for (auto [bit, each] : llvm::enumerate(piece.offsets))
      offset = select(lowest == (1 << bit), each, offset);
    Expr column = piece.first + offset, near = maySee(key);
    auto isCause = [&] {
      ForwardSteps pair = steps.atKeys({Fragment::of(key)});
      Expr value = rowOf(pair, config.v).load(column);
      if (config.quantized)
        value = value * pair.scalar(config.scales[1]->getResult(0));
      Expr spoils = !isFinite(value);
      return valueIf(
          spoils & (key != seen), [&] { return score(key) != -kInfinity; },
          spoils);
    };
    Expr found = valueIf(near, isCause, emit.boolean(false));
    Expr settled = found;
    if (config.accumulates)
      settled = settled | !isFinite(steps.acc[query].load(column));
    Expr step = select(settled, 0, stepFrom(key, near));
    return {select(settled, columns ^ lowest, columns),
            select(settled, keyCount, left - step),
            select(key < step, keyCount - 1, key - step),
            select(found, key, seen)};
  };
  // Where every key is a cause, the query's own place has one that it sees.
  Expr own = query + max(keyCount - asI32(steps.queries.count()), 0);
  Expr first = select(hint < 0, min(own, keyCount - 1), hint);
  Exprs last = emit.loopWhile(
      {suspects, keyCount, first, emit.i32(-1)},
      [](const Exprs &state) { return (state[0] != 0) & (state[1] > 0); },
      turn);
  return {last[0] == 0, select(last[3] < 0, hint, last[3])};
}

// The products round unlike the tile's, so the softmax is taken again too. Sums
// are f64, as a long chain of f32 additions drifts.
Exprs Redo::attend(const Piece &piece) const {
  Type f64 = emit.getF64Type();
  auto columnAt = [&](int64_t offset) {
    Expr first = piece.first.to(emit.getI64Type());
    return piece.isInside ? first + offset
                          : min(first + offset, config.valueSize - 1);
  };
  SoftmaxState start = steps.initial();
  // The key, and then what it may change: the maximum, the sum and the piece.
  Exprs initial = {keyCount - 1, start.max.at(0), start.sum.at(0).to(f64)};
  for (int64_t offset : piece.offsets)
    initial.push_back(config.accumulates
                          ? steps.acc[query].load(columnAt(offset)).to(f64)
                          : emit.constant(f64, 0));

  auto add = [&](Expr key, Expr own, ArrayRef<Expr> before) {
    SoftmaxState state{Fragment::of(before[0]), Fragment::of(emit.f32(0))};
    ForwardSteps pair = steps.atKeys({Fragment::of(key)});
    Expr by = pair.raise(state, Fragment::of(own)).at(0).to(f64);
    Expr weight =
        pair.apply(pair.weigh(state, Fragment::of(own))).at(0).to(f64);
    Stored values = rowOf(pair, config.v);
    Exprs after = {state.max.at(0),
                   fma(before[1], by, state.sum.at(0).to(f64))};
    for (auto [offset, earlier] :
         llvm::zip_equal(piece.offsets, before.drop_front(2)))
      after.push_back(
          fma(values.load(columnAt(offset)).to(f64), weight, earlier * by));
    return after;
  };
  auto turn = [&](const Exprs &state) {
    Expr key = state[0], near = maySee(key);
    Exprs before(llvm::drop_begin(state));
    Expr own = valueIf(near, [&] { return score(key); }, emit.f32(-kInfinity));
    Exprs after = emit.choose(
        own != -kInfinity, [&] { return add(key, own, before); },
        [&] { return before; });
    after.insert(after.begin(), key - stepFrom(key, near));
    return after;
  };
  // A sum that is NaN stays so.
  auto goesOn = [](const Exprs &state) {
    return (state[0] >= 0) & (state[2] >= 0);
  };
  Exprs last = emit.loopWhile(initial, goesOn, turn);
  Exprs results(llvm::drop_begin(last, 3));
  results.append({last[1], last[2]});
  return llvm::map_to_vector(
      results, [&](Expr value) { return value.to(emit.getF32Type()); });
}

Exprs Redo::mend(const Piece &piece, ArrayRef<Expr> values, Expr sum,
                 Expr &hint, Recount *recount) const {
  Expr isDue = recount ? recount->isDue : emit.boolean(false);
  Expr suspects = emit.i32(0);
  for (auto [bit, offset, value] : llvm::enumerate(piece.offsets, values)) {
    Expr isSound = isFinite(value);
    if (!piece.isInside)
      isSound = isSound | (piece.first >= config.valueSize - offset);
    suspects = suspects | select(isSound, 0, emit.i32(1 << bit));
  }
  // A query that does not exist has seen no key either, and reads nothing.
  Exprs causes = emit.choose((suspects != 0) & (sum > 0) & !isDue,
                             [&] { return findCauses(piece, suspects, hint); },
                             [&] { return Exprs{!isDue, hint}; });
  hint = causes[1];
  auto keep = [&] {
    Exprs all = llvm::map_to_vector(
        values, [&](Expr value) { return select(sum == 0, 0, value); });
    all.append(2, emit.f32(0));
    return all;
  };
  auto redo = [&] {
    Exprs all = attend(piece);
    Expr factor = select(isDue, 1, sum * steps.layout.reciprocal(all.back()));
    for (Expr &value : MutableArrayRef(all).drop_back(2))
      value = value * factor;
    return all;
  };
  Exprs all = emit.choose(causes[0], keep, redo);
  Expr newSum = all.pop_back_val(), newMax = all.pop_back_val();
  if (recount)
    *recount = {isDue, newMax, newSum};
  return all;
}

Expr Redo::mend(Pointer row, int64_t stride, Expr sum, Expr hint) const {
  int64_t width = std::min(config.valueSize, kPieceColumns);
  auto offsets = llvm::to_vector(llvm::seq(width));
  auto mendPiece = [&](Expr next, Exprs known) {
    // The last piece may overlap the one before.
    Expr first = min(next, config.valueSize - width);
    Pointer own = row + first * stride;
    Exprs values = llvm::map_to_vector(
        offsets, [&](int64_t offset) { return own.load(offset * stride); });
    values = mend({first, offsets, /*isInside=*/true}, values, sum, known[0]);
    for (auto [offset, value] : llvm::zip_equal(offsets, values))
      own.store(offset * stride, value);
    return known;
  };
  return emit.loop(emit.i32(0), config.valueSize, width, hint, mendPiece)[0];
}

} // namespace meshattn::kernels
