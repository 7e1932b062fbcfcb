// A task takes a stripe of one KV head's keys through a stripe of the queries
// of each head in its group. Keys lie across the vector lanes, so the queries,
// which stream past, are never transposed:
//
//   for each few bands of keys                     held in scratch
//     for each head, and each tile of its queries  copied to scratch
//       for each band that the tile sees
//         for each strip of the band               one register block tall
//           weights[i][j] = sum over d of k[d][j] * q[i][d]
//           grads[i][j]   = sum over d of v[d][j] * dout[i][d]
//           weights and grads go through the steps of BackwardSteps
//           dv[d][j] += sum over queries i of weights[i][j] * dout[i][d]
//           dk[d][j] += sum over queries i of grads[i][j] * q[i][d]
//         dq[i][d] += sum over the band's keys j of k[j][d] * grads[i][j]
//
// A band or a tile is copied only once something sees it. As in the forward
// pass, sums have three levels: a product, the scratch, and the output.

#include "Target/Cpu/BackwardScratch.h"
#include "Target/Cpu/Cpu.h"
#include "Target/Cpu/RunRange.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

using namespace mlir;

namespace meshattn::kernels::cpu {
namespace {

constexpr int64_t kColumns = RegisterBlock::kColumns;
/// How many tiles of queries dK and dV take in before they leave scratch.
constexpr int64_t kRecentTiles = 32;

/// Some consecutive bands of the task's stripe.
struct Bands {
  Expr first, count;
};

struct Band {
  /// Its place among those in scratch.
  Expr index;
  Expr firstKey;
  /// Prefetches a little of what is needed after this band.
  function_ref<void()> prefetch;
};

/// A tile of one head's queries.
struct QueryTile {
  BackwardSteps head;
  Stripe::Piece piece;
};

Expr hasBit(Expr bits, Expr index) { return ((bits >> index) & 1) != 0; }

class BackwardTask {
public:
  BackwardTask(const BackwardProgram &config, const RegisterBlock &block,
               Pointer base, const BackwardSteps &group, const Stripe &keys,
               const Stripe &queries)
      : emit(base.address.emitter()), config(config), block(block),
        scratch(config, block, base), panels(scratch.panels), group(group),
        keys(keys), queries(queries) {}

  void run() const {
    // In equal parts, since a part of few bands would not pay for its tiles.
    Expr total = keys.pieceCount();
    Expr parts = ceilDiv(total, kHeldBands);
    emit.loop(0, parts, 1, [&](Expr part) {
      Expr first = part * total / parts;
      visitAll({first, (part + 1) * total / parts - first});
    });
  }

private:
  Expr firstKeyOf(const Bands &bands, Expr band) const {
    return keys[bands.first + band].first;
  }

  Bounds boundsOf(const Bands &bands) const {
    auto boundsAt = [&](Expr band) {
      return group.keys.bounds(firstKeyOf(bands, band), kBandKeys);
    };
    return Bounds::of(
        emit.loop(1, bands.count, 1, boundsAt(emit.i64(0)).values(),
                  [&](Expr band, const Exprs &known) {
                    return Bounds::of(known).join(boundsAt(band)).values();
                  }));
  }

  /// The heads take their turns, each with all its tiles.
  QueryTile tileAt(Expr visit) const {
    Expr tiles = queries.pieceCount();
    return {
        group.ofHead(min(group.firstHead + visit / tiles, group.endHead - 1)),
        queries[visit % tiles]};
  }

  void visitAll(const Bands &bands) const {
    Bounds bounds = boundsOf(bands);
    Expr visits = (group.endHead - group.firstHead) * queries.pieceCount();
    emit.loop(0, visits, kRecentTiles, [&](Expr first) {
      Expr end = min(first + kRecentTiles, visits);
      emit.loop(first, end, 1, emit.i64(0), [&](Expr visit, const Exprs &held) {
        QueryTile tile = tileAt(visit);
        Bounds own = tile.head.queries.bounds(tile.piece.first, kTileQueries);
        Expr flushes = (visit == end - 1);
        return emit.choose(
            tile.head.classify(own, bounds).visible |
                (flushes & (held[0] != 0)),
            [&] {
              return Exprs{
                  visitTile(bands, tile, tileAt(visit + 1), held[0], flushes)};
            },
            [&] { return held; });
      });
    });
  }

  RunRange visibleQueries(const QueryTile &tile, Expr firstKey,
                          int64_t length) const {
    const BackwardSteps &head = tile.head;
    Bounds keyBounds = head.keys.bounds(firstKey, length);
    return RunRange::find(tile.piece.length, [&](Expr query) {
      return head.classify(
          head.queries.bounds(tile.piece.first + query, kRunLength), keyBounds);
    });
  }

  /// `held` has a bit for each band that is in scratch, as has the result. If
  /// the tile `flushes`, each band leaves while it is still in the cache.
  Expr visitTile(const Bands &bands, const QueryTile &tile,
                 const QueryTile &next, Expr held, Expr flushes) const {
    auto visitOne = [&](Expr index, const Exprs &seen) -> Exprs {
      Expr firstKey = firstKeyOf(bands, index);
      Expr nextKey = firstKeyOf(bands, index + 1);
      auto prefetch = [&] {
        scratch.advance(
            BackwardScratch::kQueries, kTileQueries, [&](Expr query) {
              panels.prefetchRow(tile.head.dq()[tile.piece.first + query],
                                 config.headSize);
              panels.prefetchRow(next.head.q[next.piece.first + query],
                                 config.headSize);
              panels.prefetchRow(next.head.dout[next.piece.first + query],
                                 config.valueSize);
            });
        scratch.advance(BackwardScratch::kKeys, kBandKeys, [&](Expr key) {
          emit.when(!hasBit(held, index + 1),
                    [&] { prefetchKey(group.k, group.v, nextKey + key); });
          emit.when(flushes, [&] {
            prefetchKey(group.dk(), group.dv(), firstKey + key);
          });
        });
      };
      RunRange range = visibleQueries(tile, firstKey, kBandKeys);
      emit.when(range.isVisible(), [&] {
        emit.when(seen[0] == 0, [&] {
          scratch.loadTile(tile.head, tile.piece);
          scratch.rewind(BackwardScratch::kQueries);
        });
        emit.when(!hasBit(held, index),
                  [&] { scratch.loadBand(group, index, firstKey); });
        scratch.rewind(BackwardScratch::kKeys);
        visitBand(tile, {index, firstKey, prefetch}, range);
      });
      emit.when(flushes & (range.isVisible() | hasBit(held, index)),
                [&] { scratch.flushBand(group, index, firstKey); });
      return {seen[0] | (range.isVisible().to(index.type()) << index)};
    };
    Expr seen = emit.loop(0, bands.count, 1, emit.i64(0), visitOne)[0];
    emit.when(seen != 0, [&] { scratch.flushTile(tile.head, tile.piece); });
    return held | seen;
  }

  void prefetchKey(const Rows &k, const Rows &v, Expr key) const {
    panels.prefetchRow(k[key], config.headSize);
    panels.prefetchRow(v[key], config.valueSize);
  }

  void visitBand(const QueryTile &tile, const Band &band,
                 const RunRange &range) const {
    Expr begin = range.blockBegin(), end = range.blockEnd();
    emit.loop(0, kBandKeys, block.rows(), [&](Expr key) {
      RunRange own = visibleQueries(tile, band.firstKey + key, block.rows());
      auto clear = [&](Expr query) {
        panels.store(scratch.at(scratch.bandGrads, query) + block.wordOf(key),
                     panels.filled(block.words(block.vectors), 1, 0));
      };
      emit.loop(begin, own.begin, 1, clear);
      emit.loop(max(own.begin, own.end), end, 1, clear);
      emit.when(own.isVisible(), [&] { visitStrip(tile, band, key, own); });
    });
    scratch.forEachSlab([&](const BackwardScratch::Slab &slab) {
      Pointer k = slab.of(scratch.at(scratch.kSlabs, band.index),
                          block.words(kBandKeys));
      Pointer dq = slab.of(scratch.at(scratch.dq), kTileQueries);
      emit.loop(begin, end, kColumns, [&](Expr query) {
        Factor grads{scratch.at(scratch.bandGrads, query), 1,
                     scratch.bandGrads.stride};
        slab.panels.add(dq + query * slab.panels.rows(),
                        slab.panels.dot(k, grads, kColumns, kBandKeys));
      });
    });
  }

  /// The strip starts at `place` in its band.
  void visitStrip(const QueryTile &tile, const Band &band, Expr place,
                  const RunRange &range) const {
    Expr held = band.index * kBandKeys + place;
    auto multiply = [&](Region to, Region strips, Region rows, int64_t size,
                        bool prefetches) {
      Pointer panel = scratch.strip(strips, held);
      emit.loop(range.blockBegin(), range.end, kColumns, [&](Expr query) {
        if (prefetches)
          band.prefetch();
        Factor right{scratch.at(rows, query), 1, rows.stride};
        panels.store(scratch.at(to, query),
                     panels.dot(panel, right, kColumns, size));
      });
    };
    auto accumulate = [&](Region strips, Region from, Region rows,
                          int64_t size) {
      Pointer sums = scratch.strip(strips, held);
      panels.pairColumns(scratch.at(from), range.begin, range.end);
      panels.forEachBlock(size, [&](Expr first, int64_t columns) {
        Factor right{scratch.at(rows) + first, rows.stride, 1};
        panels.add(sums + first * block.rows(),
                   panels.dot(scratch.at(from), right, columns, range.begin,
                              range.end));
      });
    };
    multiply(scratch.weights, scratch.k, scratch.q.along, config.headSize,
             true);
    multiply(scratch.grads, scratch.v, scratch.dout.along, config.valueSize,
             false);
    differentiate(tile, place, band.firstKey + place, range);
    accumulate(scratch.dv, scratch.weights, scratch.dout.across,
               config.valueSize);
    accumulate(scratch.dk, scratch.grads, scratch.q.across, config.headSize);
  }

  /// Turns a strip's two products into its weights and their scores' gradients.
  void differentiate(const QueryTile &tile, Expr place, Expr firstKey,
                     const RunRange &range) const {
    const BackwardSteps &head = tile.head;
    auto firstOfVector = [&](unsigned, unsigned vector) {
      return firstKey + vector * block.lanes;
    };
    Coordinates columns{Fragment(1, block.vectors, firstOfVector), block.lanes};
    using enum tile::Plane;
    std::array keyTags = {head.keys.tag(Index, columns),
                          head.keys.tag(Position, columns),
                          head.keys.tag(Segment, columns)};
    Fragment sums =
        panels.filled(1, config.sumsKeyTerms ? block.vectors : 0, 0);

    auto turn = [&](Expr query, const Exprs &known) {
      Coordinates rows{Fragment::of(tile.piece.first + query)};
      auto tags = [&](bool ofQueries, tile::Plane plane) {
        return ofQueries ? head.queries.tag(plane, rows)
                         : keyTags[static_cast<int>(plane)];
      };
      auto vectors = [&](Region region) {
        return panels.load(scratch.at(region, query)).transposed();
      };
      auto scalar = [&](Region region) {
        return Fragment::of(scratch.at(region, query).load());
      };
      BackwardSteps pair =
          head.weigh(rows, tags, vectors(scratch.weights),
                     scalar(scratch.shift), range.isFull(query));
      BackwardSteps::Gradients grads = pair.differentiate(
          rows, vectors(scratch.grads), scalar(scratch.delta));
      panels.store(scratch.at(scratch.weights, query),
                   grads.weights.transposed());
      panels.store(scratch.at(scratch.grads, query),
                   grads.products.transposed());
      Pointer inBand =
          panels.operand(scratch.at(scratch.bandGrads, query)) + place;
      for (auto [vector, values] : llvm::enumerate(grads.products.values()))
        inBand.store(vector * block.lanes, block.toOperand(values));
      return config.sumsKeyTerms ? (sums.with(known) + grads.keyTerms).values()
                                 : known;
    };
    sums = sums.with(emit.loop(range.begin, range.end, 1, sums.values(), turn));
    if (config.sumsKeyTerms)
      columns.store(head.keySums(), head.keys.count(),
                    columns.load(head.keySums(), head.keys.count(), 0) + sums);
  }

  Emitter &emit;
  const BackwardProgram &config;
  RegisterBlock block;
  BackwardScratch scratch;
  const Panels &panels;
  const BackwardSteps &group;
  Stripe keys, queries;
};

class Backward final : public Schedule {
public:
  Backward(const AttentionWork &work, const Target &target)
      : block(target, work.type, work.type), plan(work, block) {}

  Resources resources() const override { return plan.resources(); }

  Expr blockCount(const Arguments &sizes,
                  ArrayRef<Expr> extents) const override {
    return extents[0] * extents[1] * stripeCount(sizes);
  }

  Expr phaseCount(Emitter &, const Arguments &sizes) const override {
    return stripeCount(sizes);
  }

  LogicalResult assignLayouts(tile::KernelOp op) const override {
    MLIRContext *context = op.getContext();
    Attribute columns = plan.sumsAlong(context, tile::Side::Columns);
    Attribute keySums = plan.sumsAlong(context, tile::Side::Rows);
    Attribute panels = plan.operandsIn(context, tile::Form::Panels);
    Attribute rows = plan.operandsIn(context, tile::Form::Rows);
    return BackwardProgram(op).assignLayouts(
        {kTileQueries, kBandKeys, columns, keySums, keySums, columns, rows,
         rows, panels, panels, /*holdsKeys=*/false});
  }

  void lower(tile::KernelOp op, const Entry &entry) const override {
    const Arguments &arguments = entry.arguments;
    Expr stripes = stripeCount(arguments), kvHeads = arguments["kv_heads"];
    Expr slice = entry.block / stripes, stripe = entry.block % stripes;
    VectorLayout layout;
    BackwardProgram program(op);
    BackwardSteps group(program, arguments, layout, slice / kvHeads,
                        slice % kvHeads);
    entry.emit.when(group.firstHead < group.endHead, [&] {
      Stripe keys(stripe, stripes, group.keys.count(), kBandKeys, kBandKeys);
      Stripe queries((stripe + arguments[kPhase]) % stripes, stripes,
                     group.queries.count(), kRunLength, kTileQueries);
      BackwardTask(program, block, entry.scratch, group, keys, queries).run();
    });
  }

private:
  RegisterBlock block;
  BackwardPlan plan;
};

} // namespace

MaybeSchedule scheduleBackward(Attribute work, const Target &target) {
  if (AttentionWork(work).writes)
    return llvm::createStringError("it has 'writes', which only a GPU takes");
  return std::make_unique<Backward>(AttentionWork(work), target);
}

} // namespace meshattn::kernels::cpu
