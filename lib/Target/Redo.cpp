#include "Target/Redo.h"

#include "Kernels/Parallel.h"
#include "Target/Gpu/Entry.h"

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

Redo::Redo(const ForwardConfig &config, const ForwardHead &head, Expr query)
    : emit(query.emitter()), config(config), head(head), query(asI32(query)),
      keyCount(asI32(head.keys.count())) {}

Redo::Redo(const DecodeConfig &config, const ForwardHead &head, Expr query,
           Expr split, Expr tileKeys)
    : Redo(config, head, query) {
  decode = &config;
  this->split = asI32(split);
  this->tileKeys = asI32(tileKeys);
}

Expr Redo::Stored::load(Expr column, int64_t lanes) const {
  return first
      .load(stride ? column.to(stride->type()) * *stride : column, lanes)
      .to(column.emitter().getF32Type());
}

Redo::Stored Redo::cached(const CacheTensor &tensor, const CacheTensor &scales,
                          Expr key) const {
  Slot slot = Cache(*decode, head.arguments, head.batch).locate(key);
  Stored row{tensor.at(slot, head.kvHead), {}, {}};
  if (decode->strided)
    row.stride = tensor.dimStride;
  if (decode->quantized)
    row.scale = scales.at(slot, head.kvHead).load();
  return row;
}

Redo::Stored Redo::keyRow(Expr key) const {
  if (!decode)
    return {head.k[key], {}, {}};
  Cache cache(*decode, head.arguments, head.batch);
  return cached(cache.k, cache.kScales, key);
}

Redo::Stored Redo::valueRow(Expr key) const {
  if (!decode)
    return {head.v[key], {}, {}};
  Cache cache(*decode, head.arguments, head.batch);
  return cached(cache.v, cache.vScales, key);
}

Expr Redo::maySee(Expr key) const {
  Tags own = head.queries.tags({Fragment::of(query)});
  Expr position = own.position.at(0), segment = own.segment.at(0);
  Expr visible = head.classify({position, position, segment, segment},
                               head.keys.bounds(key, 1))
                     .visible;
  if (!decode)
    return visible;
  return visible & (key / tileKeys % asI32(head.arguments["splits"]) == split);
}

Expr Redo::score(Expr key) const {
  Stored q{head.q[query], {}, {}}, k = keyRow(key);
  int64_t lanes = k.stride ? 1 : 4;
  while (config.headSize % lanes != 0)
    lanes /= 2;
  auto add = [&](Expr column, const Exprs &sums) {
    return Exprs{fma(q.load(column, lanes), k.load(column, lanes), sums[0])};
  };
  Expr sums = emit.loop(emit.i32(0), config.headSize, lanes,
                        emit.f32(0).broadcast(lanes), add)[0];
  gpu::keepLastLoopRolled(emit);
  Expr product = k.scaled(reduceLanes(sums, std::plus<Expr>()));
  return head
      .score(Fragment::of(product), {Fragment::of(query)}, {Fragment::of(key)},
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
      Stored row = valueRow(key);
      Expr spoils = !isFinite(row.scaled(row.load(column)));
      return valueIf(
          spoils & (key != seen), [&] { return score(key) != kMinusInfinity; },
          spoils);
    };
    Expr found = valueIf(near, isCause, emit.boolean(false));
    Expr settled = found;
    if (config.accumulates)
      settled = settled | !isFinite(head.acc[query].load(column));
    Expr step = select(settled, 0, stepFrom(key, near));
    return {select(settled, columns ^ lowest, columns),
            select(settled, keyCount, left - step),
            select(key < step, keyCount - 1, key - step),
            select(found, key, seen)};
  };
  // Where every key is a cause, the query's own place has one that it sees.
  Expr own = query + max(keyCount - asI32(head.queries.count()), 0);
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
  Coordinates row{Fragment::of(query)};
  SoftmaxState start = head.start(row);
  // The key, and then what it may change: the maximum, the sum and the piece.
  Exprs initial = {keyCount - 1, start.max.at(0), start.sum.at(0).to(f64)};
  for (int64_t offset : piece.offsets)
    initial.push_back(config.accumulates
                          ? head.acc[query].load(columnAt(offset)).to(f64)
                          : emit.constant(f64, 0));

  auto add = [&](Expr key, Expr own, ArrayRef<Expr> before) {
    SoftmaxState state{Fragment::of(before[0]), Fragment::of(emit.f32(0))};
    Softmax::Update update = head.softmax.update(state, Fragment::of(own));
    Expr by = update.correction.at(0).to(f64);
    Stored values = valueRow(key);
    Fragment kept = head.drop(
        update.weights, [&] { return head.tags(row, {Fragment::of(key)}); });
    Expr weight = values.scaled(kept.at(0)).to(f64);
    Exprs after = {state.max.at(0),
                   fma(before[1], by, update.weights.at(0).to(f64))};
    for (auto [offset, earlier] :
         llvm::zip_equal(piece.offsets, before.drop_front(2)))
      after.push_back(
          fma(values.load(columnAt(offset)).to(f64), weight, earlier * by));
    return after;
  };
  auto turn = [&](const Exprs &state) {
    Expr key = state[0], near = maySee(key);
    Exprs before(llvm::drop_begin(state));
    Expr own =
        valueIf(near, [&] { return score(key); }, emit.f32(kMinusInfinity));
    Exprs after = emit.choose(
        own != kMinusInfinity, [&] { return add(key, own, before); },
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
    Expr factor = select(isDue, 1, sum * head.layout.reciprocal(all.back()));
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
