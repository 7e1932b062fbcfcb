//===- Redo.h - Keeping hidden keys' NaN out of a row ---------------------===//
//
// A product of tiles multiplies each row of V by every query's weight, and zero
// times NaN or infinity is NaN. So one such element spoils its column for the
// whole tile of queries, whether they see its key or not. Scores are hidden by
// selection, which leaves a row's maximum and sum right.
//
// A target therefore looks at one row of each finished tile, before it stores
// anything. Only if that is not finite does it pass the tile's rows to `mend`:
//
//   sum is NaN                                   the row is rightly NaN
//   each such column has a cause that it sees    likewise; this is quick
//   otherwise                                    attend again, a key at a time
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_REDO_H
#define MESHATTN_LIB_TARGET_REDO_H

#include "Target/ForwardSteps.h"

namespace meshattn::kernels {

/// One query of one head, which a single thread attends for again.
class Redo {
  /// Gives what loads f32 from a column of the row of Q, K or V.
  static auto rowOf(const ForwardSteps &pair, tile::LoadOp load) {
    Pointer first = pair.rowOf(load, load.getType().getElementType());
    return [first, step = pair.stepOf(load)](Expr column, int64_t lanes = 1) {
      Expr offset = step.value() ? column.to(step.type()) * step : column;
      return first.load(offset, lanes).to(column.emitter().getF32Type());
    };
  }

public:
  /// The most columns that `mend` takes at once.
  static constexpr int64_t kPieceColumns = 16;

  /// In `head`'s layout a thread holds whole rows. If the keys are split, they
  /// are dealt out in tiles of `tileKeys`, which are whole runs.
  Redo(const ForwardSteps &head, Expr row, Expr tileKeys = {})
      : steps(head.at({Fragment::of(row)})), tileKeys(tileKeys) {}

  /// Has `lanes` threads share each product, of which this is the i32 `lane`.
  /// `addUp` gives each of them the sum of their shares.
  void share(Expr lane, int64_t lanes, llvm::function_ref<Expr(Expr)> addUp) {
    team = {lane, lanes, addUp};
  }

  /// Some columns of the row: each of `offsets` from the i32 `first` on. They
  /// may lie past its end, unless `isInside`.
  struct Piece {
    Expr first;
    llvm::ArrayRef<int64_t> offsets;
    bool isInside;
  };
  /// If `isDue`, a tile could not hold the row's weights. `mend` then attends
  /// again whatever it is given, and leaves the row's new maximum and sum here.
  struct Recount {
    Expr isDue, max, sum;
  };
  /// What a piece of the accumulator should hold, if it holds `values` and the
  /// row's weights add up to `sum`. The i32 `hint` is the last cause found, to
  /// be tried first for the next piece or row. It starts as -1.
  Exprs mend(const Piece &piece, llvm::ArrayRef<Expr> values, Expr sum,
             Expr &hint, Recount *recount = nullptr) const {
    Expr isDue = recount ? recount->isDue : emit.boolean(false);
    Expr suspects = emit.i32(0);
    for (auto [bit, offset, value] : llvm::enumerate(piece.offsets, values)) {
      Expr isSound = isFinite(value);
      if (!piece.isInside)
        isSound = isSound | (piece.first >= config.valueSize - offset);
      suspects = suspects | select(isSound, 0, emit.i32(1 << bit));
    }
    // A query that does not exist has seen no key either, and reads nothing.
    auto search = [&] { return findCauses(piece, suspects, hint); };
    Exprs causes = emit.choose((suspects != 0) & (sum > 0) & !isDue, search,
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
      for (Expr &value : llvm::MutableArrayRef(all).drop_back(2))
        value = value * factor;
      return all;
    };
    Exprs all = emit.choose(causes[0], keep, redo);
    Expr newSum = all.pop_back_val(), newMax = all.pop_back_val();
    if (recount)
      *recount = {isDue, newMax, newSum};
    return all;
  }

  /// Mends a whole row in memory, and returns the next hint.
  Expr mend(Pointer row, int64_t stride, Expr sum, Expr hint) const {
    int64_t width = std::min(config.valueSize, kPieceColumns);
    auto offsets = llvm::to_vector(llvm::seq(width));
    auto mendPiece = [&](Expr next, Expr known) {
      // The last piece may overlap the one before.
      Expr first = min(next, config.valueSize - width);
      Pointer own = row + first * stride;
      auto load = [&](int64_t offset) { return own.load(offset * stride); };
      Exprs values = llvm::map_to_vector(offsets, load);
      values = mend({first, offsets, /*isInside=*/true}, values, sum, known);
      for (auto [offset, value] : llvm::zip_equal(offsets, values))
        own.store(offset * stride, value);
      return known;
    };
    return fold(emit.i32(0), config.valueSize, width, hint, mendPiece);
  }

  /// The piece's accumulator, and then the row's maximum and sum. The products
  /// round unlike the tile's, so the softmax is taken again too. Sums are f64,
  /// as a long chain of f32 additions drifts.
  Exprs attend(const Piece &piece) const {
    mlir::Type f64 = emit.getF64Type();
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

    auto add = [&](Expr key, Expr own, llvm::ArrayRef<Expr> before) {
      SoftmaxState state{Fragment::of(before[0]), Fragment::of(emit.f32(0))};
      ForwardSteps pair = steps.atKeys({Fragment::of(key)});
      Fragment one = Fragment::of(own);
      Expr by = pair.raise(state, one).at(0).to(f64);
      Expr weight = pair.apply(pair.weigh(state, one)).at(0).to(f64);
      auto values = rowOf(pair, config.v);
      Exprs after = {state.max.at(0),
                     fma(before[1], by, state.sum.at(0).to(f64))};
      for (auto [offset, earlier] :
           llvm::zip_equal(piece.offsets, before.drop_front(2)))
        after.push_back(
            fma(values(columnAt(offset)).to(f64), weight, earlier * by));
      return after;
    };
    auto turn = [&](const Exprs &state) {
      Expr key = state[0], near = maySee(key);
      Exprs before(llvm::drop_begin(state));
      Expr own =
          valueIf(near, emit.f32(-kInfinity), [&] { return score(key); });
      Exprs after = emit.choose(
          own != -kInfinity, [&] { return add(key, own, before); },
          [&] { return before; });
      after.insert(after.begin(), key - stepFrom(key, near));
      return after;
    };
    // A sum that is NaN stays so.
    auto goesOn = [](auto state) { return (state[0] >= 0) & (state[2] >= 0); };
    Exprs last = emit.loopWhile(initial, goesOn, turn);
    Exprs results(llvm::drop_begin(last, 3));
    results.append({last[1], last[2]});
    return llvm::map_to_vector(
        results, [&](Expr value) { return value.to(emit.getF32Type()); });
  }

  /// The steps at the row.
  const ForwardSteps steps;

private:
  Expr asI32(Expr value) const { return value.to(emit.getI32Type()); }
  /// Keys are walked downwards, and a run that cannot be seen is one step.
  static Expr stepFrom(Expr key, Expr maySee) {
    return select(maySee, 1, (key & (kRunLength - 1)) + 1);
  }

  /// Whether the query may see any key of the run that `key` is in.
  Expr maySee(Expr key) const {
    Expr visible =
        steps.classify(steps.queries.boundsOf(query), steps.keys.bounds(key, 1))
            .visible;
    if (!config.passing.getParts())
      return visible;
    auto of = [&](mlir::Value one) { return asI32(Scope(steps).scalar(one)); };
    return visible & (key / asI32(tileKeys) % of(config.passing.getParts()) ==
                      of(config.passing.getPart()));
  }

  /// -inf if the key is hidden.
  Expr score(Expr key) const {
    ForwardSteps pair = steps.atKeys({Fragment::of(key)});
    auto q = rowOf(pair, config.q), k = rowOf(pair, config.k);
    int64_t lanes = config.strided ? 1 : 4;
    while (config.headSize % lanes != 0)
      lanes /= 2;
    auto add = [&](Expr column, Expr sums) {
      return fma(q(column, lanes), k(column, lanes), sums);
    };
    Expr sums =
        fold(team.addUp ? team.lane * lanes : emit.i32(0), config.headSize,
             team.lanes * lanes, emit.f32(0).broadcast(lanes), add);
    keepLastLoopRolled(emit);
    Expr share = reduceLanes(sums, std::plus<Expr>());
    Fragment product = Fragment::of(team.addUp ? team.addUp(share) : share);
    return pair.score(product, emit.boolean(false)).at(0);
  }

  /// Whether each column with a bit in `suspects` has a cause, and the hint.
  Exprs findCauses(const Piece &piece, Expr suspects, Expr hint) const {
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
        Expr value = rowOf(pair, config.v)(column);
        if (config.quantized)
          value = value * pair.scalar(config.scales[1]);
        Expr spoils = !isFinite(value);
        return valueIf(spoils & (key != seen), spoils,
                       [&] { return score(key) != -kInfinity; });
      };
      Expr found = valueIf(near, emit.boolean(false), isCause);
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
    auto goesOn = [](auto state) { return (state[0] != 0) & (state[1] > 0); };
    Exprs initial = {suspects, keyCount, first, emit.i32(-1)};
    Exprs last = emit.loopWhile(initial, goesOn, turn);
    return {last[0] == 0, select(last[3] < 0, hint, last[3])};
  }

  Emitter &emit = steps.rowCount.emitter();
  const ForwardProgram &config = steps.program;
  Expr query = asI32(steps.queryIndices().indices.at(0)),
       keyCount = asI32(steps.keys.count()), tileKeys;
  struct {
    Expr lane;
    int64_t lanes = 1;
    llvm::function_ref<Expr(Expr)> addUp;
  } team;
};

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_TARGET_REDO_H
