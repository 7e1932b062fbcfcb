#include "Target/Cpu/Strips.h"

#include <bit>

using namespace mlir;

namespace meshattn::kernels::cpu {

/// How many keys the recent sums take in before they are settled.
static constexpr int64_t kRecentKeys = 3072;

SoftmaxState StripTask::loadState(const Partial &partial, Expr row) const {
  return {panels.load(panel(partial.max, row)),
          panels.load(panel(partial.sum, row))};
}

void StripTask::storeState(const Partial &to, Expr row,
                           const SoftmaxState &own) const {
  panels.store(panel(to.max, row), own.max);
  panels.store(panel(to.sum, row), own.sum);
}

/// Sets up the partial of a strip.
void StripTask::start(Expr row) const {
  integers(hasQueries, row / block.rows()).store(0, emit.i64(0));
  panels.clearRow(panel(recent.acc, row), recent.acc.stride);
  emit.loop(row, row + block.rows(), block.lanes, [&](Expr first) {
    SoftmaxState state = rowsFrom(first, 1).initial();
    storeState(settled, first, state);
    storeState(recent, first, {state.max, panels.filled(1, 1, 0)});
  });
}

/// Moves the recent sums into the settled ones. The recent maximum carries on,
/// so is never the lesser.
void StripTask::settle(Expr isFirst) const {
  int64_t rows = block.rows();
  emit.loop(0, rowCount, rows, [&](Expr row) {
    Pointer from = panel(recent.acc, row), to = panel(settled.acc, row);
    if (!config.accumulates)
      emit.when(isFirst, [&] { panels.clearRow(to, settled.acc.stride); });
    SoftmaxState own = loadState(recent, row), all = loadState(settled, row);
    Fragment correction = head.raiseTo(all, own.max);
    Fragment none = panels.filled(block.vectors, 1, 0);
    storeState(settled, row, {all.max, all.sum + own.sum});
    storeState(recent, row, {own.max, none});
    emit.loop(0, valueSize * rows, rows, [&](Expr column) {
      accumulate(to + column, correction, panels.load(from + column));
      panels.store(from + column, none);
    });
  });
}

void StripTask::accumulate(Pointer acc, const Fragment &by,
                           const Fragment &sums) const {
  Fragment known = panels.load(acc, sums.rows(), sums.columns());
  panels.store(acc, multiplyAdd(known, by, sums));
}

RunRange StripTask::runsSeenBy(const Bounds &rows, Expr firstKey) const {
  Expr length = min(head.keys.count() - firstKey, tileKeys);
  return RunRange::find(length,
                        [&](Expr key) {
                          return head.classify(
                              rows,
                              head.keys.bounds(firstKey + key, kRunLength));
                        })
      .within(length);
}

/// The next that rows of these `bounds` see, or one with no keys.
StripTask::Tile StripTask::tileAfter(const Tile &tile, const Bounds &bounds,
                                     Expr step) const {
  // The state is a tile's first key, and then its RunRange.
  auto unseen = [zero = emit.i64(0)](Expr first) {
    return Exprs{first, zero, zero, zero};
  };
  auto goesOn = [&](const Exprs &state) {
    return (state[2] == 0) & (state[0] + step < head.keys.count());
  };
  auto turn = [&](const Exprs &state) {
    Expr first = state[0] + step;
    auto find = [&]() -> Exprs {
      RunRange keys = runsSeenBy(bounds, first);
      return {first, keys.begin, keys.end, keys.fullRuns};
    };
    TileClass whole = head.classify(bounds, head.keys.bounds(first, tileKeys));
    return emit.choose(whole.visible, find, [&] { return unseen(first); });
  };
  Exprs found = emit.loopWhile(unseen(tile.first), goesOn, turn);
  return {found[0], 1 - tile.table, {found[1], found[2], found[3]}};
}

TileRows StripTask::rowsIn(const Tile &tile, int tensor,
                           const Terms &terms) const {
  Type element = tensor == kScales ? base.element : config.stored;
  return {Scope(head).start(terms, element), slots.offsets(tile.table, tensor)};
}

/// Prefetches one more of the tile's keys, if any is left.
void StripTask::prefetchKey(const Tile &tile) const {
  if (config.strided)
    return;
  Expr key = integers(cursor).load();
  auto prefetch = [&] {
    integers(cursor).store(0, key + 1);
    Pointer ofK = rowsIn(tile, kK, program.k)[key],
            ofV = rowsIn(tile, kV, program.v)[key];
    panels.prefetchRow(ofK, headSize);
    // In latent attention a row of V is the start of K's.
    emit.when(valueSize <= headSize ? differ(ofK, ofV) : emit.boolean(true),
              [&] { panels.prefetchRow(ofV, valueSize); });
    for (tile::ReadOp read : program.scales)
      panels.prefetchRow(rowsIn(tile, kScales, read)[key], 1);
  };
  emit.when(key < tile.keys.end, prefetch, [&] { prefetchBeyond(); });
}

/// Brings the tile's K, V and scales into scratch, with zeros for padding. A
/// key's rows move together, so memory that they share is read once.
void StripTask::gather(const Tile &tile) const {
  auto rowOf = [&](int tensor, tile::LoadOp load, Expr key, int64_t place) {
    TileRows stored = rowsIn(tile, tensor, load);
    Pointer row = stored.rowOr(key, at(zeros));
    if (!config.strided)
      return row;
    Pointer packed = at(staging, place).as(row.element);
    panels.packRow(packed, row,
                   select(stored.isReal(key), head.stepOf(load), 0),
                   tile::shapeOf(load)[1]);
    return packed;
  };
  Expr begin = tile.keys.blockBegin(block), end = tile.keys.blockEnd(block);
  emit.loop(begin, end, block.wordSteps, [&](Expr first) {
    SmallVector<Pointer> values;
    for (int64_t step = 0; step < block.wordSteps; ++step) {
      Expr key = first + step;
      panels.copyRow(panels.operand(at(k, key)),
                     rowOf(kK, program.k, key, step), headSize);
      values.push_back(rowOf(kV, program.v, key, step));
      for (auto [which, read] : llvm::enumerate(program.scales))
        at(scales, which)
            .store(key,
                   rowsIn(tile, kScales, read).rowOr(key, at(zeros)).load());
    }
    panels.copyAcross(at(v, block.wordOf(first)), values, valueSize);
  });
}

/// Fills the panels of `pairReads` for the register blocks that `keys` touch.
void StripTask::stagePairs(Expr row, Expr firstKey,
                           const RunRange &keys) const {
  Pointer ofRows = integers(rowOffsets), ofKeys = integers(keyOffsets);
  for (auto [which, read] : llvm::enumerate(pairReads)) {
    emit.loop(0, block.rows(), 1, [&](Expr own) {
      ofRows.store(own, read.offsets(rowAt(row + own), tile::Side::Rows).at(0));
    });
    Pointer first = read.start(head),
            to = at(pairs, which).as(emit.getI32Type());
    auto stageRun = [&](Expr run) {
      emit.loop(run, run + kRunLength, 1, [&](Expr key) {
        ForwardSteps own = head.atKeys({Fragment::of(firstKey + key)});
        ofKeys.store(key, read.offsets(own, tile::Side::Columns).at(0));
      });
      emit.loop(run, run + kRunLength, block.lanes, [&](Expr key) {
        emit.loop(0, block.rows(), block.lanes, [&](Expr own) {
          PairRead::moveSquare(block, to + key * block.rows() + own, first,
                               ofRows + own, ofKeys + key);
        });
      });
    };
    Expr begin = keys.blockBegin(block) & -kRunLength;
    emit.loop(begin, keys.blockEnd(block), kRunLength, [&](Expr run) {
      // A block that has keys of two runs is masked if either is.
      Expr isFull = keys.isFull(run) & keys.isFull(run - run % block.columns);
      Expr end = ceilDiv(run + kRunLength, block.columns) * block.columns;
      emit.when(read.isForMask ? !(isFull & keys.isFull(end - 1))
                               : emit.boolean(true),
                [&] { stageRun(run); });
    });
  }
}

/// The steps at a strip and at `count` keys, with what scratch holds of those.
ForwardSteps StripTask::stepsAt(Expr row, Expr firstKey, Expr key,
                                unsigned count) const {
  auto each = [&](auto value) {
    return Fragment(1, count, [&](unsigned, unsigned i) { return value(i); });
  };
  ForwardSteps own = rowsFrom(row, block.vectors).atKeys({each([&](unsigned i) {
    return firstKey + key + i;
  })});
  for (auto [which, read] : llvm::enumerate(program.scales))
    own.bind(read, each([&](unsigned i) {
               return (at(scales, which) + key).load(i);
             }));
  own.staged = [this, key, count,
                others = own.staged](Operation *op) -> std::optional<Fragment> {
    for (auto [which, read] : llvm::enumerate(pairReads))
      if (read.op == op) {
        Pointer words = at(pairs, which).as(emit.getI32Type());
        return map(
            [&](Expr some) { return read.elementsOf(some); },
            panels.load(words + key * block.rows(), block.vectors, count));
      }
    return others ? others(op) : std::nullopt;
  };
  return own;
}

void StripTask::attendStrip(Expr row, Expr firstKey, const RunRange &keys,
                            function_ref<void(Expr)> meanwhile) const {
  Panels strip = panels.holding(rowCount - row);
  Pointer queries = panel(q, row);
  Pointer isStaged = integers(hasQueries, row / block.rows());
  emit.when(isStaged.load() == 0, [&] {
    isStaged.store(0, emit.i64(1));
    emit.loop(0, strip.rowsRead(), block.lanes, [&](Expr first) {
      panels.read(queries + first, block.words(headSize),
                  [&](Expr lane, Pointer to) {
                    stageQuery(row + first + lane, panels.operand(to));
                  });
    });
  });
  stagePairs(row, firstKey, keys);

  auto storeScores = [&](Expr key, const Fragment &peak) {
    Factor right{at(k, key), 1, k.stride};
    Fragment products = strip.dotOverHead(queries, right, block.columns,
                                          headSize, config.type, meanwhile);
    Expr full = keys.isFull(key) & keys.isFull(key + (block.columns - 1));
    Fragment own =
        stepsAt(row, firstKey, key, block.columns).score(products, full);
    panels.store(at(scores, key), own);
    return head.peak(own, peak);
  };
  Fragment peak = panels.filled(block.vectors, 1, -kInfinity);
  peak =
      fold(keys.blockBegin(block), keys.end, block.columns, peak, storeScores);
  SoftmaxState state = loadState(recent, row);
  Fragment correction = head.raise(state, peak);

  // A few vectors a turn, as more would spill the polynomial.
  int64_t turn = block.wordSteps * (block.vectors == 1 ? 4 : 1);
  auto weighScores = [&](Expr first, const Fragment &sum) {
    SoftmaxState part{state.max, sum};
    for (int64_t word = 0; word < turn; word += block.wordSteps) {
      SmallVector<Fragment> weights;
      for (int64_t step = 0; step < block.wordSteps; ++step) {
        Expr key = first + (word + step);
        Fragment own = panels.load(at(scores, key));
        ForwardSteps pair = stepsAt(row, firstKey, key, 1);
        weights.push_back(pair.apply(pair.weigh(part, own)));
      }
      panels.store(at(scores, block.wordOf(first + word)),
                   panels.pack(weights));
    }
    return part.sum;
  };
  Fragment added = fold(keys.begin, keys.end, turn,
                        panels.filled(block.vectors, 1, 0), weighScores);
  storeState(recent, row, {state.max, state.sum + added});

  Pointer weights = at(scores), acc = panel(recent.acc, row);
  panels.forEachBlock(valueSize, [&](Expr first, int64_t columns) {
    Factor right{at(v) + first, v.stride, 1};
    accumulate(
        acc + first * block.rows(), correction,
        strip.dot(weights, right, columns, keys.begin, keys.end, meanwhile));
  });
}

void StripTask::attendTile(const Tile &tile, const Tile &next) const {
  gather(tile);
  // A burst of prefetches would stall the products, so the next tile comes a
  // key at a time. A strip's products take `words` words of steps for each key.
  uint64_t words = block.words(headSize + valueSize) / block.columns;
  Expr period = emit.i64(std::bit_floor(std::max<uint64_t>(words, 1)));
  for (int64_t strips : {2, 4})
    period = select(rowCount > (strips - 1) * block.rows(), period * 2, period);
  auto meanwhile = [&](Expr word) {
    emit.when((word & (period - 1)) == 0, [&] { prefetchKey(next); });
  };
  emit.loop(0, rowCount, block.rows(), [&](Expr row) {
    RunRange keys = runsSeenBy(boundsAt(row), tile.first);
    // Only those were gathered.
    keys.begin = max(keys.begin, tile.keys.begin);
    keys.end = min(keys.end, tile.keys.end);
    emit.when(keys.begin < keys.end,
              [&] { attendStrip(row, tile.first, keys, meanwhile); });
  });
}

Expr StripTask::attend(const Bounds &bounds, Expr split, Expr splits) const {
  panels.clearRow(at(zeros), zeros.stride);
  emit.loop(0, rowCount, block.rows(), [&](Expr row) { start(row); });

  // Each turn lists one tile, so that it can be prefetched, and attends to the
  // one before. The state is that one, and how many have been listed.
  int64_t recentTiles = kRecentKeys / tileKeys;
  Expr step = splits * tileKeys, zero = emit.i64(0);
  auto turn = [&](const Exprs &state) -> Exprs {
    Expr listed = state[0];
    Tile tile{state[1], listed & 1, {state[2], state[3], state[4]}};
    Tile next = tileAfter(tile, bounds, step);
    slots.list(head, next.first, next.keys.blockBegin(block),
               next.keys.blockEnd(block), next.table);
    integers(cursor).store(0, next.keys.begin);
    emit.when(listed > 0, [&] {
      attendTile(tile, next);
      // Few tiles never touch the settled sums.
      Expr isLast = !next.keys.isVisible();
      Expr hasSettled = listed > (config.accumulates ? 0 : recentTiles);
      emit.when(select(isLast, hasSettled, listed % recentTiles == 0),
                [&] { settle(listed <= recentTiles); });
    });
    emit.loop(integers(cursor).load(), next.keys.end, 1,
              [&](Expr) { prefetchKey(next); });
    return {listed + 1, next.first, next.keys.begin, next.keys.end,
            next.keys.fullRuns};
  };
  auto goesOn = [](auto state) { return (state[0] == 0) | (state[3] > 0); };
  Exprs first = {zero, split * tileKeys - step, zero, zero, zero};
  Expr tiles = emit.loopWhile(first, goesOn, turn)[0] - 1;
  // The two partials are laid out alike.
  int64_t apart = settled.acc.offset - recent.acc.offset;
  return select((tiles > recentTiles) | config.accumulates, emit.i64(apart), 0);
}

} // namespace meshattn::kernels::cpu
