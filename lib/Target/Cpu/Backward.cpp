// A task takes a stripe of one KV head's keys through a stripe of the queries
// of each head in its group. Scores have keys across the vector lanes, and
// gradients a row's elements, so only K and V are ever transposed:
//
//   for each few bands of keys                     held in scratch
//     for each head, and each tile of its queries  copied to scratch
//       for each band that the tile sees
//         for each strip of the band               one register block tall
//           weights[i][j] = sum over d of k[d][j] * q[i][d]
//           grads[i][j]   = sum over d of v[d][j] * dout[i][d]
//           weights and grads go through the steps of BackwardSteps
//           dv[j][d] += sum over queries i of weights[i][j] * dout[i][d]
//           dk[j][d] += sum over queries i of grads[i][j] * q[i][d]
//         dq[i][d] += sum over the band's keys j of k[j][d] * grads[i][j]
//
// A band or a tile is copied only once something sees it. As in the forward
// pass, sums have three levels: a product, the scratch, and the output.
//
// A KV head's keys are cut into n stripes, and so are its queries. In phase p,
// the task of key stripe s takes query stripe (s + p) mod n. Nothing else then
// adds to its rows of dQ, dK or dV, and each row's sum has a fixed order.
//
// A stripe is two chunks, mirrored about the middle. With three stripes:
//
//   tokens   0 ............................ count
//   stripe   | 0  | 1  | 2  | 2  | 1  | 0  |
//
// A causal mask thus leaves every task half of its pairs, in every phase.

#include "Target/Cpu/KeyStrip.h"

using namespace mlir;

namespace meshattn::kernels::cpu {
namespace {

/// Enough steps for dQ's product, and whole strips on every vector unit.
constexpr int64_t kBandKeys = 64;
/// Enough keys to pay for copying each tile of Q and dO.
constexpr int64_t kHeldBands = 8, kHeldKeys = kHeldBands * kBandKeys;
/// How many tiles of queries dK and dV take in before they leave scratch.
constexpr int64_t kRecentTiles = 32;

/// n, for a launch and in its kernel.
Expr stripeCount(const Arguments &sizes) {
  // A run of bounds for each chunk.
  constexpr int64_t kLeastQueries = 32;
  Expr kvHeads = max(sizes["kv_heads"], 1);
  Expr slices = sizes["batch"] * kvHeads;
  // A key is used by the queries of its whole group.
  Expr tokens = min(sizes["keys"], sizes["queries"] * sizes["heads"] / kvHeads);
  // Every phase copies its tokens again. So there are enough for a large
  // machine where that is cheap, and for a small one anyway.
  Expr wanted = max(piecesFor(256, slices, tokens, 1024),
                    piecesFor(16, slices, tokens, 128));
  return max(min(wanted, sizes["queries"] / kLeastQueries), 1);
}

/// One stripe, in pieces of consecutive tokens. Everything is an i64.
struct Stripe {
  /// Chunks are whole units, so the last may reach past the last token.
  /// `pieceLength` is whole units too.
  Stripe(Expr index, Expr stripes, Expr tokens, int64_t unit,
         int64_t pieceLength)
      : pieceLength(pieceLength) {
    Expr units = ceilDiv(tokens, unit), chunks = stripes * 2;
    auto chunk = [&](Expr which) -> Piece {
      Expr first = which * units / chunks;
      return {first * unit, ((which + 1) * units / chunks - first) * unit};
    };
    early = chunk(index);
    late = chunk(chunks - 1 - index);
    // The middle stripe's are one, which spares a short sequence a piece.
    Expr joined = select(index == stripes - 1, late.length, 0);
    early.length = early.length + joined;
    late.length = late.length - joined;
    earlyPieces = ceilDiv(early.length, pieceLength);
    pieces = earlyPieces + ceilDiv(late.length, pieceLength);
  }

  struct Piece {
    Expr first, length;

    /// Without what lies past `tokens`, but for the rest of a `unit`.
    Piece within(Expr tokens, int64_t unit = 1) const {
      return {first, min(length, ceilDiv(max(tokens - first, 0), unit) * unit)};
    }
  };
  /// Its length is `pieceLength`, or less at the end of a chunk.
  Piece operator[](Expr piece) const {
    Expr isEarly = piece < earlyPieces;
    Expr offset = select(isEarly, piece, piece - earlyPieces) * pieceLength;
    Expr first = select(isEarly, early.first, late.first) + offset;
    Expr left = select(isEarly, early.length, late.length) - offset;
    return {first, min(left, pieceLength)};
  }

  Piece early, late;
  int64_t pieceLength;
  Expr earlyPieces, pieces;
};

/// A strip is one register block of keys, which lie across the vector lanes. A
/// slab is one register block of a row's elements, likewise. K is held both
/// ways, since dQ's product sums over keys.
struct Scratch : AttentionPlan {
  /// A tile's rows and sums stay in the second-level cache while bands pass.
  int64_t tileQueries =
      fitting(640 << 10, 2 * headSize + valueSize, kTileUnit, /*most=*/192);

  /// A row of these is a strip's panel: `[element][key]`.
  Region k = takePanels(kHeldKeys, block.words(headSize)),
         v = takePanels(kHeldKeys, block.words(valueSize));
  /// A row of these is a key, and of `kAcross` a word of keys.
  Region kAcross = takeRows(block.words(kHeldKeys), headSize),
         dk = takeRows(kHeldKeys, headSize),
         dv = takeRows(kHeldKeys, valueSize);
  /// A row of these is a query.
  OperandRows q = takeOperandRows(tileQueries, headSize),
              dout = takeOperandRows(tileQueries, valueSize);
  Region dq = takeRows(tileQueries, headSize);
  /// Its `QueryTerms`.
  Region shift = take(tileQueries, 1), delta = take(tileQueries, 1),
         lendsRows = take(tileQueries, 1), contributes = take(tileQueries, 1);
  /// One strip's panels: `[query][key]`.
  Region weights = take(tileQueries, block.rows()),
         grads = take(tileQueries, block.rows());
  /// A row of this is a query's `grads` over a whole band.
  Region bandGrads = takeRows(tileQueries, block.words(kBandKeys));
  Region staging = takeRows(block.lanes, block.words(config.widest()));
  Region queryCursor = take(1, 2), keyCursor = take(1, 2);
};

/// A tile of one head's queries, in whole `kStepUnit`s.
struct QueryTile : Stripe::Piece {
  BackwardSteps head;

  RunRange thatSee(Expr firstKey, int64_t keys) const {
    Bounds seen = head.keys.bounds(firstKey, keys);
    return RunRange::find(length,
                          [&](Expr row) {
                            return head.classify(
                                head.queries.bounds(first + row, kRunLength),
                                seen);
                          })
        .within(length);
  }
};

/// It has no keys past the last.
struct Band : Stripe::Piece {
  /// Where its first key is among those in scratch.
  Expr place;
  /// Prefetches a little of what is needed after this band.
  function_ref<void()> prefetch;

  Expr wholeRuns() const { return ceilDiv(length, kRunLength) * kRunLength; }
};

/// Some tokens' rows of two tensors, which will be loaded next.
struct Upcoming {
  Rows first, second;
  Expr count;

  static Upcoming of(const Rows &first, const Rows &second,
                     const Stripe::Piece &tokens) {
    return {{first[tokens.first], first.stride},
            {second[tokens.first], second.stride},
            tokens.length};
  }
  /// These if the i1 `condition` holds, and otherwise the `others`.
  Upcoming orElse(Expr condition, const Upcoming &others) const {
    auto pick = [&](Rows own, const Rows &other) {
      own.first.address =
          select(condition, own.first.address, other.first.address);
      return own;
    };
    return {pick(first, others.first), pick(second, others.second),
            select(condition, count, others.count)};
  }
};

/// Which of the times that some rows leave scratch this is, as i1. Unless the
/// kernel finalizes, others come before and after it.
struct Turn {
  Expr isFirst, isLast;

  /// Whether even rows that gained nothing must leave.
  Expr isDue() const { return isFirst | isLast; }
};

/// One of dQ, dK and dV in memory. The first turn starts its f32 `sums`, and
/// the last rounds them into `result`. A turn that is both never touches them.
struct Gradient {
  Rows result, sums;
  int64_t size;
  Turn turn;

  bool rounds() const { return !result.first.element.isF32(); }

  void prefetch(const Panels &panels, Expr token) const {
    if (!rounds())
      return panels.prefetchRow(sums[token], size);
    Emitter &emit = token.emitter();
    emit.when(turn.isLast, [&] { panels.prefetchRow(result[token], size); });
    emit.when(!(turn.isFirst & turn.isLast),
              [&] { panels.prefetchRow(sums[token], size); });
  }

  /// `terms` gives some of the row's elements, from the first and their count.
  void add(const Panels &panels, Expr token,
           function_ref<Expr(Expr, int64_t)> terms) const {
    Pointer known = sums[token], rounded = result[token];
    panels.inPieces(0, size, 2 * panels.rows(), [&](Expr at, int64_t width) {
      Expr own = terms(at, width);
      own = valueIf(!turn.isFirst, own,
                    [&] { return known.load(at, width) + own; });
      auto keep = [&] { known.store(at, own); };
      if (!rounds())
        return keep();
      token.emitter().when(
          turn.isLast, [&] { rounded.store(at, own.to(rounded.element)); },
          keep);
    });
  }
};

/// Moves bands and tiles into scratch, where their sums start at zero, and adds
/// those sums to the kernel's outputs. Rows that must add nothing are zeroed on
/// the way in, and on the way back.
struct Mover : AttentionTask<Scratch> {
  const BackwardProgram &program;
  const Arguments &arguments;
  const BackwardSteps &group;

  /// What the program's store of this number adds to.
  Gradient gradient(const BackwardSteps &steps, unsigned store,
                    Turn turn) const {
    constexpr StringLiteral kSums[] = {"dq_sums", "dk_sums", "dv_sums"};
    tile::StoreOp op = program.stores[store];
    Scope own(steps);
    Rows result = own.rows(op, op.getElement());
    if (!op.getElement().isF32())
      own.bind(op.getBase(), Fragment::of(arguments[kSums[store]]));
    return {result, own.rows(op, base.element), tile::shapeOf(op.getValue())[1],
            turn};
  }
  Gradient dqOf(const BackwardSteps &head, Turn turn) const {
    return gradient(head, 0, turn);
  }
  std::array<Gradient, 2> dkAndDv(Turn turn) const {
    return {gradient(group, 1, turn), gradient(group, 2, turn)};
  }

  void load(const Band &band) const {
    // A strip is at most two runs, and its products leave out an empty one.
    static_assert(kStripRows <= 2 * kRunLength);
    Expr end = band.wholeRuns();
    emit.loop(0, end, block.lanes, [&](Expr key) {
      auto read = [&](Region strips, const Rows &from, int64_t size) {
        Pointer to = panel(strips, band.place + key);
        panels.read(to, block.words(size), [&](Expr lane, Pointer row) {
          Expr token = band.first + key + lane;
          panels.prefetchRow(from[after(token, group.keys)], size);
          panels.copyRowIf(group.keys.isReal(token), panels.operand(row),
                           from[token], size);
          // All the rows at once, as a load would wait for a row's last stores.
          emit.when(lane == block.lanes - 1, [&] {
            int64_t bytes = block.lanes * int64_t{sizeof(float)};
            capNonFinite(
                block.isPaired() ? at(staging).as(config.type) : at(staging),
                staging.stride * bytes, bytes, emit.i32(0), /*threads=*/1);
          });
        });
      };
      read(k, group.k, headSize);
      // K's rows are still staged.
      emit.loop(0, block.lanes, block.wordSteps, [&](Expr lane) {
        SmallVector<Pointer> steps;
        for (int64_t step = 0; step < block.wordSteps; ++step)
          steps.push_back(panels.operand(at(staging, lane + step)));
        panels.copyAcross(at(kAcross, block.wordOf(band.place + key + lane)),
                          steps, wholeVectors(headSize));
      });
      read(v, group.v, valueSize);
    });
    emit.loop(band.place, band.place + end, 1, [&](Expr key) {
      panels.clearRow(at(dk, key), headSize);
      panels.clearRow(at(dv, key), valueSize);
    });
  }

  void load(const QueryTile &tile) const {
    const BackwardSteps &head = tile.head;
    emit.loop(0, tile.length, block.lanes, [&](Expr query) {
      auto terms = head.terms({Fragment::of(tile.first + query), block.lanes});
      panels.store(at(shift, query), terms.shift);
      panels.store(at(delta, query), terms.delta);
      flag(lendsRows).store(query, terms.lendsRows.at(0).to(emit.getI32Type()));
      flag(contributes)
          .store(query, terms.contributes.at(0).to(emit.getI32Type()));
    });
    // The products of the last register block reach past the tile's end.
    Expr end = ceilDiv(tile.length, block.columns) * block.columns;
    emit.loop(0, end, 1, [&](Expr query) {
      Expr token = tile.first + query;
      prefetchRows(head.q, head.dout, after(token, head.queries));
      Expr counts = (query < tile.length) & (flag(lendsRows).load(query) != 0);
      panels.copyRowIf(counts, panels.operand(at(q.along, query)),
                       head.q[token], headSize);
      panels.copyRowIf(counts, panels.operand(at(dout.along, query)),
                       head.dout[token], valueSize);
      panels.clearRow(at(dq, query), headSize);
    });
    panels.pairRows(base, q, emit.i64(0), end, wholeVectors(headSize));
    panels.pairRows(base, dout, emit.i64(0), end, wholeVectors(valueSize));
  }

  /// Unless it `isHeld`, the band is not in scratch, and adds zeros.
  void flush(const Band &band, Expr isHeld, Turn turn) const {
    auto [toDk, toDv] = dkAndDv(turn);
    emit.loop(0, band.length, 1, [&](Expr key) {
      Expr token = band.first + key, place = band.place + key;
      Expr counts = isHeld & group.keys.isReal(token);
      for (const Gradient &to : {toDk, toDv})
        to.prefetch(panels, after(token, group.keys));
      flushRow(toDk, token, at(dk, place), counts,
               [&](const Fragment &sums) { return group.keyGrads(sums); });
      flushRow(toDv, token, at(dv, place), counts, std::identity());
    });
  }

  void flush(const QueryTile &tile, Expr isHeld, Turn turn) const {
    const BackwardSteps &head = tile.head;
    Gradient toDq = dqOf(head, turn);
    emit.loop(0, tile.within(head.queries.count()).length, 1, [&](Expr query) {
      Expr counts = valueIf(isHeld, isHeld,
                            [&] { return flag(contributes).load(query) != 0; });
      toDq.prefetch(panels, after(tile.first + query, head.queries));
      flushRow(toDq, tile.first + query, at(dq, query), counts,
               [&](const Fragment &sums) { return head.queryGrads(sums); });
    });
  }

  /// Finalizes the gradients of a KV head that has no pairs.
  void writeZeros() const {
    Turn only{emit.boolean(true), emit.boolean(true)};
    auto clear = [&](const Gradient &to, const Tokens &tokens) {
      emit.loop(0, tokens.count(), 1, [&](Expr token) {
        to.add(panels, token, [&](Expr, int64_t width) {
          return emit.f32(0).broadcast(width);
        });
      });
    };
    for (const Gradient &to : dkAndDv(only))
      clear(to, group.keys);
    emit.loop(group.firstHead, group.endHead, 1, [&](Expr head) {
      clear(dqOf(group.ofHead(head), only), group.queries);
    });
  }

private:
  /// The token to prefetch while another moves.
  Expr after(Expr token, const Tokens &all) const {
    return min(token + block.lanes, all.count() - 1);
  }
  Pointer flag(Region region) const { return at(region).as(emit.getI32Type()); }

  void flushRow(const Gradient &to, Expr token, Pointer sums, Expr counts,
                function_ref<Fragment(const Fragment &)> scale) const {
    to.add(panels, token, [&](Expr first, int64_t width) {
      return select(counts, scale(Fragment::of(sums.load(first, width))).at(0),
                    0);
    });
  }
};

struct BackwardTask : Mover {
  Stripe keys, queries;
  /// That of this phase.
  Turn phase;
  /// The first band and tile of the task that this core takes next.
  Upcoming laterKeys, laterQueries;

  void run() const {
    // In equal parts, since a part of few bands would not pay for its tiles.
    Expr parts = ceilDiv(keys.pieces, kHeldBands);
    emit.loop(0, parts, 1, [&](Expr part) {
      Expr first = part * keys.pieces / parts;
      hold(first, (part + 1) * keys.pieces / parts - first,
           turnAt(part == 0, part == parts - 1));
    });
  }

private:
  Turn turnAt(Expr starts, Expr ends) const {
    return {phase.isFirst & starts, phase.isLast & ends};
  }

  void prefetchFrom(const Upcoming &rows, Expr token) const {
    emit.when(token < rows.count,
              [&] { prefetchRows(rows.first, rows.second, token); });
  }

  /// One tile's way through the bands that are held.
  struct Visit {
    const QueryTile &tile;
    Upcoming next;
    Turn ofQueries, ofKeys;
    /// Whether each band then leaves, while it is still in the cache.
    Expr flushes;
  };

  /// Holds `bands` bands of the stripe, from number `first` on.
  void hold(Expr first, Expr bands, Turn ofQueries) const {
    auto boundsAt = [&](Expr band) {
      return group.keys.bounds(keys[first + band].first, kBandKeys);
    };
    auto join = [&](Expr band, Bounds all) { return all.join(boundsAt(band)); };
    Bounds bounds = fold(0, bands, 1, noBounds(emit), join);
    // The heads take their turns, each with all its tiles.
    auto tileAt = [&](Expr visit) -> QueryTile {
      Expr head = group.firstHead + visit / queries.pieces;
      return {queries[visit % queries.pieces].within(group.queries.count(),
                                                     kStepUnit),
              group.ofHead(min(head, group.endHead - 1))};
    };
    Expr visits = (group.endHead - group.firstHead) * queries.pieces;
    emit.loop(0, visits, kRecentTiles, [&](Expr begin) {
      Expr end = min(begin + kRecentTiles, visits);
      Turn ofKeys = turnAt(begin == 0, end == visits);
      fold(begin, end, 1, emit.i64(0), [&](Expr visit, Expr held) {
        QueryTile tile = tileAt(visit);
        Bounds own = tile.head.queries.bounds(tile.first, tileQueries);
        Expr flushes = (visit == end - 1);
        Expr isNeeded = tile.head.classify(own, bounds).visible |
                        ofQueries.isDue() |
                        (flushes & ((held != 0) | ofKeys.isDue()));
        return valueIf(isNeeded, held, [&] {
          QueryTile next = tileAt((visit + 1) % visits);
          Upcoming rows =
              Upcoming::of(next.head.q, next.head.dout, next)
                  .orElse((visit + 1 < visits) | (first + bands < keys.pieces),
                          laterQueries);
          return visitTile(first, bands,
                           {tile, rows, ofQueries, ofKeys, flushes}, held);
        });
      });
    });
  }

  /// `held` has a bit for each band that is in scratch, as has the result.
  Expr visitTile(Expr first, Expr bands, const Visit &visit, Expr held) const {
    const auto &[tile, next, ofQueries, ofKeys, flushes] = visit;
    auto isHeld = [&](Expr index) { return ((held >> index) & 1) != 0; };
    Gradient toDq = dqOf(tile.head, ofQueries);
    std::array toKeys = dkAndDv(ofKeys);
    Expr seen = fold(0, bands, 1, emit.i64(0), [&](Expr index, Expr before) {
      auto bandAt = [&](Expr which) {
        return keys[first + which].within(group.keys.count());
      };
      Stripe::Piece own = bandAt(index);
      Upcoming nextKeys =
          Upcoming::of(group.k, group.v, bandAt(index + 1))
              .orElse(first + index + 1 < keys.pieces, laterKeys);
      nextKeys.count = select(isHeld(index + 1), 0, nextKeys.count);
      Expr leaving = select(flushes, own.length, 0);
      Expr keyRows = max(nextKeys.count, leaving),
           queryRows = max(next.count, tile.length);
      auto prefetch = [&] {
        advance(queryCursor, queryRows, [&](Expr query) {
          toDq.prefetch(panels, tile.first + min(query, tile.length - 1));
          prefetchFrom(next, query);
        });
        advance(keyCursor, keyRows, [&](Expr key) {
          prefetchFrom(nextKeys, key);
          emit.when(key < leaving, [&] {
            for (const Gradient &to : toKeys)
              to.prefetch(panels, own.first + key);
          });
        });
      };
      Band band{own, index * kBandKeys, prefetch};
      RunRange range = tile.thatSee(band.first, kBandKeys);
      emit.when(range.isVisible(), [&] {
        emit.when(before == 0, [&] {
          load(tile);
          rewind(queryCursor);
        });
        emit.when(!isHeld(index), [&] { load(band); });
        rewind(keyCursor);
        visitBand(tile, band, range);
      });
      Expr isIn = range.isVisible() | isHeld(index);
      emit.when(flushes & (isIn | ofKeys.isDue()),
                [&] { flush(band, isIn, ofKeys); });
      return before | (range.isVisible().to(index.type()) << index);
    });
    emit.when((seen != 0) | ofQueries.isDue(),
              [&] { flush(tile, seen != 0, ofQueries); });
    return held | seen;
  }

  /// `body` takes the first element of each slab of the rows of `matrix`, which
  /// have `size`, and the `Panels` for it.
  void forEachSlab(Region matrix, int64_t size,
                   function_ref<void(Expr, const Panels &)> body) const {
    auto each = [&](Expr first, int64_t width) {
      body(first, panels.slab(width, matrix));
    };
    // One vector cannot hide an FMA's latency, so where there are the registers
    // it joins the slab before.
    int64_t all = wholeVectors(size), wide = block.rows() + block.lanes;
    bool joins = block.columns > kColumns && all >= wide &&
                 all % block.rows() == block.lanes;
    panels.inPieces(0, joins ? all - wide : all, block.rows(), each);
    if (joins)
      each(emit.i64(all - wide), wide);
  }

  void visitBand(const QueryTile &tile, const Band &band,
                 const RunRange &range) const {
    Expr begin = range.blockBegin(block), end = range.blockEnd(block);
    emit.loop(0, band.wholeRuns(), block.rows(), [&](Expr key) {
      RunRange own = tile.thatSee(band.first + key, block.rows());
      auto clear = [&](Expr query) {
        panels.store(at(bandGrads, query) + block.wordOf(key),
                     panels.filled(block.words(block.vectors), 1, 0));
      };
      emit.loop(begin, own.begin, 1, clear);
      emit.loop(max(own.begin, own.end), end, 1, clear);
      emit.when(own.isVisible(), [&] { visitStrip(tile, band, key, own); });
    });
    forEachSlab(dq, headSize, [&](Expr first, const Panels &slab) {
      Pointer left = at(kAcross, block.wordOf(band.place)) + first;
      emit.loop(begin, end, block.columns, [&](Expr query) {
        Factor right{at(bandGrads, query), 1, bandGrads.stride};
        slab.add(at(dq, query) + first,
                 slab.dot(left, right, block.columns, emit.i64(0),
                          band.wholeRuns()));
      });
    });
  }

  /// The strip starts at `place` in its band.
  void visitStrip(const QueryTile &tile, const Band &band, Expr place,
                  const RunRange &range) const {
    Expr held = band.place + place;
    auto multiply = [&](Region to, Region strips, Region rows, int64_t size) {
      Pointer left = panel(strips, held);
      emit.loop(range.blockBegin(block), range.end, block.columns,
                [&](Expr query) {
                  band.prefetch();
                  Factor right{at(rows, query), 1, rows.stride};
                  panels.store(at(to, query),
                               panels.holding(band.length - place)
                                   .dotOverHead(left, right, block.columns,
                                                size, config.type));
                });
    };
    auto accumulate = [&](Region to, Region from, Region rows, int64_t size) {
      forEachSlab(to, size, [&](Expr first, const Panels &slab) {
        panels.forEachBlock(block.rows(), [&](Expr key, int64_t count) {
          emit.when(place + key < band.length, [&] {
            band.prefetch();
            Factor right{at(from) + key, from.stride, 1};
            slab.add(at(to, held + key) + first,
                     slab.dot(at(rows) + first, right, count, range.begin,
                              range.end));
          });
        });
      });
    };
    multiply(weights, k, q.along, headSize);
    multiply(grads, v, dout.along, valueSize);
    differentiate(tile, place, band.first + place, range);
    accumulate(dv, weights, dout.across, valueSize);
    accumulate(dk, grads, q.across, headSize);
  }

  /// Turns a strip's two products into its weights and their scores' gradients,
  /// as operands, in place.
  void differentiate(const QueryTile &tile, Expr place, Expr firstKey,
                     const RunRange &range) const {
    constexpr unsigned kTurn = 2;
    const BackwardSteps &head = tile.head;
    KeyStrip strip(program, head, panels, block, firstKey);
    auto turn = [&](Expr query, Fragment sums) {
      auto each = [&](auto value) {
        return Fragment(kTurn, 1,
                        [&](unsigned row, unsigned) { return value(row); });
      };
      auto vectors = [&](Region of) {
        return panels.load(at(of, query), block.vectors, kTurn).transposed();
      };
      auto scalars = [&](Region of) {
        return each([&](unsigned row) { return at(of, query).load(row); });
      };
      Coordinates rows{
          each([&](unsigned row) { return tile.first + query + row; })};
      KeyStrip::Steps pair(strip, rows, vectors(weights), scalars(shift),
                           range.isFull(query));
      auto own = pair.differentiate(rows, vectors(grads), scalars(delta));
      for (const auto &[to, values] :
           {std::pair(weights, own.weights), {grads, own.products}})
        for (unsigned row = 0; row < kTurn; row += block.wordSteps) {
          SmallVector<Fragment> steps;
          for (unsigned step = 0; step < block.wordSteps; ++step)
            steps.push_back(values.row(row + step).transposed());
          panels.store(at(to, block.wordOf(query + row)), panels.pack(steps));
        }
      for (unsigned row = 0; row < kTurn; ++row) {
        Pointer inBand = panels.operand(at(bandGrads, query + row)) + place;
        for (unsigned vector = 0; vector < block.vectors; ++vector)
          inBand.store(vector * block.lanes,
                       block.toOperand(own.products.at(row, vector)));
        if (program.sumsKeyTerms)
          sums = sums + own.keyTerms.row(row);
      }
      return sums;
    };
    Fragment sums =
        panels.filled(1, program.sumsKeyTerms ? block.vectors : 0, 0);
    sums = fold(range.begin, range.end, kTurn, sums, turn);
    if (!program.sumsKeyTerms)
      return;
    Expr count = head.keys.count();
    strip.columns.store(head.keySums(), count,
                        strip.columns.load(head.keySums(), count, 0) + sums);
  }
};

struct Backward final : AttentionSchedule<Scratch> {
  using AttentionSchedule::AttentionSchedule;

  static Blocks blocksOf(const Arguments &sizes) {
    return {sizes, sizes["batch"] * sizes["kv_heads"] * stripeCount(sizes)};
  }

  Expr blockCount(const Arguments &sizes, ArrayRef<Expr>) const override {
    return blocksOf(sizes).count();
  }

  Expr phaseCount(const Arguments &sizes) const override {
    return stripeCount(sizes);
  }

  LogicalResult assignLayouts(tile::KernelOp op) const override {
    return BackwardProgram(op).assignLayouts(
        {tileQueries, kBandKeys, alongColumns, alongColumns, alongColumns,
         alongColumns, inRows, inRows, inPanels, inPanels,
         /*holdsKeys=*/false, /*mayFinalize=*/true});
  }

  void lower(tile::KernelOp op, const Entry &entry) const override {
    BackwardProgram program(op);
    blocksOf(entry.arguments)
        .forEachTask(entry.block, [&](Expr task, Expr next) {
          runTask(program, entry, task, next);
        });
  }

  void runTask(const BackwardProgram &program, const Entry &entry, Expr task,
               Expr next) const {
    Emitter &emit = entry.emit;
    const Arguments &sizes = entry.arguments;
    Expr stripes = stripeCount(sizes), heads = sizes["kv_heads"];
    Expr stripe = task % stripes, phase = sizes[kPhase];
    auto groupOf = [&](Expr slice) {
      return BackwardSteps(program, sizes, layout, slice / heads,
                           slice % heads);
    };
    BackwardSteps group = groupOf(task / stripes);
    Mover mover{{*this, entry.scratch}, program, sizes, group};
    Expr keys = group.keys.count(), queries = group.queries.count();
    Expr hasPairs =
        (group.firstHead < group.endHead) & (keys > 0) & (queries > 0);
    emit.when(hasPairs, [&] {
      BackwardSteps nextGroup = groupOf(next / stripes);
      BackwardSteps later =
          nextGroup.ofHead(min(nextGroup.firstHead, sizes["heads"] - 1));
      auto firstOf = [&](Expr tokens, int64_t most) -> Stripe::Piece {
        return {emit.i64(0),
                select((next > task) & (stripes == 1), min(tokens, most), 0)};
      };
      // The last turn differs from the others only if it rounds.
      bool rounds = config.finalizes && !config.type.isF32();
      BackwardTask{
          mover,
          {stripe, stripes, keys, kBandKeys, kBandKeys},
          {(stripe + phase) % stripes, stripes, queries, kRunLength,
           tileQueries},
          {config.finalizes ? phase == 0 : emit.boolean(false),
           rounds ? phase == stripes - 1 : emit.boolean(false)},
          Upcoming::of(later.k, later.v, firstOf(keys, kBandKeys)),
          Upcoming::of(later.q, later.dout, firstOf(queries, tileQueries))}
          .run();
    });
    if (config.finalizes)
      emit.when(!hasPairs & (stripe + phase == 0), [&] { mover.writeZeros(); });
  }
};

} // namespace

std::unique_ptr<Schedule> scheduleBackward(const AttentionPlan &plan) {
  return std::make_unique<Backward>(inStripsOf(kStripRows, plan));
}

} // namespace meshattn::kernels::cpu
